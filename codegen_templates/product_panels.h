// Brings a product's operands into the shape that the tiles of product_tiles.h read.
//
// A panel holds a few columns of `right` as floats, term by term, in the order in which the steps
// take the terms. So a tile reads it from front to back, whatever the order of the sum is.
#pragma once

#include "product_plan.h"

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

// For each term, its row in a panel.
inline void find_turns(const Plan& plan, int32_t* turns) {
  int32_t turn = 0;
  for (const Step& step : plan) {
    for (int64_t i = 0; i < step.count; ++i) turns[step.first + i * step.stride] = turn++;
  }
}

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
      for (int i = 0; i < square; ++i) write_vector(panel + turns[k + i] * width + column, block[i]);
    }
    for (; k < terms; ++k) {
      for (int i = 0; i < square; ++i) panel[turns[k] * width + column + i] = scalar_at(lines[i] + k);
    }
  }
}

// A convolution's columns are the places of its result, and its terms are channels times taps.
template <class T>
void pack_windows(const Plan& plan, const T* image, int64_t first, int64_t columns,
                  const int32_t* turns, float* panel) {
  using Places = Vec<int32_t, lanes>;
  const int64_t width = width_for(columns), taps = plan.taps, channels = plan.terms / taps;
  const int64_t channel_step = plan.right.term, table_width = plan.right.line;
  for (int64_t tap = 0; tap < taps; ++tap) {
    const int32_t* const table = plan.places + tap * table_width + plan.right.offset + first;
    for (int64_t column = 0; column < width; column += lanes) {
      const Places places = read_vector<Places>(table + column), is_inside = places >= 0;
      const Places safe_places = places & is_inside;
      // Mostly the lanes that are inside lie side by side, and one load gets them all.
      int32_t start = 0, highest = 0;
      for (int i = 0; i < lanes; ++i) {
        if (places[i] >= 0) start = places[i] - i, highest = greater_of(highest, places[i]);
      }
      bool is_run = true;
      for (int i = 0; i < lanes; ++i) is_run &= places[i] < 0 || places[i] == start + i;
      const int64_t known_end = (channels - 1) * channel_step + highest + 1;
      for (int64_t channel = 0; channel < channels; ++channel) {
        const int64_t base = channel * channel_step;
        const Floats value =
            is_run && base + start >= 0 && base + start + lanes <= known_end
                ? load<lanes>(image + base + start, Full<lanes>{})
                : gather<lanes>(
                      image + base, [&](int i) SAFE_LAMBDA { return safe_places[i]; }, Full<lanes>{});
        write_vector(panel + turns[channel * taps + tap] * width + column, (Places)value & is_inside);
      }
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
      if (plan.taps) pack_windows(plan, right, at, last - at, turns, panels);
      else pack_by_turning(plan, right + at * line, last - at, turns, panels);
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
  int64_t line, term;
};

SAFE_INLINE int64_t staged_size(int64_t terms) { return 8 * (terms + 3 * lanes); }

// Rows of floats whose terms lie side by side are read where they are. Others are copied.
template <class T>
SAFE_INLINE Rows stage(const Plan& plan, const T* left, int64_t count, int64_t until_end, float* staged) {
  const int64_t terms = plan.terms, line = plan.left.line, term = plan.left.term;
  if constexpr (std::is_same_v<T, float>) {
    if (term == 1) return {left, line, 1};
  }
  if (line == 1 && term != 1 && square >= tile_rows) {
    for (int64_t k = 0; k < terms; ++k) {
      __builtin_prefetch(left + k * term + 64 / sizeof(T), 0, 2);
      write_vector(staged + k * square, load_up_to<square>(left + k * term, until_end));
    }
    return {staged, 1, square};
  }
  const int64_t pitch = (divide_up(terms, lanes) | 1) * lanes;  // odd, to spread over the cache
  for (int64_t i = 0; i < count; ++i) {
    const T* const from = left + i * line;
    float* const to = staged + i * pitch;
    int64_t k = 0;
    if (term == 1) {
#pragma GCC unroll 4
      for (; k + lanes <= terms; k += lanes) write_vector(to + k, load<lanes>(from + k, Full<lanes>{}));
    }
    for (; k < terms; k += lanes) write_vector(to + k, load_spaced(from + k * term, term, terms - k));
  }
  return {staged, pitch, 1};
}

}  // namespace safe::products
