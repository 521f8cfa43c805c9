// The float exponentials that ATen and oneDNN have of their own on ARM, step for step.
#pragma once

#include "simd/arithmetic.h"

namespace safe {

template <class V>
SAFE_INLINE V rounded_half_away(V x) {
#ifdef __aarch64__
  if constexpr (is_register<V>) {
    asm("frinta %0.4s, %0.4s" : "+w"(x));
    return x;
  }
#endif
  return SAFE_EACH_LANE(round, x);
}

// With NEON, for |x| of at most 87.3. Both libraries have another path for the rest.
template <class V>
SAFE_INLINE V neon_exp(V x) {
  const auto all = [](float value) SAFE_LAMBDA { return splat<lanes_of<V>>(value); };
  const V twos = rounded_half_away(x * 0x1.715476p0f);
  const V rest = fma(twos, all(-0x1.7f7d1cp-20f), fma(twos, all(-0x1.62e4p-1f), x));
  const V square = rest * rest;
  const V high = fma(rest, all(0x1.0e402p-7f), all(0x1.573e2ep-5f));
  const V low = fma(rest, all(0x1.555e66p-3f), all(0x1.fffdb6p-2f));
  const V series = fma(fma(high, square, low), square, rest * 0x1.ffffecp-1f);
  const V power = (V)(((Bits<V>)(twos + 0x1.8p23f) + 127) << 23);
  return fma(series, power, power);
}

// The fraction bits of 2^(k / 64), rounded to nearest.
struct Sixtyfourths {
  int32_t fractions[64] = {};

  constexpr Sixtyfourths() {
    double power = 1;
    for (int32_t& fraction : fractions) {
      fraction = int32_t((power - 1) * 0x1p23 + 0.5);
      power *= 0x1.02c9a3e778061p0;
    }
  }
};
inline constexpr Sixtyfourths sixtyfourths;

// SVE's instruction FEXPA: 2^(steps / 64 - 127), from the low 14 bits of `steps`.
template <class V>
SAFE_INLINE V power_in_sixtyfourths(Bits<V> steps) {
  const auto fraction = [&](int i) SAFE_LAMBDA { return sixtyfourths.fractions[steps[i] & 63]; };
  return (V)((steps >> 6 & 255) << 23 | from_lanes<Bits<V>>(fraction));
}

// ATen's with SVE, for |x| of at most 87.3.
template <class V>
SAFE_INLINE V sve_exp(V x) {
  const auto all = [](float value) SAFE_LAMBDA { return splat<lanes_of<V>>(value); };
  // This sum rounds to a sixty-fourth, and leaves their biased count in the low bits.
  const V shifted = fma(x, all(0x1.715476p0f), all(0x1.803f8p17f));
  const V twos = shifted - 0x1.803f8p17f;
  const V rest = fma(twos, all(-0x1.7f7d1cp-20f), fma(twos, all(-0x1.62e4p-1f), x));
  const V power = power_in_sixtyfourths<V>((Bits<V>)shifted);
  return fma(power, fma(rest * rest, all(0.5f), rest), power);
}

// oneDNN's with SVE, for any x.
template <class V>
SAFE_INLINE V onednn_sve_exp(V x) {
  const auto all = [](float value) SAFE_LAMBDA { return splat<lanes_of<V>>(value); };
  const V within = larger_or_second(all(-0x1.5d58ap6f), smaller_or_second(all(0x1.62e43p6f), x));
  const V logarithm = within * 0x1.715476p0f, twos = rounded<down>(logarithm);
  const V fraction = logarithm - twos + 1.0f;
  const Bits<V> steps = (Bits<V>)fraction >> 17;
  const V rest = fraction - (V)(steps << 17);
  // The power of two goes on in two halves, so that each half is a normal number.
  const auto exponent = (Bits<V>)(twos + 0x1.8p23f) - 0x4b400000, first = exponent >> 1;
  const V power = power_in_sixtyfourths<V>(steps) * (V)((first + 127) << 23) *
                  (V)((exponent - first + 127) << 23);
  return power * fma(fma(rest, all(0x1.ee5be4p-3f), all(0x1.62e438p-1f)), rest, all(1.0f));
}

// Two floats in each 64-bit lane, since a reducer takes one operand.
template <class V>
SAFE_INLINE Vec<int64_t, lanes_of<V>> side_by_side(V a, V b) {
  const auto either = [&](int i) SAFE_LAMBDA { return i % 2 ? b[i / 2] : a[i / 2]; };
  return (Vec<int64_t, lanes_of<V>>)from_lanes<Vec<float, 2 * lanes_of<V>>>(either);
}

// The sum inside softmax's backward, where ATen's compiler fused each product into the one vector
// accumulator. A row is whole vectors of pairs.
template <int Bytes>
struct FusedLaneDot {
  float result = 0;
  static constexpr bool undecided = false;

  SAFE_INLINE explicit FusedLaneDot(int64_t) {}

  SAFE_INLINE void add(const int64_t* pairs, int64_t count) {
    constexpr int lanes = Bytes / sizeof(float);
    using V = Vec<float, lanes>;
    V total = -V{};  // adding -0 keeps the first product as it is
    for (int64_t i = 0; i < count; i += lanes) {
      const auto both = read_vector<Vec<float, 2 * lanes>>(pairs + i);
      const V a = from_lanes<V>([&](int lane) SAFE_LAMBDA { return both[2 * lane]; });
      const V b = from_lanes<V>([&](int lane) SAFE_LAMBDA { return both[2 * lane + 1]; });
      total = fma(a, b, total);
    }
    result = fold_halves(total, [](auto a, auto b) SAFE_LAMBDA { return a + b; });
  }
};

}  // namespace safe
