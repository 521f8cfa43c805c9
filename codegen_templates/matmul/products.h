// The entry to the product kernels: splits a plan over threads and hands each part to its route.
//
// A result's bits do not depend on which thread computes it, so any team gives the same answer.
#pragma once

#include "matmul/product_dots.h"
#include "matmul/product_passes.h"
#include "matmul/product_planes.h"
#include "matmul/product_ribbons.h"
#include "matmul/product_sweeps.h"
#include "matmul/product_tiles.h"

namespace safe::products {

// Where part `index` of `parts` starts, if all but the last hold whole `unit`s.
SAFE_INLINE int64_t part_start(int64_t total, int64_t unit, int64_t parts, int64_t index) {
  return lesser(total, divide_up(total, unit) * index / parts * unit);
}

// It is not inlined, so that no arithmetic moves across the reads of the flags in `run_watched`.
template <class Route, class T>
[[gnu::noinline]] bool run_parts(const Plan& plan, const Turn<T>& turn) {
  Route route(plan);
  Piece waiting{};
  for (int64_t job = turn.first; job < turn.last; ++job) {
    const Part<T> whole = turn.jobs[job].whole();
    for (int64_t index, emptied = 0;
         (index = turn.queue.take(job, part_count(plan), turn.share, emptied)) >= 0;) {
      const int64_t row = index % plan.row_parts, across = index / plan.row_parts;
      const int64_t column = across % plan.column_parts, matrix = across / plan.column_parts;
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
      if (part.first_row == part.last_row || part.first_column == part.last_column) continue;
      if (!route.run(part)) return false;
      const Piece done{
          place(plan.out) + part.first_row * plan.out.row + part.first_column * plan.out.column,
          part.last_row - part.first_row, part.last_column - part.first_column};
      if (!turn.follower.after(plan, index, done, waiting, turn.mode)) return false;
    }
  }
  return turn.follower.run(plan, waiting, turn.mode);
}

// Declines the calls on which two ways to sum could part that no ordinary operand tells apart.
//
// We multiply the padding's zeros, where eager may skip them. That matters only if a weight is not
// finite, which leaves a NaN that the routes look for, or if a running sum is -0, which takes an
// underflow or a bias of -0. And products of bfloat16 are exact, so FMA matters only out of range.
// x86's instruction for them also takes every denormal for zero, be it an operand or a sum.
template <class Route, class T>
bool run_watched(const Plan& plan, const Turn<T>& turn) {
  // Bits of MXCSR. Flushing makes even an exact denormal result count as an underflow.
  constexpr unsigned denormal_operand = 0x2, overflow = 0x8, underflow = 0x10, flush = 0x8000;
  constexpr bool is_bfloat16 = std::is_same_v<T, BFloat16>;
  // No sum of float16 products underflows. Its store can, and on the very samples that tell orders.
  const unsigned watched = is_bfloat16 ? denormal_operand | overflow | underflow
                           : plan.has_padding && std::is_same_v<T, float> ? underflow
                                                                          : 0;
  for (int64_t job = turn.first; plan.has_padding && job < turn.last; ++job) {
    const T* const biases = turn.jobs[job].whole().bias;
    for (int64_t i = 0; biases && i < plan.inner_batch * plan.rows; ++i) {
      const T* const bias =
          biases + i / plan.rows * plan.bias.inner + i % plan.rows * plan.bias.row;
      if (bit_cast<uint32_t>(scalar_at(bias)) == 0x80000000) return false;
    }
  }
  if (!watched) return run_parts<Route>(plan, turn);
  __builtin_ia32_ldmxcsr((turn.mode & ~watched) | (is_bfloat16 ? flush : 0));
  const bool has_run = run_parts<Route>(plan, turn);
  const bool is_in_range = !(__builtin_ia32_stmxcsr() & watched);
  __builtin_ia32_ldmxcsr(turn.mode);
  return has_run && is_in_range;
}

template <class T>
bool take_turn(const Plan& plan, const Turn<T>& turn) {
  if (plan.route == Plan::dots) return run_watched<Dots<T>>(plan, turn);
  if (plan.route == Plan::sweeps) return run_watched<Sweeps<T>>(plan, turn);
  if (plan.route == Plan::planes) return run_watched<Planes<T>>(plan, turn);
  if constexpr (lanes == 16 && std::is_same_v<T, float>) {
    if (plan.route == Plan::ribbons) return run_parts<Ribbons<T>>(plan, turn);
  }
  if constexpr (has_pairs<T>) {
    if (plan.route == Plan::pairs) return run_watched<Tiles<T, true>>(plan, turn);
  }
  return run_watched<Tiles<T>>(plan, turn);
}

template <class T>
bool run_jobs(const Job<T>* jobs, int64_t count, Worker* worker, const void* closure) {
  if (count > Queue::most_jobs) return false;
  int64_t shares = 1;
  for (int64_t job = 0; job < count; ++job) {
    if (!jobs[job].has_memory()) return false;
    shares = greater_of(shares, jobs[job].plan->shares);
  }
  Queue queue(shares);
  Follower follower(worker, closure, part_count(*jobs->plan), count);
  return queue && follower && in_shares(shares, 1, [&](int64_t share, int64_t) {
           Turn<T> turn{jobs, 0, 0, share, __builtin_ia32_stmxcsr(), queue, follower};
           for (; turn.first < count; turn.first = turn.last) {
             const Plan* const plan = jobs[turn.first].plan;
             while (turn.last < count && jobs[turn.last].plan == plan) ++turn.last;
             if (!take_turn(*plan, turn)) return false;
           }
           return true;
         });
}

template <class T>
bool run_pass(const Producer& producer, Worker* worker, const void* closure) {
  const Pass& pass = static_cast<const Pass&>(producer);
  return run_jobs(reinterpret_cast<const Job<T>*>(&pass + 1), pass.job_count, worker, closure);
}

template <class T>
bool pack_weights(const Plan& plan, const T* right, float* panels) {
  const Course course(plan, 1);
  if (!course) return false;
  const int64_t group = plan.route == Plan::pack_only ? 16 * panel_width : ribbon_width;
  for (int64_t first = 0; first < plan.columns; first += group) {
    const int64_t last = lesser(first + group, plan.columns);
    pack(plan, right, first, last, course.turns(), panels + first * plan.terms);
  }
  return true;
}

// The arguments are the plan's address, `left`, `right`, the bias or None, and the result.
// Or they are 0 and the address of a `Pass`, which is given its function and then runs its jobs.
template <class T>
bool run(PyObject* const* arguments) {
  const Plan* const plan = reinterpret_cast<const Plan*>(PyLong_AsLongLong(arguments[0]));
  if (!plan) {
    Pass& pass = *reinterpret_cast<Pass*>(PyLong_AsLongLong(arguments[1]));
    pass.run = run_pass<T>;
    const WithoutGil released(INT64_MAX);
    return !pass.job_count || pass.run(pass, nullptr, nullptr);
  }
  const auto data = [&](int index) { return static_cast<T*>(data_of(arguments[index])); };
  const Job<T> job{plan, data(1), data(2), data(3), data(4)};
  const WithoutGil released(plan->rows * plan->columns * plan->terms);
  if (plan->route != Plan::pack_only && plan->route != Plan::pack_ribbons)
    return run_jobs(&job, 1, nullptr, nullptr);
  return job.right && job.out &&
         pack_weights(*plan, job.whole().right, reinterpret_cast<float*>(job.out));
}

// Drops the memory at an address from every cache, so that a timing finds weights where a model
// does. The threads share the work, since idle ones fall asleep and are slow to wake.
inline bool evict(PyObject* const* arguments) {
  const char* const start = reinterpret_cast<const char*>(PyLong_AsLongLong(arguments[0]));
  const int64_t bytes = PyLong_AsLongLong(arguments[1]), shares = PyLong_AsLongLong(arguments[2]);
  return in_shares(bytes, divide_up(bytes, shares), [start](int64_t first, int64_t last) {
    for (int64_t at = first; at < last; at += 64) __builtin_ia32_clflush(start + at);
    __builtin_ia32_mfence();
    return true;
  });
}

}  // namespace safe::products
