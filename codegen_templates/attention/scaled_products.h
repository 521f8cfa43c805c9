// Small products on one thread, with a factor where BLAS puts its `alpha`.
#pragma once

#include "attention/tiles.h"

namespace safe::tuned::attention_backward {

using namespace attention;

// What the factor multiplies. With `sums`, that is each block's sum before it is added.
enum class Scaled { nothing, left, right, sums };

struct ScaledTiles : StagedTiles {
  struct Tile : StagedTiles::Tile {
    float factor;
  };

  template <int R, int W>
  static SAFE_INLINE void add_terms(const Step& step, Tile& tile, Floats (&sums)[R][W]) {
    StagedTiles::add_terms(step, tile, sums);
    if (tile.factor != 1) {
      SAFE_EACH_SUM sums[i][j] *= tile.factor;
    }
  }
};

// Results are written as whole vectors.
struct ScaledProducts {
  struct Left {
    const float* data;
    int64_t line, term;
  };
  struct Sizes {
    int64_t rows, columns, terms;
  };

  float scale;
  float *left_room, *right_room;  // for a tile's rows, and for its columns

  [[gnu::noinline]] void set(const Order& order, Scaled scaled, Left left, Rows right, Sizes sizes, float* out, int64_t line) const {
    for (int64_t column = 0; column < sizes.columns; column += tile_width) {
      const int64_t columns = lesser<int64_t>(tile_width, sizes.columns - column);
      const int64_t vectors = divide_up(columns, lanes);
      stage({right.data + column, right.line}, columns, sizes.terms, scaled == Scaled::right ? scale : 1);
      ScaledTiles::Tile tile{{{nullptr, left.line, 0, right_room, vectors * lanes, {}, nullptr, line}, left.term, sizes.terms},
                             scaled == Scaled::sums ? scale : 1};
      for (int64_t row = 0; row < sizes.rows; row += tile.row_count) {
        tile.row_count = rows_of(sizes.rows - row);
        tile.left = left.data + row * left.line, tile.out = out + row * line + column;
        tile.bias = {tile.out, line, lanes};
        if (scaled == Scaled::left) scale_rows(tile, left);
        follow<ScaledTiles>(order, tile, vectors);
      }
    }
  }

  // The order takes what is there as its bias. Tiles read that for an even number of rows, so
  // `left` and `out` need a spare one.
  void add(const Order& order, Scaled scaled, Left left, Rows right, Sizes sizes, float* out, int64_t line) const {
    sizes.rows += sizes.rows % 2;
    set(order, scaled, left, right, sizes, out, line);
  }

 private:
  void stage(Rows right, int64_t columns, int64_t terms, float factor) const {
    float* to = right_room;
    for (int64_t k = 0; k < terms; ++k) {
      for (int64_t at = 0; at < columns; at += lanes, to += lanes)
        write_vector(to, load_up_to<lanes>(right.at(k) + at, columns - at) * factor);
    }
  }

  void scale_rows(ScaledTiles::Tile& tile, Left left) const {
    for (int64_t i = 0; i < tile.row_count; ++i) {
      for (int64_t k = 0; k < tile.limit; ++k) left_room[i * tile.limit + k] = tile.left[i * left.line + k * left.term] * scale;
    }
    tile.left = left_room, tile.left_line = tile.limit, tile.term_step = 1;
  }
};

}  // namespace safe::tuned::attention_backward
