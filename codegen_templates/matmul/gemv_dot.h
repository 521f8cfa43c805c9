// The product of very few rows with weights whose terms lie side by side, as in decoding a token.
//
// Eager sums such a row in lanes: term k goes to lane k modulo their number. So the weights are
// multiplied as they lie, with no packing. The steps then fold the lanes of several columns at
// once.
#pragma once

#include "matmul/plan.h"

namespace safe::tuned::matmul {

constexpr int most_lanes = 128;

// Runs eight vectors of L lanes: `Side` of them side by side in each of 8 / `Side` columns.
template <bool Fused, int L, int Side, class T>
SAFE_INLINE void add_rounds(const Lanes& plan, const float* left, const T* const* columns,
                            int64_t line, int64_t first_lane, float* lane_sums) {
  constexpr int count = lesser(8 / Side, lanes);
  Vec<float, L> sums[count][Side];
  const auto place = [&](int c, int s)
                         SAFE_LAMBDA { return lane_sums + c * most_lanes + first_lane + s * L; };
#pragma GCC unroll 8
  for (int v = 0; v < count * Side; ++v)
    sums[v / Side][v % Side] = read_vector<Vec<float, L>>(place(v / Side, v % Side));
  const T* from[count];
#pragma GCC unroll 8
  for (int c = 0; c < count; ++c) from[c] = columns[c];
  const int64_t step = plan.count, begin = plan.head + first_lane,
                end = begin + plan.rounds * step;
  for (int64_t k = begin; k != end; k += step) {
    if constexpr (Side > 1) {  // one stream, which the CPU would not fetch fast enough by itself
#pragma GCC unroll 8
      for (int at = 0; at < Side * L; at += 64 / sizeof(T))
        __builtin_prefetch(from[0] + line + k + at, 0, 2);
    }
#pragma GCC unroll 8
    for (int v = 0; v < count * Side; ++v) {
      const int c = v / Side, s = v % Side;
      const auto right = load<L>(from[c] + k + s * L, Full<L>{});
      accumulate<Fused>(sums[c][s], read_vector<Vec<float, L>>(left + k + s * L), right);
    }
  }
#pragma GCC unroll 8
  for (int v = 0; v < count * Side; ++v)
    write_vector(place(v / Side, v % Side), sums[v / Side][v % Side]);
}

template <bool Fused, int L, int Side, class T>
__attribute__((noinline)) void sum_lanes_by(const Lanes& plan, const float* left,
                                            const T* const* columns, int64_t line,
                                            float* lane_sums) {
  for (int c = 0; c < lanes; c += lesser(8 / Side, lanes)) {
    for (int64_t lane = 0; lane < plan.count; lane += Side * L) {
      add_rounds<Fused, L, Side>(plan, left, columns + c, line, lane, lane_sums + c * most_lanes);
    }
  }
}

template <bool Fused, class T>
auto lane_summer(int64_t count) {
  if (count >= 8 * lanes) return sum_lanes_by<Fused, lanes, 8, T>;
  if (count >= lanes) return sum_lanes_by<Fused, lanes, 1, T>;
  return count >= 8 ? sum_lanes_by<Fused, lesser(lanes, 8), 1, T> : sum_lanes_by<Fused, 4, 1, T>;
}

// The first or the second term of each of `lanes` pairs. It needs AVX-512.
template <class T>
SAFE_INLINE Floats of_each_pair(const T* terms, int which) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const auto pairs = read_vector<Words<Floats>>(terms);
    return (Floats)(which ? pairs & 0xffff0000 : pairs << 16);
  } else {
    auto low = load<lanes>(terms, Full<lanes>{});
    const auto places = iota<Words<Floats>>() * 2 + which;
    asm("vpermt2ps %2, %1, %0" : "+v"(low) : "v"(places), "v"(load<lanes>(terms + lanes, Full<lanes>{})));
    return low;
  }
}

// Pair p of the terms goes to lane p modulo `lanes`, its second term first.
template <class T>
[[gnu::noinline]] void sum_pairs(const Lanes& plan, const float* left, const T* const* columns,
                                 float* lane_sums) {
  constexpr int at_once = lesser(8, lanes);
  for (int first = 0; first < lanes; first += at_once, lane_sums += at_once * most_lanes) {
    Floats sums[at_once];
#pragma GCC unroll 8
    for (int c = 0; c < at_once; ++c) sums[c] = read_vector<Floats>(lane_sums + c * most_lanes);
    for (int64_t k = 0; k < plan.rounds * 2 * lanes; k += 2 * lanes) {
      const Floats firsts = of_each_pair(left + k, 0), seconds = of_each_pair(left + k, 1);
#pragma GCC unroll 8
      for (int c = 0; c < at_once; ++c) {
        accumulate<true>(sums[c], seconds, of_each_pair(columns[first + c] + k, 1));
        accumulate<true>(sums[c], firsts, of_each_pair(columns[first + c] + k, 0));
      }
    }
#pragma GCC unroll 8
    for (int c = 0; c < at_once; ++c) write_vector(lane_sums + c * most_lanes, sums[c]);
  }
}

template <class T, class Right, bool InPairs>
class Dots {
 public:
  Dots(const CutProduct<T, T, Right>& job, Member& member)
      : job_(job),
        member_(member),
        pitch_(round_up(job.terms, lanes)),
        room_(lanes * most_lanes + job.rows * pitch_) {}
  bool has_memory() const { return room_.data; }

  [[gnu::noinline]] void run(int64_t index) {
    const CutProduct<T, T, Right>& job = job_;
    const Part part = job.part(index);
    float* const left = room_.data + lanes * most_lanes;
    const int64_t term = job.left_steps.term;
    for (int64_t row = 0; part.matrix != copied_ && row < job.rows; ++row) {
      for (int64_t k = 0; k < job.terms; k += lanes) {
        const T* const from = job.left_at(part.matrix, row) + k * term;
        write_vector(left + row * pitch_ + k, load_spaced(from, term, job.terms - k));
      }
    }
    copied_ = part.matrix;
    // The columns of one turn lie far apart: the CPU fetches many long streams faster than one.
    const int64_t gap = divide_up(part.last_column - part.first_column, lanes);
    for (int64_t column = part.first_column; column < part.first_column + gap; ++column) {
      const int64_t count = divide_up(part.last_column - column, gap);
      const Right* columns[lanes];
      for (int c = 0; c < lanes; ++c)
        columns[c] = job.right_at(part.matrix, column + lesser<int64_t>(c, count - 1) * gap);
      for (int64_t row = 0; row < job.rows; ++row) {
        Floats bias{};
        if (job.bias)
          bias = load_spaced(job.bias_at(part.matrix, row, column), gap * job.bias_steps.column, count);
        const Floats sums = dot(left + row * pitch_, columns, bias);
        member_.doubts.look_at(sums, count);
        store_spaced(job.out_at(part.matrix, row, column), gap * job.out_steps.column, sums, count);
      }
    }
    job.finish(part, member_);
  }

 private:
  static SAFE_INLINE Floats add_term(bool fused, const float* left, const Right* const* columns,
                                     int64_t k, Floats sums) {
    const Floats right =
        from_lanes<Floats>([&](int c) SAFE_LAMBDA { return scalar_at(columns[c] + k); });
    return fused ? multiply_add<true>(splat<lanes>(left[k]), right, sums)
                 : multiply_add<false>(splat<lanes>(left[k]), right, sums);
  }

  Floats dot(const float* left, const Right* const* columns, Floats bias) {
    const Lanes& plan = job_.plan.lanes;
    float* const lane_sums = room_.data;
    const Floats seed = splat<lanes>(job_.plan.order.zero());
    Floats sums = seed;
    for (int64_t k = 0; k < plan.head; ++k)
      sums = add_term(plan.fused, left, columns, k, sums);
    for (int c = 0; c < lanes; ++c) {
      for (int64_t lane = lanes; lane < plan.count; lane += lanes)
        write_vector(lane_sums + c * most_lanes + lane, seed);
      Floats first = seed;
      first[0] = sums[c];  // the terms before the first round go to lane 0
      write_vector(lane_sums + c * most_lanes, first);
    }
    if constexpr (InPairs) {
      sum_pairs(plan, left, columns, lane_sums);
    } else {
      const auto sum_lanes = (plan.fused ? lane_summer<true, Right> : lane_summer<false, Right>)(plan.count);
      sum_lanes(plan, left, columns, job_.right_steps.line, lane_sums);
    }
    // Turned in place, square by square, so that a vector holds one lane of every column.
    for (int64_t lane = 0; lane < plan.count; lane += lanes) {
      Floats block[lanes];
#pragma GCC unroll 16
      for (int c = 0; c < lanes; ++c)
        block[c] = read_vector<Floats>(lane_sums + c * most_lanes + lane);
      transpose(block);
#pragma GCC unroll 16
      for (int c = 0; c < lanes; ++c) write_vector(lane_sums + c * most_lanes + lane, block[c]);
    }
    Floats stack[deepest_stack + 1], *top = stack;
    for (const Step& step : job_.plan.order) {
      if (step.starts) *top++ = sums, sums = seed;
      if (step.lane >= 0) {
        sums = read_vector<Floats>(lane_sums + step.lane % lanes * most_lanes +
                                   step.lane / lanes * lanes);
      }
      for (int64_t i = 0; i < step.count; ++i)
        sums = add_term(step.fused, left, columns, step.first + i * step.stride, sums);
      for (int64_t i = 0; i < step.merges; ++i) sums += *--top;
      if (step.adds_bias) sums += bias;
    }
    return sums;
  }

  const CutProduct<T, T, Right>& job_;
  Member& member_;
  const int64_t pitch_;
  Workspace room_;
  int64_t copied_ = -1;  // the matrix whose rows are in the workspace
};

template <class T, bool Turned = false, class Right = T, bool InPairs = false>
int gemv_dot(const int64_t* plan, const Call* call) {
  CutProduct<T, T, Right> job(plan, *call, Turned);
  job.cut(1, job.long_parts());
  return run_parts<Dots<T, Right, InPairs>>(job, *call);
}

template <class T>
int gemv_dot_transposed(const int64_t* plan, const Call* call) {
  return gemv_dot<T, true>(plan, call);
}

}  // namespace safe::tuned::matmul
