// The operations that forms are written in, beyond C++'s own operators. Each rounds once.
#pragma once

#include "simd/masks.h"

namespace safe {

SAFE_INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
SAFE_INLINE double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }

template <class V>
SAFE_INLINE V fma(V a, V b, V c) {
#ifdef SAFE_AVX2
  if constexpr (is_register<V>) {
    if constexpr (holds<V, float>) asm("vfmadd213ps %2, %1, %0" : "+v"(a) : "v"(b), "v"(c));
    else asm("vfmadd213pd %2, %1, %0" : "+v"(a) : "v"(b), "v"(c));
    return a;
  }
#endif
  return from_lanes<V>([&](int i) SAFE_LAMBDA { return fma(a[i], b[i], c[i]); });
}

// a * b + c as ATen's compiler left it: in one rounding, or in two.
template <bool Fused, class V>
SAFE_INLINE V multiply_add(V a, V b, V c) {
  if constexpr (Fused) return fma(a, b, c);
  else return a * b + c;
}

// Applies the float or the double version of a scalar function to every lane.
#define SAFE_EACH_LANE(function, x)                                    \
  from_lanes<V>([&](int i) SAFE_LAMBDA {                               \
    if constexpr (holds<V, float>) return __builtin_##function##f(x[i]); \
    else return __builtin_##function(x[i]);                            \
  })

// The correctly rounded root. Eager's `sqrt` is not always this one: see routines.h.
template <class V>
SAFE_INLINE V ieee_sqrt(V x) {
#ifdef SAFE_AVX2
  if constexpr (is_register<V>) {
    if constexpr (holds<V, float>) asm("vsqrtps %0, %0" : "+v"(x));
    else asm("vsqrtpd %0, %0" : "+v"(x));
    return x;
  }
#endif
  return SAFE_EACH_LANE(sqrt, x);
}

// The values are x86's encoding of the direction.
enum Rounding { to_even = 8, down = 9, up = 10, toward_zero = 11 };

template <Rounding Direction, class V>
SAFE_INLINE V rounded(V x) {
#ifdef SAFE_AVX2
  if constexpr (is_register<V>) {
#ifdef SAFE_AVX512
    if constexpr (holds<V, float>) asm("vrndscaleps %1, %0, %0" : "+v"(x) : "n"(int(Direction)));
    else asm("vrndscalepd %1, %0, %0" : "+v"(x) : "n"(int(Direction)));
#else
    if constexpr (holds<V, float>) asm("vroundps %1, %0, %0" : "+x"(x) : "n"(int(Direction)));
    else asm("vroundpd %1, %0, %0" : "+x"(x) : "n"(int(Direction)));
#endif
    return x;
  }
#endif
  if constexpr (Direction == to_even) return SAFE_EACH_LANE(nearbyint, x);
  else if constexpr (Direction == down) return SAFE_EACH_LANE(floor, x);
  else if constexpr (Direction == up) return SAFE_EACH_LANE(ceil, x);
  else return SAFE_EACH_LANE(trunc, x);
}

template <class V>
SAFE_INLINE V magnitude(V x) {
  if constexpr (std::is_integral_v<Lane<V>>) return x < 0 ? -x : x;
  else return (V)((Bits<V>)x & ~(Bits<V>)(-V{}));
}

template <class V>
SAFE_INLINE V flip_by_sign(V x, V sign) {
  return (V)((Bits<V>)x ^ ((Bits<V>)sign & (Bits<V>)(-V{})));
}

// `a` if it is larger, else `b`: a tie or a NaN on either side gives `b`.
template <class V>
SAFE_INLINE V larger_or_second(V a, V b) {
#ifdef SAFE_AVX2
  if constexpr (is_register<V> && std::is_floating_point_v<Lane<V>>) {
    if constexpr (holds<V, float>) asm("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    else asm("vmaxpd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
  }
#endif
  return a > b ? a : b;
}

template <class V>
SAFE_INLINE V smaller_or_second(V a, V b) {
#ifdef SAFE_AVX2
  if constexpr (is_register<V> && std::is_floating_point_v<Lane<V>>) {
    if constexpr (holds<V, float>) asm("vminps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    else asm("vminpd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
  }
#endif
  return a < b ? a : b;
}

// SLEEF's one-ULP float exponential, step for step. Inline it runs about twice as fast as the
// call, and softmax, sigmoid and silu spend most of their time in it.
template <class V>
SAFE_INLINE V inline_exp(V x) {
  const auto all = [](float value) SAFE_LAMBDA { return splat<lanes_of<V>>(value); };
#ifdef SAFE_AVX512
  constexpr bool can_scale = is_register<V>;
#else
  constexpr bool can_scale = false;
#endif
  if constexpr (can_scale) x = smaller_or_second(all(100.0f), x);
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
  const V shifted = x * 1.442695040888963407359924681001892137f + 0x1.8p23f;
  const V twos = shifted - 0x1.8p23f;
  V rest = fma(twos, all(-0.693145751953125f), x);
  rest = fma(twos, all(-1.428606765330187045e-06f), rest);
  V series = fma(all(0.000198527617612853646278381f), rest, all(0.00139304355252534151077271f));
  series = fma(series, rest, all(0.00833336077630519866943359f));
  series = fma(series, rest, all(0.0416664853692054748535156f));
  series = fma(series, rest, all(0.166666671633720397949219f));
  series = fma(series, rest, all(0.5f));
  series = 1.0f + fma(rest * rest, series, rest);
#ifdef SAFE_AVX512
  if constexpr (can_scale) {
    uint16_t is_not_zero;  // masked, since an underflow is slow on some CPUs
    asm("vcmpnltps %2, %1, %0" : "=k"(is_not_zero) : "v"(x), "v"(all(-104.0f)));
    asm("vscalefps %1, %0, %0%{%2%}%{z%}" : "+v"(series) : "v"(twos), "Yk"(is_not_zero));
    return series;
  }
#endif
  // Where the result is a normal number or zero, the power of two goes straight into its exponent.
  const auto is_normal = magnitude(x) < 86.0f;
  if (__builtin_expect(all_lanes(is_normal | (x < -104.0f)), 1)) {
    return (V)(((Bits<V>)series + ((Bits<V>)shifted << 23)) & is_normal);
  }
  // Otherwise it goes on in two halves, so that each half is a normal number.
  const auto exponent = (Bits<V>)shifted - 0x4b400000;
  const auto first = exponent >> 1;
  const V scaled = series * (V)((first + 127) << 23) * (V)((exponent - first + 127) << 23);
  return x > 100.0f ? all(__builtin_inff()) : x < -104.0f ? V{} : scaled;
}

// libm's own function on each lane, as in the scalar tails of ATen's loops.
template <class T, class V, class Count>
SAFE_INLINE V each_lane(T (*function)(T), V x, Count count) {
  asm("" : "+r"(function));  // or the compiler may put its own, differently rounded, in its place
  return from_lanes<V>([&](int i) SAFE_LAMBDA { return function(x[i]); }, int(count));
}

template <class T, class V, class Count>
SAFE_INLINE V each_lane(T (*function)(T, T), V x, V y, Count count) {
  asm("" : "+r"(function));
  return from_lanes<V>([&](int i) SAFE_LAMBDA { return function(x[i], y[i]); }, int(count));
}

namespace libm {
#define SAFE_LIBM(name)                        \
  extern "C" float name##f(float) noexcept;    \
  extern "C" double name(double) noexcept;
SAFE_LIBM(acos) SAFE_LIBM(asin) SAFE_LIBM(atan) SAFE_LIBM(cos) SAFE_LIBM(erf) SAFE_LIBM(erfc)
SAFE_LIBM(exp) SAFE_LIBM(expm1) SAFE_LIBM(log) SAFE_LIBM(log10) SAFE_LIBM(log1p) SAFE_LIBM(log2)
SAFE_LIBM(sin) SAFE_LIBM(tan) SAFE_LIBM(tanh) SAFE_LIBM(exp2) SAFE_LIBM(sinh) SAFE_LIBM(cosh)
SAFE_LIBM(atanh)
#define SAFE_LIBM_OF_TWO(name)                        \
  extern "C" float name##f(float, float) noexcept;    \
  extern "C" double name(double, double) noexcept;
SAFE_LIBM_OF_TWO(atan2) SAFE_LIBM_OF_TWO(hypot) SAFE_LIBM_OF_TWO(pow)
}  // namespace libm

}  // namespace safe
