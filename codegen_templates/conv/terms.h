// The terms of a convolution, in the turn in which its steps count them.
#pragma once

#include "conv/plan.h"

namespace safe::tuned::conv {

// Where a term lies in a row of the weights, and in the kernel's copy of the image.
struct Term {
  int32_t weight, image;
};

// A term lies at `of_tap(deep, down, across) + of_channel(channel)` in the copy.
template <class OfTap, class OfChannel>
void list_terms(const Plan& plan, OfTap of_tap, OfChannel of_channel, Term* terms) {
  const int64_t at_once = plan.channels_at_once, taps = plan.taps();
  const int64_t channel_step = plan.weight_channel_step;
  int64_t tap = 0;
  for (int64_t deep = 0; deep < plan.depth.taps; ++deep) {
    for (int64_t down = 0; down < plan.height.taps; ++down) {
      for (int64_t across = 0; across < plan.width.taps; ++across, ++tap) {
        const int64_t weight = deep * plan.depth.weight_step + down * plan.height.weight_step +
                               across * plan.width.weight_step;
        const int64_t image = of_tap(deep, down, across);
        for (int64_t first = 0; first < plan.channels; first += at_once) {
          const int64_t count = lesser(at_once, plan.channels - first);
          Term* next = terms + first * taps + tap * count;
          for (int64_t channel = first; channel < first + count; ++channel)
            *next++ = {int32_t(weight + channel * channel_step), int32_t(image + of_channel(channel))};
        }
      }
    }
  }
}

}  // namespace safe::tuned::conv
