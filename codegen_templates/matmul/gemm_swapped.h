// Products for an order that adds the second term of each pair first, with plain FMAs.
//
// oneDNN keeps the order of the instruction in gemm_bf16_dot.h on CPUs that lack it. Here the terms
// change places as the operands are copied, so the tiles add one plain chain at float32's speed.
#pragma once

#include "matmul/gemm_skinny.h"
#include "matmul/gemv_dot.h"

namespace safe::tuned::matmul {

template <class Left, class Result = Left, class Packed = Left>
struct InSwappedFloats : InFloats<Left, Result, Packed> {
  static constexpr bool swaps_words = true;

  static bool reads_in_place(const Operand&) { return false; }

  static void stage_left(const Left* from, Operand steps, int64_t count, int64_t until_end,
                         int64_t terms, float* staged) {
    stage(from, steps, count, until_end, terms, staged);
    for (; count; --count, staged += staged_pitch(terms)) {
      for (int64_t k = 0; k < terms; k += lanes) {
        const auto in_order = read_vector<Floats>(staged + k);
        write_vector(staged + k, from_lanes<Floats>([&](int i) SAFE_LAMBDA { return in_order[i ^ 1]; }));
      }
    }
  }

  static void pack_right(const Packed* from, Operand steps, int64_t columns, int64_t terms, float* to) {
    pack<Packed, panel_width, true>(from, steps, columns, terms, to);
  }
};

template <class T>
int gemm_swapped(const int64_t* plan, const Call* call) {
  return run_gemm<InSwappedFloats<T>>(plan, call, false);
}

template <class T>
int gemm_swapped_transposed(const int64_t* plan, const Call* call) {
  return run_gemm<InSwappedFloats<T>>(plan, call, true);
}

template <class T>
int gemm_swapped_skinny(const int64_t* plan, const Call* call) {
  return run_skinny<InSwappedFloats<T>>(plan, call);
}

// oneDNN sums a row in lanes if a thread gets no other whole row with it, or only a part of it.
template <class T>
int gemv_swapped(const int64_t* plan, const Call* call) {
  return gemv_dot<T, false, T, true>(plan, call);
}

}  // namespace safe::tuned::matmul
