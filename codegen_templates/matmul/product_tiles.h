// The general product kernel: a tile of results stays in registers while all its steps run.
//
// Only `right` is packed, and `left` is read where it lies. A product may be handed over
// transposed, so that a layer's weights are `left` and pass through the cache once, uncopied.
#pragma once

#include "matmul/product_pairs.h"

namespace safe::products {

constexpr int tile_size = 8 * panel_width;  // whole squares, for a transposed store

#define SAFE_EACH_SUM                                 \
  _Pragma("GCC unroll 6") for (int i = 0; i < R; ++i) \
      _Pragma("GCC unroll 4") for (int j = 0; j < W; ++j)

// Memory that will be wanted soon, and is asked for a little at a time while sums are worked out.
struct Ahead {
  uintptr_t address;
  int64_t step, leap;  // after each term, and after every fourth
};

enum class Adding { unfused, fused, in_pairs };

// A float of a panel or of `rows` holds two terms if they are added in pairs.
template <Adding How, int R, int W>
SAFE_INLINE void add_terms(Floats (&sums)[R][W], const float* const (&rows)[R],
                           const int32_t*& places, int64_t count, const float*& panel,
                           Ahead& ahead) {
  const auto add_term = [&]() SAFE_LAMBDA {
    asm volatile("" : "+r"(ahead.address));  // or the compiler bunches the requests
    const int64_t at = *places++;
    __builtin_prefetch(reinterpret_cast<const void*>(ahead.address), 0, 2);
    if constexpr (W > 2) {  // a row of such a panel is more than two cache lines
      __builtin_prefetch(reinterpret_cast<const void*>(ahead.address + ahead.step / 2), 0, 2);
    }
    Floats right[W];
#pragma GCC unroll 4
    for (int j = 0; j < W; ++j) right[j] = read_vector<Floats>(panel + j * lanes);
    SAFE_EACH_SUM {
      if constexpr (How == Adding::in_pairs)
        accumulate_pairs(sums[i][j], rows[i] + at, right[j]);
      else
        accumulate<How == Adding::fused>(sums[i][j], splat<lanes>(rows[i][at]), right[j]);
    }
    panel += W * lanes, ahead.address += ahead.step;
  };
  if constexpr (How != Adding::unfused) {
    for (const float* const end = panel + (count & ~3) * W * lanes; panel != end;) {
      add_term(), add_term(), add_term(), add_term();
      ahead.address += ahead.leap;
    }
    count &= 3;
  }
  for (const float* const end = panel + count * W * lanes; panel != end;) add_term();
}

// `tile` holds the bias on entry and the results on return. The stack lies behind it.
template <bool InPairs, int R, int W>
__attribute__((noinline)) void run_tile(const Course& course, Rows left, int64_t count,
                                        const float* panel, float* tile, Ahead ahead) {
  const float* rows[R];
#pragma GCC unroll 6
  for (int i = 0; i < R; ++i) rows[i] = left.data + lesser<int64_t>(i, count - 1) * left.line;
  const auto at = [](float* base, int i, int j)
                      SAFE_LAMBDA { return base + i * panel_width + j * lanes; };
  Floats sums[R][W];
  SAFE_EACH_SUM sums[i][j] = Floats{};
  float* top = tile;
  const int32_t* places = course.places();
  for (const Step& step : course) {
    if (step.start) {
      top += tile_size;
      const Floats seed = splat<lanes>(step.seed());
      SAFE_EACH_SUM write_vector(at(top, i, j), sums[i][j]), sums[i][j] = seed;
    }
    if constexpr (InPairs)
      add_terms<Adding::in_pairs>(sums, rows, places, step.count, panel, ahead);
    else if (step.fused)
      add_terms<Adding::fused>(sums, rows, places, step.count, panel, ahead);
    else
      add_terms<Adding::unfused>(sums, rows, places, step.count, panel, ahead);
    for (int64_t left_over = step.merges; left_over; --left_over, top -= tile_size) {
      SAFE_EACH_SUM sums[i][j] += read_vector<Floats>(at(top, i, j));
    }
    if (step.adds_bias) SAFE_EACH_SUM sums[i][j] += read_vector<Floats>(at(tile, i, j));
  }
  SAFE_EACH_SUM write_vector(at(tile, i, j), sums[i][j]);
}

template <bool InPairs, int W = tile_vectors>
SAFE_INLINE auto tile_for(int64_t rows, int64_t width) {
  if constexpr (W > 1) {
    if (width < W * lanes) return tile_for<InPairs, W - 1>(rows, width);
  }
  return rows > 4   ? run_tile<InPairs, tile_rows, W>
         : rows > 2 ? run_tile<InPairs, 4, W>
                    : run_tile<InPairs, 2, W>;
}

template <class T>
SAFE_INLINE void fetch_bias(const Result& steps, const T* bias, int64_t rows, int64_t columns,
                            float* tile) {
  for (int64_t j = 0; j < columns; j += lanes) {
    Floats value{};
    for (int64_t i = 0; i < rows; ++i) {
      if (i == 0 || steps.row) {
        value = load_spaced(bias + i * steps.row + j * steps.column, steps.column, columns - j);
      }
      write_vector(tile + i * panel_width + j, value);
    }
  }
}

template <class T>
SAFE_INLINE void store_tile(const Result& steps, T* out, int64_t rows, int64_t columns,
                            const float* tile) {
  if (steps.row != 1 || steps.column == 1 || rows != tile_rows || square < tile_rows) {
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; j += lanes) {
        const Floats sums = read_vector<Floats>(tile + i * panel_width + j);
        store_spaced(out + i * steps.row + j * steps.column, steps.column, sums, columns - j);
      }
    }
    return;
  }
  for (int64_t j = 0; j < columns; j += square) {
    SquareRow block[square];
#pragma GCC unroll 8
    for (int i = 0; i < square; ++i) block[i] = read_vector<SquareRow>(tile + i * panel_width + j);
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

SAFE_INLINE bool has_nan(const float* tile, int64_t rows, int64_t columns) {
  Bits<Floats> found{};
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; j += lanes) {
      const Floats sums = read_vector<Floats>(tile + i * panel_width + j);
      found |= sums != sums;
    }
  }
  return fold_halves(found, [](auto a, auto b) SAFE_LAMBDA { return a | b; });
}

// One thread's memory, which serves all its parts.
template <class T, bool InPairs = false>
class Tiles {
 public:
  explicit Tiles(const Plan& plan)
      : plan_(plan),
        course_(plan, staged_term_step(plan)),
        floats_((deepest_stack + 2) * tile_size + divide_up(staged_size(plan.terms), 16) * 16 +
                (plan.is_packed ? 0 : plan.panels_at_once * plan.terms * panel_width)) {
    if (floats_) __builtin_memset(floats_.data, 0, tile_size * sizeof(float));
    if (InPairs && course_) course_.count_in_pairs();
  }

  bool run(const Part<T>& part) {
    if (!course_ || !floats_) return false;
    const int64_t group = plan_.panels_at_once * panel_width;
    for (int64_t first = part.first_column; first < part.last_column; first += group) {
      if (!run_group(part, first, lesser(first + group, part.last_column))) return false;
    }
    return true;
  }

 private:
  float* tile() const { return floats_.data; }
  float* staged() const { return tile() + (deepest_stack + 2) * tile_size; }

  const float* panels_for(const Part<T>& part, int64_t first, int64_t last) {
    if (plan_.is_packed) return reinterpret_cast<const float*>(part.right) + first * plan_.terms;
    float* const panels = staged() + divide_up(staged_size(plan_.terms), 16) * 16;
    if (packed_from_ != part.right || packed_column_ != first) {
      pack(plan_, part.right, first, last, course_.turns(), panels);
      if constexpr (InPairs) pair_up(panels, plan_.terms, last - first);
    }
    packed_from_ = part.right, packed_column_ = first;
    return panels;
  }

  bool run_group(const Part<T>& part, int64_t first, int64_t last) {
    const Plan& plan = plan_;
    const float* const panels = panels_for(part, first, last);
    const int64_t panel_count = divide_up(last - first, panel_width);
    const int64_t row_tiles = divide_up(part.last_row - part.first_row, tile_rows);
    // The larger operand comes from memory. If it is `left`, and there is little to compute, a
    // tile takes rows that lie far apart: the CPU fetches six long streams faster than one.
    const bool left_streams = plan.rows > plan.columns || plan.taps;
    const bool spreads = std::is_same_v<T, float> && left_streams && plan.left.term == 1 &&
                         plan.columns <= 8 && !plan.taps;
    const int64_t gap = spreads ? row_tiles : 1;
    Result bias_steps = plan.bias, out_steps = plan.out;
    bias_steps.row *= gap, out_steps.row *= gap;
    for (int64_t turn = 0; turn < row_tiles; ++turn) {
      const int64_t row = part.first_row + turn * (spreads ? 1 : tile_rows);
      const int64_t rows = lesser<int64_t>(
          tile_rows, spreads ? divide_up(part.last_row - row, gap) : part.last_row - row);
      const T* const lines = part.left + row * plan.left.line;
      Rows left = InPairs ? Rows{reinterpret_cast<const float*>(lines), plan.left.line / 2}
                          : stage(plan, lines, rows, plan.rows - row, staged());
      left.line *= gap;
      for (int64_t index = 0; index < panel_count; ++index) {
        const int64_t column = first + index * panel_width;
        const int64_t columns = lesser<int64_t>(panel_width, last - column);
        if (part.bias) {
          const T* const bias = part.bias + row * plan.bias.row + column * plan.bias.column;
          fetch_bias(bias_steps, bias, rows, columns, tile());
        }
        T* const out = part.out + row * plan.out.row + column * plan.out.column;
        for (int64_t i = 0; plan.out.column == 1 && i < rows; ++i) {
          __builtin_prefetch(out + i * out_steps.row, 1);
        }
        Ahead ahead =
            spreads        ? nothing()
            : left_streams ? next_rows(lines, index, panel_count)
                           : next_columns(part.right, last, turn * panel_count + index, row_tiles);
        if (InPairs) ahead.step *= 2, ahead.leap *= 2;
        const float* const panel = panels + index * panel_width * plan.terms;
        tile_for<InPairs>(rows, width_for(columns))(course_, left, rows, panel, tile(), ahead);
        if (plan.has_padding && has_nan(tile(), rows, columns)) return false;
        store_tile(out_steps, out, rows, columns, tile());
      }
    }
    return true;
  }

  Ahead nothing() const { return {reinterpret_cast<uintptr_t>(tile()), 0, 0}; }

  Ahead next_rows(const T* lines, int64_t index, int64_t panel_count) const {
    if (plan_.left.term != 1) return nothing();
    const int64_t step = (tile_rows * sizeof(T) + panel_count - 1) / uint32_t(panel_count);
    const uintptr_t next =
        reinterpret_cast<uintptr_t>(lines) + tile_rows * plan_.left.line * sizeof(T);
    return {next + index * step * plan_.terms, step, 0};
  }

  // The share of the next group of columns that the tile number `index` of this group asks for.
  Ahead next_columns(const T* right, int64_t column, int64_t index, int64_t row_tiles) const {
    const uintptr_t start = reinterpret_cast<uintptr_t>(right);
    if (plan_.is_packed || plan_.right.term == 1) {
      const int64_t line = plan_.is_packed ? plan_.terms : plan_.right.line;
      const int64_t step = (panel_width * sizeof(T) + row_tiles - 1) / uint32_t(row_tiles);
      return {start + column * line * sizeof(T) + index * step * plan_.terms, step, 0};
    }
    // Four tiles walk down one column of cache lines.
    const int64_t bytes = index / 4 * 64, leap = plan_.right.term * sizeof(T);
    if (plan_.right.line != 1 || bytes > plan_.panels_at_once * panel_width * sizeof(T))
      return nothing();
    return {start + column * sizeof(T) + bytes + index % 4 * (plan_.terms / 4) * leap, 0, leap};
  }

  const Plan& plan_;
  Course course_;
  Scratch<float, 0> floats_;
  const T* packed_from_ = nullptr;
  int64_t packed_column_ = 0;
};

#undef SAFE_EACH_SUM

}  // namespace safe::products
