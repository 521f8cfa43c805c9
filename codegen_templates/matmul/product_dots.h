// The product of very few rows with weights whose terms lie side by side, as in decoding a token.
//
// Eager sums such a row in lanes: term k goes to lane k modulo their number. So the weights are
// multiplied as they lie, with no packing. The steps then fold the lanes of several columns at
// once.
#pragma once

#include "matmul/product_plan.h"

namespace safe::products {

constexpr int most_lanes = 128;

// Runs eight vectors of L lanes: `Side` of them side by side in each of 8 / `Side` columns.
template <bool Fused, int L, int Side, class T>
SAFE_INLINE void add_rounds(const Plan& plan, const float* left, const T* const* columns,
                            int64_t first_lane, float* lane_sums) {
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
  const int64_t step = plan.lane_count, begin = plan.head + first_lane,
                end = begin + plan.rounds * step;
  for (int64_t k = begin; k != end; k += step) {
    if constexpr (Side > 1) {  // one stream, which the CPU would not fetch fast enough by itself
#pragma GCC unroll 8
      for (int at = 0; at < Side * L; at += 64 / sizeof(T))
        __builtin_prefetch(from[0] + plan.right.line + k + at, 0, 2);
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
__attribute__((noinline)) void sum_lanes_by(const Plan& plan, const float* left,
                                            const T* const* columns, float* lane_sums) {
  for (int c = 0; c < lanes; c += lesser(8 / Side, lanes)) {
    for (int64_t lane = 0; lane < plan.lane_count; lane += Side * L) {
      add_rounds<Fused, L, Side>(plan, left, columns + c, lane, lane_sums + c * most_lanes);
    }
  }
}

template <bool Fused, class T>
SAFE_INLINE auto lane_summer(int64_t count) {
  if (count >= 8 * lanes) return sum_lanes_by<Fused, lanes, 8, T>;
  if (count >= lanes) return sum_lanes_by<Fused, lanes, 1, T>;
  return count >= 8 ? sum_lanes_by<Fused, lesser(lanes, 8), 1, T> : sum_lanes_by<Fused, 4, 1, T>;
}

template <class T>
class Dots {
 public:
  explicit Dots(const Plan& plan)
      : plan_(plan),
        pitch_(divide_up(plan.terms, lanes) * lanes),
        floats_(lanes * most_lanes + plan.rows * pitch_) {}

  bool run(const Part<T>& part) {
    if (!floats_) return false;
    const Plan& plan = plan_;
    float* const left = floats_.data + lanes * most_lanes;
    for (int64_t row = part.first_row; row < part.last_row; ++row) {
      for (int64_t k = 0; k < plan.terms; k += lanes) {
        const T* const from = part.left + row * plan.left.line + k * plan.left.term;
        write_vector(left + row * pitch_ + k, load_spaced(from, plan.left.term, plan.terms - k));
      }
    }
    // The columns of one turn lie far apart: the CPU fetches many long streams faster than one.
    const int64_t gap = divide_up(part.last_column - part.first_column, lanes);
    for (int64_t column = part.first_column; column < part.first_column + gap; ++column) {
      const int64_t count = divide_up(part.last_column - column, gap);
      const T* columns[lanes];
      for (int c = 0; c < lanes; ++c) {
        columns[c] = part.right + (column + lesser<int64_t>(c, count - 1) * gap) * plan.right.line;
      }
      for (int64_t row = part.first_row; row < part.last_row; ++row) {
        Floats bias{};
        if (part.bias) {
          bias = load_spaced(part.bias + row * plan.bias.row + column * plan.bias.column,
                             gap * plan.bias.column, count);
        }
        const Floats sums = dot(left + row * pitch_, columns, bias);
        store_spaced(part.out + row * plan.out.row + column * plan.out.column,
                     gap * plan.out.column, sums, count);
      }
    }
    return true;
  }

 private:
  static SAFE_INLINE Floats add_term(bool fused, const float* left, const T* const* columns,
                                     int64_t k, Floats sums) {
    const Floats right =
        from_lanes<Floats>([&](int c) SAFE_LAMBDA { return scalar_at(columns[c] + k); });
    return fused ? multiply_add<true>(splat<lanes>(left[k]), right, sums)
                 : multiply_add<false>(splat<lanes>(left[k]), right, sums);
  }

  Floats dot(const float* left, const T* const* columns, Floats bias) {
    const Plan& plan = plan_;
    float* const lane_sums = floats_.data;
    const Floats seed = splat<lanes>(Step{plan.lanes_start}.seed());
    Floats sums = seed;
    for (int64_t k = 0; k < plan.head; ++k)
      sums = add_term(plan.lanes_fused, left, columns, k, sums);
    for (int c = 0; c < lanes; ++c) {
      for (int64_t lane = lanes; lane < plan.lane_count; lane += lanes)
        write_vector(lane_sums + c * most_lanes + lane, seed);
      Floats first = seed;
      first[0] = sums[c];  // the terms before the first round go to lane 0
      write_vector(lane_sums + c * most_lanes, first);
    }
    (plan.lanes_fused ? lane_summer<true, T>(plan.lane_count)
                      : lane_summer<false, T>(plan.lane_count))(plan, left, columns, lane_sums);
    // Turned in place, square by square, so that a vector holds one lane of every column.
    for (int64_t lane = 0; lane < plan.lane_count; lane += lanes) {
      Floats block[lanes];
#pragma GCC unroll 16
      for (int c = 0; c < lanes; ++c)
        block[c] = read_vector<Floats>(lane_sums + c * most_lanes + lane);
      transpose(block);
#pragma GCC unroll 16
      for (int c = 0; c < lanes; ++c) write_vector(lane_sums + c * most_lanes + lane, block[c]);
    }
    Floats stack[deepest_stack + 1], *top = stack;
    for (const Step& step : plan) {
      if (step.start) *top++ = sums, sums = splat<lanes>(step.seed());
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

  const Plan& plan_;
  const int64_t pitch_;
  Scratch<float, 0> floats_;
};

}  // namespace safe::products
