// The product of few rows with weights whose columns lie side by side.
//
// A tile would walk down such weights with a long stride. Here they are read along their lines,
// a few lines at a time, and the running sums of a wide strip of columns wait in the cache.
#pragma once

#include "matmul/product_plan.h"

namespace safe::products {

template <class T>
class Sweeps {
 public:
  explicit Sweeps(const Plan& plan)
      : plan_(plan),
        strip_(greater_of<int64_t>(sums_in_cache / plan.rows / 64, 1) * 64),
        floats_((deepest_stack + 1) * plan.rows * strip_ + plan.rows * depth) {}

  bool run(const Part<T>& part) {
    if (!floats_) return false;
    const int64_t total = part.last_column - part.first_column;
    const int64_t even = divide_up(divide_up(total, divide_up(total, strip_)), 64) * 64;
    for (int64_t first = part.first_column; first < part.last_column; first += even) {
      run_strip(part, first, lesser(even, part.last_column - first));
    }
    return true;
  }

 private:
  static constexpr int depth = 8;
  static constexpr int64_t sums_in_cache = 16384;

  template <bool Fused, int Depth>
  __attribute__((noinline)) static void add_lines(const float* left, int64_t rows, const T* right,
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
  void run_strip(const Part<T>& part, int64_t first, int64_t columns) {
    const Plan& plan = plan_;
    const int64_t rows = part.last_row - part.first_row,
                  size = rows * divide_up(columns, lanes) * lanes;
    float* const left = floats_.data + (deepest_stack + 1) * plan.rows * strip_;
    float* sums = floats_.data;
    const auto each_vector = [&](auto visit) SAFE_LAMBDA {
      float* at = sums;
      for (int64_t j = 0; j < columns; j += lanes) {
        for (int64_t row = part.first_row; row < part.last_row; ++row, at += lanes)
          visit(at, row, first + j, columns - j);
      }
    };
    for (const Step& step : plan) {
      if (step.start) {
        sums += size;
        for (int64_t i = 0; i < size; i += lanes) write_vector(sums + i, splat<lanes>(step.seed()));
      }
      for (int64_t done = 0, taken; done < step.count; done += taken) {
        taken = step.count - done >= depth ? depth : 1;
        const int64_t k = step.first + done * step.stride;
        for (int64_t i = 0; i < rows; ++i) {
          const T* const line = part.left + (part.first_row + i) * plan.left.line;
          for (int64_t d = 0; d < taken; ++d)
            left[i * depth + d] = scalar_at(line + (k + d * step.stride) * plan.left.term);
        }
        const auto add = taken == 1
                             ? (step.fused ? add_lines<true, 1> : add_lines<false, 1>)
                             : (step.fused ? add_lines<true, depth> : add_lines<false, depth>);
        add(left, rows, part.right + k * plan.right.term + first, step.stride * plan.right.term,
            columns, sums);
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
        const T* const bias = part.bias + row * plan.bias.row + column * plan.bias.column;
        write_vector(at, read_vector<Floats>(at) + load_spaced(bias, plan.bias.column, count));
      });
    }
    each_vector([&](float* at, int64_t row, int64_t column, int64_t count) {
      T* const out = part.out + row * plan.out.row + column * plan.out.column;
      store_spaced(out, plan.out.column, read_vector<Floats>(at), count);
    });
  }

  const Plan& plan_;
  const int64_t strip_;
  Scratch<float, 0> floats_;
};

}  // namespace safe::products
