// The mean and variance of a row as `layer_norm` finds them: Welford's update on vectors, in
// chunks of 16 that are merged pairwise, then the scalar tail, then the lanes in order.
#pragma once

#include "reduce/sums.h"

namespace safe {

// Each step waits for the one before, so rows go abreast, or else the chunks of one row do.
template <class Stored, int Bytes, bool Fused, bool LooseChains, int Rows = 4>
class RowMoments {
  template <class, int, bool, bool, int>
  friend class RowMoments;
  using T = Held<Stored>;
  static constexpr int lanes = Bytes / sizeof(T), width = Bytes / sizeof(Stored);
  static constexpr int halves = width / lanes, chunk = 16;
  using V = Vec<T, lanes>;
  using Across = Vec<T, Rows>;  // a lane for each row

  struct Partial {
    int64_t count;
    V mean[Rows], squares[Rows];
  };

 public:
  SAFE_INLINE static void of_rows(T* means, T* variances, const T* x, int64_t rows, int64_t length) {
    int64_t row = 0;
    for (; row + Rows <= rows; row += Rows) abreast(means + row, variances + row, x + row * length, length);
    if constexpr (Rows > 1) {
      using Singly = RowMoments<Stored, Bytes, Fused, LooseChains, 1>;
      Singly::of_rows(means + row, variances + row, x + row * length, rows - row, length);
    }
  }

 private:
  template <class Step>
  SAFE_INLINE static void each_row(Step step) {
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) step(row);
  }

  SAFE_INLINE static void clear(Partial& partial) {
    partial.count = 0;
    each_row([&](int row) SAFE_LAMBDA { partial.mean[row] = partial.squares[row] = V{}; });
  }

  SAFE_INLINE static void merge(Partial& into, const Partial& other) {
    const int64_t count = into.count + other.count;
    const T share = count == 0 ? T(0) : T(other.count) / T(count), before = into.count;
    each_row([&](int row) SAFE_LAMBDA {
      const V delta = other.mean[row] - into.mean[row], step = share * delta;
      into.squares[row] = multiply_add<Fused>(delta * before, step, into.squares[row] + other.squares[row]);
      into.mean[row] += step;
    });
    into.count = count;
  }

  // The rows lie `stride` apart, and those after `last_row` repeat it.
  SAFE_INLINE static Partial of_chunk(const T* x, int64_t vectors, int64_t stride, int64_t last_row = Rows) {
    static constexpr T weights[chunk] = {
        T(1) / 1, T(1) / 2,  T(1) / 3,  T(1) / 4,  T(1) / 5,  T(1) / 6,  T(1) / 7,  T(1) / 8,
        T(1) / 9, T(1) / 10, T(1) / 11, T(1) / 12, T(1) / 13, T(1) / 14, T(1) / 15, T(1) / 16};
    Partial part;
    clear(part);
#pragma GCC unroll 1
    for (; part.count < vectors; ++part.count, x += width) {
      each_row([&](int64_t row) SAFE_LAMBDA {
        const V value = read_vector<V>(x + lesser(row, last_row) * stride), delta = value - part.mean[row];
        part.mean[row] = multiply_add<Fused>(splat<lanes>(weights[part.count]), delta, part.mean[row]);
        part.squares[row] = multiply_add<Fused>(delta, value - part.mean[row], part.squares[row]);
      });
    }
    return part;
  }

  // Leaves the result at the bottom of the stack.
  SAFE_INLINE static void of_vectors(Partial* stack, const T* x, int64_t vectors, int64_t length) {
    using Four = RowMoments<Stored, Bytes, Fused, LooseChains, 4>;
    typename Four::Partial ahead[halves];
    const int64_t chunks = divide_up(vectors, chunk), whole = vectors / chunk;
    const int depth = ceil_log2(chunks);
#pragma GCC unroll 1
    for (int level = 0; level < depth; ++level) clear(stack[level]);
#pragma GCC unroll 1
    for (int64_t i = 0; i < chunks; ++i) {
#pragma GCC unroll 1
      for (int half = 0; half < halves; ++half) {
        const T* const start = x + i * chunk * width + half * lanes;
        if (Rows > 1 || i >= whole) {
          merge(stack[0], of_chunk(start, lesser<int64_t>(chunk, vectors - i * chunk), length));
          continue;
        }
        if (i % 4 == 0) ahead[half] = Four::of_chunk(start, chunk, chunk * width, whole - 1 - i);
        merge(stack[0], {chunk, {ahead[half].mean[i % 4]}, {ahead[half].squares[i % 4]}});
      }
#pragma GCC unroll 1
      for (int level = 1; level < depth && (i + 1) % (int64_t{1} << level) == 0; ++level) {
        merge(stack[level], stack[level - 1]);
        clear(stack[level - 1]);
      }
    }
#pragma GCC unroll 1
    for (int level = 1; level < depth; ++level) merge(stack[0], stack[level]);
  }

  SAFE_INLINE static void abreast(T* means, T* variances, const T* x, int64_t length) {
    const int64_t vectors = length / width, per_lane = vectors * halves;
    Partial stack[40];  // enough for any length that can be addressed
    of_vectors(stack, x, vectors, length);
    const Partial& body = stack[0];
    int64_t count = 0;
    Across mean{}, squares{};
#pragma GCC unroll 1
    for (int64_t i = vectors * width; i < length; ++i) {
      const Across value = from_lanes<Across>([&](int row) SAFE_LAMBDA { return x[row * length + i]; });
      const Across delta = value - mean;
      mean += delta / T(++count);
      squares = multiply_add<Fused && !LooseChains>(delta, value - mean, squares);
    }
#pragma GCC unroll 16
    for (int lane = 0; lane < lanes; ++lane, count += per_lane) {
      const T share = count + per_lane == 0 ? T(0) : T(per_lane) / T(count + per_lane);
      const Across delta = from_lanes<Across>([&](int row) SAFE_LAMBDA { return body.mean[row][lane]; }) - mean;
      const Across own = from_lanes<Across>([&](int row) SAFE_LAMBDA { return body.squares[row][lane]; });
      mean = multiply_add<Fused>(splat<Rows>(share), delta, mean);
      squares += multiply_add<Fused>(delta * delta * share, splat<Rows>(T(count)), own);
    }
    write_vector(means, mean);
    write_vector(variances, squares / T(length));
  }
};

}  // namespace safe
