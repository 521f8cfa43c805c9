// The plain C entry of a microkernel.
#pragma once

#include <stdint.h>

namespace safe::tuned {

enum Status : int {
  done,
  in_doubt,  // every result is written, but some may not be eager's; see results.h
  failed,    // there was no memory, or denormals are flushed
};

constexpr int most_operands = 7, most_results = 3;

struct Call {
  const void* operands[most_operands];
  void* results[most_results];
  const void* packed;  // what the microkernel's `pack` made of the weights
  // A fused kernel that writes over the range [first, last) of the first result, or null.
  bool (*epilogue)(const void* closure, int64_t first, int64_t last);
  const void* closure;
};

using Entry = int(const int64_t* plan, const Call* call);
// Returns the number of bytes that the packed weights take, and writes them unless `to` is null.
using Packer = int64_t(const int64_t* plan, const Call* call, void* to);

}  // namespace safe::tuned
