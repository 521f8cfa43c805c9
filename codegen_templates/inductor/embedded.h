// Runs a plan that a package carries, if the operands are those that it was confirmed for.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/ops/empty_strided.h>
#include <dlfcn.h>

#include "inductor/package_support.h"
#include "tuned/entry.h"

namespace safe {

// Calls one of the math libraries' functions that take no argument.
inline int ask(const char* name) {
  const auto function = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, name));
  return function ? function() : 0;
}

struct Placement {
  int32_t dtype;
  std::vector<int64_t> sizes, strides;
  uintptr_t misalignment;

  bool describes(const at::Tensor& x) const {
    return int32_t(x.scalar_type()) == dtype && x.sizes().equals(sizes) &&
           x.strides().equals(strides) && uintptr_t(x.const_data_ptr()) % 64 == misalignment;
  }
};

struct Embedded {
  struct Stage {
    tuned::Entry* entry;
    const int64_t* plan;
  };
  std::vector<Placement> operands, results;
  std::vector<Stage> stages;
  bool returns_tuple;

  // An operand that is absent is null. False leaves the call to ATen.
  __attribute__((noinline)) bool run(Results& to, std::initializer_list<AtenTensorHandle> given) const {
    tuned::Call call{};
    const Placement* wanted = operands.data();
    for (size_t k = 0; k < given.size(); ++k) {
      if (!given.begin()[k]) continue;
      const at::Tensor& x = tensor_of(given.begin()[k]);
      if (!wanted++->describes(x)) return false;
      call.operands[k] = x.const_data_ptr();
    }
    std::vector<c10::IValue> made;
    for (const Placement& result : results) {
      const at::Tensor x = at::empty_strided(result.sizes, result.strides, at::ScalarType(result.dtype));
      call.results[made.size()] = x.data_ptr();
      made.emplace_back(x);
    }
    for (const Stage& stage : stages) {
      if (stage.entry(stage.plan, &call) != tuned::done) return false;
    }
    to.value = returns_tuple ? c10::ivalue::Tuple::create(std::move(made)) : made[0];
    return true;
  }
};

}  // namespace safe
