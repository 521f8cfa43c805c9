// Stand-ins for functions whose results in MKL are nearly always the correctly rounded ones.
//
// Such a function is estimated to more than a float's precision, and is left open where the
// estimate lies close to a tie between two floats.
#pragma once

#include "math/estimate_tables.h"
#include "math/stand_ins.h"

#ifdef SAFE_AVX2
namespace safe::estimates {

// A table of 32 rows. Each lane looks one up, by the five lowest bits of its index.
template <int Columns>
struct Table {
  static constexpr int padded = (Columns + 7) / 8 * 8;
  alignas(64) float cells[32 * padded] = {};

  constexpr Table(const float (&rows)[32][Columns]) {
    for (int i = 0; i < 32; ++i) {
      for (int j = 0; j < Columns; ++j) cells[lanes == 16 ? j * 32 + i : i * padded + j] = rows[i][j];
    }
  }

  SAFE_INLINE void look_up(Ints index, Floats (&row)[padded]) const {
#pragma GCC unroll 16
    for (int j = 0; j < Columns; j += lanes == 16 ? 1 : 8) {
#ifdef SAFE_AVX512
      row[j] = read_vector<Floats>(cells + j * 32);
      asm("vpermt2ps %2, %1, %0" : "+v"(row[j]) : "v"(index), "vm"(*(const Floats*)(cells + j * 32 + 16)));
#else
      Floats square[8];
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) square[i] = read_vector<Floats>(cells + (index[i] & 31) * padded + j);
      transpose(square);
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) row[j + i] = square[i];
#endif
    }
  }
};

// An odd function that levels off, as a polynomial on each of 32 pieces. Its slope and its value
// at a piece's centre each take two floats.
template <class Pieces>
struct Odd {
  static constexpr int columns = sizeof(Pieces::rows[0]) / sizeof(float);
  static constexpr Table<columns> table{Pieces::rows};
  enum { margin, centre, value, value_tail, slope, slope_tail };

  static SAFE_INLINE Answer at(Floats x) {
    const Ints sign = (Ints)x & INT32_MIN, magnitude = (Ints)x ^ sign;
    const Floats size = smaller_or_second(all(Pieces::limit), (Floats)magnitude);
    Floats row[table.padded];
    table.look_up(((Ints)fma(size, all(Pieces::scale), all(1)) >> 20) + 8, row);
    const Floats offset = size - row[centre], head = fma(row[slope], offset, row[value]);
    Floats rest = row[columns - 1];
#pragma GCC unroll 8
    for (int j = columns - 2; j >= slope_tail; --j) rest = fma(rest, offset, row[j]);
    const Floats lost = fma(row[slope], offset, row[value] - head) + row[value_tail];
    const Ints is_tiny = (Words<Floats>)magnitude - 1 < 0x12000000;  // but not zero
    // MKL's result, unrounded, lies within `head * margin` of `head + tail`.
    const Floats tail = fma(rest, offset, lost);
    const Floats above = head + fma(head, row[margin], tail), below = head + fma(-head, row[margin], tail);
    return {(Floats)((Ints)above ^ sign), (above != below) | is_tiny};
  }
};

using Tanh = Odd<TanhPieces>;
using Erf = Odd<ErfPieces>;

}  // namespace safe::estimates
#endif
