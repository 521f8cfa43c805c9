// What one call of a matrix product is to do. Its operands are `left`, `right` and the bias.
#pragma once

#include "tuned/team.h"
#include "tuned/tile.h"

namespace safe::tuned::matmul {

// In elements. `line` goes from one row of the result to the next in `left`, and from one column
// to the next in `right`.
struct Operand {
  int64_t batch, line, term;
};

// The lanes of the order, for a microkernel that sums them side by side.
struct Lanes {
  int64_t head, count, rounds, fused;
};

struct Plan {
  int64_t batch, terms;
  int64_t first_row, rows, first_column, columns;  // the results that are wanted
  Operand left, right;
  Matrix bias, out;
  Lanes lanes;
  Order order;
};

// A plan with its memory. `T` is the type of `left`. The others differ only with int8 operands.
template <class T, class Out = T, class Right = T>
struct Product {
  int64_t batch, rows, columns, terms;
  Operand left_steps, right_steps;
  Matrix bias_steps, out_steps;
  const T* left;
  const Right* right;
  const Out* bias;
  Out* out;
  const Plan& plan;
  const int64_t shares;
  static constexpr unsigned watched = Flags::to_watch<Out>();

  // Turned, it is the transposed product, with the same results in the same places.
  Product(const int64_t* words, const Call& call, bool turned)
      : plan(*reinterpret_cast<const Plan*>(words)),
        shares(share_count(plan.batch * plan.rows * plan.columns * plan.terms)) {
    batch = plan.batch, rows = plan.rows, columns = plan.columns, terms = plan.terms;
    left_steps = plan.left, right_steps = plan.right, bias_steps = plan.bias, out_steps = plan.out;
    const int64_t starts[] = {plan.first_row * plan.left.line, plan.first_column * plan.right.line};
    left = static_cast<const T*>(call.operands[turned]) + starts[turned];
    right = static_cast<const Right*>(call.operands[!turned]) + starts[!turned];
    bias = static_cast<const Out*>(call.operands[2]);
    if (bias) bias = bias_at(0, plan.first_row, plan.first_column);
    out = static_cast<Out*>(call.results[0]);
    out = out_at(0, plan.first_row, plan.first_column);
    if (!turned) return;
    std::swap(rows, columns), std::swap(left_steps, right_steps);
    std::swap(bias_steps.row, bias_steps.column), std::swap(out_steps.row, out_steps.column);
  }

  const T* left_at(int64_t matrix, int64_t row) const {
    return left + matrix * left_steps.batch + row * left_steps.line;
  }
  const Right* right_at(int64_t matrix, int64_t column) const {
    return right + matrix * right_steps.batch + column * right_steps.line;
  }
  const Out* bias_at(int64_t matrix, int64_t row, int64_t column) const {
    return bias + matrix * bias_steps.batch + row * bias_steps.row + column * bias_steps.column;
  }
  Out* out_at(int64_t matrix, int64_t row, int64_t column) const {
    return out + matrix * out_steps.batch + row * out_steps.row + column * out_steps.column;
  }

  bool doubts_plus_zero() const {
    for (int64_t matrix = 0; bias && !plan.order.positive_zeros && matrix < batch; ++matrix) {
      for (int64_t row = 0; row < (bias_steps.row ? rows : 1); ++row) {
        if (has_minus_zero(bias_at(matrix, row, 0), bias_steps.column, columns)) return true;
      }
    }
    return false;
  }

  // The fewest parts of each matrix that keep all threads busy.
  int64_t least_parts() const { return divide_up(shares, batch); }
  // Enough parts of each matrix to even out the threads' work.
  int64_t fine_parts() const { return divide_up(shares > 1 ? 12 * shares : 1, batch); }
  // Fewer, since weights that are read only once come fastest in long streams.
  int64_t long_parts() const {
    const int64_t streams = terms * greater_of(rows, columns) * sizeof(Out) >> 17;
    return greater_of<int64_t>(1, lesser(fine_parts(), streams) / least_parts()) * least_parts();
  }
};

// The rectangle of one matrix's results that a thread computes at a time.
struct Part {
  int64_t matrix, first_row, last_row, first_column, last_column;
};

// A product, cut into parts. Those that share their columns follow one another.
template <class T, class Out = T, class Right = T>
struct CutProduct : Product<T, Out, Right> {
  using Product<T, Out, Right>::Product;
  int64_t parts, row_parts, column_parts;

  void cut(int64_t down, int64_t across) {
    row_parts = lesser(down, divide_up(this->rows, tile_rows));
    column_parts = lesser(across, divide_up(this->columns, tile_width));
    parts = this->batch * row_parts * column_parts;
  }

  Part part(int64_t index) const {
    const int64_t row = index % row_parts, column = index / row_parts % column_parts;
    return {index / row_parts / column_parts, part_start(this->rows, tile_rows, row_parts, row),
            part_start(this->rows, tile_rows, row_parts, row + 1),
            part_start(this->columns, tile_width, column_parts, column),
            part_start(this->columns, tile_width, column_parts, column + 1)};
  }

  void finish(const Part& part, Member& member) const {
    member.finished(this->out_at(part.matrix, part.first_row, part.first_column),
                    part.last_row - part.first_row, this->out_steps.row,
                    part.last_column - part.first_column, this->out_steps.column);
  }
};

}  // namespace safe::tuned::matmul
