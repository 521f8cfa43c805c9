// Copies the part of an image that a run of pixels reads, so that every tap is a plain load.
//
// A plane holds what one tap reads for each pixel in turn, padding included. Taps that lie above
// one another read the same values a few rows apart, so they share a plane.
#pragma once

#include "conv/plan.h"

namespace safe::tuned::conv {

// How the planes of one channel lie, for runs of up to `pixels`.
struct Planes {
  int64_t period;  // a tap shares its plane with the one that is this many below it,
  int64_t shift;   // which reads this many pixels further on
  int64_t halo, pitch, count;

  Planes() = default;
  Planes(const Plan& plan, int64_t pixels) {
    const Axis& height = plan.height;
    for (period = 1; period * height.dilation % height.stride;) ++period;
    shift = period * height.dilation / height.stride * plan.width.results;
    if (shift > pixels || period > height.taps) period = height.taps;
    halo = (height.taps - 1) / period * shift;
    pitch = (divide_up(pixels + halo, lanes) | 1) * lanes;  // odd, to spread over the cache
    count = plan.depth.taps * period * plan.width.taps;
  }

  int64_t floats() const { return count * pitch; }
  int64_t place(const Plan& plan, int64_t deep, int64_t down, int64_t across) const {
    return ((deep * period + down % period) * plan.width.taps + across) * pitch + down / period * shift;
  }
};

// One vector of a plane: `count` elements of the image, and zeros after them. They are made in
// order, so each writes over the spare zeros of the one before.
struct Copy {
  int64_t from;
  int32_t to, count;
};

inline int64_t most_copies(const Plan& plan, const Planes& planes) {
  return planes.count * (planes.pitch / lanes + 2 * (planes.pitch / plan.width.results + 3));
}

// The copies for `pixels` from `first` in the slice `slice` of the result. Returns their end.
inline Copy* list_copies(const Plan& plan, const Planes& planes, int64_t slice, int64_t first,
                         int64_t pixels, Copy* next) {
  const Axis &depth = plan.depth, &height = plan.height, &width = plan.width;
  for (int64_t plane = 0; plane < planes.count; ++plane) {
    const int64_t across = plane % width.taps, down = plane / width.taps % planes.period;
    const int64_t z = slice * depth.stride + plane / width.taps / planes.period * depth.dilation - depth.padding;
    const int64_t start = plane * planes.pitch - first;
    const int64_t last = first + pixels + (height.taps - 1 - down) / planes.period * planes.shift;
    const int64_t x = across * width.dilation - width.padding;
    const int64_t lowest = x < 0 ? divide_up(-x, width.stride) : 0;
    const int64_t beyond = x < width.size ? lesser(width.results, divide_up(width.size - x, width.stride)) : 0;
    int64_t covered = first;
    const auto clear_up_to = [&](int64_t end) {
      for (; covered < end; covered += lanes) *next++ = {0, int32_t(start + covered), 0};
    };
    for (int64_t row = first / width.results; z >= 0 && z < depth.size; ++row) {
      const int64_t y = row * height.stride + down * height.dilation - height.padding;
      const int64_t origin = row * width.results;
      if (origin >= last || y >= height.size) break;
      const int64_t line = z * depth.image_step + y * height.image_step + x * width.image_step;
      const int64_t end = y < 0 ? 0 : lesser(origin + beyond, last);
      for (int64_t at = greater_of(origin + lowest, first); at < end; at += lanes) {
        clear_up_to(at);
        *next++ = {line + (at - origin) * width.stride * width.image_step, int32_t(start + at),
                   int32_t(lesser<int64_t>(lanes, end - at))};
        covered = at + lanes;
      }
    }
    clear_up_to(last + round_up(pixels, lanes) - pixels);
  }
  return next;
}

template <class T>
SAFE_INLINE Floats load_first(const T* from, int count) {
#ifdef SAFE_AVX512
  if constexpr (lanes == 16) return load<lanes>(from, count);  // a mask is cheaper than a branch
#endif
  return load_up_to<lanes>(from, count);
}

template <class T>
[[gnu::noinline]] void fill_planes(const Plan& plan, const Planes& planes, const Copy* begin,
                                   const Copy* end, const T* image, float* to) {
  const int64_t step = plan.width.stride * plan.width.image_step, channel = plan.image_channel_step;
  const auto each_copy = [&](auto read) SAFE_LAMBDA {
    for (int64_t left = plan.channels; left; --left, image += channel, to += planes.floats()) {
      for (const Copy* copy = begin; copy != end; ++copy) {
        __builtin_prefetch(image + 2 * channel + copy->from);
        write_vector(to + copy->to, read(image + copy->from, copy->count));
      }
    }
  };
  if (step == 1) {
    each_copy([](const T* from, int count) SAFE_LAMBDA { return load_first(from, count); });
  } else if (step == 2) {
    each_copy([](const T* from, int count) SAFE_LAMBDA {
      const Floats low = load_first(from, lesser(2 * count - 1, lanes));
      const Floats high = load_first(from + lanes, 2 * count - 1 - lanes);
      return from_lanes<Floats>([&](int i) SAFE_LAMBDA { return i < lanes / 2 ? low[2 * i] : high[2 * i - lanes]; });
    });
  } else {
    each_copy([&](const T* from, int count) SAFE_LAMBDA {
      const auto offset = [&](int i) SAFE_LAMBDA { return i * step; };
      return count == lanes ? gather<lanes>(from, offset, Full<lanes>{}) : gather<lanes>(from, offset, count);
    });
  }
}

}  // namespace safe::tuned::conv
