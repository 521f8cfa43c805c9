// The mean and the sum of squared deviations as `var` and `std` find them: Welford's update in
// double, one element after another. Each step waits for the one before, so many results go abreast.
#pragma once

#include "reduce/columns.h"

namespace safe {

// Divides by a whole number below 2^40, with the bits of a division. Such a quotient lies further
// than 2^-95 of its size from any tie, and the sum of two products is much closer to it than that.
// Nothing may underflow, as nothing does among the means of floats.
class ByCount {
 public:
  // The head is a little short, so that an infinity gives two products of one sign.
  SAFE_INLINE explicit ByCount(double count)
      : head_((1 - 0x1p-51) / count), tail_(fma(-head_, count, 1.0) * head_) {}

  template <class V>
  SAFE_INLINE V operator()(V x) const { return fma(x, splat<lanes_of<V>>(head_), x * tail_); }

 private:
  const double head_, tail_;
};

template <class T, bool Fused>
struct Welford {
  static constexpr int lanes = lanes_for<double>;
  using V = Vec<double, lanes>;

  SAFE_INLINE static V widened(Vec<T, lanes> x) {
#ifdef SAFE_AVX2
    if constexpr (std::is_same_v<T, float> && is_register<V> && lanes >= 4) {
      V wide;  // GCC 12 converts each half by itself
      asm("vcvtps2pd %1, %0" : "=v"(wide) : "v"(x));
      return wide;
    }
#endif
    return __builtin_convertvector(x, V);
  }

  SAFE_INLINE static void update(V& mean, V& squares, Vec<T, lanes> next, double count) {
    const V value = widened(next), delta = value - mean;
    if constexpr (std::is_same_v<T, float> && register_bytes > 16) mean += ByCount(count)(delta);
    else mean += delta / count;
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
    int64_t i = 0;
    for (; is_full<Rows> && lanes > 2 && i + lanes <= length; i += lanes) {
      Vec<T, lanes> turned[Vectors][lanes];
#pragma GCC unroll 1
      for (int v = 0; v < Vectors; ++v) {
        Vec<T, lanes> square[lanes];
#pragma GCC unroll 8
        for (int k = 0; k < lanes; ++k) square[k] = read_vector<Vec<T, lanes>>(x + (v * lanes + k) * length + i);
        transpose(square);
#pragma GCC unroll 8
        for (int k = 0; k < lanes; ++k) turned[v][k] = square[k];
      }
#pragma GCC unroll 1
      for (int k = 0; k < lanes; ++k) {
#pragma GCC unroll 8
        for (int v = 0; v < Vectors; ++v) update(mean[v], squares[v], turned[v][k], i + k + 1);
      }
    }
    for (; i < length; ++i) {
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
