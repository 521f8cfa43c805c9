// Products of int8 by int8. Their sums are exact in 32 bits, so any order gives eager's answer.
//
// The sums travel through the tiles of floats as bits, on which only `add` does arithmetic. A plan
// therefore has one step, which counts in words and starts from +0.
#pragma once

#include "matmul/gemm.h"

namespace safe::tuned::int8 {

using Ints = Bits<Floats>;

// Each word holds as many terms as there is room for `Narrow` numbers.
template <class Narrow>
struct InIntegers {
  using T = WholeFloat;
  using Right = T;
  using Out = float;
  static constexpr int terms_in_word = 4 / sizeof(Narrow);
  static constexpr bool may_be_unfused = false, has_doubts = false;
  using Multiplier = InIntegers;
  // VNNI wants one factor without a sign, so 128 is added to every term of the panels.
  static constexpr bool is_vnni = terms_in_word == 4;
  static constexpr int32_t offsets = is_vnni ? 0x80808080 : 0;

  static SAFE_INLINE void multiply(Ints& sum, Ints left, Ints right) {
    if constexpr (is_vnni) {
      asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(right), "v"(left));
    } else {
      Ints pairs;
      asm("vpmaddwd %2, %1, %0" : "=v"(pairs) : "v"(right), "v"(left));
      asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(pairs));
    }
  }

  static SAFE_INLINE void add(Floats& sum, const float* left, Floats right) {
    Ints whole = (Ints)sum;
    multiply(whole, splat<lanes>(read_vector<int32_t>(left)), (Ints)right);
    sum = (Floats)whole;
  }

  // Takes out what the offsets have added.
  template <int R, int W>
  static SAFE_INLINE void finish(const float* (&rows)[R], int64_t words, Floats (&sums)[R][W]) {
#pragma GCC unroll 8
    for (int i = 0; is_vnni && i < R; ++i) {
      Ints excess{};
      for (int64_t k = 0; k < words; k += lanes)
        multiply(excess, (Ints)load_up_to<lanes>(rows[i] + k, words - k), splat<lanes>(offsets));
      const int32_t total = fold_halves(excess, [](auto a, auto b) SAFE_LAMBDA { return a + b; });
#pragma GCC unroll 4
      for (int j = 0; j < W; ++j) sums[i][j] = (Floats)((Ints)sums[i][j] - total);
    }
  }

  static bool reads_in_place(const matmul::Operand& left) {
    return is_vnni && left.term == 1 && left.line % 4 == 0;
  }

  static void stage_left(const T* from, matmul::Operand steps, int64_t count, int64_t until_end,
                         int64_t terms, float* staged) {
    matmul::stage(from, steps, count, until_end, terms, staged);
    for (; count; --count, staged += matmul::staged_pitch(terms)) {
      for (int64_t k = 0; k < terms; k += lanes)
        store(reinterpret_cast<Narrow*>(staged) + k, whole(read_vector<Floats>(staged + k)), Full<lanes>{});
    }
  }

  static void pack_right(const T* from, matmul::Operand steps, int64_t columns, int64_t terms, float* to) {
    constexpr int width = matmul::panel_width, bits = 32 / terms_in_word;
    const int64_t words = terms / terms_in_word;
    if (reads_in_place(steps)) {  // then a word is moved as one float is
      matmul::pack(reinterpret_cast<const float*>(from), {0, steps.line / 4, 1}, columns, words, to);
      for (float* const end = to + round_up(columns, width) * words; to != end; to += lanes)
        write_vector(to, read_vector<Ints>(to) ^ offsets);
      return;
    }
    for (int64_t k = 0; k < words; ++k, from += terms_in_word * steps.term) {
      for (int64_t j = 0; j < columns; j += lanes) {
        Ints word{};
#pragma GCC unroll 4
        for (int n = 0; n < terms_in_word; ++n) {
          const Floats term = load_spaced(from + n * steps.term + j * steps.line, steps.line, columns - j);
          word |= (whole(term) & (1 << bits) - 1) << n * bits;
        }
        write_vector(to + j / width * width * words + k * width + j % width, word ^ offsets);
      }
    }
  }

 private:
  static SAFE_INLINE Ints whole(Floats x) { return __builtin_convertvector(x, Ints); }
};

template <class T>
int gemm_vnni(const int64_t* plan, const Call* call) {
  return matmul::run_gemm<InIntegers<int8_t>>(plan, call, false);
}

template <class T>
int gemm_vnni_transposed(const int64_t* plan, const Call* call) {
  return matmul::run_gemm<InIntegers<int8_t>>(plan, call, true);
}

template <class T>
int gemm_int16(const int64_t* plan, const Call* call) {
  return matmul::run_gemm<InIntegers<int16_t>>(plan, call, false);
}

template <class T>
int gemm_int16_transposed(const int64_t* plan, const Call* call) {
  return matmul::run_gemm<InIntegers<int16_t>>(plan, call, true);
}

}  // namespace safe::tuned::int8
