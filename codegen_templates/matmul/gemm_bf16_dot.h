// A GEMM that adds two bfloat16 products at once, with the instruction that eager uses.
//
// It takes two terms from each 32-bit lane, adds the product of the upper halves first, and rounds
// as two FMAs do. It takes every denormal for zero and raises no flag, so it runs only where tuning
// has seen eager do the same. The steps of its plan count in pairs.
#pragma once

#include "matmul/gemm_skinny.h"

namespace safe::tuned::matmul {

template <class Left>
struct InPairs {
  using T = Left;
  using Out = BFloat16;
  using Right = BFloat16;
  static constexpr int terms_in_word = 2;
  static constexpr bool may_be_unfused = false, has_doubts = true, swaps_words = false;
  using Multiplier = InPairs;

  static SAFE_INLINE void add(Floats& sum, const float* left, Floats right) {
    const auto in_each_lane = splat<lanes>(read_vector<uint32_t>(left));
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(in_each_lane), "v"(right));
  }
  template <class... Any>
  static void finish(Any&...) {}
  static bool reads_in_place(const Operand& left) {
    return sizeof(T) == 2 && left.term == 1 && left.line % 2 == 0;
  }

  static void stage_left(const T* from, Operand steps, int64_t count, int64_t until_end,
                         int64_t terms, float* staged) {
    stage(from, steps, count, until_end, terms, staged);
    for (; count; --count, staged += staged_pitch(terms)) {
      for (int64_t k = 0; k < terms; k += lanes)
        store(reinterpret_cast<Out*>(staged) + k, read_vector<Floats>(staged + k), Full<lanes>{});
    }
  }

  static void pack_right(const Right* from, Operand steps, int64_t columns, int64_t terms, float* to) {
    if (steps.term == 1 && steps.line % 2 == 0)  // then a pair is moved as one float is
      return pack(reinterpret_cast<const float*>(from), {0, steps.line / 2, 1}, columns, terms / 2, to);
    for (int64_t k = 0; k < terms / 2; ++k, from += 2 * steps.term) {
      for (int64_t j = 0; j < columns; j += lanes) {
        const auto bits = [&](const Right* term) SAFE_LAMBDA {
          return (Words<Floats>)load_spaced(term + j * steps.line, steps.line, columns - j);
        };
        write_vector(to + j / panel_width * lanes * terms + k * panel_width + j % panel_width,
                     bits(from) >> 16 | bits(from + steps.term));
      }
    }
  }
};

template <class T>
int gemm_bf16_dot(const int64_t* plan, const Call* call) {
  return run_gemm<InPairs<T>>(plan, call, false);
}

template <class T>
int gemm_bf16_dot_transposed(const int64_t* plan, const Call* call) {
  return run_gemm<InPairs<T>>(plan, call, true);
}

template <class T>
int gemm_bf16_dot_skinny(const int64_t* plan, const Call* call) {
  return run_skinny<InPairs<T>>(plan, call);
}

template <class T>
int64_t pack_pairs(const int64_t* plan, const Call* call, void* to) {
  return pack_weights<InPairs<T>>(plan, call, to);
}

}  // namespace safe::tuned::matmul
