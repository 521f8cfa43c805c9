// Tiles that skip the zeros of an image, of which a ReLU leaves many.
//
// A tile's lanes are output channels, and its rows are a few pixels that lie side by side. It takes
// a term unless that is zero for all of them. With finite weights, a term that is skipped could
// only have changed the sign of a zero, and results.h settles those.
#pragma once

#include "conv/blocked.h"
#include "conv/terms.h"
#include "matmul/packing.h"

namespace safe::tuned::conv {

// Neighbours have most of their zeros in common, but each further pixel leaves fewer to skip.
constexpr int tile_pixels = 3, panel_vectors = 4, panel_rows = panel_vectors * lanes;
// The weights of a pass stay in a core's first cache while all the tiles of a block take them.
constexpr int64_t most_pass_terms = 144, most_block_pixels = 228;
// The running sums of a block are a stack of such levels, each pixel by pixel.
constexpr int64_t level_vectors = (most_block_pixels + 1) * panel_vectors;

// A row's weights are packed in the turn in which they lie, or by channels if there are gaps.
inline int32_t packed_place(const Plan& plan, int64_t channel, int64_t down, int64_t across) {
  if (plan.row_span() == plan.terms()) return channel * plan.weight_channel_step + plan.weight_of(0, down, across);
  return (channel * plan.height.taps + down) * plan.width.taps + across;
}

// Packs some of the weights of a panel's rows. Returns ones if they are all finite, and else a NaN
// among them.
[[gnu::noinline]] inline Floats pack_panel(const Plan& plan, const float* from, int64_t rows, Range some, float* to) {
  const int64_t step = plan.weight_row_step, terms = some.count;
  if (plan.row_span() == plan.terms()) {
    for (int64_t j = 0; j < rows; j += lanes)
      matmul::pack_by_turning(from + j * step + some.first, step, rows - j, terms, to + j, panel_rows);
  } else {
    for (uint32_t k = 0, taps = plan.taps(), across = plan.width.taps; k < terms; ++k) {
      const uint32_t term = some.first + k, tap = term % taps;
      const float* const weights = from + term / taps * plan.weight_channel_step + plan.weight_of(0, tap / across, tap % across);
      for (int64_t j = 0; j < rows; j += lanes)
        write_vector(to + k * panel_rows + j, load_spaced(weights + j * step, step, rows - j));
    }
  }
  Floats nans[panel_vectors] = {};
  for (int64_t k = 0; k < terms; ++k, to += panel_rows) {
#pragma GCC unroll 4
    for (int j = 0; j < panel_vectors; ++j) {
      if (j * lanes < rows) accumulate<true>(nans[j], read_vector<Floats>(to + j * lanes), Floats{});
    }
  }
  return nans[0] + nans[1] + nans[2] + nans[3] + 1;
}

// For each byte, the places of its set bits.
struct SetBits {
  uint64_t places[256] = {};
  constexpr SetBits() {
    for (int byte = 0; byte < 256; ++byte) {
      for (int bit = 7; bit >= 0; --bit) {
        if (byte >> bit & 1) places[byte] = places[byte] << 8 | bit;
      }
    }
  }
};
inline constexpr SetBits set_bits;

// Writes how many of these terms a tile takes, and then their numbers. Returns the list's end.
// It takes every term if `always` is all ones.
SAFE_INLINE uint8_t* list_taken(const Term* terms, int64_t count, const int32_t* places,
                                const LaneBits* nonzeros, LaneBits always, uint8_t* list) {
  uint8_t* next = list + 1;
  for (int64_t k = 0; k < count; k += lanes) {
    const LaneBits* const of_terms = nonzeros + uint32_t(terms[k].image) / lanes;
    uint32_t bits = always;
#pragma GCC unroll 4
    for (int i = 0; i < tile_pixels; ++i) bits |= of_terms[places[i]];
    if (count - k < lanes) bits &= (1 << (count - k)) - 1;
#pragma GCC unroll 2
    for (int at = 0; at < lanes; at += 8) {
      const uint8_t byte = bits >> at;
      write_vector(next, set_bits.places[byte] + (k + at) * 0x0101010101010101);
      next += __builtin_popcount(byte);
    }
  }
  *list = next - list - 1;
  return next;
}

// What the tiles of a block read and write.
struct BlockTiles {
  int64_t count;
  const int32_t* places;  // of each pixel in the copy
  const Floats* image;
  const Term* terms;
  const uint8_t* lists;  // the next that `list_taken` wrote
  const float* panel;
  const Floats* bias;
  Floats* top;  // of the stack
  float zero;
  Ahead ahead;
};

// One pass of every tile. As one loop, it can start on a tile while the last one ends.
template <int W, int R = tile_pixels>
[[gnu::noinline]] void take_pass(const Step step, BlockTiles& tiles) {
  const Term* const terms = tiles.terms + step.first;
  const float* const panel = tiles.panel;
  const uint8_t* list = tiles.lists;
  Ahead ahead = tiles.ahead;
  Floats* top = tiles.top + step.starts * level_vectors;
  tiles.top = top - step.merges * level_vectors;
  const int32_t* places = tiles.places;
  for (const int32_t* const last = places + tiles.count * R; places != last; places += R, top += R * W) {
    Floats sums[R][W];
    if (step.starts) {
      SAFE_EACH_SUM sums[i][j] = splat<lanes>(tiles.zero);
    } else {
      SAFE_EACH_SUM sums[i][j] = top[i * W + j];
    }
    const float* pixels[R];
#pragma GCC unroll 4
    for (int i = 0; i < R; ++i) {
      pixels[i] = reinterpret_cast<const float*>(tiles.image + places[i]);
      asm("" : "+r"(pixels[i]));  // or it is added up again for each term
    }
    const int64_t count = *list++;
    for (const uint8_t* const end = list + count; list != end; ++list) {
      ahead.fetch();
      const Term& term = terms[*list];
      const float* const weights = panel + int64_t{term.weight} * panel_rows;
      Floats left[R];
#pragma GCC unroll 4
      for (int i = 0; i < R; ++i) left[i] = splat<lanes>(pixels[i][term.image]);
#pragma GCC unroll 4
      for (int j = 0; j < W; ++j) {
        Floats right = read_vector<Floats>(weights + j * lanes);
        asm("" : "+v"(right));  // or it is loaded again for each pixel
#pragma GCC unroll 4
        for (int i = 0; i < R; ++i) accumulate<true>(sums[i][j], left[i], right);
      }
    }
    Floats* to = top;
    for (int64_t merges = step.merges; merges; --merges) {
      to -= level_vectors;
      SAFE_EACH_SUM sums[i][j] += to[i * W + j];
    }
    if (step.adds_bias) {
      SAFE_EACH_SUM sums[i][j] += tiles.bias[j];
    }
    SAFE_EACH_SUM to[i * W + j] = sums[i][j];
  }
  tiles.lists = list, tiles.ahead = ahead;
}

template <int W = panel_vectors>
auto pass_for(int64_t vectors) {
  if constexpr (W > 1) {
    if (vectors < W) return pass_for<W - 1>(vectors);
  }
  return take_pass<W>;
}

}  // namespace safe::tuned::conv
