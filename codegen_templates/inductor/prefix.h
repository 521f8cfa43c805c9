// What a kernel from Inductor's code generator may name. It stands in for Inductor's cpp_prefix.h,
// so no kernel sees at::vec: every value is one of our vectors, and every mask one of our masks.
#pragma once

#include "simd/guard.h"  // first, so that it governs the other headers too

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <memory>
#include <stdexcept>

#include "reduce/moments.h"
#include "math/estimates.h"
#include "math/onednn.h"
#include "math/replicas.h"
#include "runtime/runs.h"
#include "reduce/variance.h"

// The few names of torch's that Inductor writes. Its headers would double the time of a build.
#define C10_LIKELY(condition) __builtin_expect(condition, 1)
#define C10_UNLIKELY(condition) __builtin_expect(condition, 0)

namespace at {
using safe::BFloat16;
using safe::Half;
}  // namespace at

namespace c10 {
static SAFE_INLINE int64_t div_floor_integer(int64_t a, int64_t b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
static SAFE_INLINE int64_t div_mod(int64_t a, int64_t b) { return a - div_floor_integer(a, b) * b; }
}  // namespace c10

namespace safe {

// Inductor declares a mask in memory as `bool`, whose every byte C++ takes to be 0 or 1.
template <class T>
SAFE_INLINE T* own(T* pointer) { return pointer; }
SAFE_INLINE Bool* own(bool* pointer) { return reinterpret_cast<Bool*>(pointer); }
SAFE_INLINE const Bool* own(const bool* pointer) { return reinterpret_cast<const Bool*>(pointer); }

// Thrown for a call that a kernel cannot make exact. Whoever catches it runs the ops through ATen.
inline void decline_call(const char* message = "an inductor_safe kernel declined the call") {
  throw std::runtime_error(message);
}

inline bool team_flushes_denormals() {
  thread_count();  // torch sizes a thread's team when it is first asked
  bool found = false;
#pragma omp parallel reduction(|| : found)
  found = flushes_denormals();
  return found;
}

// A C++ program may call a package from a parallel loop of its own, where ATen splits nothing.
inline int64_t eager_team() { return omp_in_parallel() ? 1 : granted_team(aten_grain); }

// Nothing may be thrown inside a parallel region, so the kernel goes on to its end first.
class Verdict {
 public:
  Verdict() {
    if (missing_routine || flushes_denormals()) decline_call();
  }
  SAFE_INLINE void require(bool holds) {
    if (__builtin_expect(!holds, 0)) declined_.store(true, std::memory_order_relaxed);
  }
  void finish() const {
    if (declined_) decline_call();
  }

 private:
  std::atomic<bool> declined_{false};
};

template <class T, int L>
SAFE_INLINE Vec<T, L> ramp(int64_t first, int64_t step) {
  return splat<L>(T(first)) + iota<Vec<T, L>>() * T(step);
}

// The lanes in which `first + lane * step` is negative. The step is small, so 32 bits tell.
template <int L>
SAFE_INLINE Mask<L> negative_lanes(int64_t first, int32_t step) {
  // GCC 12 would combine the results of comparisons bit by bit.
  return hidden(ramp<int32_t, L>(std::clamp<int64_t>(first, -(1 << 30), 1 << 30), step) >> 31);
}

// The lanes that ATen computes in a scalar tail.
template <int L, class SomeTails, class Count>
SAFE_INLINE Mask<L> tail_lanes(SomeTails&& tails, int64_t first, int64_t step, Count count) {
  int64_t run = count;
  const bool in_tail = tails.has(first, step, run);
  if (__builtin_expect(run == count, 1)) return splat<L>(-int32_t(in_tail));
  const auto lane = [&](int i) SAFE_LAMBDA { return -int32_t(tails.has(first + i * step)); };
  return from_lanes<Mask<L>>(lane, int(count));
}

// How many of a block's elements come before the first that lies in a tail.
SAFE_INLINE int64_t before_tail(Tails& tails, int64_t first, int64_t step, int64_t length) {
  return tails.has(first, step, length) ? 0 : length;
}

// Only the vectors before any tail are given as `Full`, so their loop has no call into libm.
template <int L, class Body>
SAFE_INLINE void each_vector_of_block(int64_t length, int64_t plain, Body body) {
  int64_t i = 0;
  for (; i + L <= plain; i += L) body(i, Full<L>{});
  for (; i < length; i += L) body(i, int(lesser<int64_t>(L, length - i)));
}

struct NoLanes {};
template <class Count>
SAFE_INLINE bool any_lane(NoLanes, Count) { return false; }
template <class V>
SAFE_INLINE V where(NoLanes, V, V otherwise) { return otherwise; }

template <int L, class Count>
SAFE_INLINE auto tail_lanes_of_block(Tails& tails, int64_t first, int64_t step, Count count) {
  if constexpr (is_full<Count>) return NoLanes{};
  else return tail_lanes<L>(tails, first, step, count);
}

template <class M, class Count, class Body>
SAFE_INLINE auto if_any_lane(M mask, Count count, Body body) {
  return any_lane(mask, count) ? body() : decltype(body()){};
}

// Touches only the elements that the mask names.
template <int L, class T, class Count>
SAFE_INLINE Vec<Held<T>, L> load_where(const T* from, Mask<L> mask, Count count) {
#ifdef SAFE_AVX2
  using V = Vec<Held<T>, L>;
  if constexpr (sizeof(T) >= 4 && is_register<V>) {
    const auto& bytes = *reinterpret_cast<const char (*)[sizeof(V)]>(from);
    const auto wanted = __builtin_convertvector(is_full<Count> ? mask : mask & (iota<Mask<L>>() < int(count)), Bits<V>);
    V value;
    if constexpr (sizeof(V) == 64) {
      uint16_t bits;
      asm("vpmovd2m %1, %0" : "=k"(bits) : "v"(wanted));
      asm("vmovups %1, %0%{%2%}%{z%}" : "=v"(value) : "m"(bytes), "Yk"(bits));
    } else {
      asm("vmaskmovps %2, %1, %0" : "=x"(value) : "x"(wanted), "m"(bytes));
    }
    return value;
  }
#endif
  if (!any_lane(~mask, count)) return load<L>(from, count);
  const auto wanted = [&](int i) SAFE_LAMBDA { return mask[i]; };
  return gather<L>(from, [](int i) SAFE_LAMBDA { return i; }, wanted, int(count));
}

template <class T, class V>
SAFE_INLINE void store_first(T* to, V value) {
  scatter(to, [](int) SAFE_LAMBDA { return 0; }, value, Full<1>{});
}

// A call of a math routine on a single vector, where the loop has no blocks.
template <class Call, class V, class... More>
SAFE_INLINE V on_one_vector(Call call, V x, More... more) {
  using Room = Scratch<Lane<V>, lanes_of<V>>;
  const auto spilled = [](V value) SAFE_LAMBDA {
    Room room(0);
    write_vector(room.data, value);
    return room;
  };
  Room first = spilled(x);
  call(first.data, spilled(more).data...);
  return read_vector<V>(first.data);
}

// The accumulator of a reduction. It keeps the whole row, so that the order in which the elements
// are combined is the reducer's and not the loop's.
template <class T, int64_t short_row>
class Row {
 public:
  SAFE_INLINE explicit Row(int64_t length)
      : heap_(length > short_row ? new T[length + padding] : nullptr),
        data(length > short_row ? heap_.get() : stack_) {}

 private:
  static constexpr int64_t padding = 16;
  alignas(64) T stack_[short_row + padding];
  const std::unique_ptr<T[]> heap_;

 public:
  T* const data;
};

// The accumulator of a reduction down `width` columns, which takes their rows one at a time.
// ATen's order may change from one column to the next, and then each part has its own reducer.
template <class Reducer, class T, int64_t Capacity>
class Strip {
 public:
  const int64_t width;
  alignas(64) T data[Capacity + 16];

  Strip(const ColumnShape& shape, int64_t first) : width(lesser(Capacity, shape.columns - first)) {
    std::unique_ptr<Part>* last = &parts_;
    for (int64_t offset = 0, end; offset < width; offset = end) {
      end = lesser(width, Reducer::limit(shape, first + offset) - first);
      last->reset(new Part{Reducer(shape, first + offset, end - offset), offset, nullptr});
      last = &(*last)->next;
    }
  }

  SAFE_INLINE void add() {
    for (Part* part = parts_.get(); part; part = part->next.get()) {
      part->reducer.add(data + part->offset, 1);
    }
  }

  template <class... Result>
  bool finish(Result*... results) {
    bool decided = true;
    for (Part* part = parts_.get(); part; part = part->next.get()) {
      decided &= part->reducer.finish(results + part->offset...);
    }
    return decided;
  }

 private:
  struct Part {
    Reducer reducer;
    int64_t offset;
    std::unique_ptr<Part> next;
  };
  std::unique_ptr<Part> parts_;
};

template <class T>
SAFE_INLINE void store_strip(T* to, const Held<T>* from, int64_t width) {
  using V = Vec<Held<T>, lanes_for<Held<T>>>;
  across<Held<T>>(width, [&](int64_t i, auto count) SAFE_LAMBDA {
    store(to + i, read_vector<V>(from + i), count);
  });
}

// Inductor's two-dimensional tiles call this to turn `rows` by `columns` elements.
template <class T, bool Adds>
SAFE_INLINE void transpose_mxn(const T* from, int64_t from_step, T* to, int64_t to_step,
                               int64_t rows, int64_t columns) {
  static_assert(!Adds);
  if constexpr (sizeof(T) >= 4) {
    constexpr int L = lanes_for<T>;
    if (rows == L && columns == L) {
      Vec<T, L> square[L];
      for (int k = 0; k < L; ++k) square[k] = read_vector<Vec<T, L>>(from + k * from_step);
      transpose(square);
      for (int k = 0; k < L; ++k) write_vector(to + k * to_step, square[k]);
      return;
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t k = 0; k < columns; ++k) to[k * to_step + row] = from[row * from_step + k];
  }
}

template <class T, int Rows, int Columns, bool Adds>
SAFE_INLINE void transpose_mxn(const T* from, int64_t from_step, T* to, int64_t to_step) {
  transpose_mxn<T, Adds>(from, from_step, to, to_step, Rows, Columns);
}

}  // namespace safe
