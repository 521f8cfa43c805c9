// A direct convolution. A tile's lanes are pixels, and the weights are read where they lie.
#pragma once

#include "conv/planes.h"
#include "conv/terms.h"

namespace safe::tuned::conv {

struct DirectTiles : PlainTiles {
  struct Tile : tuned::Tile {
    const Term* terms;
  };
  static float left_at(const Tile& tile, int64_t i, int64_t k) {
    return tile.left[i * tile.left_line + tile.terms[k].weight];
  }
  static const float* right_at(const Tile& tile, int64_t j, int64_t k) {
    return tile.right + tile.terms[k].image + j * lanes;
  }

  template <int R, int W>
  static SAFE_INLINE void add_terms(const Step& step, Tile& tile, Floats (&sums)[R][W]) {
    const float* rows[R];
    tile.point_at_rows(rows);
    Ahead ahead = tile.ahead[0];
    const float* const planes = tile.right;
    const int64_t stride = step.stride;
    const Term* term = tile.terms + step.first;
    for (const Term* const end = term + step.count * stride; term != end; term += stride) {
      if constexpr (R > 1) ahead.fetch();
      const float* const from = planes + term->image;
      const int64_t at = term->weight;
      Floats right[W];
#pragma GCC unroll 8
      for (int j = 0; j < W; ++j) right[j] = read_vector<Floats>(from + j * lanes);
      SAFE_EACH_SUM accumulate<true>(sums[i][j], splat<lanes>(rows[i][at]), right[j]);
    }
    tile.ahead[0] = ahead;
  }
};

// A unit is one slice of one group of one image. A part takes a run of pixels and of rows from
// some units. Those that share their planes follow one another.
template <class T>
struct Direct {
  // The planes that are filled at once are to stay in a core's second cache.
  static constexpr int64_t room_floats = (lanes == 16 ? 448 : 192) * 256;
  const Plan& plan;
  const T *const images, *const weights, *const bias;
  T* const out;
  const int64_t shares;
  static constexpr unsigned watched = Flags::to_watch<T>();
  int64_t units, area, first_pixel, pixels, unit_parts, pixel_parts, row_parts, parts;
  Planes planes;
  Scratch<Term, 0> terms;

  Direct(const int64_t* words, const Call& call)
      : plan(*reinterpret_cast<const Plan*>(words)),
        images(static_cast<const T*>(call.operands[0])),
        weights(static_cast<const T*>(call.operands[1])),
        bias(static_cast<const T*>(call.operands[2])),
        out(static_cast<T*>(call.results[0])),
        shares(share_count(plan.images * plan.groups * plan.rows * plan.columns * plan.terms())),
        terms(plan.terms()) {
    area = plan.height.results * plan.width.results;
    units = plan.images * plan.groups * plan.depth.results;
    const bool is_flat = plan.depth.results == 1;
    first_pixel = is_flat ? plan.first_column : 0, pixels = is_flat ? plan.columns : area;
    cut();
    if (!terms) return;
    const auto of_tap = [&](auto... tap) { return Term{int32_t(plan.weight_of(tap...)), int32_t(planes.place(plan, tap...))}; };
    const Term step{int32_t(plan.weight_channel_step), int32_t(planes.floats())};
    list_terms(plan, of_tap, [step](int32_t at) { return Term{at * step.weight, at * step.image}; }, terms.data);
  }

  bool doubts_plus_zero() const { return plan.doubts_plus_zero(bias); }
  int64_t units_at_once() const { return divide_up(units, unit_parts); }
  int64_t unit_floats() const { return plan.channels * planes.floats(); }

 private:
  void cut() {
    const int64_t vectors = divide_up(pixels, lanes), wanted = shares > 1 ? 8 * shares : 1;
    const auto try_parts = [&](int64_t count) {
      pixel_parts = count, planes = Planes(plan, divide_up(vectors, count) * lanes);
    };
    const int64_t most = divide_up(vectors, tile_vectors);
    // A run that is too short spends its time on the halo and on calls of the epilogue.
    const int64_t fine = lesser(divide_up(wanted, units), vectors / (6 * tile_vectors));
    try_parts(greater_of<int64_t>(1, fine > shares ? fine / shares * shares : fine));
    while (pixel_parts < most && unit_floats() > room_floats)
      try_parts(lesser(most, pixel_parts + 1 + pixel_parts / 8));
    // Where the weights are the larger operand, several images take each row while it is cached.
    const bool weights_are_larger = plan.groups == 1 && plan.rows > pixels;
    const int64_t fitting = greater_of<int64_t>(1, room_floats / unit_floats());
    const int64_t small = lesser(greater_of<int64_t>(1, 4096 / unit_floats()), divide_up(units, wanted));
    unit_parts = divide_up(units, weights_are_larger ? fitting : small);
    row_parts = lesser(divide_up(wanted, unit_parts * pixel_parts), divide_up(plan.rows, 2 * tile_rows));
    parts = unit_parts * pixel_parts * row_parts;
  }
};

template <class T, class Tiles>
class DirectHand {
 public:
  DirectHand(const Direct<T>& job, Member& member)
      : job_(job),
        plan_(job.plan),
        member_(member),
        row_span_(job.plan.row_span()),
        widened_floats_(sizeof(T) == 4 ? 0 : Tiles::most_rows * round_up(row_span_, lanes)),
        room_(widened_floats_ + job.units_at_once() * job.unit_floats()),
        copies_(most_copies(job.plan, job.planes)) {}
  bool has_memory() const { return room_.data && copies_ && job_.terms; }

  [[gnu::noinline]] void run(int64_t index) {
    const Direct<T>& job = job_;
    const int64_t row_part = index % job.row_parts, source = index / job.row_parts;
    const int64_t pixel_part = source % job.pixel_parts, unit_part = source / job.pixel_parts;
    first_unit_ = part_start(job.units, 1, job.unit_parts, unit_part);
    last_unit_ = part_start(job.units, 1, job.unit_parts, unit_part + 1);
    first_ = job.first_pixel + part_start(job.pixels, lanes, job.pixel_parts, pixel_part);
    last_ = job.first_pixel + part_start(job.pixels, lanes, job.pixel_parts, pixel_part + 1);
    if (std::exchange(filled_, source) != source) fill();
    const int64_t top = plan_.first_row + part_start(plan_.rows, tile_rows, job.row_parts, row_part);
    const int64_t bottom = plan_.first_row + part_start(plan_.rows, tile_rows, job.row_parts, row_part + 1);
    // Results go to the epilogue as soon as they make long runs in memory.
    const int64_t band = plan_.out.column == 1 ? 4 * tile_rows : bottom - top;
    for (int64_t start = top; start < bottom; start += band) {
      const int64_t end = lesser(start + band, bottom);
      for (int64_t row = start, rows; row < end; row += rows) {
        rows = Tiles::most_rows > 1 ? rows_of(end - row) : 1;
        for (int64_t unit = first_unit_; unit < last_unit_; ++unit) run_rows(unit, row, rows);
      }
      for (int64_t unit = first_unit_; unit < last_unit_; ++unit) {
        member_.finished(out_at(Unit(plan_, unit), start, first_), end - start, plan_.out.row,
                         last_ - first_, plan_.out.column);
      }
    }
  }

 private:
  struct Unit {
    uint32_t slice, group, image;
    Unit(const Plan& plan, uint32_t index)
        : slice(index % uint32_t(plan.depth.results)),
          group(index / uint32_t(plan.depth.results) % uint32_t(plan.groups)),
          image(index / uint32_t(plan.depth.results) / uint32_t(plan.groups)) {}
  };

  float* planes_of(int64_t unit) const {
    return room_.data + widened_floats_ + (unit - first_unit_) * job_.unit_floats();
  }
  T* out_at(const Unit& unit, int64_t row, int64_t pixel) const {
    return job_.out + unit.image * plan_.out.batch + (unit.group * plan_.group_rows + row) * plan_.out.row +
           (unit.slice * job_.area + pixel) * plan_.out.column;
  }

  void fill() {
    for (int64_t index = first_unit_; index < last_unit_; ++index) {
      const Unit unit(plan_, index);
      const int64_t place = unit.slice * job_.area + first_;
      if (std::exchange(listed_, place) != place)
        copies_end_ = list_copies(plan_, job_.planes, unit.slice, first_, last_ - first_, copies_.data);
      const T* const image = job_.images + unit.image * plan_.image_step +
                             unit.group * plan_.channels * plan_.image_channel_step;
      fill_planes(plan_, job_.planes, copies_.data, copies_end_, image, planes_of(index));
    }
  }

  void point_at_weights(Tile& tile, const T* weights, int64_t rows) {
    tile.row_count = rows;
    if constexpr (std::is_same_v<T, float>) {
      tile.left = weights, tile.left_line = plan_.weight_row_step;
    } else {
      tile.left = room_.data, tile.left_line = round_up(row_span_, lanes);
      for (int64_t i = 0; i < rows; ++i, weights += plan_.weight_row_step) {
        for (int64_t k = 0; k < row_span_; k += lanes)
          write_vector(room_.data + i * tile.left_line + k, load_up_to<lanes>(weights + k, row_span_ - k));
      }
    }
  }

  void run_rows(int64_t index, int64_t row, int64_t rows) {
    const Unit unit(plan_, index);
    const int64_t channel = unit.group * plan_.group_rows + row;
    const T* const weights = job_.weights + channel * plan_.weight_row_step;
    DirectTiles::Tile tile;
    tile.terms = job_.terms.data;
    point_at_weights(tile, weights, rows);
    if (job_.bias)
      tile.bias = buffers_.bias({0, plan_.bias_step, 0}, job_.bias + channel * plan_.bias_step, rows, 1);
    const int64_t vectors = divide_up(last_ - first_, lanes);
    const uint32_t tiles = divide_up(vectors, Tiles::most_vectors);
    const int64_t pace = uint32_t(tile_rows * sizeof(T) + tiles - 1) / tiles;
    tile.ahead[0] = {reinterpret_cast<uintptr_t>(weights + rows * plan_.weight_row_step), pace};
    const int64_t narrow = uint32_t(vectors) / tiles, wider = vectors - narrow * tiles;
    for (int64_t turn = 0, at = 0; turn < tiles; ++turn) {
      const int64_t count = narrow + (turn < wider), columns = lesser(count * lanes, last_ - first_ - at);
      tile.right = planes_of(index) + at;
      buffers_.write(tile, plan_.out, out_at(unit, row, first_ + at), columns, &member_.doubts,
                     [&]() SAFE_LAMBDA { follow<Tiles>(plan_.order, tile, count); });
      at += columns;
    }
  }

  const Direct<T>& job_;
  const Plan& plan_;
  Member& member_;
  const int64_t row_span_, widened_floats_;
  Workspace room_;
  Scratch<Copy, 0> copies_;
  const Copy* copies_end_ = nullptr;
  TileBuffers<Tiles::most_rows, Tiles::most_vectors * lanes> buffers_;
  int64_t first_unit_, last_unit_, first_, last_, filled_ = -1, listed_ = -1;
};

template <class T>
int conv_direct(const int64_t* plan, const Call* call) {
  return run_parts<DirectHand<T, DirectTiles>>(Direct<T>(plan, *call), *call);
}

}  // namespace safe::tuned::conv
