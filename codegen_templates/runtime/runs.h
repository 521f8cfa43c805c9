// A loop goes through its elements in runs. Within a run every address moves by a fixed step
// and every condition on the position keeps its value, so the body is straight vector code.
//
// Each function here gives a value at the start of the run, and shortens `run` to the stretch
// over which that value holds, given that its argument moves by `step` per element.
#pragma once

#include "runtime/threads.h"

namespace safe {

SAFE_INLINE int64_t floor_divide(int64_t a, int64_t b) { return (a < 0 ? a - b + 1 : a) / b; }
SAFE_INLINE int64_t divide_natural(int64_t a, int64_t b) { return uint64_t(a) / uint64_t(b); }

// Keeps `value` inside [low, high).
SAFE_INLINE void stay_within(int64_t value, int64_t low, int64_t high, int64_t step, int64_t& run) {
  if (step > 0) run = lesser(run, divide_natural(high - 1 - value, step) + 1);
  if (step < 0) run = lesser(run, divide_natural(value - low, -step) + 1);
}

template <bool Natural>
SAFE_INLINE int64_t run_quotient(int64_t value, int64_t divisor, int64_t step, int64_t& run) {
  const int64_t quotient = Natural ? divide_natural(value, divisor) : floor_divide(value, divisor);
  stay_within(value, quotient * divisor, (quotient + 1) * divisor, step, run);
  return quotient;
}

SAFE_INLINE bool run_negative(int64_t value, int64_t step, int64_t& run) {
  bool negative = value < 0;
  if (negative == (step > 0)) stay_within(value, 0, 0, step, run);
  // g++ 12 crashes on `value < 0 ? vector : 0` with AVX-512, so it must not see a test of a sign.
  asm("" : "+r"(negative));
  return negative;
}

// Which elements ATen computes in the scalar tail of a pointwise loop. It gives each thread an
// equal share of the elements, and takes each row, or piece of a row, `vectorised` at a time.
class Tails {
 public:
  Tails(int64_t total, int64_t row, int64_t vectorised, int64_t share)
      : total_(total), row_(row), vectorised_(vectorised), share_(share) {}

  SAFE_INLINE bool has(int64_t position, int64_t step, int64_t& run) {
    if (position < 0 || position >= total_) {  // only under a condition that is false here
      run_negative(position < 0 ? position : position - total_, step, run);
      return false;
    }
    if (position < piece_ || position >= end_) find_piece(position);
    const bool in_tail = position >= tail_;
    stay_within(position, in_tail ? tail_ : piece_, in_tail ? end_ : tail_, step, run);
    return in_tail;
  }

  SAFE_INLINE bool has(int64_t position) {
    int64_t run = 1;
    return has(position, 0, run);
  }

 private:
  SAFE_INLINE void find_piece(int64_t position) {
    if (position < thread_ || position >= thread_ + share_) thread_ = position / share_ * share_;
    const int64_t row = divide_natural(position, row_) * row_;
    piece_ = greater_of(row, thread_);
    end_ = lesser(row + row_, thread_ + share_);
    tail_ = end_ - (end_ - piece_) % vectorised_;
  }

  const int64_t total_, row_, vectorised_, share_;
  int64_t thread_ = 0, piece_ = 0, tail_ = 0, end_ = 0;
};

// Calls `body(offset, count)` over a run. The last vector steps back to be a full one, unless
// the kernel overwrites what it reads and so must visit each element once.
// A run in one of ATen's scalar tails is never given `Full`, so that loop has no call into libm.
template <int L, bool VisitOnce, class Body>
SAFE_INLINE void each_vector(int64_t run, bool in_tail, Body body) {
  int64_t i = 0;
  if (run >= L && !in_tail) {
    if constexpr (VisitOnce) {
      for (; i + L <= run; i += L) body(i, Full<L>{});
    } else {
      for (const int64_t last = run - L; i < run; i += L) body(lesser(i, last), Full<L>{});
      return;
    }
  }
  for (; i < run; i += L) body(i, int(lesser<int64_t>(L, run - i)));
}

}  // namespace safe
