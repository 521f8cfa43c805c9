// What a package needs to choose between its kernels and the exported program's own calls.
#pragma once

#include <ATen/Context.h>
#include <torch/csrc/inductor/aoti_runtime/model.h>

#include "dispatcher_calls.h"

namespace safe {

using Constants = std::vector<torch::aot_inductor::ConstantHandle>;

inline const at::Tensor& tensor_of(AtenTensorHandle handle) {
  return *reinterpret_cast<const at::Tensor*>(handle);
}

// The inputs of one call. Inductor's code frees its own handles as it goes.
struct Given : std::vector<at::Tensor> {
  Given(AtenTensorHandle* handles, int count) {
    for (int k = 0; k < count; ++k) push_back(tensor_of(handles[k]));
  }

  bool is_plain(int k, int32_t dtype, int64_t rank) const {
    const at::Tensor& x = at(k);
    return x.defined() && x.is_cpu() && x.layout() == at::kStrided &&
           int32_t(x.scalar_type()) == dtype && x.dim() == rank;
  }

  // Unlike a kernel, a composite op may look at the stride of a dimension of size 1.
  bool is_laid_out(int k, at::IntArrayRef sizes, at::IntArrayRef strides) const {
    const at::Tensor& x = at(k);
    return x.sizes() == sizes && x.strides() == strides && !x.is_neg() && !x.is_conj();
  }

  // The trace took the inputs to be separate, which matters once one is written to.
  bool share_no_memory() const {
    for (size_t a = 0; a < size(); ++a) {
      for (size_t b = 0; b < a; ++b) {
        if (at(a).is_alias_of(at(b))) return false;
      }
    }
    return true;
  }
};

// `matmul` chooses its kernel by whether a weight requires a gradient, even with gradients off.
__attribute__((noinline)) inline void take_constant(Results& to, const Constants& constants, int k,
                                                    bool requires_grad) {
  const at::Tensor& constant = tensor_of(constants.at(k));
  to.value = requires_grad ? constant.detach().requires_grad_() : constant;
}

__attribute__((noinline)) inline void take_item(Results& to, const Results& from, int64_t k) {
  to.value = from.item(k);
}

__attribute__((noinline)) inline void take(Results& to, Results&& from) {
  to.value = std::move(from.value);
}

// Python's arithmetic on sizes.
template <class A, class B>
auto floor_divided(A a, B b) {
  TORCH_CHECK(b != 0, "division by zero");
  if constexpr (std::is_integral_v<decltype(a / b)>) return c10::div_floor_integer<int64_t>(a, b);
  else return c10::div_floor_floating<double>(a, b);
}

inline double true_divided(double a, double b) {
  TORCH_CHECK(b != 0, "division by zero");
  return a / b;
}

inline bool onednn_is_on() { return at::globalContext().userEnabledMkldnn(); }

}  // namespace safe
