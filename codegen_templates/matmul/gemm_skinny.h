// The product of a few rows with weights whose terms lie side by side, as in decoding a batch.
//
// Packing such weights would take longer than multiplying them, and leave the memory idle by turns.
// Here each square of them is transposed in registers and used at once.
#pragma once

#include "matmul/gemm.h"

namespace safe::tuned::matmul {

template <class How>
class Skinny {
  using Job = CutProduct<typename How::T, typename How::Out, typename How::Right>;
  // What one lane of a square is loaded from.
  using Word = std::conditional_t<How::terms_in_word == 1, typename How::Right, float>;
  static constexpr int most_sums = lanes == 16 ? 12 : 6, order_lanes = 4, rows_in_lanes = 3;
  using RowSums = Floats[12];

 public:
  Skinny(const Job& job, Member& member)
      : job_(job), member_(member), pitch_(staged_pitch(job.terms)), room_((job.rows + most_sums) * pitch_) {}
  bool has_memory() const { return room_.data; }

  [[gnu::noinline]] void run(int64_t index) {
    const Job& job = job_;
    const Part part = job.part(index);
    // A row past the end is zero, and its sums are never stored.
    for (int64_t row = 0; part.matrix != staged_ && row < job.rows + most_sums; ++row) {
      if (row < job.rows) How::stage_left(job.left_at(part.matrix, row), job.left_steps, 1, 0, job.terms, room_.data + row * pitch_);
      else __builtin_memset(room_.data + row * pitch_, 0, pitch_ * sizeof(float));
    }
    staged_ = part.matrix;
    const int64_t at_once = job.plan.lanes.count > 1 ? rows_in_lanes : most_sums;
    // The columns of one turn lie far apart: the CPU fetches many long streams faster than one.
    const int64_t gap = divide_up(part.last_column - part.first_column, lanes) | 1;
    for (int64_t column = part.first_column; column < lesser(part.first_column + gap, part.last_column); ++column) {
      const int64_t count = divide_up(part.last_column - column, gap);
      for (int c = 0; c < lanes; ++c)
        columns_[c] = reinterpret_cast<const Word*>(job.right_at(part.matrix, column + lesser<int64_t>(c, count - 1) * gap));
      for (int64_t row = 0; row < job.rows; row += at_once)
        run_rows(part.matrix, row, lesser(at_once, job.rows - row), column, gap, count);
    }
    job.finish(part, member_);
  }

 private:
  // Term k goes to the sum k modulo L of its row. `count` is a multiple of L.
  template <int R, int L, bool Fused>
  [[gnu::noinline]] void add_terms(const float* left, int64_t first, int64_t count, Floats* given) const {
    constexpr int W = L;
    Floats sums[R][W], square[lanes];
    SAFE_EACH_SUM sums[i][j] = given[i * W + j];
    const int64_t pitch = pitch_, end = first + count;
    const auto add = [&](int64_t k, int lane, Floats terms) SAFE_LAMBDA {
#pragma GCC unroll 12
      for (int i = 0; i < R; ++i) {
        if constexpr (Fused) How::add(sums[i][lane], left + i * pitch + k, terms);
        else sums[i][lane] += splat<lanes>(left[i * pitch + k]) * terms;
      }
    };
    int64_t k = first;
    for (; k + lanes <= end; k += lanes) {
#pragma GCC unroll 16
      for (int c = 0; c < lanes; ++c) {
        __builtin_prefetch(reinterpret_cast<const char*>(columns_[c] + k) + lookahead);
        square[c] = load<lanes>(columns_[c] + k, Full<lanes>{});
      }
      transpose(square);
#pragma GCC unroll 16
      for (int n = 0; n < lanes; ++n) add(k + n, n % L, square[n ^ How::swaps_words]);
    }
    for (; k < end; k += L) {
#pragma GCC unroll 4
      for (int n = 0; n < L; ++n) add(k + n, n, across(k + n));
    }
    SAFE_EACH_SUM given[i * W + j] = sums[i][j];
  }

  // One term of each column.
  SAFE_INLINE Floats across(int64_t k) const {
    Word terms[lanes];
#pragma GCC unroll 1
    for (int c = 0; c < lanes; ++c) __builtin_memcpy(terms + c, columns_[c] + (k ^ How::swaps_words), sizeof(Word));
    return load<lanes>(terms, Full<lanes>{});
  }

  void add_chain(const float* left, int64_t rows, int64_t first, int64_t count, bool fused, Floats* sums) const {
    constexpr int third = most_sums / 3;
    if (!fused) {
      for (int64_t k = first; k < first + count; ++k) {
        const Floats terms = across(k);
        for (int64_t i = 0; i < rows; ++i) sums[i] += splat<lanes>(left[i * pitch_ + k]) * terms;
      }
    } else if (rows <= third) {
      add_terms<third, 1, true>(left, first, count, sums);
    } else if (rows <= 2 * third) {
      add_terms<2 * third, 1, true>(left, first, count, sums);
    } else {
      add_terms<most_sums, 1, true>(left, first, count, sums);
    }
  }

  void run_rows(int64_t matrix, int64_t row, int64_t rows, int64_t column, int64_t gap, int64_t count) {
    const Job& job = job_;
    const Lanes& plan = job.plan.lanes;
    const float* const left = room_.data + row * pitch_;
    const Floats zero = splat<lanes>(job.plan.order.zero());
    RowSums lane_sums, stack[deepest_stack + 1], *top = stack - 1;
    if (plan.count > 1) {
      for (Floats& sum : lane_sums) sum = stack[0][&sum - lane_sums] = zero;
      add_chain(left, rows, 0, plan.head, false, stack[0]);
      for (int64_t i = 0; i < rows; ++i) lane_sums[i * order_lanes] = stack[0][i];
      if (rows == 1) add_terms<1, order_lanes, false>(left, plan.head, plan.rounds * order_lanes, lane_sums);
      else add_terms<rows_in_lanes, order_lanes, false>(left, plan.head, plan.rounds * order_lanes, lane_sums);
    }
    for (const Step& step : job.plan.order) {
      top += step.starts;
      for (int i = 0; step.starts && i < most_sums; ++i) (*top)[i] = zero;
      for (int64_t i = 0; plan.count > 1 && step.lane >= 0 && i < rows; ++i) (*top)[i] = lane_sums[i * order_lanes + step.lane];
      if (step.count) add_chain(left, rows, step.first, step.count, step.fused, *top);
      for (int64_t merges = step.merges; merges; --merges, --top) {
        for (int64_t i = 0; i < rows; ++i) top[-1][i] += (*top)[i];
      }
      for (int64_t i = 0; step.adds_bias && i < rows; ++i)
        (*top)[i] += load_spaced(job.bias_at(matrix, row + i, column), gap * job.bias_steps.column, count);
    }
    for (int64_t i = 0; i < rows; ++i) {
      member_.doubts.look_at((*top)[i], count);
      store_spaced(job.out_at(matrix, row + i, column), gap * job.out_steps.column, (*top)[i], count);
    }
  }

  static constexpr int lookahead = 512;  // in bytes

  const Job& job_;
  Member& member_;
  const int64_t pitch_;
  Workspace room_;
  const Word* columns_[lanes];
  int64_t staged_ = -1;  // the matrix whose rows are in the workspace
};

template <class How>
int run_skinny(const int64_t* plan, const Call* call) {
  CutProduct<typename How::T, typename How::Out, typename How::Right> job(plan, *call, false);
  job.cut(1, job.long_parts());
  return run_parts<Skinny<How>>(job, *call);
}

template <class T>
int gemm_skinny(const int64_t* plan, const Call* call) {
  return run_skinny<InFloats<T>>(plan, call);
}

}  // namespace safe::tuned::matmul
