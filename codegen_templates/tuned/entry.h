// The plain C entry of a microkernel, and the launch that says how to call it on given tensors.
#pragma once

#include "runtime/threads.h"

namespace safe::tuned {

enum Status : int {
  done,
  in_doubt,  // every result is written, but some may not be eager's; see results.h
  failed,    // there was no memory, or denormals are flushed
};

constexpr int most_operands = 4, most_results = 2;

struct Call {
  const void* operands[most_operands];
  void* results[most_results];
  const void* packed;  // what the microkernel's `pack` made of the weights
  Worker* epilogue;    // a fused kernel that writes over ranges of the first result, or null
  const void* closure;
};

using Entry = int(const int64_t* plan, const Call* call);
// Returns the number of bytes that the packed weights take, and writes them unless `to` is null.
using Packer = int64_t(const int64_t* plan, const Call* call, void* to);

}  // namespace safe::tuned
