// Sums and products that take one element after another, in a type that may be wider.
#pragma once

#include "reduce/columns.h"

namespace safe {

template <class Total, bool Multiplies>
struct Running {
  static constexpr Total start = Multiplies;

  template <class V>
  SAFE_INLINE static V next(V total, V value) {
    if constexpr (Multiplies)
      return total * value;
    else
      return total + value;
  }

  // Leaves the total up to each element in `to`.
  template <class T>
  SAFE_INLINE static void along_rows(T* to, const T* x, int64_t rows, int64_t length) {
    each_row<true>(
        to, x, rows, length, [](int64_t) SAFE_LAMBDA { return start; },
        [](int64_t, Total) SAFE_LAMBDA {});
  }

  // Goes on from where the layer before ended.
  template <class T>
  SAFE_INLINE static void add_layer(Total* totals, const T* x, int64_t rows, int64_t length,
                                    int64_t layer) {
    each_row<false>(
        static_cast<T*>(nullptr), x, rows, length,
        [&](int64_t row) SAFE_LAMBDA { return layer ? totals[row] : start; },
        [&](int64_t row, Total total) SAFE_LAMBDA { totals[row] = total; });
  }

 private:
  static constexpr int lanes = lanes_for<double> < 4 ? 4 : lanes_for<double>;

  // Each step waits for the one before. So squares are turned, and each lane follows one row.
  template <bool Writes, class T, class Before, class After>
  SAFE_INLINE static void each_row(T* to, const T* x, int64_t rows, int64_t length, Before before,
                                   After after) {
    using V = Vec<T, lanes>;
    int64_t row = 0;
    for (; length >= lanes && row + 2 < rows; row += lanes) {
      const auto row_at = [&](int lane) SAFE_LAMBDA { return lesser(row + lane, rows - 1); };
      auto totals =
          from_lanes<Vec<Total, lanes>>([&](int lane) SAFE_LAMBDA { return before(row_at(lane)); });
      const auto take_square = [&](int64_t i, auto count) SAFE_LAMBDA {
        V square[lanes];
#pragma GCC unroll 8
        for (int k = 0; k < lanes; ++k) square[k] = load<lanes>(x + row_at(k) * length + i, count);
        transpose(square);
#pragma GCC unroll 8
        for (int k = 0; k < lanes; ++k) {
          if (k < count) totals = next(totals, cast<Total, T>(square[k]));
          square[k] = cast<T, Total>(totals);
        }
        if constexpr (Writes) {
          transpose(square);
#pragma GCC unroll 8
          for (int k = 0; k < lanes; ++k) store(to + row_at(k) * length + i, square[k], count);
        }
      };
      int64_t i = 0;
      for (; i + lanes <= length; i += lanes) take_square(i, Full<lanes>{});
      if (i < length) take_square(i, int(length - i));
      for (int lane = 0; lane < lanes; ++lane) after(row_at(lane), totals[lane]);
    }
    for (; row < rows; ++row) {
      Total total = before(row);
      for (int64_t i = row * length; i < (row + 1) * length; ++i) {
        total = next<Total>(total, x[i]);
        if constexpr (Writes) to[i] = total;
      }
      after(row, total);
    }
  }
};

// The same down a strip of columns, which takes its rows one after another.
template <class Total, bool Multiplies>
class ColumnRunning {
  using Step = Running<Total, Multiplies>;
  static constexpr int lanes = lanes_for<Total> < 4 ? 4 : lanes_for<Total>;

 public:
  ColumnRunning(const ColumnShape&, int64_t, int64_t columns) : columns_(columns) {
    for (int64_t i = 0; i * lanes < columns; ++i) totals_[i] = splat<lanes>(Step::start);
  }

  template <class T>
  SAFE_INLINE void add(T* to, const T* x, int64_t rows) {
    const int64_t columns = columns_;
    for (; rows > 0; --rows, x += columns, to += columns) {
      const auto step = [&](int64_t i, auto count) SAFE_LAMBDA {
        auto& total = totals_[uint64_t(i) / lanes];
        total = Step::next(total, cast<Total, T>(load<lanes>(x + i, count)));
        store(to + i, cast<T, Total>(total), count);
      };
      int64_t i = 0;
      for (; i + lanes <= columns; i += lanes) step(i, Full<lanes>{});
      if (i < columns) step(i, int(columns - i));
    }
  }

 private:
  const int64_t columns_;
  Vec<Total, lanes> totals_[strip_columns / lanes];
};

}  // namespace safe
