// The tiles of the products inside attention.
#pragma once

#include "tuned/tile.h"

namespace safe::tuned::attention {

struct Rows {
  const float* data;
  int64_t line;

  const float* at(int64_t row) const { return data + row * line; }
};

// `tile.right` is a copy that holds the tile's vectors for one term after another. Terms from
// `limit` on are left out, since their weights are zero.
struct StagedTiles : PlainTiles {
  struct Tile : tuned::Tile {
    int64_t term_step, limit;
  };
  static int64_t count_of(const Step& step, const Tile& tile) {
    if (step.first + step.count * step.stride <= tile.limit) return step.count;
    return step.first >= tile.limit ? 0 : lesser(step.count, divide_up(tile.limit - step.first, step.stride));
  }
  static float left_at(const Tile& tile, int64_t i, int64_t k) {
    return tile.left[i * tile.left_line + k * tile.term_step];
  }
  static const float* right_at(const Tile& tile, int64_t j, int64_t k) {
    return tile.right + k * tile.right_gap + j * lanes;
  }

  template <int R, int W>
  static SAFE_INLINE void add_terms(const Step& step, Tile& tile, Floats (&sums)[R][W]) {
    const float* rows[R];
    tile.point_at_rows(rows);
    const int64_t stride = step.stride * W * lanes, leap = step.stride * tile.term_step;
    const float* from = tile.right + step.first * W * lanes;
    int64_t at = step.first * tile.term_step;
    for (const float* const end = from + count_of(step, tile) * stride; from != end; from += stride, at += leap) {
      Floats right[W];
#pragma GCC unroll 4
      for (int j = 0; j < W; ++j) right[j] = read_vector<Floats>(from + j * lanes);
      SAFE_EACH_SUM accumulate<true>(sums[i][j], splat<lanes>(rows[i][at]), right[j]);
    }
  }
};

}  // namespace safe::tuned::attention
