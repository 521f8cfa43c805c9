// Splits a kernel's work over torch's own threads.
#pragma once

#include "runtime/routines.h"

namespace safe {

// ATen's loops stay on one thread up to this many elements.
constexpr int64_t aten_grain = 32768;

using Task = void(int64_t, int64_t, void*);
inline const auto torch_parallel_for =
    borrow_as<int(int64_t, int64_t, int64_t, Task*, void*)>("torch_parallel_for");
inline const auto torch_get_num_threads = borrow_as<int(uint32_t*)>("torch_get_num_threads");

inline int64_t thread_count() {
  uint32_t count = 1;
  torch_get_num_threads(&count);
  return count;
}

// Absent where torch has a thread pool of its own, which grants every thread.
inline int (*omp_query(const char* name))() {
  return reinterpret_cast<int (*)()>(borrow_if_there(name));
}
inline const auto omp_thread_limit = omp_query("omp_get_thread_limit");
inline const auto omp_is_dynamic = omp_query("omp_get_dynamic");
inline const auto omp_active_levels = omp_query("omp_get_max_active_levels");
inline const auto omp_is_in_parallel = omp_query("omp_in_parallel");
inline const auto omp_team_size = omp_query("omp_get_num_threads");

// ATen splits a loop by the team that OpenMP grants, which may be smaller than the one asked for.
__attribute__((noinline)) inline int64_t granted_team(int64_t elements) {
  const int64_t asked = thread_count();
  if (asked == 1 || !omp_thread_limit) return asked;
  // Inside a parallel loop of the program's own, ATen splits nothing.
  if (omp_active_levels() == 0 || omp_is_in_parallel()) return 1;
  int64_t team = lesser<int64_t>(asked, omp_thread_limit());
  if (omp_is_dynamic() && elements > 2048) {  // it follows the machine's load, so ask for one
    const auto count = [](int64_t first, int64_t, void* team) {
      if (first == 0) *static_cast<int64_t*>(team) = omp_team_size();
    };
    torch_parallel_for(0, asked, 1, count, &team);
  }
  return team;
}

// With denormals flushed, even a comparison or a copy may differ between two correct programs.
// Rounding other than to nearest counts as flushing: MKL ignores it, and its stand-ins would not.
inline bool flushes_denormals() {
#if defined(__x86_64__)
  constexpr unsigned flushing = 0x8040, directed_rounding = 0x6000;
  return (__builtin_ia32_stmxcsr() & (flushing | directed_rounding)) != 0;
#else
  volatile float smallest = 0x1p-149f;
  return smallest * 2.0f == 0.0f || 1.0f + smallest != 1.0f - smallest;
#endif
}

// The length of each thread's share when ATen splits `total` elements.
inline int64_t aten_share(int64_t total, int64_t threads, int64_t grain = aten_grain) {
  return divide_up(total, lesser(threads, divide_up(total, grain)));
}

// A share for work whose results do not depend on the split.
inline int64_t even_share(int64_t total, int64_t threads, int64_t grain, int64_t multiple) {
  if (total <= grain || threads == 1) return total;
  return divide_up(aten_share(total, threads, grain), multiple) * multiple;
}

// Runs [first, last) of a kernel. False means that the kernel declines the call.
using Worker = bool(const void* closure, int64_t first, int64_t last);

__attribute__((noinline)) inline bool run_shares(Worker* worker, const void* closure, int64_t total,
                                                 int64_t share) {
  if (share >= total) return worker(closure, 0, total);
  struct Job {
    Worker* worker;
    const void* closure;
    int64_t total, share;
    bool declined;
  } job{worker, closure, total, share, false};
  const auto run = [](int64_t task, int64_t end, void* context) {
    Job& job = *static_cast<Job*>(context);
    for (; task < end; ++task) {
      const int64_t first = task * job.share, last = lesser(first + job.share, job.total);
      if (flushes_denormals() || !job.worker(job.closure, first, last)) {
        __atomic_store_n(&job.declined, true, __ATOMIC_RELAXED);
      }
    }
  };
  return torch_parallel_for(0, divide_up(total, share), 1, run, &job) == 0 && !job.declined;
}

template <class Body>
bool work_on(const void* closure, int64_t first, int64_t last) {
  // With its own copy, the compiler knows that no store changes the captured pointers.
  const Body own = *static_cast<const Body*>(closure);
  return own(first, last);
}

template <class Body>
SAFE_INLINE bool in_shares(int64_t total, int64_t share, const Body& body) {
  return run_shares(work_on<Body>, &body, total, share);
}

// For a kernel that overwrites an input: no thread may decline once another has begun.
template <class Body>
SAFE_INLINE bool in_shares_or_not_at_all(int64_t total, int64_t share, const Body& body) {
  const auto nothing = [](const void*, int64_t, int64_t) { return true; };
  return run_shares(nothing, nullptr, total, share) && in_shares(total, share, body);
}

// A tuned call that has yet to run. It calls a worker on each piece of its finished results.
struct Producer {
  bool (*run)(const Producer& self, Worker* worker, const void* closure);
};

// For a kernel that overwrites nothing but the result of a tuned call, which can be made again.
struct AsEpilogue {
  int64_t address;  // of a `Producer`, or 0 if the result is there already

  template <class Body>
  SAFE_INLINE bool operator()(int64_t total, int64_t share, const Body& body) const {
    if (!address) return in_shares_or_not_at_all(total, share, body);
    const Producer& producer = *reinterpret_cast<const Producer*>(address);
    return producer.run(producer, work_on<Body>, &body);
  }
};

}  // namespace safe
