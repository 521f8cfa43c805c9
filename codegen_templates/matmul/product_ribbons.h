// The product of a few rows with prepacked weights, where there are 32 registers.
//
// A ribbon is a panel that is two vectors wide. That leaves registers for the sums of 14 rows, so
// the weights stream from memory once, at an even pace. Both operands are packed term by term.
#pragma once

#include "matmul/product_panels.h"

namespace safe::products {

constexpr int ribbon_width = 2 * lanes, ribbon_rows = 14;

template <class T>
class Ribbons {
 public:
  explicit Ribbons(const Plan& plan)
      : plan_(plan),
        course_(plan, 1),
        bands_(divide_up(plan.rows, ribbon_rows)),
        height_(divide_up(plan.rows, bands_)),
        floats_((deepest_stack + 2) * sums_size + bands_ * plan.terms * lanes) {
    if (floats_) __builtin_memset(floats_.data, 0, sums_size * sizeof(float));
  }

  bool run(const Part<T>& part) {
    if (!course_ || !floats_) return false;
    const Plan& plan = plan_;
    if (std::exchange(packed_from_, part.left) != part.left) pack_rows(part.left);
    const int64_t ribbon_bytes = plan.terms * ribbon_width * sizeof(float);
    for (int64_t column = part.first_column; column < part.last_column; column += ribbon_width) {
      const float* const ribbon = reinterpret_cast<const float*>(part.right) + column * plan.terms;
      const int64_t columns = lesser<int64_t>(ribbon_width, part.last_column - column);
      for (int64_t band = 0, row = 0; band < bands_; ++band, row += height_) {
        const int64_t rows = lesser(height_, plan.rows - row);
        const auto each_vector = [&](const Result& steps, auto visit) SAFE_LAMBDA {
          for (int64_t i = 0; i < rows; ++i) {
            for (int64_t j = 0; j < columns; j += lanes) {
              const int64_t place = (row + i) * steps.row + (column + j) * steps.column;
              visit(floats_.data + i * ribbon_width + j, place, columns - j);
            }
          }
        };
        if (part.bias) {
          each_vector(plan.bias, [&](float* sums, int64_t place, int64_t count) {
            write_vector(sums, load_spaced(part.bias + place, plan.bias.column, count));
          });
        }
        // With several bands, each fetches its share of the next ribbon.
        const uintptr_t ahead =
            reinterpret_cast<uintptr_t>(ribbon) +
            (bands_ == 1 ? lookahead : ribbon_bytes + band * ribbon_bytes / bands_);
        (rows > 8 ? add_up<ribbon_rows> : add_up<8>)(
            course_, packed_rows(band), ribbon, width_for(columns), floats_.data, ahead,
            divide_up(lanes * sizeof(float), bands_));
        each_vector(plan.out, [&](float* sums, int64_t place, int64_t count) {
          store_spaced(part.out + place, plan.out.column, read_vector<Floats>(sums), count);
        });
      }
    }
    return true;
  }

 private:
  static constexpr int sums_size = ribbon_rows * ribbon_width, lookahead = 4096;

  float* packed_rows(int64_t band) const {
    return floats_.data + (deepest_stack + 2) * sums_size + band * plan_.terms * lanes;
  }

  void pack_rows(const T* left) const {
    Plan turned = plan_;
    turned.right = plan_.left;
    for (int64_t band = 0, row = 0; band < bands_; ++band, row += height_) {
      pack(turned, left, row, lesser(row + height_, plan_.rows), course_.turns(),
           packed_rows(band));
    }
  }

  // `block` holds the bias on entry and the results on return. The stack lies behind it.
  template <int R>
  __attribute__((noinline)) static void add_up(const Course& course, const float* left,
                                               const float* ribbon, int64_t width, float* block,
                                               uintptr_t ahead, int64_t pace) {
    Floats sums[2 * R] = {};
    const auto each_sum = [&](auto visit) SAFE_LAMBDA {
#pragma GCC unroll 28
      for (int k = 0; k < 2 * R; ++k) visit(sums[k], k);
    };
    float* top = block;
    for (const Step& step : course) {
      if (step.start) {
        top += sums_size;
        const Floats seed = splat<lanes>(step.seed());
        each_sum([&](Floats& sum, int k)
                     SAFE_LAMBDA { write_vector(top + k * lanes, sum), sum = seed; });
      }
      for (int64_t count = step.count; count; --count, left += lanes, ribbon += width) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2), ahead += pace;
        __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2), ahead += pace;
        const Floats right[] = {read_vector<Floats>(ribbon),
                                read_vector<Floats>(ribbon + width - lanes)};
        each_sum([&](Floats& sum, int k) SAFE_LAMBDA {
          accumulate<true>(sum, splat<lanes>(left[k / 2]), right[k % 2]);
        });
      }
      for (int64_t merges = step.merges; merges; --merges, top -= sums_size) {
        each_sum([&](Floats& sum, int k)
                     SAFE_LAMBDA { sum += read_vector<Floats>(top + k * lanes); });
      }
      if (!step.adds_bias) continue;
      each_sum([&](Floats& sum, int k)
                   SAFE_LAMBDA { sum += read_vector<Floats>(block + k * lanes); });
    }
    each_sum([&](Floats& sum, int k) SAFE_LAMBDA { write_vector(block + k * lanes, sum); });
  }

  const Plan& plan_;
  const Course course_;
  const int64_t bands_, height_;
  Scratch<float, 0> floats_;
  const T* packed_from_ = nullptr;
};

}  // namespace safe::products
