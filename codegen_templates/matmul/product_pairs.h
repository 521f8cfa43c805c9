// What tiles need to add two bfloat16 products at once, with the instruction that eager uses.
//
// It takes two terms from each 32-bit lane, adds the product of the upper halves first, and rounds
// as two FMAs do. It takes every denormal for zero and raises no flag, so it runs only where tuning
// has seen eager do the same.
#pragma once

#include "matmul/product_panels.h"

namespace safe::products {

#ifdef SAFE_AVX512
template <class T>
constexpr bool has_pairs = std::is_same_v<T, BFloat16>;
#else
template <class T>
constexpr bool has_pairs = false;
#endif

template <class V>
SAFE_INLINE void accumulate_pairs(V& sum, const float* pair, V pairs) {
  const auto in_each_lane = splat<lanes>(read_vector<uint32_t>(pair));
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(in_each_lane), "v"(pairs));
}

// Folds every two rows of each packed panel into one, in the first half of the panel's place.
inline void pair_up(float* panels, int64_t terms, int64_t columns) {
  for (; columns > 0; columns -= panel_width, panels += terms * panel_width) {
    const int64_t width = width_for(columns);
    for (int64_t at = 0; at < terms / 2 * width; at += width) {
      for (int64_t j = 0; j < width; j += lanes) {
        const float* const rows = panels + 2 * at + j;
        write_vector(panels + at + j, read_vector<Words<Floats>>(rows) |
                                          read_vector<Words<Floats>>(rows + width) >> 16);
      }
    }
  }
}

}  // namespace safe::products
