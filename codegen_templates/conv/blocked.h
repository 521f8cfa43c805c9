// Copies the part of some images that a block of results reads, in the layout that oneDNN calls
// nChw16c: a vector holds the channels of one pixel. Each vector gets a bit for each nonzero lane.
#pragma once

#include "conv/plan.h"

namespace safe::tuned::conv {

using LaneBits = std::conditional_t<lanes == 16, uint16_t, uint8_t>;

SAFE_INLINE LaneBits nonzero_lanes(Floats value) {
#ifdef SAFE_AVX512
  uint16_t bits;
  asm("vcmpneqps %2, %1, %0" : "=k"(bits) : "v"(value), "v"(Floats{}));
#else
  int bits;
  asm("vmovmskps %1, %0" : "=r"(bits) : "x"(not_equal(value, Floats{})));
#endif
  return bits;
}

struct Range {
  int64_t first, count;
};

// Several images have all their results in it, and several rows all their columns.
struct Block {
  Range images, rows, columns;

  int64_t area() const { return rows.count * columns.count; }
  int64_t pixels() const { return images.count * area(); }
};

// How the copy lies, in vectors, for blocks that are no larger than a given one.
struct Blocked {
  Axis height, width;
  int64_t line, image, plane, planes;

  Blocked() = default;
  Blocked(const Plan& plan, const Block& largest) : height(plan.height), width(plan.width) {
    if (height.taps == 1 && height.stride > 1 && !height.padding)  // the rows between are never read
      height.image_step *= std::exchange(height.stride, 1), height.size = height.results;
    line = reach(width, largest.columns.count);
    image = line * reach(height, largest.rows.count);
    plane = image * largest.images.count | 1;  // odd, to spread over the cache
    planes = divide_up(plan.channels, lanes);
  }

  static int64_t reach(const Axis& axis, int64_t results) {
    return (results - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1;
  }
  int64_t vectors() const { return planes * plane; }
  int64_t of_tap(int64_t down, int64_t across) const {
    return height.place_of(down) * line + width.place_of(across);
  }
  int64_t of_result(int64_t number, int64_t row, int64_t column) const {
    return number * image + row * height.stride * line + column * width.stride;
  }
};

// `count` pixels of a row, and `channels` channels of each. Their copies lie `spread` apart.
SAFE_INLINE void copy_pixels(const float* from, int64_t pixel_step, int64_t channel_step, int64_t count,
                             int64_t channels, int64_t spread, Floats* to, LaneBits* nonzeros) {
  const auto put = [&](int64_t at, Floats value) SAFE_LAMBDA {
    to[at * spread] = value, nonzeros[at * spread] = nonzero_lanes(value);
  };
  if (pixel_step != 1) {
    for (int64_t at = 0; at < count; ++at) put(at, load_spaced(from + at * pixel_step, channel_step, channels));
    return;
  }
  for (int64_t at = 0; at < count; at += lanes) {
    Floats square[lanes];
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) {
      const float* const line = from + lesser<int64_t>(i, channels - 1) * channel_step + at;
      __builtin_prefetch(line + 4 * lanes);
      square[i] = load<lanes>(line, int(lesser<int64_t>(lanes, count - at)));
    }
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) {
      if (at + i < count) put(at + i, square[i]);
    }
  }
}

[[gnu::noinline]] inline void copy_block(const Plan& plan, const Blocked& blocked, const Block& block,
                                         const float* images, Floats* to, LaneBits* nonzeros) {
  const Axis &height = blocked.height, &width = blocked.width;
  const int64_t top = block.rows.first * height.stride - height.padding;
  const int64_t left = block.columns.first * width.stride - width.padding;
  const int64_t rows = Blocked::reach(height, block.rows.count);
  const int64_t columns = Blocked::reach(width, block.columns.count);
  const auto pixels_before = [&](int64_t x) { return lesser(divide_up(greater_of<int64_t>(x, 0), width.spread), width.size); };
  const int64_t first = pixels_before(left), count = pixels_before(left + columns) - first;
  const int64_t start = first * width.spread - left;
  const auto clear = [&](int64_t at, int64_t end) SAFE_LAMBDA {
    for (; at < end; ++at) to[at] = Floats{}, nonzeros[at] = 0;
  };
  for (int64_t number = 0; number < block.images.count; ++number) {
    for (int64_t plane = 0; plane < blocked.planes; ++plane) {
      const float* const from = images + (block.images.first + number) * plan.image_step +
                                plane * lanes * plan.image_channel_step + first * width.image_step;
      for (int64_t row = 0, y = top; row < rows; ++row, ++y) {
        const int64_t at = plane * blocked.plane + number * blocked.image + row * blocked.line;
        const int64_t line = height.spread == 1 ? y : y % height.spread ? -1 : y / height.spread;
        const bool is_inside = count && line >= 0 && line < height.size;
        if (is_inside && width.spread == 1) clear(at, at + start), clear(at + start + count, at + columns);
        else clear(at, at + columns);
        if (!is_inside) continue;
        copy_pixels(from + line * height.image_step, width.image_step, plan.image_channel_step, count,
                    plan.channels - plane * lanes, width.spread, to + at + start, nonzeros + at + start);
      }
    }
  }
}

}  // namespace safe::tuned::conv
