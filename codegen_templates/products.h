// The entry to the product kernels: splits a plan over threads and hands each part to its route.
//
// A result's bits do not depend on which thread computes it, so any team gives the same answer.
#pragma once

#include "product_dots.h"
#include "product_planes.h"
#include "product_ribbons.h"
#include "product_sweeps.h"
#include "product_tiles.h"

namespace safe::products {

// Where part `index` of `parts` starts, if all but the last hold whole `unit`s.
SAFE_INLINE int64_t part_start(int64_t total, int64_t unit, int64_t parts, int64_t index) {
  return lesser(total, divide_up(total, unit) * index / parts * unit);
}

// Each thread works through its own share of the parts, and then helps with the others'. So a core
// that is slowed by other work does not hold up the rest.
class Queue {
 public:
  explicit Queue(const Plan& plan)
      : parts_(plan.outer_batch * plan.inner_batch * plan.row_parts * plan.column_parts),
        shares_(plan.shares),
        next_(shares_ * apart) {
    for (int64_t share = 0; next_ && share < shares_; ++share)
      next_.data[share * apart] = start(share);
  }
  explicit operator bool() const { return bool(next_); }

  // The next part for the thread of the share `own`, which has emptied `emptied` shares; or -1.
  int64_t take(int64_t own, int64_t& emptied) {
    for (; emptied < shares_; ++emptied) {
      const int64_t share = (own + emptied) % shares_;
      const int64_t part = __atomic_fetch_add(next_.data + share * apart, 1, __ATOMIC_RELAXED);
      if (part < start(share + 1)) return part;
    }
    return -1;
  }

 private:
  static constexpr int64_t apart = 16;  // no two counters share a cache line
  int64_t start(int64_t share) const { return parts_ * share / shares_; }
  const int64_t parts_, shares_;
  Scratch<int64_t, 0> next_;
};

// It is not inlined, so that no arithmetic moves across the reads of the flags in `run_watched`.
template <class Route, class T>
[[gnu::noinline]] bool run_parts(const Plan& plan, const Part<T>& whole, Queue& queue, int64_t share) {
  Route route(plan);
  for (int64_t index, emptied = 0; (index = queue.take(share, emptied)) >= 0;) {
    const int64_t row = index % plan.row_parts, column = index / plan.row_parts % plan.column_parts;
    const int64_t matrix = index / plan.row_parts / plan.column_parts;
    const auto place = [&](const auto& steps) SAFE_LAMBDA {
      return matrix / plan.inner_batch * steps.outer + matrix % plan.inner_batch * steps.inner;
    };
    const Part<T> part{whole.left + place(plan.left),
                       whole.right + place(plan.right),
                       whole.bias ? whole.bias + place(plan.bias) : nullptr,
                       whole.out + place(plan.out),
                       part_start(plan.rows, tile_rows, plan.row_parts, row),
                       part_start(plan.rows, tile_rows, plan.row_parts, row + 1),
                       part_start(plan.columns, panel_width, plan.column_parts, column),
                       part_start(plan.columns, panel_width, plan.column_parts, column + 1)};
    const bool is_empty = part.first_row == part.last_row || part.first_column == part.last_column;
    if (!is_empty && !route.run(part)) return false;
  }
  return true;
}

// Declines the calls on which two ways to sum could part that no ordinary operand tells apart.
//
// We multiply the padding's zeros, where eager may skip them. That matters only if a weight is not
// finite, which leaves a NaN that the routes look for, or if a running sum is -0, which takes an
// underflow or a bias of -0. And products of bfloat16 are exact, so FMA matters only out of range.
// x86's instruction for them also takes every denormal for zero, be it an operand or a sum.
template <class Route, class T>
bool run_watched(const Plan& plan, const Part<T>& whole, Queue& queue, int64_t share) {
  // Bits of MXCSR. Flushing makes even an exact denormal result count as an underflow.
  constexpr unsigned denormal_operand = 0x2, overflow = 0x8, underflow = 0x10, flush = 0x8000;
  constexpr bool is_bfloat16 = std::is_same_v<T, BFloat16>;
  const unsigned watched = is_bfloat16        ? denormal_operand | overflow | underflow
                           : plan.has_padding ? underflow
                                              : 0;
  if (!watched) return run_parts<Route>(plan, whole, queue, share);
  for (int64_t i = 0; plan.has_padding && whole.bias && i < plan.inner_batch * plan.rows; ++i) {
    const T* const bias =
        whole.bias + i / plan.rows * plan.bias.inner + i % plan.rows * plan.bias.row;
    if (bit_cast<uint32_t>(scalar_at(bias)) == 0x80000000) return false;
  }
  const unsigned before = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr((before & ~watched) | (is_bfloat16 ? flush : 0));
  const bool has_run = run_parts<Route>(plan, whole, queue, share);
  const bool is_in_range = !(__builtin_ia32_stmxcsr() & watched);
  __builtin_ia32_ldmxcsr(before);
  return has_run && is_in_range;
}

// The arguments are the plan's address, `left`, `right`, the bias or None, and the result.
template <class T>
bool run(PyObject* const* arguments) {
  const Plan& plan = *reinterpret_cast<const Plan*>(PyLong_AsLongLong(arguments[0]));
  const auto data = [&](int index) { return static_cast<T*>(data_of(arguments[index])); };
  T *const left = data(1), *const right = data(2), *const bias = data(3), *const out = data(4);
  bool wants_bias = false;
  for (const Step& step : plan) wants_bias |= step.adds_bias;
  const bool only_packs = plan.route == Plan::pack_only || plan.route == Plan::pack_ribbons;
  if (!left || !right || !out || (wants_bias && !bias && !only_packs)) return false;
  const Part<T> whole{left + plan.left.offset, right + (plan.taps ? 0 : plan.right.offset),
                      wants_bias && bias ? bias + plan.bias.offset : nullptr,
                      out + plan.out.offset};
  const WithoutGil released(plan.rows * plan.columns * plan.terms);
  if (only_packs) {
    const Course course(plan, 1);
    if (!course) return false;
    const int64_t group = plan.route == Plan::pack_only ? 16 * panel_width : ribbon_width;
    for (int64_t first = 0; first < plan.columns; first += group) {
      float* const panels = reinterpret_cast<float*>(out) + first * plan.terms;
      pack(plan, whole.right, first, lesser(first + group, plan.columns), course.turns(), panels);
    }
    return true;
  }
  Queue queue(plan);
  return queue && in_shares(plan.shares, 1, [&](int64_t share, int64_t) {
           if (plan.route == Plan::dots) return run_watched<Dots<T>>(plan, whole, queue, share);
           if (plan.route == Plan::sweeps) return run_watched<Sweeps<T>>(plan, whole, queue, share);
           if (plan.route == Plan::planes) return run_watched<Planes<T>>(plan, whole, queue, share);
           if constexpr (lanes == 16 && std::is_same_v<T, float>) {
             if (plan.route == Plan::ribbons) return run_parts<Ribbons<T>>(plan, whole, queue, share);
           }
           return run_watched<Tiles<T>>(plan, whole, queue, share);
         });
}

// Drops the memory at an address from every cache, so that a timing finds weights where a model
// does.
inline bool evict(PyObject* const* arguments) {
  const char* const start = reinterpret_cast<const char*>(PyLong_AsLongLong(arguments[0]));
  for (int64_t at = 0, bytes = PyLong_AsLongLong(arguments[1]); at < bytes; at += 64) {
    __builtin_ia32_clflush(start + at);
  }
  __builtin_ia32_mfence();
  return true;
}

}  // namespace safe::products
