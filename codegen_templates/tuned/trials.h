// What tuning needs besides the microkernels.
#pragma once

#include "tuned/team.h"
#include "tuned/tile.h"

namespace safe::tuned {

// Whether an order gives `expected` for `count` sums, of which each has its own terms and bias.
// `left` and `right` hold them term by term, and `count` is a multiple of any vector's width.
template <class T>
int64_t gives(const Order* order, const float* left, const float* right, const float* bias,
          const float* expected, int64_t count) {
  for (int64_t at = 0; at < count; at += lanes) {
    Floats stack[deepest_stack + 1], *top = stack - 1;
    for (const Step& step : *order) {
      if (step.starts) *++top = splat<lanes>(order->zero());
      for (int64_t n = 0, k = step.first; n < step.count; ++n, k += step.stride) {
        const Floats a = read_vector<Floats>(left + k * count + at), b = read_vector<Floats>(right + k * count + at);
        step.fused ? accumulate<true>(*top, a, b) : accumulate<false>(*top, a, b);
      }
      for (int64_t merges = step.merges; merges; --merges, --top) top[-1] += *top;
      if (step.adds_bias) *top += read_vector<Floats>(bias + at);
    }
    if (any_lane(to_mask(cast<T, float>(*top) != read_vector<Floats>(expected + at)))) return false;
  }
  return true;
}

// Drops memory from every cache, so that a timing finds weights where a model does. The threads
// share the work, since idle ones fall asleep and are slow to wake.
inline int64_t evict(const char* start, int64_t bytes) {
  return in_shares(bytes, divide_up(bytes, thread_count()), [start](int64_t first, int64_t last) {
#if defined(__x86_64__)
    for (int64_t at = first; at < last; at += 64) __builtin_ia32_clflush(start + at);
    __builtin_ia32_mfence();
#elif defined(__aarch64__) && defined(__linux__)
    for (int64_t at = first; at < last; at += 64) asm volatile("dc civac, %0" : : "r"(start + at));
#endif
    return true;
  });
}

}  // namespace safe::tuned
