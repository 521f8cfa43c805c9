// Reductions over an outer dimension: a strip of columns takes its rows one after another.
#pragma once

#include <new>

#include "reduce/extremes.h"
#include "reduce/sums.h"
#include "runtime/threads.h"

namespace safe {

constexpr int64_t strip_columns = 1024;

// A tensor of outer x rows x columns, reduced over its rows.
struct ColumnShape {
  int64_t outer, rows, columns, team;
};

// How many whole columns to take at once, so that a few values for each element stay in cache.
SAFE_INLINE int64_t widest_strip(const ColumnShape& shape) {
  const int64_t fitting = greater_of<int64_t>(64, 16384 / shape.rows / 16 * 16);
  return lesser(lesser(fitting, strip_columns), divide_up(shape.columns, 16) * 16);
}

// Calls `step(offset, count)` on each vector of a row.
template <class T, class Step>
SAFE_INLINE void across(int64_t columns, Step step) {
  constexpr int lanes = lanes_for<T>;
  int64_t i = 0;
  for (; i + lanes <= columns; i += lanes) step(i, Full<lanes>{});
  if (i < columns) step(i, int(columns - i));
}

// One cascade for each of up to Capacity columns.
template <class T, int64_t Capacity>
class ColumnCascade {
  using V = Vec<T, lanes_for<T>>;

 public:
  ColumnCascade(int64_t rows, int64_t columns) : cascade_(rows), columns_(columns) {
    while (levels_ < Cascade::levels && rows >> levels_ * cascade_.power) ++levels_;
    for (int level = 0; level < levels_; ++level) {
      across<T>(columns_, [&](int64_t i, auto) SAFE_LAMBDA { write_vector(sums_[level] + i, V{}); });
    }
  }

  SAFE_INLINE void add(const T* row) {
    add_to_total(row);
    cascade_.count(1, [&](int level) SAFE_LAMBDA { carry(level - 1, level); });
  }

  SAFE_INLINE void add_to_total(const T* row) {
    T* const total = sums_[0];
    across<T>(columns_, [&](int64_t i, auto count) SAFE_LAMBDA {
      write_vector(total + i, read_vector<V>(total + i) + load<lanes_of<V>>(row + i, count));
    });
  }

  // Gathers the levels. A second call changes nothing.
  const T* total() {
    for (int level = 1; level < levels_; ++level) carry(level, 0);
    return sums_[0];
  }

 private:
  __attribute__((noinline)) void carry(int from, int to) {
    across<T>(columns_, [&](int64_t i, auto) SAFE_LAMBDA {
      write_vector(sums_[to] + i, read_vector<V>(sums_[to] + i) + read_vector<V>(sums_[from] + i));
      write_vector(sums_[from] + i, V{});
    });
  }

  Cascade cascade_;
  const int64_t columns_;
  int levels_ = 1;  // those that so many rows can reach
  alignas(64) T sums_[Cascade::levels][Capacity];
};

// ATen gives the leading columns of each thread's part one cascade each, and the columns left
// over four interleaved ones. So a column's bits depend on where it is.
template <class Stored, int Bytes>
class ColumnCascadeSum {
  using T = Held<Stored>;
  static constexpr int64_t ways = 4, group = ways * Bytes / sizeof(T);
  using Way = ColumnCascade<T, 64>;

  struct Part {
    int64_t interleaved_from, end;
  };

  static Part part_at(const ColumnShape& shape, int64_t column) {
    const auto [outer, rows, columns, team] = shape;
    const int64_t threads = thread_count();  // the dimension is chosen before a team is granted
    int64_t begin = 0, end = columns;
    const bool splits_columns = outer < threads && (outer == 1 || columns >= threads || columns > outer);
    if (outer * rows * columns >= aten_grain && splits_columns) {
      constexpr int64_t line = 128 / sizeof(Stored);  // parts begin on a multiple of 128 bytes
      const int64_t share = aten_share(columns, team, 1);
      for (int64_t edge = share; edge < columns; edge += share) {
        const int64_t rounded = edge - edge % line;
        if (rounded <= column) begin = rounded;
        else end = lesser(end, rounded);
      }
    }
    const bool vectorised = end - begin >= int64_t(Bytes / sizeof(Stored));
    return {end - (end - begin) % (vectorised ? group : ways), end};
  }

 public:
  // A strip may not run past this column.
  static int64_t limit(const ColumnShape& shape, int64_t column) {
    Part part = part_at(shape, column);
    while (part.interleaved_from == part.end && part.end < shape.columns) {
      part = part_at(shape, part.end);
    }
    return part.end;
  }

  ColumnCascadeSum(const ColumnShape& shape, int64_t first, int64_t columns)
      : rows_(shape.rows),
        single_(lesser(columns, greater_of<int64_t>(
            part_at(shape, first + columns - 1).interleaved_from - first, 0))),
        rest_(columns - single_),
        leading_(rows_, single_),
        ways_{{rows_ / ways, rest_}, {rows_ / ways, rest_}, {rows_ / ways, rest_}, {rows_ / ways, rest_}} {}

  void add(const T* x, int64_t rows) {
    for (const int64_t end = row_ + rows; row_ < end; ++row_, x += single_ + rest_) {
      leading_.add(x);
      if (rest_ == 0) continue;
      if (row_ < rows_ - rows_ % ways) {
        ways_[row_ % ways].add(x + single_);
      } else {
        ways_[0].total();
        ways_[0].add_to_total(x + single_);
      }
    }
  }

  bool finish(T* results) {
    __builtin_memcpy(results, leading_.total(), single_ * sizeof(T));
    const T* const total = ways_[0].total();
    for (int way = 1; way < ways; ++way) ways_[0].add_to_total(ways_[way].total());
    __builtin_memcpy(results + single_, total, rest_ * sizeof(T));
    return true;
  }

 private:
  const int64_t rows_, single_, rest_;
  int64_t row_ = 0;
  ColumnCascade<T, strip_columns> leading_;
  Way ways_[ways];
};

// Takes the rows in order. Fold combines two vectors.
template <class T, class Fold, bool SignMatters>
class ColumnFold {
  using V = Vec<T, lanes_for<T>>;
  static constexpr int lanes = lanes_of<V>;

 public:
  static int64_t limit(const ColumnShape& shape, int64_t) { return shape.columns; }

  ColumnFold(const ColumnShape&, int64_t, int64_t columns) : columns_(columns) {}

  void add(const T* x, int64_t rows) {
    for (; rows > 0; --rows, x += columns_, begun_ = true) {
      const bool begun = begun_;
      across<T>(columns_, [&](int64_t i, auto count) SAFE_LAMBDA {
        const V value = load<lanes>(x + i, count);
        const int64_t at = uint64_t(i) / lanes;
        folded_[at] = begun ? Fold{}(value, folded_[at]) : value;
        if constexpr (SignMatters) signs_[at] = begun ? signs_[at] | zero_signs(value) : zero_signs(value);
      });
    }
  }

  bool finish(T* results) {
    __builtin_memcpy(results, folded_, columns_ * sizeof(T));
    if constexpr (SignMatters) {
      for (int64_t i = 0; i < columns_; ++i) {
        if (results[i] == 0 && signs_[i / lanes][i % lanes] == both_zeros) return false;
      }
    }
    return true;
  }

 protected:
  const int64_t columns_;

 private:
  bool begun_ = false;
  V folded_[strip_columns / lanes];
  Bits<V> signs_[SignMatters ? strip_columns / lanes : 1];
};

// The first row of each column's extreme, or of a NaN.
template <class T, bool Largest>
class ColumnExtremePosition {
  using V = Vec<T, lanes_for<T>>;
  static constexpr int lanes = lanes_of<V>;

 public:
  static int64_t limit(const ColumnShape& shape, int64_t) { return shape.columns; }

  ColumnExtremePosition(const ColumnShape&, int64_t, int64_t columns) : columns_(columns) {}

  void add(const T* x, int64_t rows) {
    for (; rows > 0; --rows, x += columns_) {
      const auto row = splat<lanes>(row_++);
      across<T>(columns_, [&](int64_t i, auto count) SAFE_LAMBDA {
        const V value = load<lanes>(x + i, count);
        const int64_t at = uint64_t(i) / lanes;
        if (row[0] == 0) return void((best_[at] = value, rows_[at] = row));
        const V best = best_[at];
        const auto stays = (Largest ? value <= best : value >= best) | (best != best);
        best_[at] = stays ? best : value, rows_[at] = stays ? rows_[at] : row;
      });
    }
  }

  bool finish(int64_t* results) {
    for (int64_t i = 0; i < columns_; ++i) results[i] = rows_[i / lanes][i % lanes];
    return true;
  }

 private:
  const int64_t columns_;
  Lane<Bits<V>> row_ = 0;
  V best_[strip_columns / lanes];
  Bits<V> rows_[strip_columns / lanes];
};

struct FoldSum {
  template <class V>
  SAFE_INLINE V operator()(V value, V total) const { return value + total; }
};

template <bool Largest>
struct FoldExtreme {
  template <class V>
  SAFE_INLINE V operator()(V value, V best) const {
    return value != value ? value : better<Largest>(value, best);
  }
};

template <class T>
using ColumnIntegerSum = ColumnFold<T, FoldSum, false>;
template <class T>
struct ColumnSumInOrder : ColumnFold<T, FoldSum, false> {
  using ColumnFold<T, FoldSum, false>::ColumnFold;

  // ATen starts from zero, which shows only in that its total is never -0.
  bool finish(T* results) {
    ColumnFold<T, FoldSum, false>::finish(results);
    for (int64_t i = 0; i < this->columns_; ++i) results[i] += 0;
    return true;
  }
};
template <class T, bool Largest, bool SignMatters>
using ColumnExtreme = ColumnFold<T, FoldExtreme<Largest>, SignMatters>;

}  // namespace safe
