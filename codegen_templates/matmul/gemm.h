// The general product: a tile of results stays in registers while all its steps run.
//
// Only `right` is packed, and `left` is read where it lies. A product may be turned, so that a
// layer's weights are `left` and pass through the cache once, uncopied.
#pragma once

#include "matmul/packing.h"

namespace safe::tuned::matmul {

// How a GEMM multiplies. Here each 32-bit word of a panel is one term, as a float.
template <class Left, class Result = Left, class Packed = Left>
struct InFloats {
  using T = Left;
  using Out = Result;
  using Right = Packed;
  static constexpr int terms_in_word = 1;
  static constexpr bool may_be_unfused = true, has_doubts = true, swaps_words = false;
  using Multiplier = InFloats<float>;

  static SAFE_INLINE void add(Floats& sum, const float* left, Floats right) {
    accumulate<true>(sum, splat<lanes>(*left), right);
  }
  template <class... Any>
  static void finish(Any&...) {}
  static bool reads_in_place(const Operand& left) { return sizeof(T) == 4 && left.term == 1; }
  static constexpr auto stage_left = stage<T>;
  static void pack_right(const Right* from, Operand steps, int64_t columns, int64_t terms, float* to) {
    pack(from, steps, columns, terms, to);
  }
};

template <class Multiplier>
struct GemmTiles : PlainTiles {
  static constexpr bool may_be_unfused = Multiplier::may_be_unfused;
  static float left_at(const Tile& tile, int64_t i, int64_t k) { return tile.left[i * tile.left_line + k]; }
  static const float* right_at(const Tile& tile, int64_t j, int64_t k) {
    return tile.right + j / 2 * tile.right_gap + k * panel_width + j % 2 * lanes;
  }
  template <int W>
  static SAFE_INLINE void read_panels(Floats (&right)[W], const float* term, int64_t gap) {
#pragma GCC unroll 4
    for (int j = 0; j < W; ++j) right[j] = read_vector<Floats>(term + j / 2 * gap + j % 2 * lanes);
  }

  template <int R, int W>
  static SAFE_INLINE void add_terms(const Step& step, Tile& tile, Floats (&sums)[R][W]) {
    const float* rows[R];
    tile.point_at_rows(rows);
    Ahead first = tile.ahead[0], second = tile.ahead[1];
    const int64_t gap = tile.right_gap, stride = step.stride;
    const float* panel = tile.right + step.first * panel_width;
    for (int64_t k = step.first, end = k + step.count * stride; k != end; k += stride) {
      first.fetch(), second.fetch();
      Floats right[W];
      read_panels(right, panel, gap);
      SAFE_EACH_SUM Multiplier::add(sums[i][j], rows[i] + k, right[j]);
      panel += stride * panel_width;
    }
    tile.ahead[0] = first, tile.ahead[1] = second;
    Multiplier::finish(rows, step.count, sums);
  }
};

// Full tiles whose steps take their terms in turn. Their loop needs few enough registers to spill none.
template <class Multiplier>
struct FullTiles : GemmTiles<Multiplier> {
  static constexpr bool has_one_size = true, may_be_unfused = false;

  template <int R, int W>
  static SAFE_INLINE void add_terms(const Step& step, Tile& tile, Floats (&sums)[R][W]) {
    Ahead first = tile.ahead[0], second = tile.ahead[1];
    const int64_t gap = tile.right_gap, line = tile.left_line;
    const float* panel = tile.right + step.first * panel_width;
    const float *upper = tile.left + step.first, *lower = upper + R / 2 * line;
    const auto row = [&](int i) SAFE_LAMBDA { return (i < R / 2 ? upper : lower) + i % (R / 2) * line; };
    for (const float* const end = upper + step.count; upper != end; ++upper, ++lower, panel += panel_width) {
      asm("" : "+r"(upper), "+r"(lower), "+r"(panel));  // or each row gets a pointer of its own
      first.fetch(), second.fetch();
      Floats right[W];
      GemmTiles<Multiplier>::read_panels(right, panel, gap);
      SAFE_EACH_SUM Multiplier::add(sums[i][j], row(i), right[j]);
    }
    tile.ahead[0] = first, tile.ahead[1] = second;
    const float* rows[R];
    tile.point_at_rows(rows);
    Multiplier::finish(rows, step.count, sums);
  }
};

template <class How>
struct Gemm : CutProduct<typename How::T, typename How::Out, typename How::Right> {
  // The panels that are packed at once are to stay in a core's second cache.
  static constexpr int64_t group_bytes = (lanes == 16 ? 384 : 192) * 1024;
  const float* const packed;
  const int64_t words;  // in one line of either operand
  int64_t group_width;

  Gemm(const int64_t* plan, const Call& call, bool turned, const void* prepacked = nullptr)
      : Gemm::CutProduct(plan, call, turned),
        packed(static_cast<const float*>(prepacked)),
        words(this->terms / How::terms_in_word) {
    const int64_t rows = this->rows, columns = this->columns, least = this->least_parts();
    const int64_t tiles = divide_up(columns, tile_width), tile_bytes = 4 * words * tile_width;
    int64_t at_once = greater_of<int64_t>(1, lesser(tiles, group_bytes / tile_bytes));
    if (rows > columns && tiles * tile_bytes <= 2 * group_bytes + (tiles == 1) * tile_bytes) {
      group_width = tiles * tile_width;  // so that the larger operand is read only once
      this->cut(tiles == 1 ? this->long_parts() : this->fine_parts(), 1);
      return;
    }
    if (rows * words * 4 <= group_bytes / 2 && this->left_steps.term == 1) {
      const bool is_read_in_order = packed || this->right_steps.term == 1;
      at_once = is_read_in_order ? 1 : lesser(at_once, divide_up(tiles, this->fine_parts()));
    }
    const int64_t groups = lesser(tiles, round_up(divide_up(tiles, at_once), least));
    const int64_t across = lesser(groups, 8 * this->fine_parts());
    group_width = divide_up(tiles, groups) * tile_width;
    this->cut(lesser(divide_up(this->fine_parts(), across), divide_up(rows, 4 * tile_rows)), across);
  }

  void pack(int64_t matrix, int64_t column, int64_t count, float* panels) const {
    How::pack_right(this->right_at(matrix, column), this->right_steps, count, this->terms, panels);
  }
};

template <class How, class Job = Gemm<How>>
class GemmHand {
  using T = typename How::T;
  using Right = typename How::Right;

 public:
  GemmHand(const Job& job, Member& member)
      : job_(job),
        member_(member),
        is_fused_chain_(job.plan.order.is_fused_chain()),
        staged_floats_(How::reads_in_place(job.left_steps) ? 0 : tile_rows * staged_pitch(job.terms)),
        room_(1 + staged_floats_ + (job.packed ? 0 : job.group_width * job.words)) {}
  bool has_memory() const { return room_.data; }

  [[gnu::noinline]] void run(int64_t index) {
    Part part = job_.part(index);
    for (const int64_t end = part.last_column; part.first_column < end;) {
      part.last_column = lesser(part.first_column + job_.group_width, end);
      run_warming_up(part);
      job_.finish(part, member_);
      part.first_column = part.last_column;
    }
  }

 private:
  // A new group comes from memory. So its first rows take it a tile's width at a time, and ask for
  // the next meanwhile.
  void run_warming_up(Part group) {
    const Right* const from = job_.right_at(group.matrix, group.first_column);
    const int64_t columns = group.last_column - group.first_column;
    float* const room = room_.data + staged_floats_;
    const float* const panels = job_.packed ? job_.packed + group.first_column * job_.words : room;
    const auto pack = [&](int64_t first, int64_t count) {
      if (!job_.packed) job_.pack(group.matrix, group.first_column + first, count, room + first * job_.words);
    };
    if (from == held_from_ && columns == held_columns_) return run_group(group, panels);
    held_from_ = from, held_columns_ = columns;
    if (columns < 2 * tile_width || !(job_.packed || job_.right_steps.term == 1) || staged_floats_) {
      pack(0, columns);
      return run_group(group, panels);
    }
    Part band = group;
    if (group.last_row - group.first_row > 12 * tile_rows) band.last_row = band.first_row + 8 * tile_rows;
    for (int64_t at = 0; at < columns; at += tile_width) {
      band.first_column = group.first_column + at;
      band.last_column = lesser(band.first_column + tile_width, group.last_column);
      pack(at, band.last_column - band.first_column);
      run_group(band, panels + at * job_.words);
    }
    group.first_row = band.last_row;
    if (group.first_row < group.last_row) run_group(group, panels);
  }

  [[gnu::noinline]] void run_group(const Part& part, const float* panels) {
    const Gemm<How>& job = job_;
    const int64_t height = part.last_row - part.first_row, row_tiles = divide_up(height, tile_rows);
    const int64_t vectors = divide_up(part.last_column - part.first_column, lanes);
    const int64_t column_tiles = divide_up(vectors, tile_vectors);
    // With little to compute, a tile takes rows that lie far apart: the CPU fetches six long
    // streams faster than one.
    const bool spreads = !staged_floats_ && job.rows > job.columns && job.columns <= 16;
    const int64_t gap = spreads ? row_tiles : 1;
    Matrix bias_steps = job.bias_steps, out_steps = job.out_steps;
    bias_steps.row *= gap, out_steps.row *= gap;
    Tile tile;
    tile.right_gap = panel_width * job.words;
    for (int64_t turn = 0, row = part.first_row; turn < row_tiles; ++turn) {
      const int64_t left_over = part.last_row - row;
      const int64_t rows = spreads ? divide_up(left_over, gap) : rows_of(left_over);
      const T* const lines = job.left_at(part.matrix, row);
      point_at_left(tile, lines, rows, job.rows - row, gap);
      for (int64_t index = 0, vector = 0; vector < vectors; ++index) {
        const int64_t count = tile_vectors == 4 && vectors - vector == 5
                                  ? 2  // and then three, since a tile of one is slow
                                  : lesser<int64_t>(tile_vectors, vectors - vector);
        const int64_t column = part.first_column + vector * lanes;
        const int64_t columns = lesser(count * lanes, part.last_column - column);
        tile.right = panels + vector * lanes * job.words;
        if (job.bias)
          tile.bias = buffers_.bias(bias_steps, job.bias_at(part.matrix, row, column), rows, columns);
        tile.ahead[0] = spreads ? nothing() : next_rows(lines, rows, index, column_tiles);
        tile.ahead[1] = nothing();
        ask_for_next_group(tile, part, turn * column_tiles + index, row_tiles);
        auto* const out = job.out_at(part.matrix, row, column);
        for (int64_t i = 0; out_steps.column == 1 && i < rows; ++i)
          __builtin_prefetch(out + i * out_steps.row, 1);
        Doubts* const doubts = How::has_doubts ? &member_.doubts : nullptr;
        buffers_.write(tile, out_steps, out, columns, doubts, [&]() SAFE_LAMBDA {
          if (is_fused_chain_ && rows == tile_rows && count == tile_vectors)
            return follow<FullTiles<typename How::Multiplier>>(job.plan.order, tile, count);
          follow<GemmTiles<typename How::Multiplier>>(job.plan.order, tile, count);
        });
        vector += count;
      }
      row += spreads ? 1 : rows;
    }
  }

  void point_at_left(Tile& tile, const T* lines, int64_t rows, int64_t until_end, int64_t gap) {
    tile.row_count = rows;
    if (!staged_floats_) {
      tile.left = reinterpret_cast<const float*>(lines);
      tile.left_line = job_.left_steps.line / How::terms_in_word * gap;
    } else {
      How::stage_left(lines, job_.left_steps, rows, until_end, job_.terms, room_.data);
      tile.left = room_.data, tile.left_line = staged_pitch(job_.terms);
    }
  }

  Ahead nothing() const { return {reinterpret_cast<uintptr_t>(this), 0}; }

  Ahead next_rows(const T* lines, int64_t rows, int64_t index, int64_t column_tiles) const {
    if (job_.left_steps.term != 1) return nothing();
    const int64_t step = (tile_rows * word_bytes + column_tiles - 1) / uint32_t(column_tiles);
    const uintptr_t next = reinterpret_cast<uintptr_t>(lines + rows * job_.left_steps.line);
    return {next + index * step * job_.words, step};
  }

  // The share of the next group of columns that the tile number `index` of this group asks for.
  void ask_for_next_group(Tile& tile, const Part& part, int64_t index, int64_t row_tiles) const {
    const Gemm<How>& job = job_;
    if (part.last_column == job.columns) return;
    const auto start = reinterpret_cast<uintptr_t>(job.right_at(part.matrix, part.last_column));
    if (job.packed || job.right_steps.term == 1) {
      const int64_t bytes = tile_width * (job.packed ? 4 : right_word_bytes);
      const int64_t step = (bytes + row_tiles - 1) / uint32_t(row_tiles);
      const uintptr_t group =
          job.packed ? reinterpret_cast<uintptr_t>(job.packed + part.last_column * job.words) : start;
      tile.ahead[1] = {group + index * step * job.words, step};
      if (step > 64) tile.ahead[0] = {tile.ahead[1].address + step / 2, step};
      return;
    }
    // A tile walks down one column of cache lines. Those that do are spread over the group.
    const int64_t apart = greater_of<int64_t>(1, row_tiles * 64 / (tile_width * sizeof(Right)));
    const int64_t bytes = index / apart * 64, step = job.right_steps.term * right_word_bytes;
    if (job.right_steps.line == 1 && index % apart == 0 && bytes <= job.group_width * int64_t(sizeof(Right)))
      tile.ahead[1] = {start + bytes, step};
  }

  static constexpr int64_t word_bytes = sizeof(T) * How::terms_in_word;
  static constexpr int64_t right_word_bytes = sizeof(Right) * How::terms_in_word;
  const Job& job_;
  Member& member_;
  const bool is_fused_chain_;
  const int64_t staged_floats_;
  Workspace room_;
  TileBuffers<tile_rows, tile_width> buffers_;
  const Right* held_from_ = nullptr;
  int64_t held_columns_ = 0;
};

template <class How>
int run_gemm(const int64_t* plan, const Call* call, bool turned) {
  return run_parts<GemmHand<How>>(Gemm<How>(plan, *call, turned, call->packed), *call);
}

template <class How>
int64_t pack_weights(const int64_t* plan, const Call* call, void* to) {
  const Gemm<How> job(plan, *call, false);
  for (int64_t j = 0; to && j < job.columns; j += 16 * tile_width)
    job.pack(0, j, lesser<int64_t>(16 * tile_width, job.columns - j), static_cast<float*>(to) + j * job.words);
  return round_up(job.columns, panel_width) * job.words * sizeof(float);
}

template <class T>
int gemm(const int64_t* plan, const Call* call) {
  return run_gemm<InFloats<T>>(plan, call, false);
}

template <class T>
int gemm_transposed(const int64_t* plan, const Call* call) {
  return run_gemm<InFloats<T>>(plan, call, true);
}

template <class T>
int64_t pack_panels(const int64_t* plan, const Call* call, void* to) {
  return pack_weights<InFloats<T>>(plan, call, to);
}

}  // namespace safe::tuned::matmul
