// The largest or smallest of consecutive elements, and where it is. These are reducers as in
// sums.h. Order matters to them in one way only: which zero wins when both are the extreme.
#pragma once

#include "simd/arithmetic.h"
#include "simd/memory.h"

namespace safe {

template <bool Largest, class V>
SAFE_INLINE V better(V a, V b) {
  if constexpr (std::is_arithmetic_v<V>) return (Largest ? a > b : a < b) ? a : b;
  else if constexpr (Largest) return larger_or_second(a, b);
  else return smaller_or_second(a, b);
}

template <class T>
__attribute__((noinline)) bool any_nan(const T* x, int64_t count) {
  while (count > 0 && x[count - 1] == x[count - 1]) --count;
  return count > 0;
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
    V sum = even + odd;  // finds a NaN in fewer steps than comparisons do
    for (int64_t i = lanes; i + lanes < count; i += 2 * lanes) {
      const V a = read_vector<V>(x + i), b = read_vector<V>(x + lesser(i + lanes, count - lanes));
      even = better<Largest>(a, even), odd = better<Largest>(b, odd);
      sum += a + b;
    }
    const auto pick = [](auto a, auto b) SAFE_LAMBDA { return better<Largest>(a, b); };
    best = fold_halves(pick(even, odd), pick);
    has_nan = any_lane(sum != sum) && any_nan(x, count);
  }
  if constexpr (std::is_floating_point_v<T>) return has_nan ? T(__builtin_nanf("")) : best;
  else return best;
}

// As many short rows as a vector has lanes. Their last steps are then a few on whole vectors.
template <class T>
struct ShortRows {
  static constexpr int abreast = lanes_for<T>, longest = 256;
  static constexpr int shortest = register_bytes > 16 ? 3 : abreast;  // where loads take a mask
  using V = Vec<T, abreast>;

  // Calls `step(values, first)` on vectors that cover a row, from the last to the first.
  template <class Step>
  SAFE_INLINE static void backwards(const T* x, int64_t length, Step step) {
    if (length < abreast) {
      const auto is_there = iota<Bits<V>>() < Lane<Bits<V>>(length);
      return step(is_there ? load<abreast>(x, int(length)) : splat<abreast>(x[0]), 0);
    }
    for (int64_t i = length - abreast; i > 0; i -= abreast) step(read_vector<V>(x + i), i);
    step(read_vector<V>(x), 0);
  }

  // False if there may be a NaN.
  template <bool Largest>
  SAFE_INLINE static bool extremes(V& results, const T* x, int64_t length) {
    V bests[abreast], all{};
#pragma GCC unroll 1
    for (int row = 0; row < abreast; ++row, x += length) {
      V best = splat<abreast>(x[0]), sum = -V{};
      backwards(x, length, [&](V values, int64_t) SAFE_LAMBDA { best = better<Largest>(values, best), sum += values; });
      bests[row] = best, all += sum;
    }
    results = fold_rows(bests, [](V a, V b) SAFE_LAMBDA { return better<Largest>(a, b); });
    return !any_lane(all != all);
  }
};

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
class Extreme : public ShortRows<T> {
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

  SAFE_INLINE static bool of_rows(T* results, const T* x, int64_t length) {
    typename Extreme::V bests;
    if (!Extreme::template extremes<Largest>(bests, x, length)) return false;
    write_vector(results, bests);
    return !(SignMatters && any_lane(bests == 0));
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
struct ExtremePosition : ShortRows<T> {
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

  SAFE_INLINE static bool of_rows(int64_t* results, const T* x, int64_t length) {
    using V = typename ExtremePosition::V;
    using Places = Bits<V>;
    constexpr int lanes = lanes_of<V>;
    V bests;
    if (!ExtremePosition::template extremes<Largest>(bests, x, length)) return false;
    Places firsts[lanes];
#pragma GCC unroll 1
    for (int row = 0; row < lanes; ++row, x += length) {
      Places found = Places{} + INT32_MAX;
      ExtremePosition::backwards(x, length, [&](V values, int32_t first) SAFE_LAMBDA {
        found = values == bests[row] ? iota<Places>() + first : found;
      });
      firsts[row] = found;
    }
    const Places places = fold_rows(firsts, [](Places a, Places b) SAFE_LAMBDA { return better<false>(a, b); });
    write_vector(results, __builtin_convertvector(places, Vec<int64_t, lanes>));
    return true;
  }
};

}  // namespace safe
