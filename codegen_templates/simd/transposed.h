// Reads a tensor across its rows: a patch at a time, turned in registers.
#pragma once

#include "simd/memory.h"

namespace safe {

// Long rows keep the stores streaming. At a power of two they would all share a few cache sets.
constexpr int64_t patch_rows = 8, patch_columns = 1008;

// Fills a patch whose row r starts at `from[start(r)]` and goes on in steps of `step`.
template <class T, class Start>
SAFE_INLINE void read_patch(Held<T>* patch, const T* from, Start start, int64_t step, int64_t rows,
                            int64_t width) {
  constexpr int L = lesser<int>(8, lanes_for<Held<T>>);
  for (int64_t row = 0; row < rows;) {
    const T* const first = from + start(row);
    Held<T>* const to = patch + row * patch_columns;
    bool side_by_side = row + L <= rows && width >= L;
    for (int k = 1; side_by_side && k < L; ++k) side_by_side = from + start(row + k) == first + k;
    if (!side_by_side) {
      for (int64_t i = 0; i < width; ++i) to[i] = broadcast<L>(first + i * step)[0];
      row += 1;
      continue;
    }
    for (int64_t next = 0; next < width; next += L) {
      const int64_t i = lesser(next, width - L);
      Vec<Held<T>, L> square[L];
#pragma GCC unroll 8
      for (int k = 0; k < L; ++k) square[k] = load<L>(first + (i + k) * step, Full<L>{});
      transpose(square);
#pragma GCC unroll 8
      for (int k = 0; k < L; ++k) write_vector(to + k * patch_columns + i, square[k]);
    }
    row += L;
  }
}

}  // namespace safe
