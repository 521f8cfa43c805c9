// Stand-ins that take the same steps as MKL, so that they make the same rounding errors.
//
// The steps are textbook ones, chosen and fitted to match MKL's results. A product is fused with a
// sum only where it is exact.
#pragma once

#include "math/estimate_tables.h"
#include "math/stand_ins.h"

#ifdef SAFE_AVX2
namespace safe::estimates {

// A sum with this keeps a whole number in its lowest bits.
constexpr float to_whole = 0x1.8p23f;

// For a function that is ordinary between two positive floats, whose bits these are.
template <uint32_t First, uint32_t Last>
struct OfPositive {
  static constexpr uint32_t reach = Last - First;
  static SAFE_INLINE Words<Floats> size(Floats x) { return (Words<Floats>)x - First; }
  static SAFE_INLINE Ints is_open(Floats x) { return (size(x) > reach) & ~(x <= 0); }
};

// One step of Goldschmidt's and one of Newton's, from the CPU's guess at the reciprocal root.
struct Sqrt : OfPositive<0x0d800000, 0x7e800000> {  // 2^-100 to 2^126
  // AVX-512's own instruction makes a better guess, which would give other bits.
  static SAFE_INLINE Floats guess(Floats x) {
#ifdef SAFE_AVX512
    Floats upper;
    asm("vextractf32x8 $1, %0, %t1; vrsqrtps %t0, %t0; vrsqrtps %t1, %t1; vinsertf32x8 $1, %t1, %0, %0"
        : "+x"(x), "=x"(upper));
#else
    asm("vrsqrtps %0, %0" : "+x"(x));
#endif
    return x;
  }

  static SAFE_INLINE Floats ordinary(Floats x) {
    // The addition changes only the guess for a zero, which then comes through as it is.
    const Floats inverse = guess(x + __FLT_MIN__), rough = x * inverse, half = 0.5f * inverse;
    const Floats error = 0.5f - rough * half, root = rough + rough * error;
    return root + (x - root * root) * (half + half * error);
  }

  static SAFE_INLINE Answer at(Floats x) {
    return {x < 0 ? all(__builtin_nanf("")) : ordinary(x), is_open(x)};
  }
};

// x is 2^n (1 + r), for a whole n and an r within a third of 0.
struct Ln : OfPositive<0x00800000, 0x7f7fffff> {  // the normal floats
  static SAFE_INLINE Floats ordinary(Floats x) {
    const int32_t two_thirds = bit_cast<int32_t>(2.0f / 3);
    const Ints moved = (Ints)x - two_thirds;
    const Floats n = __builtin_convertvector(moved >> 23, Floats);
    const Floats r = (Floats)((moved & 0x7fffff) + two_thirds) - 1;
    Floats series = all(LnSeries::rows[0][8]);
#pragma GCC unroll 8
    for (int k = 7; k >= 0; --k) series = series * r + LnSeries::rows[0][k];
    return fma(n, all(LnSeries::step), n * LnSeries::step_tail + (r + series * r * r));
  }

  static SAFE_INLINE Answer at(Floats x) {
    const Floats at_pole_or_below = x == 0 ? all(-__builtin_inff()) : all(__builtin_nanf(""));
    return {x <= 0 ? at_pole_or_below : ordinary(x), is_open(x)};
  }
};

// e^x is 2^(n/128) e^r, for a whole n and a small r.
struct Exp {
  static constexpr uint32_t reach = 0x42ae0000;  // 87, up to which the results are normal floats
  static SAFE_INLINE Words<Floats> size(Floats x) { return (Words<Floats>)magnitude(x); }

  // Column `column` of the row that the seven lowest bits of each index name.
  static SAFE_INLINE Floats look_up(int column, Ints index) {
    const float* const cells = ExpSteps::rows[column];
#ifdef SAFE_AVX512
    const auto quarter = [&](int k) SAFE_LAMBDA {
      Floats found = read_vector<Floats>(cells + 32 * k);
      asm("vpermt2ps %2, %1, %0" : "+v"(found) : "v"(index), "vm"(read_vector<Floats>(cells + 32 * k + 16)));
      return found;
    };
    const Ints is_odd = (index & 32) != 0;
    const Floats low = is_odd ? quarter(1) : quarter(0), high = is_odd ? quarter(3) : quarter(2);
    return (index & 64) != 0 ? high : low;
#else
    return from_lanes<Floats>([&](int i) SAFE_LAMBDA { return cells[index[i] & 127]; });
#endif
  }

  static SAFE_INLINE Floats ordinary(Floats x) {
    const Floats shifted = x * ExpSteps::per_unit + to_whole, n = shifted - to_whole;
    const Floats r = fma(n, all(-ExpSteps::step), x) - n * ExpSteps::step_tail;
    const Floats head = look_up(0, (Ints)shifted), tail = look_up(1, (Ints)shifted);
    const Floats value = head + (tail + head * fma(r * r, all(0.5f), r));
    return (Floats)((Ints)value + ((Ints)shifted >> 7 << 23));
  }

  static SAFE_INLINE Answer at(Floats x) {
    return {x < -104 ? Floats{} : ordinary(x), (size(x) > reach) & ~(x < -104)};
  }
};

using Doubles = Vec<double, lanes / 2>;

// These are in assembly, since GCC 12 moves the lanes one by one.
template <int Which>
SAFE_INLINE Doubles widened(Floats x) {
  Doubles wide;
#ifdef SAFE_AVX512
  if constexpr (Which) asm("vextractf32x8 $1, %1, %t0; vcvtps2pd %t0, %0" : "=v"(wide) : "v"(x));
  else asm("vcvtps2pd %t1, %0" : "=v"(wide) : "v"(x));
#else
  if constexpr (Which) asm("vextractf128 $1, %1, %x0; vcvtps2pd %x0, %0" : "=x"(wide) : "x"(x));
  else asm("vcvtps2pd %x1, %0" : "=x"(wide) : "x"(x));
#endif
  return wide;
}

SAFE_INLINE Floats narrowed(Doubles low, Doubles high) {
#ifdef SAFE_AVX512
  asm("vcvtpd2ps %0, %t0; vcvtpd2ps %1, %t1; vinsertf32x8 $1, %t1, %0, %0" : "+&v"(low), "+&v"(high));
#else
  asm("vcvtpd2ps %0, %x0; vcvtpd2ps %1, %x1; vinsertf128 $1, %x1, %0, %0" : "+&x"(low), "+&x"(high));
#endif
  return (Floats)low;
}

SAFE_INLINE Ints low_words(Doubles low, Doubles high) {
#ifdef SAFE_AVX512
  asm("vpermt2ps %2, %1, %0" : "+v"(low) : "v"(2 * iota<Ints>()), "v"(high));
#else
  asm("vshufps $0x88, %1, %0, %0; vpermpd $0xd8, %0, %0" : "+x"(low) : "x"(high));
#endif
  return (Ints)low;
}

// A polynomial in doubles, at the distance from the nearest zero of the function. Its coefficients
// are known too roughly to settle what lies very close to a tie.
template <bool IsCosine>
struct Wave {
  static SAFE_INLINE Doubles sine(Doubles size, Doubles turns) {
    const auto all = [](double value) SAFE_LAMBDA { return splat<lanes / 2>(value); };
    const Doubles r = fma(turns, all(-SineSeries::step_tail), fma(turns, all(-SineSeries::step), size));
    const Doubles square = r * r;
    Doubles series = all(SineSeries::rows[0][3]);
#pragma GCC unroll 3
    for (int k = 2; k >= 0; --k) series = fma(series, square, all(SineSeries::rows[0][k]));
    return fma(series, square * r, r);
  }

  static SAFE_INLINE Answer at(Floats x) {
    const Floats size = magnitude(x), ahead = IsCosine ? size + float(SineSeries::step / 2) : size;
    const Floats shifted = ahead * float(SineSeries::per_unit) + to_whole;
    const Floats turns = shifted - to_whole - (IsCosine ? 0.5f : 0);
    const Doubles low = sine(widened<0>(size), widened<0>(turns)), high = sine(widened<1>(size), widened<1>(turns));
    // A double has 29 bits more than a float, and at a tie only the first of them is set.
    constexpr int32_t margin = 1 << 13;
    const Ints is_near_tie = ((low_words(low, high) + (margin - (1 << 28))) & ((1 << 29) - 2 * margin)) == 0;
    const Ints sign = (Ints)shifted << 31 ^ (IsCosine ? Ints{} : (Ints)x & INT32_MIN);
    return {(Floats)((Ints)narrowed(low, high) ^ sign), is_near_tie | ~(size <= 10000)};
  }
};

using Sin = Wave<false>;
using Cos = Wave<true>;

}  // namespace safe::estimates
#endif
