// Sums of consecutive elements, each in the order of one of ATen's kernels.
//
// A reducer is made with the length of its row, is given the row through `add`, and then holds
// `result`. One that takes short rows `abreast` has `of_rows`, which may refuse them.
// T is the type that accumulates, and Bytes the width of ATen's vectors, not ours.
#pragma once

#include "simd/arithmetic.h"
#include "simd/memory.h"

namespace safe {

SAFE_INLINE int ceil_log2(int64_t n) { return n <= 2 ? 1 : 64 - __builtin_clzll(n - 1); }

// ATen sums in a cascade of four levels. A level passes its total up after 2^power additions.
struct Cascade {
  static constexpr int levels = 4;
  int power;
  int64_t added = 0;

  SAFE_INLINE explicit Cascade(int64_t length) : power(greater_of(4, ceil_log2(length) / levels)) {}

  SAFE_INLINE int64_t until_carry() const {
    return (int64_t{1} << power) - (added & ((int64_t{1} << power) - 1));
  }

  // Counts additions to level 0, and calls `carry(level)` for each level that now takes a total.
  template <class Carry>
  SAFE_INLINE void count(int64_t additions, Carry carry) {
    added += additions;
#pragma GCC unroll 3
    for (int level = 1; level < levels; ++level) {
      if (added & ((int64_t{1} << level * power) - 1)) break;
      carry(level);
    }
  }
};

// `sum` and `mean`: four interleaved cascades of vectors, then the scalar tail, then the lanes.
// A row may come in pieces; all but the last must be a multiple of 128 elements.
template <class Stored, int Bytes>
class CascadeSum {
  using T = Held<Stored>;
  static constexpr int lanes = Bytes / sizeof(T), width = Bytes / sizeof(Stored), ways = 4;
  using V = Vec<T, lanes>;

 public:
  T result = 0;
  static constexpr bool undecided = false;

  SAFE_INLINE explicit CascadeSum(int64_t length)
      : length_(length), left_(length), cascade_(length / width / ways) {}

  SAFE_INLINE void add(const T* x, int64_t count) {
    if (length_ < width) return add_short(x);
    const V total = of_vectors(x, count);
    if (left_ == 0) finish(total, x + count, count % width);
  }

  // Takes the whole vectors. Once the row has ended, returns their total.
  SAFE_INLINE V of_vectors(const T* x, int64_t count) {
    for (int64_t groups = count / (ways * width); groups > 0;) {
      const int64_t taken = lesser(groups, cascade_.until_carry());
      for (int64_t group = 0; group < taken; ++group, x += ways * width) {
        each_way([&](int way) SAFE_LAMBDA { sums_[0][way] += read(x + way * width); });
      }
      groups -= taken;
      cascade_.count(taken, [&](int level) SAFE_LAMBDA {
        each_way([&](int way) SAFE_LAMBDA {
          sums_[level][way] += sums_[level - 1][way];
          sums_[level - 1][way] = V{};
        });
      });
    }
    left_ -= count;
    return left_ == 0 ? fold_ways(x, count % (ways * width)) : V{};
  }

  // As many rows as a vector has lanes, each long enough to fill one. Turned on their side, the
  // last steps of them all are a few vector additions.
  static constexpr int abreast = lanes, shortest = width, longest = 256;
  SAFE_INLINE static bool of_rows(T* results, const T* x, int64_t length) {
    V totals[lanes], sum{};
#pragma GCC unroll 1
    for (int row = 0; row < lanes; ++row) {
      totals[row] = CascadeSum(length).of_vectors(x + row * length, length);
    }
    const int tail = length % width;
    for (int64_t i = length - tail; i < length - lanes; ++i) {
      sum += from_lanes<V>([&](int row) SAFE_LAMBDA { return x[row * length + i]; });
    }
    if (tail) {
      V ends[lanes];
#pragma GCC unroll 16
      for (int row = 0; row < lanes; ++row) ends[row] = read_vector<V>(x + (row + 1) * length - lanes);
      transpose(ends);
#pragma GCC unroll 16
      for (int lane = 0; lane < lanes; ++lane) sum = lane < lanes - tail ? sum : sum + ends[lane];
    }
    transpose(totals);
#pragma GCC unroll 16
    for (int lane = 0; lane < lanes; ++lane) sum += totals[lane];
    write_vector(results, sum);
    return true;
  }

  // Threads leave their totals in the tensor's dtype, in one slot per thread, used or not.
  static CascadeSum of_threads(T* totals, int64_t used, int64_t threads) {
    for (int64_t i = 0; i < threads; ++i) {
      totals[i] = i < used ? cast<Stored, T>(splat<4>(totals[i]))[0] : 0;
    }
    CascadeSum all(threads);
    all.add(totals, threads);
    return all;
  }

 private:
  template <class F>
  SAFE_INLINE static void each_way(F step) {
    step(0), step(1), step(2), step(3);
  }

  // One vector of 16-bit floats is two of floats, which ATen adds as it loads them.
  SAFE_INLINE static V read(const T* x) {
    if constexpr (width == lanes) return read_vector<V>(x);
    else return read_vector<V>(x) + read_vector<V>(x + lanes);
  }

  SAFE_INLINE void add_short(const T* x) {
    T partial[ways] = {};
    int64_t i = 0;
    for (; i + ways <= length_; i += ways) {
      each_way([&](int way) SAFE_LAMBDA { partial[way] += x[i + way]; });
    }
    for (; i < length_; ++i) partial[0] += x[i];
    result = partial[0] + partial[1] + partial[2] + partial[3];
  }

  // No total is ever -0, so adding a level or a way that took nothing can be left out.
  SAFE_INLINE V fold_ways(const T* x, int64_t rest) {
    if (length_ >= 16 * ways * width) {
      each_way([&](int way) SAFE_LAMBDA {
        sums_[0][way] = sums_[0][way] + sums_[1][way] + sums_[2][way] + sums_[3][way];
      });
    }
    V total = sums_[0][0];
#pragma GCC unroll 3
    for (int64_t i = 0; i < rest / width; ++i) total += read(x + i * width);
    if (length_ >= ways * width) total = total + sums_[0][1] + sums_[0][2] + sums_[0][3];
    return total;
  }

  SAFE_INLINE void finish(V total, const T* end, int64_t tail) {
#pragma GCC unroll 4
    for (int64_t i = -tail; i < 0; ++i) result += end[i];
    asm("" : "+m"(total));  // from memory each lane is one instruction, and no shuffle
#pragma GCC unroll 16
    for (int lane = 0; lane < lanes; ++lane) result += total[lane];
  }

  const int64_t length_;
  int64_t left_;
  Cascade cascade_;
  V sums_[Cascade::levels][ways] = {};
};

// Integer sums wrap, so any order gives ATen's result.
template <class T>
struct IntegerSum {
  T result = 0;
  static constexpr bool undecided = false;

  SAFE_INLINE explicit IntegerSum(int64_t) {}

  SAFE_INLINE void add(const T* x, int64_t count) {
    constexpr int lanes = lanes_for<T>;
    Vec<T, lanes> total{};
    int64_t i = 0;
    for (; i + lanes <= count; i += lanes) total += read_vector<Vec<T, lanes>>(x + i);
    for (; i < count; ++i) result += x[i];
    result += fold_halves(total, [](auto a, auto b) SAFE_LAMBDA { return a + b; });
  }

  static IntegerSum of_threads(T* totals, int64_t used, int64_t) {
    IntegerSum all(used);
    all.add(totals, used);
    return all;
  }
};

// The sum inside softmax: one vector accumulator, whose lanes are folded in halves where ATen
// has shuffles for the type, and added in order where it has none. The tail goes into the
// leading lanes, or with ScalarTail is added last.
template <class T, int Bytes, bool Halves, bool ScalarTail>
struct LaneSum {
  static constexpr int lanes = Bytes / sizeof(T);
  using V = Vec<T, lanes>;
  T result = 0;
  static constexpr bool undecided = false;

  SAFE_INLINE explicit LaneSum(int64_t) {}

  SAFE_INLINE void add(const T* x, int64_t count) {
    if (count < lanes) return in_order(x, count);
    const V total = of_vectors(x, count);
    if constexpr (Halves) {
      result = fold_halves(total, [](auto a, auto b) SAFE_LAMBDA { return a + b; });
    } else {
      in_order(total, lanes);
    }
    for (int64_t i = count - count % lanes; ScalarTail && i < count; ++i) result += x[i];
  }

  static constexpr int abreast = Halves && !ScalarTail ? lanes : 1, shortest = lanes, longest = 256;
  SAFE_INLINE static bool of_rows(T* results, const T* x, int64_t length) {
    V totals[lanes];
#pragma GCC unroll 1
    for (int row = 0; row < lanes; ++row) totals[row] = of_vectors(x + row * length, length);
    write_vector(results, fold_rows(totals, [](V a, V b) SAFE_LAMBDA { return a + b; }));
    return true;
  }

 private:
  SAFE_INLINE static V of_vectors(const T* x, int64_t count) {
    V total = read_vector<V>(x);
    int64_t i = lanes;
    for (; i + lanes <= count; i += lanes) total += read_vector<V>(x + i);
    if (ScalarTail || i == count) return total;
    const auto rest = iota<Bits<V>>() < Lane<Bits<V>>(count - i);
    return rest ? total + load<lanes>(x + i, int(count - i)) : total;
  }

  template <class Values>
  SAFE_INLINE void in_order(Values values, int64_t count) {
    result = values[0];
    for (int64_t i = 1; i < count; ++i) result += values[i];
  }
};

// The sum inside a 16-bit log_softmax: an accumulator for each half of a vector of 16-bit floats.
template <int Bytes, bool Halves>
struct PairedLaneSum {
  float result = 0;
  static constexpr bool undecided = false;

  SAFE_INLINE explicit PairedLaneSum(int64_t) {}

  SAFE_INLINE void add(const float* x, int64_t count) {
    constexpr int lanes = Bytes / sizeof(float);
    using V = Vec<float, lanes>;
    V low{}, high{};  // no term is -0, so adding zeros changes nothing
    int64_t i = 0;
    for (; i + 2 * lanes <= count; i += 2 * lanes) {
      low += read_vector<V>(x + i), high += read_vector<V>(x + i + lanes);
    }
    if (i < count) low += load<lanes>(x + i, int(lesser<int64_t>(lanes, count - i)));
    if (i + lanes < count) high += load<lanes>(x + i + lanes, int(count - i - lanes));
    const V both = low + high;
    if (Halves && count >= 2 * lanes) {
      result = fold_halves(both, [](auto a, auto b) SAFE_LAMBDA { return a + b; });
    } else {
      for (int lane = 0; lane < lanes; ++lane) result += both[lane];
    }
  }
};

// The squares inside the Euclidean norm: one vector accumulator, then
// its lanes in order, then the scalar tail. With LooseChains only the last few products, which
// ATen's compiler peels off the tail's loop, are fused.
template <class Stored, int Bytes, bool Fused, bool LooseChains>
struct SquareSum {
  using T = Held<Stored>;
  T result = 0;
  static constexpr bool undecided = false;

  SAFE_INLINE explicit SquareSum(int64_t) {}

  SAFE_INLINE void add(const T* x, int64_t count) {
    of_rows<1>(&result, x, count);
  }

  static constexpr int abreast = 4, shortest = 1, longest = INT32_MAX;
  template <int Rows = abreast>
  SAFE_INLINE static bool of_rows(T* results, const T* x, int64_t length) {
    constexpr int lanes = Bytes / sizeof(T);
    using V = Vec<T, lanes>;
    using Across = Vec<T, Rows>;
    const int64_t vectorised = length - length % (Bytes / sizeof(Stored));
    V totals[Rows] = {};
    for (int64_t i = 0; i < vectorised; i += lanes) {
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) {
        const V value = read_vector<V>(x + row * length + i);
        totals[row] = multiply_add<Fused && !LooseChains>(value, value, totals[row]);
      }
    }
    Across sum{};
#pragma GCC unroll 16
    for (int lane = 0; lane < lanes; ++lane) {
      sum += from_lanes<Across>([&](int row) SAFE_LAMBDA { return totals[row][lane]; });
    }
    const int64_t loose = LooseChains ? length - length % lesser(lanes, 4) : vectorised;
    for (int64_t i = vectorised; i < length; ++i) {
      const Across value = from_lanes<Across>([&](int row) SAFE_LAMBDA { return x[row * length + i]; });
      sum = i < loose ? sum + value * value : multiply_add<Fused>(value, value, sum);
    }
    write_vector(results, sum);
    return true;
  }
};

// One element after another. Each addition waits for the one before, so rows go abreast.
template <class T>
struct SumInOrder {
  static void of_rows(T* results, const T* x, int64_t rows, int64_t length) {
    constexpr int abreast = 8;
    for (int64_t row = 0; row < rows; row += abreast) {
      T totals[abreast] = {};
      for (int64_t i = 0; i < length; ++i) {
#pragma GCC unroll 8
        for (int k = 0; k < abreast; ++k) totals[k] += x[lesser(row + k, rows - 1) * length + i];
      }
      __builtin_memcpy(results + row, totals, sizeof totals);  // scratch is padded
    }
  }
};

// What each thread's share of one long row came to.
template <class Reducer>
class ThreadTotals {
  using T = decltype(Reducer::result);

 public:
  ThreadTotals(void* room, int64_t threads) : totals_(static_cast<T*>(room)), threads_(threads) {}

  bool keep(int64_t share, const Reducer& reducer) const {
    totals_[share] = reducer.result;
    return !reducer.undecided;
  }

  bool combine(T* result, int64_t shares) const {
    if (shares == 1) return *result = totals_[0], true;
    const Reducer all = Reducer::of_threads(totals_, shares, threads_);
    *result = all.result;
    return !all.undecided;
  }

 private:
  T* const totals_;
  const int64_t threads_;
};

template <class Reducer, class = void>
constexpr bool goes_abreast = false;
template <class Reducer>
constexpr bool goes_abreast<Reducer, std::enable_if_t<(Reducer::abreast > 1)>> = true;

// Reduces each of `rows` rows. False if a result is not sure to be ATen's.
template <class Reducer, class Result, class T>
SAFE_INLINE bool reduce_rows(Result* results, const T* x, int64_t rows, int64_t length) {
  bool decided = true;
  int64_t row = 0;
  if constexpr (goes_abreast<Reducer>) {
    constexpr int abreast = Reducer::abreast;
    const bool pays = length >= Reducer::shortest && length <= Reducer::longest && rows >= abreast;
    while (pays && 2 * (rows - row) >= abreast) {
      const int64_t first = lesser(row, rows - abreast);  // the last group may step back
      if (!Reducer::of_rows(results + first, x + first * length, length)) break;
      row = first + abreast;
    }
  }
  for (; row < rows; ++row) {
    Reducer reducer(length);
    reducer.add(x + row * length, length);
    results[row] = reducer.result;
    decided &= !reducer.undecided;
  }
  return decided;
}

// ATen sums each layer's row on its own, and adds that to the result so far.
template <class Reducer, class T>
SAFE_INLINE void add_layer(T* results, const T* x, int64_t rows, int64_t length, int64_t layer) {
  for (int64_t row = 0; row < rows; ++row) {
    Reducer reducer(length);
    reducer.add(x + row * length, length);
    results[row] = (layer ? results[row] : 0) + reducer.result;
  }
}

}  // namespace safe
