// Products whose weights have four bits, with a scale and a zero for each group of terms.
//
// The operands are the left factor, the weights as ATen packs them, no bias, and the scales and
// zeros in pairs. The weights become floats as they are packed into panels.
#pragma once

#include "matmul/gemm.h"

namespace safe::tuned::int4 {

using matmul::Plan;

struct Int4Plan {
  int64_t group_terms;
  // ATen keeps this many columns together, term by term. A byte holds two of them: in a whole
  // block, two that lie half a block apart, and in a shorter last block, two neighbours.
  int64_t block_columns;
  // A weight is `(q - 8) * scale + zero`, or with the shift in the zero `q * scale + (zero - 8 * scale)`.
  int64_t shifts_zero, fused;
  Plan product;
};

template <class T>
struct Dequantizing : matmul::Gemm<matmul::InFloats<T, T, uint8_t>> {
  const Int4Plan& how;
  const T* const pairs;

  Dequantizing(const Int4Plan& plan, const Call& call)
      : Dequantizing::Gemm(reinterpret_cast<const int64_t*>(&plan.product), call, false),
        how(plan),
        pairs(static_cast<const T*>(call.operands[3])) {}

  [[gnu::noinline]] void pack(int64_t, int64_t first, int64_t count, float* panels) const {
    using Ints = Bits<Floats>;
    const int64_t terms = this->terms, columns = this->columns, block = how.block_columns;
    const int32_t shift = how.shifts_zero ? 0 : 8;
    for (int64_t column = first; column < first + count; column += lanes) {
      const int64_t place = column % block, half = lesser(block, columns - (column - place)) / 2;
      const bool is_whole = 2 * half == block;
      const uint8_t* bytes = this->right + (column - place) * terms / 2 + (is_whole ? place % half : place / 2);
      const Ints nibbles = is_whole ? splat<lanes>(int32_t(place / half * 4)) : iota<Ints>() % 2 * 4;
      const int64_t at = column - first;
      float* to = panels + at / matmul::panel_width * matmul::panel_width * terms + at % matmul::panel_width;
      for (int64_t group = 0; group < terms / how.group_terms; ++group) {
        const T* const pair = pairs + 2 * (group * columns + column);
        const Floats scale = load_every<2, lanes>(pair, Full<lanes>{});
        Floats zero = load_every<2, lanes>(pair + 1, Full<lanes>{});
        if (how.shifts_zero) zero = fma(scale, splat<lanes>(-8.0f), zero);
        const auto each_term = [&](auto read) SAFE_LAMBDA {
          for (int64_t k = how.group_terms; k; --k, bytes += half, to += matmul::panel_width) {
            const Floats whole = __builtin_convertvector((read() >> nibbles & 15) - shift, Floats);
            write_vector(to, how.fused ? fma(whole, scale, zero) : whole * scale + zero);
          }
        };
        if (is_whole) each_term([&]() SAFE_LAMBDA { return load<lanes>(bytes, Full<lanes>{}); });
        else each_term([&]() SAFE_LAMBDA { return gather<lanes>(bytes, [](int i) SAFE_LAMBDA { return i / 2; }, Full<lanes>{}); });
      }
    }
  }
};

template <class T>
int gemm_int4(const int64_t* plan, const Call* call) {
  const Dequantizing<T> job(*reinterpret_cast<const Int4Plan*>(plan), *call);
  return run_parts<matmul::GemmHand<matmul::InFloats<T, T, uint8_t>, Dequantizing<T>>>(job, *call);
}

}  // namespace safe::tuned::int4
