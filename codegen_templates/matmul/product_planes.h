// A depthwise convolution: each result reads one channel, so nothing is worth packing.
#pragma once

#include "matmul/product_plan.h"

namespace safe::products {

template <class T>
class Planes {
 public:
  explicit Planes(const Plan& plan) : plan_(plan) {}

  bool run(const Part<T>& part) {
    Bits<Floats> has_nan{};
    for (int64_t row = part.first_row; row < part.last_row; ++row) {
      int64_t column = part.first_column;
      for (; column + abreast * lanes <= part.last_column; column += abreast * lanes) {
        has_nan |= run_vectors<abreast>(part, row, column);
      }
      for (; column < part.last_column; column += lanes)
        has_nan |= run_vectors<1>(part, row, column);
    }
    return !(plan_.has_padding &&
             fold_halves(has_nan, [](auto a, auto b) SAFE_LAMBDA { return a | b; }));
  }

 private:
  static constexpr int abreast = 4;

  // The order is one chain, so no sum is ever pushed, and a merge can only add a last +0.
  template <int Count>
  SAFE_INLINE Bits<Floats> run_vectors(const Part<T>& part, int64_t row, int64_t column) const {
    const Plan& plan = plan_;
    const T* const weights = part.left + row * plan.left.line;
    Floats sums[Count];
    const auto each = [&](auto visit) SAFE_LAMBDA {
#pragma GCC unroll 4
      for (int j = 0; j < Count; ++j) visit(sums[j], column + j * lanes);
    };
    each([&](Floats& sum, int64_t) SAFE_LAMBDA { sum = splat<lanes>(plan.begin()->seed()); });
    for (const Step& step : plan) {
      for (int64_t tap = step.first; tap < step.first + step.count; ++tap) {
        const Floats weight = broadcast<lanes>(weights + tap);
        each([&](Floats& sum, int64_t at) SAFE_LAMBDA {
          accumulate<true>(sum, weight, load_window(plan, part.right, at, tap));
        });
      }
      if (step.merges) each([](Floats& sum, int64_t) SAFE_LAMBDA { sum += Floats{}; });
      if (!step.adds_bias) continue;
      const Floats bias = broadcast<lanes>(part.bias + row * plan.bias.row);
      each([&](Floats& sum, int64_t) SAFE_LAMBDA { sum += bias; });
    }
    Bits<Floats> has_nan{};
    each([&](Floats& sum, int64_t at) SAFE_LAMBDA {
      has_nan |= sum != sum;
      T* const out = part.out + row * plan.out.row + at * plan.out.column;
      store_spaced(out, plan.out.column, sum, part.last_column - at);
    });
    return has_nan;
  }

  const Plan& plan_;
};

}  // namespace safe::products
