// The order of additions, as data.
//
// Each result of a tuned kernel is a sum of products, whose bits depend only on the order of the
// additions. That order is a list of steps for a small stack machine. Every microkernel runs those
// same steps, on many results at once.
//
// Structs of nothing but `int64_t` make up plans. `kernels/plans.py` reads their fields from here.
#pragma once

#include "simd/arithmetic.h"
#include "simd/memory.h"

namespace safe::tuned {

constexpr int lanes = lanes_for<float>;
using Floats = Vec<float, lanes>;

// The parts of a step happen in the order in which they are listed here.
struct Step {
  int64_t starts;                // the running sum is pushed, and a new one starts from zero
  int64_t lane;                  // if not negative, the sum becomes that lane's; see gemv_dot.h
  int64_t first, stride, count;  // these terms are added one after another
  int64_t fused;                 // with one rounding each, or else two
  int64_t merges;                // how many sums are popped and added
  int64_t adds_bias;
};

constexpr int deepest_stack = 10;

// Its steps follow it in memory.
struct Order {
  int64_t positive_zeros;  // eager is known to add a +0 somewhere; see results.h
  int64_t step_count;

  const Step* begin() const { return reinterpret_cast<const Step*>(this + 1); }
  const Step* end() const { return begin() + step_count; }
  const Order& next() const { return *reinterpret_cast<const Order*>(end()); }
  float zero() const { return positive_zeros ? 0.0f : -0.0f; }
  bool is_fused_chain() const {
    for (const Step& step : *this) {
      if (step.stride != 1 || !step.fused) return false;
    }
    return true;
  }
};

// As `multiply_add`, in the form of the instruction that leaves the sum in its own register.
template <bool Fused, class V>
SAFE_INLINE void accumulate(V& sum, V a, V b) {
  if constexpr (Fused && is_register<V>) {
#if defined(SAFE_AVX2)
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return;
#elif defined(__aarch64__)
    asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
    return;
#endif
  }
  sum = multiply_add<Fused>(a, b, sum);
}

}  // namespace safe::tuned
