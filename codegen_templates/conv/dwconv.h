// A depthwise convolution. No two results share a pixel, so a tile is one long row.
#pragma once

#include "conv/direct.h"

namespace safe::tuned::conv {

struct RowTiles : DirectTiles {
  static constexpr int most_rows = 1, most_vectors = 8;
};

template <class T>
int dwconv(const int64_t* plan, const Call* call) {
  return run_parts<DirectHand<T, RowTiles>>(Direct<T>(plan, *call), *call);
}

}  // namespace safe::tuned::conv
