// A direct convolution on a blocked copy of the images, whose zeros it skips.
#pragma once

#include "conv/sparse_tiles.h"

namespace safe::tuned::conv {

inline int64_t packed_floats(const Plan& plan) { return lanes + plan.terms() * panel_rows; }

// The output channels of a panel. Those of all groups are counted in turn.
inline Range rows_of_panel(const Plan& plan, int64_t panel) {
  const int64_t each = divide_up(plan.rows, panel_rows), row = panel % each * panel_rows;
  return {panel / each * plan.group_rows + plan.first_row + row, lesser<int64_t>(panel_rows, plan.rows - row)};
}

// A part is one block of pixels and one panel of rows, in one group. Those of one block follow one another.
struct Sparse {
  // The copy of a block is to stay in a core's second cache.
  static constexpr int64_t room_vectors = 6144;
  static constexpr unsigned watched = Flags::to_watch<float>();

  // A piece of a step, and the weights of a row that must be packed for it.
  struct Pass {
    Step step;
    Range weights;
  };

  const Plan& plan;
  const float *const images, *const weights, *const bias, *packed;
  float* const out;
  const int64_t shares, panels;
  int64_t image_parts = 1, row_parts = 1, column_parts = 1, parts;
  int64_t pass_count = 0, levels = 0, most_packed = 0;
  Block largest;
  Blocked blocked;
  Scratch<Term, 0> terms;
  Scratch<Pass, 0> passes;

  Sparse(const int64_t* words, const Call& call)
      : plan(*reinterpret_cast<const Plan*>(words)),
        images(static_cast<const float*>(call.operands[0])),
        weights(static_cast<const float*>(call.operands[1])),
        bias(static_cast<const float*>(call.operands[2])),
        packed(static_cast<const float*>(call.packed)),
        out(static_cast<float*>(call.results[0])),
        shares(share_count(plan.images * plan.groups * plan.rows * plan.columns * plan.terms())),
        panels(divide_up(plan.rows, panel_rows)),
        terms(plan.terms()),
        passes(plan.order.step_count + plan.terms() / most_pass_terms) {
    cut();
    if (!terms || !passes) return;
    const auto of_tap = [&](int64_t, int64_t down, int64_t across) {
      return Term{packed_place(plan, 0, down, across), int32_t(blocked.of_tap(down, across) * lanes)};
    };
    const auto of_channel = [step = packed_place(plan, 1, 0, 0), plane = blocked.plane * lanes](uint32_t at) {
      return Term{int32_t(at * step), int32_t(at / lanes * plane + at % lanes)};
    };
    list_terms(plan, of_tap, of_channel, terms.data);
    list_passes();
  }

  bool doubts_plus_zero() const { return plan.doubts_plus_zero(bias); }
  // Whether the lanes of a vector in the copy are terms that follow one another.
  bool can_skip() const {
    return plan.taps() == 1 || (plan.channels_at_once % lanes == 0 && plan.channels % lanes == 0);
  }

  Block block(int64_t index) const {
    const auto piece = [](int64_t total, int64_t unit, int64_t parts, int64_t index) {
      const int64_t first = part_start(total, unit, parts, index);
      return Range{first, part_start(total, unit, parts, index + 1) - first};
    };
    return {piece(plan.images, 1, image_parts, index / column_parts / row_parts),
            piece(plan.height.results, 1, row_parts, index / column_parts % row_parts),
            piece(plan.width.results, lanes, column_parts, index % column_parts)};
  }

 private:
  void cut() {
    const int64_t columns = plan.width.results, vectors = divide_up(columns, lanes);
    const auto refine = [](int64_t& parts, int64_t most) {
      return parts < most && (parts = lesser(most, parts + 1 + parts / 16));
    };
    do {
      largest = {{0, divide_up(plan.images, image_parts)},
                 {0, divide_up(plan.height.results, row_parts)},
                 {0, lesser(columns, divide_up(vectors, column_parts) * lanes)}};
      blocked = Blocked(plan, largest);
      parts = plan.groups * image_parts * row_parts * column_parts * panels;
      const bool fits = largest.pixels() <= most_block_pixels && blocked.vectors() <= room_vectors;
      const bool is_even = parts % shares == 0 || parts >= 8 * shares;
      if (largest.pixels() <= 64 ? fits || largest.images.count == 1 : fits && is_even) break;
    } while (refine(image_parts, plan.images) || refine(row_parts, plan.height.results) ||
             refine(column_parts, vectors));
  }

  void list_passes() {
    int64_t level = 0;
    for (const Step& step : plan.order) {
      levels = greater_of(levels, level += step.starts), level -= step.merges;
      const int64_t count = greater_of<int64_t>(1, divide_up(step.count, most_pass_terms));
      for (int64_t index = 0; index < count; ++index) {
        Step piece = step;
        piece.first += part_start(step.count, lanes, count, index);
        piece.count = step.first + part_start(step.count, lanes, count, index + 1) - piece.first;
        if (index) piece.starts = false;
        if (index + 1 < count) piece.merges = piece.adds_bias = 0;
        const Range weights = packed || !piece.count ? Range{} : weights_for(piece);
        passes.data[pass_count++] = {piece, weights};
        most_packed = greater_of(most_packed, weights.count);
      }
    }
  }

  // Where a step's weights lie among others, those of all its channels are packed at once.
  Range weights_for(const Step& step) const {
    const auto span = [&](int64_t first, int64_t last) {
      int32_t lowest = INT32_MAX, highest = 0;
      for (const Term* term = terms.data + first; term != terms.data + last; ++term)
        lowest = lesser(lowest, term->weight), highest = greater_of(highest, term->weight);
      return Range{lowest, highest + 1 - lowest};
    };
    const int64_t last = step.first + step.count, group = plan.channels_at_once * plan.taps();
    const Range own = span(step.first, last);
    if (own.count == step.count) return own;
    return span(step.first / group * group, lesser(round_up(last, group), plan.terms()));
  }
};

class SparseHand {
 public:
  SparseHand(const Sparse& job, Member& member)
      : job_(job),
        plan_(job.plan),
        member_(member),
        room_((job.most_packed * panel_vectors + job.levels * level_vectors + job.blocked.vectors()) * lanes),
        sums_(reinterpret_cast<Floats*>(room_.data) + job.most_packed * panel_vectors),
        image_(sums_ + job.levels * level_vectors),
        nonzeros_(job.blocked.vectors()),
        lists_(divide_up(job.largest.pixels(), tile_pixels) * (plan_.terms() + job.pass_count)) {}
  bool has_memory() const { return job_.pass_count && room_.data && nonzeros_ && lists_; }

  [[gnu::noinline]] void run(int64_t index) {
    if (std::exchange(copied_, index / job_.panels) != index / job_.panels) {
      const int64_t blocks = job_.parts / job_.panels / plan_.groups;
      block_ = job_.block(copied_ % blocks), group_ = copied_ / blocks;
      const float* const images = job_.images + group_ * plan_.channels * plan_.image_channel_step;
      copy_block(plan_, job_.blocked, block_, images, image_, nonzeros_.data);
      place_tiles();
      list_tiles_terms();
    }
    const int64_t panel = group_ * job_.panels + index % job_.panels;
    const auto [row, rows] = rows_of_panel(plan_, panel);
    sum(row, rows, job_.packed ? job_.packed + panel * packed_floats(plan_) : nullptr);
    for (int64_t number = 0; number < block_.images.count; ++number) write(number, row, rows);
  }

 private:
  // Where an image is spread, pixels that lie as far apart meet its zeros at the same taps.
  void place_tiles() {
    const int64_t rows = block_.rows.count, columns = block_.columns.count;
    const int64_t down = plan_.height.spread, across = plan_.width.spread;
    int32_t* next = places_;
    for (int64_t top = 0; top < lesser(down, rows); ++top) {
      for (int64_t left = 0; left < lesser(across, columns); ++left) {
        for (int64_t number = 0; number < block_.images.count; ++number) {
          for (int64_t row = top; row < rows; row += down) {
            for (int64_t column = left; column < columns; column += across) {
              turns_[(number * rows + row) * columns + column] = next - places_;
              *next++ = job_.blocked.of_result(number, row, column);
            }
          }
        }
      }
    }
    tiles_ = divide_up(block_.pixels(), tile_pixels);
    for (; next != places_ + tiles_ * tile_pixels; ++next) *next = next[-1];
  }

  [[gnu::noinline]] void list_tiles_terms() {
    uint8_t* next = lists_.data;
    const LaneBits always = job_.can_skip() ? 0 : ~0, *const nonzeros = nonzeros_.data;
    const int32_t* const end = places_ + tiles_ * tile_pixels;
    for (int64_t pass = 0; pass < job_.pass_count; ++pass) {
      const Step step = job_.passes.data[pass].step;
      const Term* const terms = job_.terms.data + step.first;
      for (const int32_t* tile = places_; tile != end; tile += tile_pixels) {
        const int32_t places[] = {tile[0], tile[1], tile[2]};
        next = list_taken(terms, step.count, places, nonzeros, always, next);
      }
    }
    // Each term that is taken asks for its share of the weights that come next.
    pace_ = lesser<int64_t>(64, divide_up(plan_.terms() * panel_rows * sizeof(float), next - lists_.data));
  }

  void sum(int64_t row, int64_t rows, const float* packed) {
    const auto take = pass_for(divide_up(rows, lanes));
    BlockTiles tiles{tiles_, places_, image_, job_.terms.data, lists_.data};
    tiles.top = sums_ - level_vectors, tiles.zero = plan_.order.zero();
    Floats bias[panel_vectors];
    for (int64_t j = 0; job_.bias && j < rows; j += lanes)
      bias[j / lanes] = load_spaced(job_.bias + (row + j) * plan_.bias_step, plan_.bias_step, rows - j);
    tiles.bias = bias;
    if (packed) member_.doubts.look_at(read_vector<Floats>(packed));
    const float* const weights = job_.weights + row * plan_.weight_row_step;
    Range held{};
    for (int64_t pass = 0; pass < job_.pass_count; ++pass) {
      const auto& [step, wanted] = job_.passes.data[pass];
      const float* ahead;
      if (packed) {
        tiles.panel = packed + lanes;
        ahead = tiles.panel + (step.first + step.count) * panel_rows;
      } else {
        if (wanted.count && (wanted.first < held.first || wanted.first + wanted.count > held.first + held.count)) {
          held = wanted;
          member_.doubts.look_at(pack_panel(plan_, weights, rows, held, room_.data));
        }
        tiles.panel = room_.data - held.first * panel_rows;
        ahead = weights + rows * plan_.weight_row_step + step.first * panel_rows;
      }
      tiles.ahead = {reinterpret_cast<uintptr_t>(ahead), pace_};
      take(step, tiles);
    }
  }

  // The results of one image of the block.
  [[gnu::noinline]] void write(int64_t number, int64_t row, int64_t rows) {
    const Matrix steps = plan_.out;
    const int64_t area = block_.area(), vectors = divide_up(rows, lanes);
    const int64_t pixel = block_.rows.first * plan_.width.results + block_.columns.first;
    float* const out = job_.out + (block_.images.first + number) * steps.batch + row * steps.row + pixel * steps.column;
    const int32_t* const turns = turns_ + number * area;
    Doubts doubts = member_.doubts;
    for (int64_t j = 0; j < vectors; ++j) {
      const auto sum_at = [&](int64_t at) SAFE_LAMBDA { return sums_[turns[at] * vectors + j]; };
      const int64_t count = lesser<int64_t>(lanes, rows - j * lanes);
      float* const to = out + j * lanes * steps.row;
      for (int64_t at = 0; steps.column != 1 && at < area; ++at) {
        doubts.look_at(sum_at(at), count);
        store_spaced(to + at * steps.column, steps.row, sum_at(at), count);
      }
      for (int64_t at = 0; steps.column == 1 && at < area; at += lanes) {
        const int left = lesser<int64_t>(lanes, area - at);
        Floats square[lanes];
#pragma GCC unroll 16
        for (int i = 0; i < lanes; ++i) square[i] = sum_at(at + lesser(i, left - 1));
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < lanes; ++i) {
          if (i >= count) break;
          doubts.look_at(square[i]);
          store_spaced(to + i * steps.row + at, 1, square[i], left);
        }
      }
    }
    member_.doubts = doubts;
    member_.finished(out, rows, steps.row, area, steps.column);
  }

  const Sparse& job_;
  const Plan& plan_;
  Member& member_;
  Workspace room_;
  Floats *const sums_, *const image_;
  Scratch<LaneBits, 0> nonzeros_;
  Scratch<uint8_t, 0> lists_;
  Block block_;
  int64_t copied_ = -1, group_, tiles_, pace_;
  int32_t places_[most_block_pixels], turns_[most_block_pixels];  // the second is the way back
};

// Returns the number of bytes. Each panel starts with the vector that `pack_panel` returned.
template <class T>
int64_t pack_filters(const int64_t* words, const Call* call, void* to) {
  const Plan& plan = *reinterpret_cast<const Plan*>(words);
  const int64_t step = plan.weight_row_step, panels = plan.groups * divide_up(plan.rows, panel_rows);
  const float* const weights = static_cast<const float*>(call->operands[1]);
  const auto pack = [&](int64_t first, int64_t last) {
    for (int64_t panel = first; panel < last; ++panel) {
      float* const own = static_cast<float*>(to) + panel * packed_floats(plan);
      const auto [row, rows] = rows_of_panel(plan, panel);
      write_vector(own, pack_panel(plan, weights + row * step, rows, {0, plan.terms()}, own + lanes));
    }
    return true;
  };
  if (to && !in_shares(panels, divide_up(panels, thread_count()), pack)) pack(0, panels);
  return panels * packed_floats(plan) * sizeof(float);
}

template <class T>
int conv_sparse(const int64_t* plan, const Call* call) {
  Sparse job(plan, *call);
  // A few blocks each pack the weights as they go, in the first cache. Many share one copy.
  if (job.packed || job.parts <= 3 * job.plan.groups * job.panels) return run_parts<SparseHand>(job, *call);
  const Scratch<char, 0> packed(pack_filters<T>(plan, call, nullptr));
  if (!packed) return failed;
  pack_filters<T>(plan, call, packed.data);
  job.packed = reinterpret_cast<const float*>(packed.data), job.most_packed = 0;
  return run_parts<SparseHand>(job, *call);
}

}  // namespace safe::tuned::conv
