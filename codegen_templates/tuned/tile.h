// A tile of results in registers: how it takes terms, and how its bias and its results travel.
#pragma once

#include "tuned/results.h"

namespace safe::tuned {

// A tile's sums, one row of the right operand and one element of the left just fit in registers.
constexpr int tile_rows = 6, tile_vectors = lanes == 8 ? 2 : 4;
constexpr int tile_width = tile_vectors * lanes;
constexpr int square = lesser(lanes, 8);
using SquareRow = Vec<float, square>;

// The height of the next tile. Seven or eight rows are cut in halves, since a tile of two is slow.
SAFE_INLINE int64_t rows_of(int64_t left_over) {
  return left_over == 7 || left_over == 8 ? 4 : lesser<int64_t>(tile_rows, left_over);
}

template <class T>
SAFE_INLINE float scalar_at(const T* from) {
  return broadcast<4>(from)[0];
}

template <int L, class T>
SAFE_INLINE Vec<float, L> load_up_to(const T* from, int64_t count) {
  if (count >= L) return load<L>(from, Full<L>{});
  return count > 0 ? load<L>(from, int(count)) : Vec<float, L>{};
}

// `count` elements that lie `step` apart, and zeros after them.
template <class T>
SAFE_INLINE Floats load_spaced(const T* from, int64_t step, int64_t count) {
  if (step == 1) return load_up_to<lanes>(from, count);
  if (step == 0) return broadcast<lanes>(from);
  const auto offset = [&](int i) SAFE_LAMBDA { return i * step; };
  if (count >= lanes) return gather<lanes>(from, offset, Full<lanes>{});
  return gather<lanes>(from, offset, int(count));
}

template <class T, class V>
SAFE_INLINE V ready_to_store(V sums) {
  if constexpr (std::is_same_v<T, BFloat16>)
    return round_to_bfloat16(sums);
  else
    return sums;  // a store of halves rounds by itself
}

template <class T>
SAFE_INLINE void store_spaced(T* to, int64_t step, Floats sums, int64_t count) {
  const Floats value = ready_to_store<T>(sums);
  if (step == 1 && count >= lanes) return store(to, value, Full<lanes>{});
  if (step == 1) return store(to, value, int(count));
  const auto offset = [&](int i) SAFE_LAMBDA { return i * step; };
  scatter(to, offset, value, int(lesser<int64_t>(count, lanes)));
}

// Memory that will be wanted soon, and is asked for a little at a time while sums are worked out.
struct Ahead {
  uintptr_t address;
  int64_t step;  // after each term

  SAFE_INLINE void fetch() {
    asm volatile("" : "+r"(address));  // or the compiler bunches the requests
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    address += step;
  }
};

#define SAFE_EACH_SUM                                  \
  _Pragma("GCC unroll 16") for (int i = 0; i < R; ++i) \
      _Pragma("GCC unroll 8") for (int j = 0; j < W; ++j)

// Where the bias of the sum (i, j) lies, as a vector of floats.
struct Bias {
  const float* data;
  int64_t row, vector;
};

// What a tile reads and writes. A row past `row_count` repeats the last.
struct Tile {
  const float* left;
  int64_t left_line, row_count;
  const float* right;
  int64_t right_gap;  // from one pair of vectors to the next
  Bias bias;
  float* out;
  int64_t out_line;
  Doubts* doubts;  // null if the results are looked at later
  Ahead ahead[2];

  template <int R>
  SAFE_INLINE void point_at_rows(const float* (&rows)[R]) const {
#pragma GCC unroll 16
    for (int i = 0; i < R; ++i) rows[i] = left + lesser<int64_t>(i, row_count - 1) * left_line;
  }
};

// The sums of one tile between two steps, row by row.
using Sums = Floats[32];

// One step for a tile of R rows by W vectors, which stays in registers meanwhile. Each step is a
// call of its own, since compilers spill sums that stay alive around several loops.
//
// `Tiles::add_terms` adds a step's terms with FMA. `top` is the running sum's place on the stack.
template <class Tiles, int R, int W>
[[gnu::noinline]] void take_step(const Order& order, const Step& step, typename Tiles::Tile& tile,
                                 Sums* top, bool is_last) {
  Floats sums[R][W];
  if (step.starts) {
    const Floats zero = splat<lanes>(order.zero());
    SAFE_EACH_SUM sums[i][j] = zero;
  } else {
    SAFE_EACH_SUM sums[i][j] = (*top)[i * W + j];
  }
  Tiles::add_terms(step, tile, sums);
  for (int64_t merges = step.merges; merges; --merges) {
    --top;
    SAFE_EACH_SUM sums[i][j] += (*top)[i * W + j];
  }
  if (step.adds_bias) {
    const Bias bias = tile.bias;
    SAFE_EACH_SUM sums[i][j] += read_vector<Floats>(bias.data + i * bias.row + j * bias.vector);
  }
  if (!is_last) {
    SAFE_EACH_SUM(*top)[i * W + j] = sums[i][j];
    return;
  }
  float* const to = tile.out;
  const int64_t line = tile.out_line, last = tile.row_count - 1;
  SAFE_EACH_SUM write_vector(to + lesser<int64_t>(i, last) * line + j * lanes, sums[i][j]);
  if (!tile.doubts) return;
  Doubts doubts = *tile.doubts;
  SAFE_EACH_SUM doubts.look_at(sums[i][j]);
  *tile.doubts = doubts;
}

// The smallest tile that covers this many rows and vectors.
template <class Tiles, int W = Tiles::most_vectors>
SAFE_INLINE auto step_for(int64_t rows, int64_t vectors) {
  if constexpr (W > 1) {
    if (vectors < W) return step_for<Tiles, W - 1>(rows, vectors);
  }
  constexpr int R = Tiles::most_rows, middle = (2 * R + 1) / 3, least = R > 6 ? middle : (R + 2) / 3;
  return rows > middle  ? take_step<Tiles, R, W>
         : rows > least ? take_step<Tiles, middle, W>
                        : take_step<Tiles, least, W>;
}

// Libraries add without FMA only in their kernels for a few rows, so one loop serves every tile.
template <class Tiles>
[[gnu::noinline]] void add_unfused(const Order& order, const Step& step,
                                   const typename Tiles::Tile& tile, int64_t vectors, Sums& sums) {
  for (int64_t at = 0; step.starts && at < Tiles::most_rows * vectors; ++at)
    sums[at] = splat<lanes>(order.zero());
  constexpr int R = Tiles::most_rows, W = 1;
  const int64_t count = Tiles::count_of(step, tile), last = tile.row_count - 1;
  for (int64_t vector = 0; vector < vectors; ++vector) {
    Floats column[R];
    SAFE_EACH_SUM column[i] = sums[i * vectors + vector];
    for (int64_t n = 0, k = step.first; n < count; ++n, k += step.stride) {
      const Floats right = read_vector<Floats>(Tiles::right_at(tile, vector, k));
      SAFE_EACH_SUM column[i] += splat<lanes>(Tiles::left_at(tile, lesser<int64_t>(i, last), k)) * right;
    }
    SAFE_EACH_SUM sums[i * vectors + vector] = column[i];
  }
}

// Sums a tile that is `vectors` wide in the given order, and writes it.
template <class Tiles>
SAFE_INLINE void follow(const Order& order, typename Tiles::Tile& tile, int64_t vectors) {
  auto take = take_step<Tiles, Tiles::most_rows, Tiles::most_vectors>;
  if constexpr (!Tiles::has_one_size) take = step_for<Tiles>(tile.row_count, vectors);
  Sums stack[deepest_stack + 1], *top = stack - 1;
  for (const Step* step = order.begin(); step != order.end(); top -= step++->merges) {
    top += step->starts;
    const bool is_last = step + 1 == order.end();
    if (step->fused || !Tiles::may_be_unfused) {
      take(order, *step, tile, top, is_last);
    } else if constexpr (Tiles::may_be_unfused) {
      add_unfused<Tiles>(order, *step, tile, vectors, *top);
      take(order, {0, -1, 0, 1, 0, true, step->merges, step->adds_bias}, tile, top, is_last);
    }
  }
}

// What a kind of tile has unless it says otherwise.
struct PlainTiles {
  using Tile = tuned::Tile;
  static constexpr int most_rows = tile_rows, most_vectors = tile_vectors;
  static constexpr bool has_one_size = false;
  static constexpr bool may_be_unfused = true;  // and then `add_unfused` takes such steps
  static int64_t count_of(const Step& step, const Tile&) { return step.count; }
};

// In elements.
struct Matrix {
  int64_t batch, row, column;
};

// The way of a tile's bias and results, through buffers unless they are whole vectors of floats.
template <int Rows, int Width>
class TileBuffers {
 public:
  template <class T>
  SAFE_INLINE Bias bias(const Matrix& steps, const T* from, int64_t rows, int64_t columns) {
    if constexpr (std::is_same_v<T, float>) {
      if (steps.column == 1 && columns % lanes == 0 && (steps.row == 0 || rows == Rows))
        return {from, steps.row, lanes};
    }
    const int64_t width = steps.column ? columns : 1, height = steps.row ? Rows : 1;
    for (int64_t i = 0; i < height; ++i) {
      const T* const row = from + lesser(i, rows - 1) * steps.row;
      for (int64_t j = 0; j < width; j += lanes)
        write_vector(bias_ + i * Width + j, load_spaced(row + j * steps.column, steps.column, width - j));
    }
    return {bias_, steps.row ? Width : 0, steps.column ? lanes : 0};
  }

  // Runs `sum`, which writes the tile's results.
  template <class T, class Sum>
  SAFE_INLINE void write(Tile& tile, const Matrix& steps, T* out, int64_t columns, Doubts* doubts,
                         Sum sum) {
    const bool is_direct = std::is_same_v<T, float> && steps.column == 1 && columns % lanes == 0;
    tile.out = is_direct ? reinterpret_cast<float*>(out) : results_;
    tile.out_line = is_direct ? steps.row : Width;
    tile.doubts = is_direct ? doubts : nullptr;
    sum();
    if (!is_direct) copy_out(steps, out, tile.row_count, columns, doubts);
  }

 private:
  template <class T>
  [[gnu::noinline]] void copy_out(const Matrix& steps, T* out, int64_t rows, int64_t columns,
                                  Doubts* doubts) const {
    const bool turns = steps.row == 1 && steps.column != 1 && rows == tile_rows && square > rows;
    Doubts own = doubts ? *doubts : Doubts();
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; j += lanes) {
        const Floats sums = read_vector<Floats>(results_ + i * Width + j);
        own.look_at(sums, columns - j);
        if (!turns) store_spaced(out + i * steps.row + j * steps.column, steps.column, sums, columns - j);
      }
    }
    if (doubts) *doubts = own;
    for (int64_t j = 0; turns && j < columns; j += square) {
      SquareRow block[square];
#pragma GCC unroll 8
      for (int i = 0; i < square; ++i)
        block[i] = read_vector<SquareRow>(results_ + lesser(i, Rows - 1) * Width + j);
      transpose(block);
#pragma GCC unroll 8
      for (int i = 0; i < square; ++i) {
        T stored[8];
        store(stored, ready_to_store<T>(block[i]), Full<square>{});
        if (j + i < columns)
          __builtin_memcpy(out + (j + i) * steps.column, stored, tile_rows * sizeof(T));
      }
    }
  }

  alignas(64) float bias_[Rows * Width], results_[Rows * Width];
};

}  // namespace safe::tuned
