// The terms of a convolution, in the turn in which its steps count them.
#pragma once

#include "conv/plan.h"

namespace safe::tuned::conv {

// Where a term lies in a row of the weights, and in the kernel's copy of the image.
struct Term {
  int32_t weight, image;
};

// A term lies at the sum of `of_tap(deep, down, across)` and `of_channel(channel)`.
template <class OfTap, class OfChannel>
void list_terms(const Plan& plan, OfTap of_tap, OfChannel of_channel, Term* terms) {
  const int64_t at_once = plan.channels_at_once, taps = plan.taps();
  int64_t tap = 0;
  for (int64_t deep = 0; deep < plan.depth.taps; ++deep) {
    for (int64_t down = 0; down < plan.height.taps; ++down) {
      for (int64_t across = 0; across < plan.width.taps; ++across, ++tap) {
        const Term start = of_tap(deep, down, across);
        const int64_t turn = plan.reverses_taps ? taps - 1 - tap : tap;
        for (int64_t first = 0; first < plan.channels; first += at_once) {
          const int64_t count = lesser(at_once, plan.channels - first);
          Term* next = terms + first * taps + turn * count;
          for (int64_t channel = first; channel < first + count; ++channel) {
            const Term step = of_channel(channel);
            *next++ = {start.weight + step.weight, start.image + step.image};
          }
        }
      }
    }
  }
}

}  // namespace safe::tuned::conv
