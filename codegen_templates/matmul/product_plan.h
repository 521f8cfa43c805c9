// What one call of a product kernel is to do. `products/launch.py` writes these words.
//
// Each result is a sum of `terms` products of a `left` element and a `right` element. Its bits
// depend only on the order of the additions, so that order is data: a list of steps for a small
// stack machine. Every kernel runs those same steps, on many results at once.
#pragma once

#include "simd/arithmetic.h"
#include "runtime/binding.h"
#include "simd/memory.h"

namespace safe::products {

constexpr int lanes = lanes_for<float>;
using Floats = Vec<float, lanes>;

// The parts of a step happen in the order in which they are listed here.
struct Step {
  enum Start : int64_t { go_on, from_plus_zero, from_minus_zero };
  int64_t start;                 // unless it is `go_on`, the running sum is pushed first
  int64_t lane;                  // if not negative, the sum becomes that lane's; see product_dots.h
  int64_t first, stride, count;  // these terms are added one after another
  int64_t fused;                 // with one rounding each, or else two
  int64_t merges;                // how many sums are popped and added
  int64_t adds_bias;

  float seed() const { return start == from_minus_zero ? -0.0f : 0.0f; }
};

constexpr int deepest_stack = 12;

// In elements. `line` goes from one row of the result to the next in `left`, and from one column
// to the next in `right`. A batch counts in two levels, since a convolution has images and groups.
struct Operand {
  int64_t offset, outer, inner, line, term;
};
struct Result {
  int64_t offset, outer, inner, row, column;
};

// Where one tap reads for one vector of a convolution's columns, if one load can get them all.
struct Run {
  int32_t start;   // negative if it cannot
  int32_t inside;  // a bit for each lane that is not in the padding
};

struct Plan {
  enum Route : int64_t { tiles, dots, sweeps, pack_only, planes, ribbons, pack_ribbons, pairs };
  int64_t route;
  int64_t outer_batch, inner_batch, rows, columns, terms;
  Operand left, right;
  Result bias, out;
  int64_t row_parts, column_parts, shares;  // a share is the run of parts that one thread starts on
  int64_t panels_at_once, is_packed;
  int64_t head, lane_count, rounds, lanes_fused, lanes_start;  // for dots
  int64_t taps, has_padding;                                   // for a convolution
  const int32_t* places;  // [tap][column]: where the tap reads in a channel, or -1 in the padding
  const Run* runs;        // [vector of columns][tap], or null
  int64_t step_count;

  const Step* begin() const { return reinterpret_cast<const Step*>(this + 1); }
  const Step* end() const { return begin() + step_count; }
};

// One matrix of the batch, and the rectangle of its results that one thread computes.
template <class T>
struct Part {
  const T *left, *right, *bias;
  T* out;
  int64_t first_row, last_row, first_column, last_column;
};

// As `multiply_add`, in the form of the instruction that leaves the sum in its own register.
template <bool Fused, class V>
SAFE_INLINE void accumulate(V& sum, V a, V b) {
#ifdef SAFE_AVX2
  if constexpr (Fused && is_register<V>) {
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return;
  }
#endif
  sum = multiply_add<Fused>(a, b, sum);
}

template <class T>
SAFE_INLINE float scalar_at(const T* from) {
  return broadcast<4>(from)[0];
}

template <int L, class T>
SAFE_INLINE Vec<float, L> load_up_to(const T* from, int64_t count) {
  if (count >= L) return load<L>(from, Full<L>{});
  return count > 0 ? load<L>(from, int(count)) : Vec<float, L>{};
}

// `count` elements that lie `step` apart, and zeros after them.
template <class T>
SAFE_INLINE Floats load_spaced(const T* from, int64_t step, int64_t count) {
  if (step == 1) return load_up_to<lanes>(from, count);
  if (step == 0) return broadcast<lanes>(from);
  const auto offset = [&](int i) SAFE_LAMBDA { return i * step; };
  if (count >= lanes) return gather<lanes>(from, offset, Full<lanes>{});
  return gather<lanes>(from, offset, int(count));
}

// What one tap of a convolution reads in one channel, for a vector of columns.
template <class T>
SAFE_INLINE Floats load_window(const Plan& plan, const T* channel, int64_t column, int64_t tap) {
  using Places = Bits<Floats>;
  if (plan.runs) {
    const Run& run = plan.runs[uint64_t(column) / lanes * plan.taps + tap];
    const Places bits = from_lanes<Places>([](int i) SAFE_LAMBDA { return 1 << i; });
    if (__builtin_expect(run.start >= 0, true)) {
      const Places is_inside = (splat<lanes>(run.inside) & bits) == bits;
      return (Floats)((Places)load<lanes>(channel + run.start, Full<lanes>{}) & is_inside);
    }
  }
  const int32_t* const places = plan.places + tap * plan.right.line + plan.right.offset + column;
  const auto place = [&](int i) SAFE_LAMBDA { return greater_of(places[i], 0); };
  return (Floats)((Places)gather<lanes>(channel, place, Full<lanes>{}) &
                  (read_vector<Places>(places) >= 0));
}

template <class T, class V>
SAFE_INLINE V ready_to_store(V sums) {
  if constexpr (std::is_same_v<T, BFloat16>)
    return round_to_bfloat16(sums);
  else
    return sums;  // a store of halves rounds by itself
}

template <class T>
SAFE_INLINE void store_spaced(T* to, int64_t step, Floats sums, int64_t count) {
  const Floats value = ready_to_store<T>(sums);
  if (step == 1 && count >= lanes) return store(to, value, Full<lanes>{});
  if (step == 1) return store(to, value, int(count));
  scatter(
      to, [&](int i) SAFE_LAMBDA { return i * step; }, value, int(lesser<int64_t>(count, lanes)));
}

}  // namespace safe::products
