// The largest or smallest of consecutive elements, and where it is. These are reducers as in
// sums.h. Order matters to them in one way only: which zero wins when both are the extreme.
#pragma once

#include "simd/arithmetic.h"

namespace safe {

template <bool Largest, class V>
SAFE_INLINE V better(V a, V b) {
  if constexpr (std::is_arithmetic_v<V>) return (Largest ? a > b : a < b) ? a : b;
  else if constexpr (Largest) return larger_or_second(a, b);
  else return smaller_or_second(a, b);
}

// NaN if there is one.
template <bool Largest, class T>
SAFE_INLINE T extreme_of(const T* x, int64_t count) {
  constexpr int lanes = lanes_for<T>;
  using V = Vec<T, lanes>;
  T best = x[0];
  bool has_nan = false;
  if (count < lanes) {
    for (int64_t i = 0; i < count; ++i) best = better<Largest>(x[i], best), has_nan |= x[i] != x[i];
  } else {
    V even = read_vector<V>(x), odd = read_vector<V>(x + count - lanes);
    auto nans = (even != even) | (odd != odd);
    for (int64_t i = lanes; i + lanes < count; i += 2 * lanes) {
      const V a = read_vector<V>(x + i), b = read_vector<V>(x + lesser(i + lanes, count - lanes));
      even = better<Largest>(a, even), odd = better<Largest>(b, odd);
      nans |= (a != a) | (b != b);
    }
    const auto pick = [](auto a, auto b) SAFE_LAMBDA { return better<Largest>(a, b); };
    best = fold_halves(pick(even, odd), pick);
    has_nan = any_lane(nans);
  }
  if constexpr (std::is_floating_point_v<T>) return has_nan ? T(__builtin_nanf("")) : best;
  else return best;
}

enum ZeroSigns { positive_zero = 1, negative_zero = 2, both_zeros = 3 };

template <class V>
SAFE_INLINE Bits<V> zero_signs(V x) {
  const auto bits = (Bits<V>)x;
  return ((bits == 0) & +positive_zero) | ((bits == (Bits<V>)(-V{})) & +negative_zero);
}

template <class T>
__attribute__((noinline)) int zero_signs_of(const T* x, int64_t count) {
  using V = Vec<T, lanes_for<T>>;
  Bits<V> signs{};
  int64_t i = 0;
  for (; i + lanes_of<V> <= count; i += lanes_of<V>) signs |= zero_signs(read_vector<V>(x + i));
  for (; i < count; ++i) signs |= zero_signs(splat<lanes_of<V>>(x[i]));
  return fold_halves(signs, [](auto a, auto b) SAFE_LAMBDA { return a | b; });
}

// With SignMatters, an extreme of zero among zeros of both signs is left undecided.
template <class T, bool Largest, bool SignMatters>
class Extreme {
 public:
  T result = 0;
  bool undecided = false;

  SAFE_INLINE explicit Extreme(int64_t) {}

  SAFE_INLINE void add(const T* x, int64_t count) {
    const T best = extreme_of<Largest>(x, count);
    result = !begun_ || best != best ? best : better<Largest>(best, result);
    begun_ = true;
    if constexpr (SignMatters) {
      if (best == 0) signs_ |= zero_signs_of(x, count);
      undecided = result == 0 && signs_ == both_zeros;
    }
  }

  static Extreme of_threads(T* extremes, int64_t used, int64_t) {
    Extreme all(used);
    all.add(extremes, used);
    return all;
  }

 private:
  bool begun_ = false;
  int signs_ = 0;
};

// The first position of the extreme, or of a NaN.
template <class T, bool Largest>
struct ExtremePosition {
  int64_t result = 0;
  static constexpr bool undecided = false;

  SAFE_INLINE explicit ExtremePosition(int64_t) {}

  SAFE_INLINE void add(const T* x, int64_t count) {
    constexpr int lanes = lanes_for<T>;
    const T best = extreme_of<Largest>(x, count);
    for (; result + lanes <= count; result += lanes) {
      const auto values = read_vector<Vec<T, lanes>>(x + result);
      if (any_lane((values == best) | (values != values))) break;
    }
    while (x[result] != best && x[result] == x[result]) ++result;
  }
};

}  // namespace safe
