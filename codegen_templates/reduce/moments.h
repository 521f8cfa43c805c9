// The mean and variance of a row as `layer_norm` finds them: Welford's update on vectors, in
// chunks of 16 that are merged pairwise, then the scalar tail, then the lanes in order.
#pragma once

#include "reduce/sums.h"

namespace safe {

template <class Stored, int Bytes, bool Fused, bool LooseChains>
class RowMoments {
  using T = Held<Stored>;
  static constexpr int lanes = Bytes / sizeof(T), width = Bytes / sizeof(Stored);
  static constexpr int halves = width / lanes, chunk = 16;
  using V = Vec<T, lanes>;

  struct Partial {
    int64_t count;
    V mean, squares;
  };

 public:
  SAFE_INLINE static void of_rows(T* means, T* variances, const T* x, int64_t rows, int64_t length) {
    for (int64_t row = 0; row < rows; ++row) {
      of_row(means[row], variances[row], x + row * length, length);
    }
  }

 private:
  SAFE_INLINE static void merge(Partial& into, const Partial& other) {
    const int64_t count = into.count + other.count;
    const V delta = other.mean - into.mean;
    const V step = (count == 0 ? T(0) : T(other.count) / T(count)) * delta;
    into.squares = multiply_add<Fused>(delta * T(into.count), step, into.squares + other.squares);
    into.mean += step;
    into.count = count;
  }

  SAFE_INLINE static void add_chunk(Partial& into, const T* x, int64_t vectors) {
    static constexpr T weights[chunk] = {
        T(1) / 1, T(1) / 2,  T(1) / 3,  T(1) / 4,  T(1) / 5,  T(1) / 6,  T(1) / 7,  T(1) / 8,
        T(1) / 9, T(1) / 10, T(1) / 11, T(1) / 12, T(1) / 13, T(1) / 14, T(1) / 15, T(1) / 16};
    for (int half = 0; half < halves; ++half) {
      Partial part{vectors, {}, {}};
#pragma GCC unroll 4
      for (int64_t i = 0; i < vectors; ++i) {
        const V value = read_vector<V>(x + i * width + half * lanes);
        const V delta = value - part.mean;
        part.mean = multiply_add<Fused>(splat<lanes>(weights[i]), delta, part.mean);
        part.squares = multiply_add<Fused>(delta, value - part.mean, part.squares);
      }
      merge(into, part);
    }
  }

  SAFE_INLINE static Partial of_vectors(const T* x, int64_t vectors) {
    const int64_t chunks = divide_up(vectors, chunk);
    const int depth = ceil_log2(chunks);
    Partial stack[64];
    for (int level = 0; level < depth; ++level) stack[level] = Partial{};
    for (int64_t i = 0; i < chunks; ++i) {
      add_chunk(stack[0], x + i * chunk * width, lesser<int64_t>(chunk, vectors - i * chunk));
      for (int level = 1; level < depth && (i + 1) % (int64_t{1} << level) == 0; ++level) {
        merge(stack[level], stack[level - 1]);
        stack[level - 1] = Partial{};
      }
    }
    for (int level = 1; level < depth; ++level) merge(stack[0], stack[level]);
    return stack[0];
  }

  SAFE_INLINE static void of_row(T& row_mean, T& variance, const T* x, int64_t length) {
    const int64_t vectors = length / width, per_lane = vectors * halves;
    const Partial body = of_vectors(x, vectors);
    int64_t count = 0;
    T mean = 0, squares = 0;
    for (int64_t i = vectors * width; i < length; ++i) {
      const T delta = x[i] - mean;
      mean += delta / T(++count);
      squares = multiply_add<Fused && !LooseChains>(delta, x[i] - mean, squares);
    }
#pragma GCC unroll 16
    for (int lane = 0; lane < lanes; ++lane, count += per_lane) {
      const T share = count + per_lane == 0 ? T(0) : T(per_lane) / T(count + per_lane);
      const T delta = body.mean[lane] - mean;
      mean = multiply_add<Fused>(share, delta, mean);
      squares += multiply_add<Fused>(delta * delta * share, T(count), body.squares[lane]);
    }
    row_mean = mean;
    variance = squares / T(length);
  }
};

}  // namespace safe
