// Brings a product's operands into the shape that the tiles of product_tiles.h read.
//
// A panel holds a few columns of `right` as floats, term by term, in the order in which the steps
// take the terms. So a tile reads it from front to back, whatever the order of the sum is.
#pragma once

#include "matmul/product_plan.h"

namespace safe::products {

// A tile's sums, one row of a panel and one element of `left` just fit in the registers.
constexpr int tile_rows = 6, tile_vectors = lanes == 16 ? 4 : 2;
constexpr int panel_width = tile_vectors * lanes;
constexpr int square = lesser(lanes, 8);
using SquareRow = Vec<float, square>;

// The last panel is only as many vectors wide as it must be.
SAFE_INLINE int64_t width_for(int64_t columns) {
  return divide_up(lesser<int64_t>(columns, panel_width), lanes) * lanes;
}

// The steps of a plan as tiles take them. The terms are listed in their turn, so steps that only
// go on adding become one.
class Course {
 public:
  Course(const Plan& plan, int64_t term_step)
      : terms_(plan.terms), tables_(2 * terms_), steps_(plan.step_count) {
    if (!*this) return;
    int32_t *const turns = tables_.data, *const places = turns + terms_, turn = 0;
    for (const Step& step : plan) {
      for (int64_t i = 0, k = step.first; i < step.count; ++i, k += step.stride) {
        places[turn] = k * term_step, turns[k] = turn++;
      }
      Step* const last = end_ - 1;
      if (step.start || last->merges || last->adds_bias || last->fused != step.fused)
        *end_++ = step;
      else
        last->count += step.count, last->merges = step.merges, last->adds_bias = step.adds_bias;
    }
  }
  // From here on a turn is two terms that lie side by side. Every step must take whole pairs.
  void count_in_pairs() {
    int32_t* const places = tables_.data + terms_;
    for (int64_t turn = 0; turn < terms_ / 2; ++turn) places[turn] = places[2 * turn] / 2;
    for (Step* step = steps_.data; step != end_; ++step) step->count /= 2;
  }
  explicit operator bool() const { return tables_ && steps_; }
  const int32_t* turns() const { return tables_.data; }  // for each term, its row in a panel
  const int32_t* places() const {
    return tables_.data + terms_;
  }  // for each turn, its place in `Rows`
  const Step* begin() const { return steps_.data; }
  const Step* end() const { return end_; }

 private:
  const int64_t terms_;
  Scratch<int32_t, 0> tables_;
  Scratch<Step, 0> steps_;
  Step* end_ = steps_.data;
};

template <class T>
void pack_by_turning(const Plan& plan, const T* right, int64_t columns, const int32_t* turns,
                     float* panel) {
  const int64_t width = width_for(columns), terms = plan.terms, line = plan.right.line;
  for (int64_t column = 0; column < width; column += square) {
    const T* lines[square];  // a column past the end repeats the last, and is never stored
    for (int i = 0; i < square; ++i) lines[i] = right + lesser(column + i, columns - 1) * line;
    int64_t k = 0;
    for (; k + square <= terms; k += square) {
      SquareRow block[square];
#pragma GCC unroll 8
      for (int i = 0; i < square; ++i) block[i] = load<square>(lines[i] + k, Full<square>{});
      transpose(block);
#pragma GCC unroll 8
      for (int i = 0; i < square; ++i)
        write_vector(panel + turns[k + i] * width + column, block[i]);
    }
    for (; k < terms; ++k) {
      for (int i = 0; i < square; ++i)
        panel[turns[k] * width + column + i] = scalar_at(lines[i] + k);
    }
  }
}

// A convolution's columns are the places of its result, and its terms are channels times taps.
template <class T>
void pack_windows(const Plan& plan, const T* image, int64_t first, int64_t columns,
                  const int32_t* turns, float* panel) {
  const Plan own = plan;  // no store can change a copy
  const int64_t width = width_for(columns), channels = own.terms / own.taps;
  const int32_t middle =
      greater_of(own.places[own.taps / 2 * own.right.line + own.right.offset + first], 0);
  for (int64_t channel = 0; channel < channels; ++channel, image += own.right.term) {
    __builtin_prefetch(image + 4 * own.right.term + middle + panel_width);
    for (int64_t tap = 0; tap < own.taps; ++tap) {
      float* const row = panel + *turns++ * width;
      for (int64_t j = 0; j < width; j += lanes)
        write_vector(row + j, load_window(own, image, first + j, tap));
    }
  }
}

// Packs the columns [first, last) into panels that follow one another.
template <class T>
__attribute__((noinline)) void pack(const Plan& plan, const T* right, int64_t first, int64_t last,
                                    const int32_t* turns, float* panels) {
  const int64_t terms = plan.terms, line = plan.right.line, term = plan.right.term;
  if (plan.taps || (term == 1 && line != 1)) {
    for (int64_t at = first; at < last; at += panel_width, panels += terms * panel_width) {
      if (plan.taps)
        pack_windows(plan, right, at, last - at, turns, panels);
      else
        pack_by_turning(plan, right + at * line, last - at, turns, panels);
    }
    return;
  }
  constexpr int64_t terms_ahead = 12;
  for (int64_t k = 0; k < terms; ++k) {
    float* panel = panels;
    const int64_t turn = turns[k];
    for (int64_t at = first; at < last; at += panel_width, panel += terms * panel_width) {
      const T* const from = right + k * term + at * line;
      if (line == 1 && at + panel_width <= last) {
#pragma GCC unroll 4
        for (int j = 0; j < panel_width; j += lanes) {
          if (j % 16 == 0) __builtin_prefetch(from + j + terms_ahead * term);
          write_vector(panel + turn * panel_width + j, load<lanes>(from + j, Full<lanes>{}));
        }
        continue;
      }
      const int64_t width = width_for(last - at);
      for (int64_t j = 0; j < width; j += lanes) {
        write_vector(panel + turn * width + j, load_spaced(from + j * line, line, last - at - j));
      }
    }
  }
}

// A tile's rows of `left`, as floats.
struct Rows {
  const float* data;
  int64_t line;
};

// Rows that lie side by side stay so when they are copied.
SAFE_INLINE int64_t staged_term_step(const Plan& plan) {
  return plan.left.line == 1 && plan.left.term != 1 && square >= tile_rows ? square : 1;
}

SAFE_INLINE int64_t staged_size(int64_t terms) { return 8 * (terms + 3 * lanes); }

// Rows of floats whose terms lie side by side are read where they are. Others are copied.
template <class T>
SAFE_INLINE Rows stage(const Plan& plan, const T* left, int64_t count, int64_t until_end,
                       float* staged) {
  const int64_t terms = plan.terms, line = plan.left.line, term = plan.left.term;
  if constexpr (std::is_same_v<T, float>) {
    if (term == 1) return {left, line};
  }
  if (staged_term_step(plan) != 1) {
    for (int64_t k = 0; k < terms; ++k) {
      __builtin_prefetch(left + k * term + 64 / sizeof(T), 0, 2);
      write_vector(staged + k * square, load_up_to<square>(left + k * term, until_end));
    }
    return {staged, 1};
  }
  const int64_t pitch = (divide_up(terms, lanes) | 1) * lanes;  // odd, to spread over the cache
  for (int64_t i = 0; i < count; ++i) {
    const T* const from = left + i * line;
    float* const to = staged + i * pitch;
    int64_t k = 0;
    if (term == 1) {
#pragma GCC unroll 4
      for (; k + lanes <= terms; k += lanes)
        write_vector(to + k, load<lanes>(from + k, Full<lanes>{}));
    }
    for (; k < terms; k += lanes)
      write_vector(to + k, load_spaced(from + k * term, term, terms - k));
  }
  return {staged, pitch};
}

}  // namespace safe::products
