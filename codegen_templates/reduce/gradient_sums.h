// The sums inside the backward ops of the norms.
#pragma once

#include "reduce/columns.h"

namespace safe {

// An operand that is the same in every row, read where it lies.
template <class T>
struct SameRow {
  const T* data;
};

template <class T>
SAFE_INLINE SameRow<T> same_row(const T* data) {
  return {data};
}

template <class T>
SAFE_INLINE const T* row_of(SameRow<T> operand, int64_t) {
  return operand.data;
}

template <class T>
SAFE_INLINE const T* row_of(const T* block, int64_t start) {
  return block + start;
}

// Along each row, the sums of g and of g * x, both times a gain if there is one. Each has one
// vector accumulator, as in LaneSum. With LooseChains only the products of a last, partial vector
// are fused. Rows go in pairs, to hide the latency.
template <class T, int Bytes, bool Halves, bool Fused, bool LooseChains>
class GradientSums {
  static constexpr int lanes = Bytes / sizeof(T);
  using V = Vec<T, lanes>;

 public:
  template <class G, class X, class Gain>
  SAFE_INLINE static void of_rows(T* totals, T* alongs, G g, X x, Gain gain, int64_t rows,
                                  int64_t length) {
    each_row(rows, length, writing(totals, alongs), g, x, gain);
  }

  template <class G, class X>
  SAFE_INLINE static void of_rows(T* totals, T* alongs, G g, X x, int64_t rows, int64_t length) {
    each_row(rows, length, writing(totals, alongs), g, x);
  }

  SAFE_INLINE static void add_layer(double* totals, double* alongs, const T* g, const T* x,
                                    int64_t rows, int64_t length, int64_t layer) {
    const auto keep = [&](int64_t row, T total, T along) SAFE_LAMBDA {
      totals[row] = (layer ? totals[row] : 0) + total;
      alongs[row] = (layer ? alongs[row] : 0) + along;
    };
    each_row(rows, length, keep, g, x);
  }

 private:
  template <class U>
  struct Sums {
    U total, along;
  };

  SAFE_INLINE static auto writing(T* totals, T* alongs) {
    return [=](int64_t row, T total, T along)
               SAFE_LAMBDA { totals[row] = total, alongs[row] = along; };
  }

  template <class U, class... Gain>
  SAFE_INLINE static Sums<U> terms(U g, U x, Gain... gain) {
    return {(g * ... * gain), ((g * x) * ... * gain)};
  }

  template <bool Fuses>
  SAFE_INLINE static Sums<V> plus(Sums<V> sums, V g, V x) {
    return {sums.total + g, multiply_add<Fuses>(g, x, sums.along)};
  }

  template <bool Fuses>
  SAFE_INLINE static Sums<V> plus(Sums<V> sums, V g, V x, V gain) {
    return {multiply_add<Fuses>(g, gain, sums.total), multiply_add<Fuses>(g * x, gain, sums.along)};
  }

  template <class Keep, class... Operand>
  SAFE_INLINE static void each_row(int64_t rows, int64_t length, Keep keep, Operand... operands) {
    int64_t row = 0;
    if (length < lanes) {
      for (; row < rows; ++row) {
        Sums<T> sums = terms(row_of(operands, row * length)[0]...);
        for (int64_t i = 1; i < length; ++i) {
          const Sums<T> more = terms(row_of(operands, row * length)[i]...);
          sums = {sums.total + more.total, sums.along + more.along};
        }
        keep(row, sums.total, sums.along);
      }
    }
    for (; row + 2 <= rows; row += 2) abreast<2>(row, length, keep, operands...);
    if (row < rows) abreast<1>(row, length, keep, operands...);
  }

  template <int Rows, class Keep, class... Operand>
  SAFE_INLINE static void abreast(int64_t row, int64_t length, Keep keep, Operand... operands) {
    Sums<V> sums[Rows];
#pragma GCC unroll 2
    for (int k = 0; k < Rows; ++k)
      sums[k] = terms(read_vector<V>(row_of(operands, (row + k) * length))...);
    const int rest = length % lanes;
    const int64_t whole = length - rest;
    for (int64_t i = lanes; i < whole; i += lanes) {
#pragma GCC unroll 2
      for (int k = 0; k < Rows; ++k) {
        sums[k] = plus<(Fused && !LooseChains)>(
            sums[k], read_vector<V>(row_of(operands, (row + k) * length) + i)...);
      }
    }
#pragma GCC unroll 2
    for (int k = 0; k < Rows; ++k) {
      auto [total, along] = sums[k];
      if (rest) {
        const auto more = plus<Fused>(
            sums[k], load<lanes>(row_of(operands, (row + k) * length) + whole, rest)...);
        const auto is_there = iota<Bits<V>>() < Lane<Bits<V>>(rest);
        total = is_there ? more.total : total;
        along = is_there ? more.along : along;
      }
      keep(row + k, folded(total), folded(along));
    }
  }

  SAFE_INLINE static T folded(V total) {
    if constexpr (Halves)
      return fold_halves(total, [](auto a, auto b) SAFE_LAMBDA { return a + b; });
    T result = total[0];
    for (int lane = 1; lane < lanes; ++lane) result += total[lane];
    return result;
  }
};

// A sum for each column, kept while a sweep goes along the rows. Each of ATen's threads adds up
// its own part of the rows in order, and then the parts are added in order.
template <class T>
class ColumnSums {
  using V = Vec<T, lanes_for<T>>;

 public:
  // With a gap, so that no two threads write to one cache line.
  static int64_t room(int64_t length) { return divide_up(length, 32) * 32 + 32; }

  ColumnSums(T* memory, int64_t parts, int64_t length)
      : sums_(memory), parts_(parts), length_(length) {
    __builtin_memset(memory, 0, parts * room(length) * sizeof(T));
  }

  SAFE_INLINE T* of_part(int64_t part) const { return sums_ + part * room(length_); }

  void finish(T* results) const {
    across<T>(length_, [&](int64_t i, auto count) SAFE_LAMBDA {
      V total{};
      for (int64_t part = 0; part < parts_; ++part) total += read_vector<V>(of_part(part) + i);
      store(results + i, total, count);
    });
  }

 private:
  T* const sums_;
  const int64_t parts_, length_;
};

// Adds a vector of terms, or of products of two factors, to the sums of their columns.
template <bool Fused, class T, class Count, class V, class... Factor>
SAFE_INLINE void add_to_columns(T* sums, Count count, V first, Factor... second) {
  const V so_far = read_vector<V>(sums);
  if constexpr (sizeof...(second))
    store(sums, multiply_add<Fused>(first, second..., so_far), count);
  else
    store(sums, so_far + first, count);
}

}  // namespace safe
