// Comparisons and selection. A mask has one 32-bit lane per element, all ones or all zeros,
// whatever type was compared, so that masks of different origins combine directly. Only in a
// loop whose every lane is a byte is a mask's lane one too.
#pragma once

#include "simd/vector.h"

namespace safe {

template <int L>
using Mask = Vec<int32_t, L>;

template <class V>
SAFE_INLINE auto to_mask(V compared) {
  if constexpr (sizeof(Lane<V>) == 1) return (Vec<uint8_t, lanes_of<V>>)compared;
  else return __builtin_convertvector(compared, Mask<lanes_of<V>>);
}

// Every comparison with a NaN is false, except `not_equal`.
template <class V> SAFE_INLINE auto equal(V a, V b) { return to_mask(a == b); }
template <class V> SAFE_INLINE auto not_equal(V a, V b) { return to_mask(a != b); }
template <class V> SAFE_INLINE auto less(V a, V b) { return to_mask(a < b); }
template <class V> SAFE_INLINE auto less_equal(V a, V b) { return to_mask(a <= b); }

template <class M, class V>
SAFE_INLINE V where(M mask, V chosen, V otherwise) {
  if constexpr (sizeof(Lane<V>) == 1) return (chosen & mask) | (otherwise & ~mask);
  else return __builtin_convertvector(mask, Bits<V>) < 0 ? chosen : otherwise;
}

template <class M>
SAFE_INLINE bool any_lane(M mask) {
#ifdef SAFE_AVX2
  if constexpr (sizeof(M) == 16 || sizeof(M) == 32) {
    int signs;
    asm("vmovmskps %1, %0" : "=r"(signs) : "x"(mask));
    return signs != 0;
  }
#endif
#ifdef SAFE_AVX512
  if constexpr (sizeof(M) == 64) {
    uint16_t signs;
    asm("vpmovd2m %1, %0" : "=k"(signs) : "v"(mask));
    return signs != 0;
  }
#endif
  return fold_halves(mask, [](auto a, auto b) SAFE_LAMBDA { return a | b; }) != 0;
}

template <class M>
SAFE_INLINE bool all_lanes(M mask) {
#ifdef SAFE_AVX2
  if constexpr (sizeof(M) == 16 || sizeof(M) == 32) {
    int signs;
    asm("vmovmskps %1, %0" : "=r"(signs) : "x"(mask));
    return signs == (1 << sizeof(M) / 4) - 1;
  }
#endif
  return !any_lane(~mask);
}

template <class M, class Count>
SAFE_INLINE bool any_lane(M mask, Count count) {
  if constexpr (is_full<Count>) {
    return any_lane(mask);
  } else {
    return any_lane(mask & (iota<M>() < count));
  }
}

}  // namespace safe
