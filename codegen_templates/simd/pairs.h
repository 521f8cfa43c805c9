// For a loop whose tensors are all bfloat16: several vectors at a time, two from each load.
//
// A word of memory holds two elements, so the even and the odd ones make a vector each, with no
// shuffle. And since every rounding waits for the one before, the vectors take each step together.
#pragma once

#include "simd/memory.h"

namespace safe {

constexpr int pairs = 2, paired_lanes = 2 * pairs * lanes_for<float>;

template <class V>
struct Paired {
  V parts[2 * pairs];
};

template <int K, class V>
SAFE_INLINE V part_of(const Paired<V>& value) { return value.parts[K]; }
template <int K, class V>
SAFE_INLINE V part_of(const V& same_in_all) { return same_in_all; }

template <class Step, class... Operands>
SAFE_INLINE auto on_pairs(Step step, const Operands&... x) {
  using V = decltype(step(part_of<0>(x)...));
  return Paired<V>{{step(part_of<0>(x)...), step(part_of<1>(x)...), step(part_of<2>(x)...), step(part_of<3>(x)...)}};
}

template <int L, class Count>
SAFE_INLINE auto load_pairs(const BFloat16* from, Count count) {
  using V = Vec<float, L>;
  Paired<V> result;
#pragma GCC unroll 2
  for (int k = 0; k < pairs; ++k, from += 2 * lanes_of<V>) {
    const int bytes = lesser<int>(2 * count - k * int(sizeof(V)), sizeof(V));
    Words<V> words{};
    if constexpr (is_full<Count>) words = read_vector<Words<V>>(from);
    else if (bytes > 0) words = read_first<Words<V>>(from, bytes);
    result.parts[2 * k] = (V)(words << 16), result.parts[2 * k + 1] = (V)(words & 0xffff0000);
  }
  return result;
}

template <class Value, class Count>
SAFE_INLINE void store_pairs(BFloat16* to, const Value& value, Count count) {
  using W = Vec<uint32_t, lanes_for<float>>;
  const auto bits = on_pairs([](auto x) SAFE_LAMBDA { return (W)x; }, value);
#pragma GCC unroll 2
  for (int k = 0; k < pairs; ++k, to += 2 * lanes_of<W>) {
    const int bytes = lesser<int>(2 * count - k * int(sizeof(W)), sizeof(W));
    const W words = bits.parts[2 * k] >> 16 | (bits.parts[2 * k + 1] & 0xffff0000);
    if constexpr (is_full<Count>) write_vector(to, words);
    else if (bytes > 0) write_first(to, words, bytes);
  }
}

}  // namespace safe
