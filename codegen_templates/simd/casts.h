// Conversions between torch's dtypes, inside registers.
//
// A 16-bit float lives in a float lane, a narrow integer in an int32 lane, a bool in a mask.
// The lane always holds a value that the narrow type can represent.
#pragma once

#include "simd/masks.h"

namespace safe {

struct Bool { uint8_t bits; };
struct Half { uint16_t bits; };
struct BFloat16 { uint16_t bits; };
struct WholeFloat { int8_t bits; };  // an int8 that is read as a float

template <class T>
constexpr bool is_float16 = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;
template <class T>
using Held = std::conditional_t<is_float16<T> || std::is_same_v<T, WholeFloat>, float,
                                std::conditional_t<sizeof(T) < 4, int32_t, T>>;

template <class V>
using Words = Vec<uint32_t, lanes_of<V>>;

// Round to nearest even. A NaN survives only if its low 16 bits are clear, as they are in any NaN
// that arithmetic makes from bfloat16 operands.
template <class V>
SAFE_INLINE V round_clean_to_bfloat16(V x) {
  // These differ only at a tie, where the last bit is then cleared. It is a step shorter than
  // adding that bit, and AVX-512 does two of the logic steps at once.
  const auto ties_up = (Words<V>)x + 0x8000, ties_down = (Words<V>)x + 0x7fff;
  return (V)(ties_up & 0xffff0000 & (ties_down | 0xfffe0000));
}

template <class V>
SAFE_INLINE V round_to_bfloat16(V x) {
  return x == x ? round_clean_to_bfloat16(x) : splat<lanes_of<V>>(__builtin_nanf(""));
}

template <class V>
SAFE_INLINE Words<V> half_bits(V x) {
  using W = Words<V>;
  const W size = (W)x & 0x7fffffff, sign = ((W)x >> 16) & 0x8000;
  // Adding 0.5 makes the hardware round at the last bit of a denormal half.
  const W denormal = (W)((V)size + 0.5f) - 0x3f000000;
  const W normal = (size - (112u << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
  const W beyond = size > 0x7f800000 ? W{} + 0x7e00 : W{} + 0x7c00;
  return sign | (size >= (143u << 23) ? beyond : size < (113u << 23) ? denormal : normal);
}

template <class W>
SAFE_INLINE auto from_half_bits(W bits) {
  using V = Vec<float, lanes_of<W>>;
  const W shifted = (bits & 0x7fff) << 13;
  const W size = (bits & 0x7c00) == 0x7c00 ? shifted | 0x7f800000 : (W)((V)shifted * 0x1p112f);
  return (V)(size | ((bits & 0x8000) << 16));
}

#ifdef SAFE_AVX2
// The register that holds the halves of the floats in V.
template <class V>
using PackedHalves = Vec<uint16_t, sizeof(V) == 64 ? 16 : 8>;

template <class V>
SAFE_INLINE PackedHalves<V> pack_halves(V x) {
  PackedHalves<V> packed;
  asm("vcvtps2ph $0, %1, %0" : "=v"(packed) : "v"(x));
  return packed;
}
#endif

template <class V>
SAFE_INLINE V round_to_half(V x) {
#ifdef SAFE_AVX2
  if constexpr (is_register<V>) {
    asm("vcvtph2ps %1, %0" : "=v"(x) : "v"(pack_halves(x)));
    return x;
  }
#endif
  return from_half_bits(half_bits(x));
}

// Out of range, C++ leaves a float-to-integer cast undefined and ATen gets what the hardware
// gives. Hiding the values from the optimiser gets the same.
template <class V>
SAFE_INLINE V hidden(V x) {
#ifdef SAFE_AVX2
  if constexpr (is_register<V>) {
    asm("" : "+v"(x));
    return x;
  }
#endif
  asm("" : "+m"(x));
  return x;
}

// The floats that round to the same float16 as `x` does in ATen. On x86 a double rounds twice. On
// ARM it rounds once, and so does a float that is cut short and made odd wherever it is inexact.
template <class V>
SAFE_INLINE auto before_half(V x) {
  using F = Vec<float, lanes_of<V>>;
  const F nearest = __builtin_convertvector(x, F);
  if constexpr (is_arm && holds<V, double>) {
    const V back = __builtin_convertvector(nearest, V);
    const auto grew = __builtin_convertvector(x > 0 ? back > x : back < x, Bits<F>);
    const auto inexact = __builtin_convertvector((back < x) | (back > x), Bits<F>);
    return (F)(((Bits<F>)nearest + grew) | -inexact);
  }
  return nearest;
}

template <class To, class From, class V>
SAFE_INLINE Vec<Held<To>, lanes_of<V>> cast(V x) {
  using Result = Vec<Held<To>, lanes_of<V>>;
  if constexpr (std::is_same_v<To, Bool>) {
    return not_equal(x, V{});  // NaN and denormals are true, both zeros false
  } else if constexpr (std::is_same_v<From, Bool>) {
    return __builtin_convertvector(-x, Result);
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return round_to_bfloat16(__builtin_convertvector(x, Result));  // doubles round twice in ATen
  } else if constexpr (std::is_same_v<To, Half>) {
    return round_to_half(before_half(x));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<Lane<V>>) {
    // ATen reaches uint8 through int64, and the other narrow types through int32.
    // On x86 a float gives the same low byte either way.
    constexpr bool through_int64 = std::is_same_v<To, uint8_t> && (holds<V, double> || is_arm);
    using Whole = std::conditional_t<through_int64, int64_t, Held<To>>;
    return cast<To, Whole>(hidden(__builtin_convertvector(hidden(x), Vec<Whole, lanes_of<V>>)));
  } else if constexpr (std::is_same_v<To, uint8_t>) {
    return __builtin_convertvector(x, Result) & 0xff;
  } else if constexpr (sizeof(To) < 4) {
    constexpr int spare = 32 - 8 * sizeof(To);
    return (Result)((Words<V>)__builtin_convertvector(x, Result) << spare) >> spare;
  } else {
    return __builtin_convertvector(x, Result);
  }
}

}  // namespace safe
