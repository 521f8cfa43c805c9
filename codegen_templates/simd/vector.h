// Vectors of any width, on the vector extension that GCC and Clang share.
//
// The extension is the portable path: SSE, AVX2, AVX-512 and NEON all come from it. Where it has
// no operator for an instruction, x86 gets one line of assembly that serves all three register
// widths. That also spares each build the half second that <immintrin.h> takes to parse.
#pragma once

#include "simd/guard.h"  // first, so that it governs the standard headers too

#include <stdint.h>

#include <type_traits>
#include <utility>

#define SAFE_INLINE inline __attribute__((always_inline))
#define SAFE_LAMBDA __attribute__((always_inline))

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define SAFE_AVX2
#if defined(__AVX512F__) && defined(__AVX512VL__) && defined(__AVX512BW__) && defined(__AVX512DQ__)
#define SAFE_AVX512
#endif
#endif

namespace safe {

#if defined(SAFE_AVX512)
constexpr int register_bytes = 64;
#elif defined(SAFE_AVX2)
constexpr int register_bytes = 32;
#else
constexpr int register_bytes = 16;
#endif

#ifdef __aarch64__
constexpr bool is_arm = true;
#else
constexpr bool is_arm = false;
#endif

// Tests set this to run the logic of a wider machine on a narrower one.
#ifndef SAFE_VECTOR_BYTES
#define SAFE_VECTOR_BYTES register_bytes
#endif
template <class T>
constexpr int lanes_for = SAFE_VECTOR_BYTES / sizeof(T);

template <class T, int L>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * L)));
};
template <class T, int L>
using Vec = typename VectorOf<T, L>::type;

template <class V>
using Lane = std::decay_t<decltype(std::declval<V>()[0])>;
template <class V>
constexpr int lanes_of = sizeof(V) / sizeof(Lane<V>);
template <class V>
constexpr bool is_register = sizeof(V) >= 16 && sizeof(V) <= register_bytes;
template <class V, class T>
constexpr bool holds = std::is_same_v<Lane<V>, T>;

// The integer vector with the same bits as V.
template <class V>
using Bits = Vec<std::conditional_t<sizeof(Lane<V>) == 8, int64_t, int32_t>, lanes_of<V>>;

// How many lanes are in use. As a type, `Full` makes every test of the count vanish.
template <int L>
using Full = std::integral_constant<int, L>;
template <class Count>
constexpr bool is_full = !std::is_integral_v<Count>;

template <class To, class From>
SAFE_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  __builtin_memcpy(&result, &value, sizeof result);
  return result;
}

template <class V, class F, int... I>
SAFE_INLINE V from_lanes(F lane, std::integer_sequence<int, I...>) {
  return V{static_cast<Lane<V>>(lane(I))...};
}

// The vector of `lane(0)`, `lane(1)`, ...; lanes past `count` are zero and `lane` is not asked.
template <class V, class F, class Count = Full<lanes_of<V>>>
SAFE_INLINE V from_lanes(F lane, Count count = {}) {
  if constexpr (is_full<Count>) {
    return from_lanes<V>(lane, std::make_integer_sequence<int, lanes_of<V>>{});
  } else {
    V result{};
#pragma GCC unroll 1
    for (int i = 0; i < count; ++i) result[i] = lane(i);
    return result;
  }
}

template <int L, class T>
SAFE_INLINE Vec<T, L> splat(T value) {
  return value - Vec<T, L>{};  // subtracting +0 keeps every value, -0 too
}

template <class V>
SAFE_INLINE V iota() {
  return from_lanes<V>([](int i) SAFE_LAMBDA { return i; });
}

template <class V>
SAFE_INLINE V read_vector(const void* from) {
  V result;
  __builtin_memcpy(&result, from, sizeof result);
  return result;
}

template <class V>
SAFE_INLINE void write_vector(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <class V>
using HalfOf = Vec<Lane<V>, lanes_of<V> / 2>;

template <int Which, class V>
SAFE_INLINE HalfOf<V> half(V value) {
  return from_lanes<HalfOf<V>>([&](int i) SAFE_LAMBDA { return value[Which * lanes_of<V> / 2 + i]; });
}

// Combines lane i with lane i + L/2, again and again, down to one value.
template <class V, class F>
SAFE_INLINE Lane<V> fold_halves(V value, F combine) {
  if constexpr (lanes_of<V> == 2) {
    return combine(value[0], value[1]);
  } else {
    return fold_halves(combine(half<0>(value), half<1>(value)), combine);
  }
}

// Lane i is `fold_halves` of row i. The rows are used up.
template <class V, int L, class F, int Block = L / 2>
SAFE_INLINE V fold_rows(V (&rows)[L], F combine) {
#pragma GCC unroll 8
  for (int k = 0; k < Block; ++k) {
    const V a = rows[k], b = rows[k + Block];
    rows[k] = combine(from_lanes<V>([&](int i) SAFE_LAMBDA { return i & Block ? b[i ^ Block] : a[i]; }),
                      from_lanes<V>([&](int i) SAFE_LAMBDA { return i & Block ? b[i] : a[i ^ Block]; }));
  }
  if constexpr (Block > 1) return fold_rows<V, L, F, Block / 2>(rows, combine);
  else return rows[0];
}

// Swaps the off-diagonal blocks of a square, from the largest blocks down to single lanes.
template <class V, int L, int Block = L / 2>
SAFE_INLINE void transpose(V (&rows)[L]) {
#pragma GCC unroll 16
  for (int k = 0; k < L; ++k) {
    if (k & Block) continue;
    const V a = rows[k], b = rows[k + Block];
    rows[k] = from_lanes<V>([&](int i) SAFE_LAMBDA { return i & Block ? b[i ^ Block] : a[i]; });
    rows[k + Block] = from_lanes<V>([&](int i) SAFE_LAMBDA { return i & Block ? b[i] : a[i ^ Block]; });
  }
  if constexpr (Block > 1) transpose<V, L, Block / 2>(rows);
}

template <class T>
SAFE_INLINE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
SAFE_INLINE T greater_of(T a, T b) {
  return a > b ? a : b;
}

SAFE_INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace safe
