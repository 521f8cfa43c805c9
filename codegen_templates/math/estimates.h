// Stand-ins for MKL's float32 functions, which are slow on CPUs that MKL is not tuned for.
//
// MKL's results are nearly always the correctly rounded ones. So a function is estimated to more
// than a float's precision, and MKL is asked only where the estimate lies close to a tie between
// two floats. forms/estimates.py says where that has been compared with MKL on every input.
#pragma once

#include "math/estimate_tables.h"
#include "runtime/routines.h"
#include "simd/arithmetic.h"
#include "simd/casts.h"

#ifdef SAFE_AVX2
namespace safe::estimates {

constexpr int lanes = register_bytes / sizeof(float);
using Floats = Vec<float, lanes>;
using Ints = Vec<int32_t, lanes>;

SAFE_INLINE Floats all(float value) { return splat<lanes>(value); }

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

// The function's size is about `head + tail`, and MKL's, unrounded, lies within `margin` of that.
struct Estimate {
  Floats head, tail, margin;
  Ints sign, is_out_of_range;
};

// An odd function that levels off, as a polynomial on each of 32 pieces. Its slope and its value
// at a piece's centre each take two floats.
template <class Pieces>
struct Odd {
  static constexpr int columns = sizeof(Pieces::rows[0]) / sizeof(float);
  static constexpr Table<columns> table{Pieces::rows};
  enum { margin, centre, value, value_tail, slope, slope_tail };

  static SAFE_INLINE Estimate at(Floats x) {
    const Ints sign = (Ints)x & INT32_MIN, magnitude = (Ints)x ^ sign;
    const Floats size = smaller_or_second(all(Pieces::limit), (Floats)magnitude);
    Floats row[table.padded];
    table.look_up(((Ints)fma(size, all(Pieces::scale), all(1)) >> 20) + 8, row);
    const Floats offset = size - row[centre], head = fma(row[slope], offset, row[value]);
    Floats rest = row[columns - 1];
#pragma GCC unroll 8
    for (int j = columns - 2; j >= slope_tail; --j) rest = fma(rest, offset, row[j]);
    const Floats lost = fma(row[slope], offset, row[value] - head) + row[value_tail];
    const Floats binade = (Floats)((Ints)head & 0x7f800000);
    const Ints is_tiny = (Words<Floats>)magnitude - 1 < 0x12000000;  // but not zero
    return {head, fma(rest, offset, lost), binade * row[margin], sign, is_tiny};
  }
};

using Tanh = Odd<TanhPieces>;
using Erf = Odd<ErfPieces>;

// e^x is 2^(n/32) e^r, for a whole n and a small r.
struct Exp {
  static constexpr Table<2> table{ExpSteps::rows};

  static SAFE_INLINE Estimate at(Floats x) {
    constexpr float shift = 0x1.8p23f;  // a sum with this keeps a whole number in its lowest bits
    const Floats shifted = fma(x, all(ExpSteps::per_unit), all(shift)), n = shifted - shift;
    const Floats r = fma(n, all(-ExpSteps::step_tail), fma(n, all(-ExpSteps::step), x));
    Floats row[table.padded];
    table.look_up((Ints)shifted, row);
    const Floats series = fma(fma(r, all(1.0f / 24), all(1.0f / 6)), r, all(0.5f));
    const Floats tail = fma(row[0], fma(r * r, series, r), row[1]);
    const Floats power = (Floats)((((Ints)shifted >> 5) + 127) << 23);
    const Floats size = (Floats)((Ints)x & INT32_MAX);
    return {row[0] * power, tail * power, power * ExpSteps::margin, Ints{}, size > 64};
  }
};

// One bit for each lane.
using Chosen = std::conditional_t<lanes == 16, uint16_t, uint8_t>;

#ifdef SAFE_AVX512
SAFE_INLINE Chosen bits_of(Ints mask) {
  Chosen bits;
  asm("vpmovd2m %1, %0" : "=k"(bits) : "v"(mask));
  return bits;
}

SAFE_INLINE Floats compress(Floats values, Chosen bits) {
  asm("vcompressps %0, %0%{%1%}" : "+v"(values) : "Yk"(bits));
  return values;
}

SAFE_INLINE Floats expand(Floats values, Chosen bits, Floats others) {
  asm("vexpandps %1, %0%{%2%}" : "+v"(others) : "v"(values), "Yk"(bits));
  return others;
}
#else
SAFE_INLINE Chosen bits_of(Ints mask) {
  int bits;
  asm("vmovmskps %1, %0" : "=r"(bits) : "x"(mask));
  return bits;
}

// For each set of lanes, in four bits for each lane: where it reads. 8 marks a chosen lane.
inline constexpr struct Moves {
  uint32_t to_compress[256] = {}, to_expand[256] = {};
  constexpr Moves() {
    for (int bits = 0; bits < 256; ++bits) {
      for (uint32_t lane = 0, place = 0; lane < 8; place += bits >> lane++ & 1) {
        if (bits >> lane & 1) to_compress[bits] |= lane << 4 * place, to_expand[bits] |= (8 + place) << 4 * lane;
      }
    }
  }
} moves;

SAFE_INLINE Ints unpacked(int32_t nibbles) { return splat<lanes>(nibbles) >> 4 * iota<Ints>(); }

SAFE_INLINE Floats permuted(Floats values, Ints sources) {
  asm("vpermps %0, %1, %0" : "+x"(values) : "x"(sources));
  return values;
}

SAFE_INLINE Floats compress(Floats values, Chosen bits) {
  return permuted(values, unpacked(moves.to_compress[bits]));
}

SAFE_INLINE Floats expand(Floats values, Chosen bits, Floats others) {
  const Ints sources = unpacked(moves.to_expand[bits]);
  return sources << 28 < 0 ? permuted(values, sources) : others;
}
#endif

// As `mkl_tile`. `to` may be `from`.
//
// What MKL is asked is gathered in a pass of its own, since a store whose address waits for an
// estimate would hold up the loads of the next.
template <class Function>
[[gnu::noinline]] void estimated(void* routine, int64_t count, float* to, const float* from) {
  constexpr int64_t block = 1024;
  Chosen open[block / lanes];
  float asked[block + lanes];
  for (; count > 0; count -= block, to += block, from += block) {
    const int64_t length = lesser(count, block), vectors = length / lanes, rest = length % lanes;
    for (int64_t k = 0; k < vectors; ++k) {
      const Floats x = read_vector<Floats>(from + k * lanes);
      const Estimate near = Function::at(x);
      const Floats above = near.head + (near.tail + near.margin);
      const Ints is_open = (above != near.head + (near.tail - near.margin)) | near.is_out_of_range;
      write_vector(to + k * lanes, is_open ? x : (Floats)((Ints)above ^ near.sign));
      open[k] = bits_of(is_open);
    }
    float* next = asked;
    for (int64_t k = 0; k < vectors; next += __builtin_popcount(open[k++]))
      write_vector(next, compress(read_vector<Floats>(to + k * lanes), open[k]));
    for (int64_t k = 0; k < rest; ++k) *next++ = from[vectors * lanes + k];
    if (next == asked) continue;
    mkl_tile(routine, next - asked, asked, asked);
    next = asked;
    for (int64_t k = 0; k < vectors; next += __builtin_popcount(open[k++]))
      write_vector(to + k * lanes, expand(read_vector<Floats>(next), open[k], read_vector<Floats>(to + k * lanes)));
    for (int64_t k = 0; k < rest; ++k) to[vectors * lanes + k] = next[k];
  }
}

// A package may run with another MKL, or where MKL picks other routines, than it was built with.
inline bool is_this_mkl(const char* version, int cpu_type) {
  const auto get_version = reinterpret_cast<void (*)(char*, int)>(borrow_if_there("MKL_Get_Version_String"));
  const auto get_cpu_type = reinterpret_cast<int (*)()>(borrow_if_there("mkl_vml_serv_cpu_detect"));
  char loaded[256] = {};
  if (get_version) get_version(loaded, sizeof loaded - 1);
  return __builtin_strstr(loaded, version) && get_cpu_type && get_cpu_type() == cpu_type;
}

// Is called as `mkl_tile` is. Its fields name the MKL with which it has been compared.
template <class Function>
struct StandIn {
  const char* version;
  int cpu_type;

  SAFE_INLINE void operator()(void* routine, int64_t count, float* to, const float* from) const {
    static const bool holds = is_this_mkl(version, cpu_type);
    holds ? estimated<Function>(routine, count, to, from) : mkl_tile(routine, count, to, from);
  }
};

}  // namespace safe::estimates
#endif
