// The mean and the sum of squared deviations as `var` and `std` find them: Welford's update in
// double, one element after another. Each step waits for a division, so many results go abreast.
#pragma once

#include "reduce/columns.h"

namespace safe {

template <class T, bool Fused>
struct Welford {
  static constexpr int lanes = lanes_for<double>;
  using V = Vec<double, lanes>;

  SAFE_INLINE static void update(V& mean, V& squares, Vec<T, lanes> next, double count) {
    const V value = __builtin_convertvector(next, V), delta = value - mean;
    mean += delta / count;
    squares = multiply_add<Fused>(delta, value - mean, squares);
  }

  static void of_rows(double* means, double* squares, const T* x, int64_t rows, int64_t length) {
    constexpr int vectors = 16 / lanes;
    int64_t row = 0;
    for (; row + vectors * lanes <= rows; row += vectors * lanes) {
      abreast<vectors>(means + row, squares + row, x + row * length, Full<16>{}, length);
    }
    for (; row < rows; row += lanes) {
      abreast<1>(means + row, squares + row, x + row * length, rows - row, length);
    }
  }

 private:
  template <int Vectors, class Rows>
  SAFE_INLINE static void abreast(double* means, double* all_squares, const T* x, Rows rows,
                                  int64_t length) {
    V mean[Vectors] = {}, squares[Vectors] = {};
    for (int64_t i = 0; i < length; ++i) {
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) {
        const auto next = [&](int lane) SAFE_LAMBDA {
          return x[lesser<int64_t>(v * lanes + lane, rows - 1) * length + i];
        };
        update(mean[v], squares[v], from_lanes<Vec<T, lanes>>(next), i + 1);
      }
    }
    __builtin_memcpy(means, mean, sizeof mean);  // scratch is padded
    __builtin_memcpy(all_squares, squares, sizeof squares);
  }
};

template <class T, bool Fused>
class ColumnWelford {
  using Step = Welford<T, Fused>;
  static constexpr int lanes = Step::lanes;

 public:
  static int64_t limit(const ColumnShape& shape, int64_t) { return shape.columns; }

  ColumnWelford(const ColumnShape&, int64_t, int64_t columns) : columns_(columns) {
    for (int64_t at = 0; at * lanes < columns; ++at) means_[at] = squares_[at] = typename Step::V{};
  }

  void add(const T* x, int64_t rows) {
    for (; rows > 0; --rows, x += columns_) {
      const double seen = ++seen_;
      across<double>(columns_, [&](int64_t i, auto count) SAFE_LAMBDA {
        const int64_t at = uint64_t(i) / lanes;
        Step::update(means_[at], squares_[at], load<lanes>(x + i, count), seen);
      });
    }
  }

  bool finish(double* means, double* squares) {
    __builtin_memcpy(means, means_, columns_ * sizeof(double));
    __builtin_memcpy(squares, squares_, columns_ * sizeof(double));
    return true;
  }

 private:
  const int64_t columns_;
  int64_t seen_ = 0;
  typename Step::V means_[strip_columns / lanes], squares_[strip_columns / lanes];
};

}  // namespace safe
