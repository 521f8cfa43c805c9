// What one call of a convolution is to do. Its operands are the images, the weights and the bias.
//
// Every convolution has three axes here: depth, height and width. Its rows are a group's output
// channels, its columns are the pixels of a result, and its terms are channels times taps.
#pragma once

#include "tuned/team.h"
#include "tuned/tile.h"

namespace safe::tuned::conv {

struct Axis {
  int64_t size, results, taps, stride, padding, dilation;
  int64_t image_step, weight_step;  // in elements
  // A transposed convolution is a plain one with flipped taps, on an image whose pixels lie `spread`
  // apart with zeros between them. Only conv/sparse.h follows these.
  int64_t is_flipped, spread;

  int64_t place_of(int64_t tap) const { return (is_flipped ? taps - 1 - tap : tap) * dilation; }
};

struct Plan {
  int64_t images, groups, group_rows, channels;
  int64_t first_row, rows, first_column, columns;  // the results that are wanted of each group
  Axis depth, height, width;
  int64_t image_step, image_channel_step, weight_row_step, weight_channel_step, bias_step;
  Matrix out;
  // The steps count terms in this turn: so many channels at one tap, and then at the next tap.
  int64_t channels_at_once, reverses_taps;
  Order order;

  int64_t taps() const { return depth.taps * height.taps * width.taps; }
  int64_t terms() const { return channels * taps(); }
  int64_t weight_of(int64_t deep, int64_t down, int64_t across) const {
    return deep * depth.weight_step + down * height.weight_step + across * width.weight_step;
  }
  // From the first weight of a row to its last.
  int64_t row_span() const {
    return 1 + (channels - 1) * weight_channel_step + weight_of(depth.taps - 1, height.taps - 1, width.taps - 1);
  }
  bool is_padded() const { return depth.padding || height.padding || width.padding || width.is_flipped; }
  template <class T>
  bool doubts_plus_zero(const T* bias) const {
    if (order.positive_zeros) return false;
    return is_padded() || (bias && has_minus_zero(bias, bias_step, groups * group_rows));
  }
};

}  // namespace safe::tuned::conv
