// Several products in one parallel region, and the fused kernel that follows them.
//
// A thread goes from one product to the next without waiting for the others. Once a part of the
// results is there in every product, the kernel runs on it while it is still in that core's cache.
#pragma once

#include "matmul/product_panels.h"

namespace safe::products {

template <class T>
struct Job {
  const Plan* plan;
  const T *left, *right, *bias;
  T* out;

  bool adds_bias() const {
    bool adds = false;
    for (const Step& step : *plan) adds |= step.adds_bias;
    return adds;
  }

  // A tensor may have no memory, as autograd's tensors of zeros have none.
  bool has_memory() const { return left && right && out && (bias || !adds_bias()); }

  Part<T> whole() const {
    return {left + plan->left.offset, right + (plan->taps ? 0 : plan->right.offset),
            adds_bias() ? bias + plan->bias.offset : nullptr, out + plan->out.offset};
  }
};

// `products/passes.py` writes these words, and the jobs after them.
struct Pass : Producer {
  int64_t job_count;
};

SAFE_INLINE int64_t part_count(const Plan& plan) {
  return plan.outer_batch * plan.inner_batch * plan.row_parts * plan.column_parts;
}

// Each thread works through its own share of a job's parts, and then helps with the others'. So a
// core that is slowed by other work does not hold up the rest.
class Queue {
 public:
  static constexpr int64_t most_jobs = 16;  // and no two shares' counters lie in one cache line

  explicit Queue(int64_t shares) : shares_(shares), taken_(shares * most_jobs) {
    if (taken_) __builtin_memset(taken_.data, 0, shares * most_jobs * sizeof(int64_t));
  }
  explicit operator bool() const { return bool(taken_); }

  // The next part for the thread of the share `own`, which has emptied `emptied` shares; or -1.
  int64_t take(int64_t job, int64_t parts, int64_t own, int64_t& emptied) {
    for (; emptied < shares_; ++emptied) {
      const int64_t share = (own + emptied) % shares_;
      int64_t* const taken = taken_.data + share * most_jobs + job;
      const int64_t part = parts * share / shares_ + __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED);
      if (part < parts * (share + 1) / shares_) return part;
    }
    return -1;
  }

 private:
  const int64_t shares_;
  Scratch<int64_t, 0> taken_;
};

// A rectangle of results, with the position of its first.
struct Piece {
  int64_t start, rows, columns;
};

// The kernel after the products, which all have one plan. It counts positions in a dense result.
class Follower {
 public:
  Follower(Worker* worker, const void* closure, int64_t parts, int64_t jobs)
      : worker_(worker), closure_(closure), jobs_(jobs), finished_(worker ? parts : 0) {
    if (worker && finished_) __builtin_memset(finished_.data, 0, parts * sizeof(int32_t));
  }
  explicit operator bool() const { return !worker_ || finished_; }

  // Called when one job's part is done. `waiting` is the thread's own, and `mode` is the caller's
  // MXCSR. Narrow parts that lie side by side wait for each other, since short runs are slow.
  bool after(const Plan& plan, int64_t index, const Piece& done, Piece& waiting, unsigned mode) {
    if (!worker_ || __atomic_add_fetch(finished_.data + index, 1, __ATOMIC_ACQ_REL) < jobs_)
      return true;
    if (waiting.rows == done.rows &&
        waiting.start + waiting.columns * plan.out.column == done.start) {
      waiting.columns += done.columns;
    } else {
      if (!run(plan, waiting, mode)) return false;
      waiting = done;
    }
    return waiting.columns < wide_enough || run(plan, waiting, mode);
  }

  // Leaves `piece` empty.
  bool run(const Plan& plan, Piece& piece, unsigned mode) const {
    auto [start, rows, columns] = std::exchange(piece, {});
    if (!rows) return true;
    const bool along_rows = plan.out.column == 1 && plan.columns > 1;
    const int64_t gap = along_rows ? plan.out.row : plan.out.column;
    int64_t runs = along_rows ? rows : columns, length = along_rows ? columns : rows;
    if (length == gap) length *= runs, runs = 1;
    const unsigned watching = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(mode);
    for (; runs && worker_(closure_, start, start + length); --runs) start += gap;
    __builtin_ia32_ldmxcsr(watching);
    return !runs;
  }

 private:
  static constexpr int64_t wide_enough = 256;
  Worker* const worker_;
  const void* const closure_;
  const int64_t jobs_;
  Scratch<int32_t, 0> finished_;
};

// What one thread does next: the jobs [first, last), which have one plan. They also share a route,
// and so the packed copy of an operand that they have in common.
template <class T>
struct Turn {
  const Job<T>* jobs;
  int64_t first, last, share;
  unsigned mode;
  Queue& queue;
  Follower& follower;
};

}  // namespace safe::products
