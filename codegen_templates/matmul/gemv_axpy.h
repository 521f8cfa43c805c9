// The product of few rows with weights whose columns lie side by side.
//
// A tile would walk down such weights with a long stride. Here they are read along their lines,
// a few lines at a time, and the running sums of a wide strip of columns wait in the cache.
#pragma once

#include "matmul/plan.h"

namespace safe::tuned::matmul {

template <class T, class Right>
class Axpys {
 public:
  Axpys(const CutProduct<T, T, Right>& job, Member& member)
      : job_(job),
        member_(member),
        strip_(greater_of<int64_t>(sums_in_cache / job.rows / 64, 1) * 64),
        room_((deepest_stack + 1) * job.rows * strip_ + job.rows * depth) {}
  bool has_memory() const { return room_.data; }

  [[gnu::noinline]] void run(int64_t index) {
    const Part part = job_.part(index);
    const int64_t total = part.last_column - part.first_column;
    const int64_t even = round_up(divide_up(total, divide_up(total, strip_)), 64);
    for (int64_t first = part.first_column; first < part.last_column; first += even)
      run_strip(part.matrix, first, lesser(even, part.last_column - first));
    job_.finish(part, member_);
  }

 private:
  static constexpr int depth = 8;
  static constexpr int64_t sums_in_cache = 16384;

  template <bool Fused, int Depth>
  __attribute__((noinline)) static void add_lines(const float* left, int64_t rows, const Right* right,
                                                  int64_t gap, int64_t columns, float* sums) {
    for (int64_t j = 0; j < columns; j += lanes) {
      Floats lines[Depth];
      if (j + lanes <= columns) {
#pragma GCC unroll 8
        for (int d = 0; d < Depth; ++d) {
          __builtin_prefetch(right + (d + Depth) * gap + j, 0, 2);
          lines[d] = load<lanes>(right + d * gap + j, Full<lanes>{});
        }
      } else {
#pragma GCC unroll 8
        for (int d = 0; d < Depth; ++d)
          lines[d] = load<lanes>(right + d * gap + j, int(columns - j));
      }
      for (int64_t i = 0; i < rows; ++i, sums += lanes) {
        Floats sum = read_vector<Floats>(sums);
#pragma GCC unroll 8
        for (int d = 0; d < Depth; ++d)
          accumulate<Fused>(sum, splat<lanes>(left[i * depth + d]), lines[d]);
        write_vector(sums, sum);
      }
    }
  }

  // Sums lie vector by vector, with the rows of one vector of columns side by side.
  void run_strip(int64_t matrix, int64_t first, int64_t columns) {
    const CutProduct<T, T, Right>& job = job_;
    const int64_t rows = job.rows, size = rows * round_up(columns, lanes);
    float* const left = room_.data + (deepest_stack + 1) * rows * strip_;
    float* sums = room_.data - size;
    const auto each_vector = [&](auto visit) SAFE_LAMBDA {
      float* at = sums;
      for (int64_t j = 0; j < columns; j += lanes) {
        for (int64_t row = 0; row < rows; ++row, at += lanes) visit(at, row, first + j, columns - j);
      }
    };
    const Floats zero = splat<lanes>(job.plan.order.zero());
    for (const Step& step : job.plan.order) {
      if (step.starts) {
        sums += size;
        for (int64_t i = 0; i < size; i += lanes) write_vector(sums + i, zero);
      }
      for (int64_t done = 0, taken; done < step.count; done += taken) {
        taken = step.count - done >= depth ? depth : 1;
        const int64_t k = step.first + done * step.stride;
        for (int64_t i = 0; i < rows; ++i) {
          const T* const line = job.left_at(matrix, i);
          for (int64_t d = 0; d < taken; ++d)
            left[i * depth + d] = scalar_at(line + (k + d * step.stride) * job.left_steps.term);
        }
        const auto add = taken == 1
                             ? (step.fused ? add_lines<true, 1> : add_lines<false, 1>)
                             : (step.fused ? add_lines<true, depth> : add_lines<false, depth>);
        const int64_t term = job.right_steps.term;
        add(left, rows, job.right_at(matrix, first) + k * term, step.stride * term, columns, sums);
      }
      for (int64_t merge = 0; merge < step.merges; ++merge) {
        sums -= size;
        for (int64_t i = 0; i < size; i += lanes) {
          write_vector(sums + i,
                       read_vector<Floats>(sums + i) + read_vector<Floats>(sums + size + i));
        }
      }
      if (!step.adds_bias) continue;
      each_vector([&](float* at, int64_t row, int64_t column, int64_t count) {
        const Floats bias = load_spaced(job.bias_at(matrix, row, column), job.bias_steps.column, count);
        write_vector(at, read_vector<Floats>(at) + bias);
      });
    }
    each_vector([&](float* at, int64_t row, int64_t column, int64_t count) {
      const Floats results = read_vector<Floats>(at);
      member_.doubts.look_at(results, count);
      store_spaced(job.out_at(matrix, row, column), job.out_steps.column, results, count);
    });
  }

  const CutProduct<T, T, Right>& job_;
  Member& member_;
  const int64_t strip_;
  Workspace room_;
};

template <class T, bool Turned = false, class Right = T>
int gemv_axpy(const int64_t* plan, const Call* call) {
  CutProduct<T, T, Right> job(plan, *call, Turned);
  job.cut(1, job.least_parts());
  return run_parts<Axpys<T, Right>>(job, *call);
}

template <class T>
int gemv_axpy_transposed(const int64_t* plan, const Call* call) {
  return gemv_axpy<T, true>(plan, call);
}

}  // namespace safe::tuned::matmul
