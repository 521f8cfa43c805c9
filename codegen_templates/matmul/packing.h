// Brings a product's operands into the shape that tiles read.
//
// A panel holds two vectors of columns as floats, term by term. It is the same for every order of
// additions and every number of rows, so a frozen weight is packed once.
#pragma once

#include "matmul/plan.h"

namespace safe::tuned::matmul {

constexpr int panel_width = 2 * lanes;

// Writes `count` lines, whose terms lie side by side, as the lanes of `terms` vectors.
// With `Swap`, term k takes the place of term k ^ 1, and `terms` is even.
template <class T, bool Swap = false>
SAFE_INLINE void pack_by_turning(const T* from, int64_t line, int64_t count, int64_t terms,
                                 float* to, int64_t pitch) {
  const T* lines[lanes];  // a line past the end repeats the last, and is never stored
#pragma GCC unroll 16
  for (int i = 0; i < lanes; ++i) lines[i] = from + lesser<int64_t>(i, count - 1) * line;
  Floats block[lanes];
  int64_t k = 0;
  for (; k + lanes <= terms; k += lanes) {
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) block[i] = load<lanes>(lines[i] + k, Full<lanes>{});
    transpose(block);
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) write_vector(to + (k + i) * pitch, block[i ^ Swap]);
  }
  for (; k < terms; ++k) {
    for (int i = 0; i < lanes; ++i) to[k * pitch + i] = scalar_at(lines[i] + (k ^ Swap));
  }
}

// Packs `columns` columns into panels that follow one another.
template <class T, int Width = panel_width, bool Swap = false>
[[gnu::noinline]] void pack(const T* from, const Operand steps, int64_t columns, int64_t terms,
                            float* panels) {
  const auto place = [&](int64_t column)
                         SAFE_LAMBDA { return panels + column / Width * Width * terms + column % Width; };
  if (steps.term == 1 && steps.line != 1) {
    for (int64_t j = 0; j < columns; j += lanes)
      pack_by_turning<T, Swap>(from + j * steps.line, steps.line, columns - j, terms, place(j), Width);
    return;
  }
  constexpr int64_t terms_ahead = 12;
  const int64_t whole = steps.line == 1 ? columns / Width * Width : 0;
  for (int64_t k = 0; k < terms; ++k, from += steps.term) {
    const int64_t start = (k ^ Swap) * Width;
    for (int64_t j = 0; j < whole; j += Width) {
#pragma GCC unroll 2
      for (int at = 0; at < Width; at += lanes) {
        if (at % 16 == 0) __builtin_prefetch(from + j + at + terms_ahead * steps.term);
        write_vector(panels + j * terms + start + at, load<lanes>(from + j + at, Full<lanes>{}));
      }
    }
    for (int64_t j = whole; j < columns; j += lanes)
      write_vector(place(j) + start, load_spaced(from + j * steps.line, steps.line, columns - j));
  }
}

SAFE_INLINE int64_t staged_pitch(int64_t terms) {
  return (divide_up(terms, lanes) | 1) * lanes;  // odd, to spread over the cache
}

// Copies a tile's rows of `left` as floats whose terms lie side by side. The matrix has
// `until_end` more rows, so that many may be read.
template <class T>
[[gnu::noinline]] void stage(const T* from, const Operand steps, int64_t count, int64_t until_end,
                             int64_t terms, float* staged) {
  const int64_t pitch = staged_pitch(terms);
  int64_t start = 0;
  if (steps.line == 1 && steps.term != 1 && square >= tile_rows && until_end >= square) {
    for (; start + square <= terms; start += square) {
      SquareRow block[square];
#pragma GCC unroll 8
      for (int i = 0; i < square; ++i) {
        const T* const term = from + (start + i) * steps.term;
        __builtin_prefetch(term + 64 / sizeof(T), 0, 2);
        block[i] = load<square>(term, Full<square>{});
      }
      transpose(block);
#pragma GCC unroll 8
      for (int i = 0; i < lesser(square, tile_rows); ++i)
        write_vector(staged + i * pitch + start, block[i]);
    }
  }
  for (int64_t i = 0; i < count; ++i, from += steps.line, staged += pitch) {
    int64_t k = start;
    if (steps.term == 1) {
#pragma GCC unroll 4
      for (; k + lanes <= terms; k += lanes)
        write_vector(staged + k, load<lanes>(from + k, Full<lanes>{}));
    }
    for (; k < terms; k += lanes)
      store_spaced(staged + k, 1, load_spaced(from + k * steps.term, steps.term, terms - k), terms - k);
  }
}

}  // namespace safe::tuned::matmul
