// The product of a few rows with prepacked weights, where there are 32 registers.
//
// A tile that is one panel wide leaves registers for the sums of 14 rows, so the weights stream
// from memory once, at an even pace. Both operands are packed term by term.
#pragma once

#include "matmul/gemm.h"

namespace safe::tuned::matmul {

struct TallTiles : PlainTiles {
  static constexpr int most_rows = 14, most_vectors = 2;
  static constexpr bool may_be_unfused = false;

  template <int R, int W>
  static SAFE_INLINE void add_terms(const Step& step, Tile& tile, Floats (&sums)[R][W]) {
    Ahead ahead = tile.ahead[0];
    const float *left = tile.left + step.first * lanes, *panel = tile.right + step.first * panel_width;
    const int64_t stride = step.stride * lanes;
    for (int64_t count = step.count; count; --count, left += stride, panel += 2 * stride) {
      ahead.fetch(), ahead.fetch();
      const Floats right[] = {read_vector<Floats>(panel), read_vector<Floats>(panel + (W - 1) * lanes)};
      SAFE_EACH_SUM accumulate<true>(sums[i][j], splat<lanes>(left[i]), right[j]);
    }
    tile.ahead[0] = ahead;
  }
};

class TallHand {
 public:
  static constexpr int most_rows = TallTiles::most_rows;

  TallHand(const CutProduct<float>& job, Member& member)
      : job_(job),
        member_(member),
        bands_(divide_up(job.rows, most_rows)),
        height_(divide_up(job.rows, bands_)),
        room_(bands_ * job.terms * lanes) {
    for (int64_t band = 0, row = 0; room_.data && row < job.rows; ++band, row += height_) {
      pack<float, lanes>(job.left_at(0, row), job.left_steps, lesser(height_, job.rows - row),
                         job.terms, room_.data + band * job.terms * lanes);
    }
  }
  bool has_memory() const { return room_.data; }

  [[gnu::noinline]] void run(int64_t index) {
    const CutProduct<float>& job = job_;
    const Part part = job.part(index);
    const int64_t panel_bytes = job.terms * panel_width * sizeof(float);
    Tile tile;
    for (int64_t column = part.first_column; column < part.last_column; column += panel_width) {
      const int64_t columns = lesser<int64_t>(panel_width, part.last_column - column);
      tile.right = job.right + column * job.terms;
      for (int64_t band = 0, row = 0; row < job.rows; ++band, row += height_) {
        const int64_t rows = tile.row_count = lesser(height_, job.rows - row);
        tile.left = room_.data + band * job.terms * lanes;
        if (job.bias) tile.bias = buffers_.bias(job.bias_steps, job.bias_at(0, row, column), rows, columns);
        // With several bands, each fetches its share of the next panel.
        const int64_t distance = bands_ == 1 ? lookahead : panel_bytes + band * panel_bytes / bands_;
        tile.ahead[0] = {reinterpret_cast<uintptr_t>(tile.right) + distance,
                         divide_up(lanes * sizeof(float), bands_)};
        buffers_.write(tile, job.out_steps, job.out_at(0, row, column), columns, &member_.doubts, [&] {
          follow<TallTiles>(job.plan.order, tile, divide_up(columns, lanes));
        });
      }
    }
    job.finish(part, member_);
  }

 private:
  static constexpr int lookahead = 8192;

  const CutProduct<float>& job_;
  Member& member_;
  const int64_t bands_, height_;
  Workspace room_;
  TileBuffers<most_rows, panel_width> buffers_;
};

// `left` has its terms side by side, so that a row past the end repeats the last when it is packed.
template <class T>
int gemm_packed_14x32(const int64_t* plan, const Call* call) {
  CutProduct<float> job(plan, *call, false);
  job.right = static_cast<const float*>(call->packed);
  job.cut(1, job.long_parts());
  return run_parts<TallHand>(job, *call);
}

}  // namespace safe::tuned::matmul
