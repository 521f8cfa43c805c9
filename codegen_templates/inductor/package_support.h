// What a package needs to choose between its kernels and the exported program's own calls.
#pragma once

#include <ATen/Context.h>
#include <ATen/Version.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/inductor/aoti_runtime/model.h>

#include <cstdlib>
#include <cstring>
#include <string_view>

#include "inductor/dispatcher_calls.h"

#ifdef __linux__
// torch copies a package's constants into memory from `malloc`, which may start anywhere in a cache
// line, and MKL's order of additions follows a weight's address. Being hidden, this stands in for
// `malloc` inside the package alone.
__attribute__((visibility("hidden"), used)) void* at_a_cache_line(size_t bytes) asm("malloc");
void* at_a_cache_line(size_t bytes) {
  void* memory = nullptr;
  return posix_memalign(&memory, 64, bytes) ? nullptr : memory;
}
#endif

namespace safe {

using Constants = std::vector<torch::aot_inductor::ConstantHandle>;

inline const at::Tensor& tensor_of(AtenTensorHandle handle) {
  return *reinterpret_cast<const at::Tensor*>(handle);
}

inline int64_t span_of(const at::Tensor& x) {
  int64_t span = x.numel() > 0;
  for (int64_t d = 0; span && d < x.dim(); ++d) span += (x.size(d) - 1) * x.stride(d);
  return span;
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

  // Unlike a kernel, a composite op may look at the stride of a dimension of size 1, and at
  // whether a tensor requires a gradient.
  bool is_laid_out(int k, at::IntArrayRef sizes, at::IntArrayRef strides) const {
    const at::Tensor& x = at(k);
    return x.sizes() == sizes && x.strides() == strides && !x.is_neg() && !x.is_conj() &&
           !x.requires_grad();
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

// `load_constants` may have put a tensor of another kind in the place of the one that was traced.
__attribute__((noinline)) inline bool is_as_traced(const Constants& constants, int k, int32_t dtype,
                                                   at::IntArrayRef sizes, at::IntArrayRef strides) {
  const at::Tensor& x = tensor_of(constants.at(k));
  TORCH_CHECK(int32_t(x.scalar_type()) == dtype && x.sizes() == sizes, "a loaded constant is ",
              x.scalar_type(), x.sizes(), ", where the package was exported for ",
              at::ScalarType(dtype), sizes);
  return x.strides() == strides && !x.is_neg() && !x.is_conj();
}

// `matmul` chooses its kernel by whether a weight requires a gradient, even with gradients off.
__attribute__((noinline)) inline void take_constant(Results& to, const Constants& constants, int k,
                                                    bool requires_grad) {
  at::Tensor x = tensor_of(constants.at(k));
  if (x.is_inference()) {  // the package was loaded in that mode, and may be called outside it
    const c10::InferenceMode off(false);
    x = at::empty({0}, x.options()).set_(x.storage(), x.storage_offset(), x.sizes(), x.strides());
  }
  to.value = requires_grad ? x.detach().requires_grad_() : x;
}

__attribute__((noinline)) inline void take_item(Results& to, const Results& from, int64_t k) {
  to.value = from.item(k);
}

__attribute__((noinline)) inline void take(Results& to, Results&& from) {
  to.value = std::move(from.value);
}

// MKL's order of additions follows a weight's address, and a weight that was mapped from a file may
// start in the middle of an element. No offset says that, so such a constant is moved to a copy.
// Each pair holds the number of a constant and its place in a cache line.
inline bool move_constants(const Constants& constants,
                           std::initializer_list<std::pair<int, int>> places) {
  for (const auto& [k, shift] : places) {
    at::Tensor& x = const_cast<at::Tensor&>(tensor_of(constants.at(k)));
    const int64_t bytes = span_of(x) * x.element_size();
    const at::Tensor memory = at::empty({shift + bytes}, at::kByte);
    void* const start = std::memcpy(memory.data_ptr<uint8_t>() + shift, x.data_ptr(), bytes);
    x = at::from_blob(start, x.sizes(), x.strides(), [memory](void*) {}, x.options());
  }
  return true;
}

// Constants lie in the library, which cannot be written to and is gone once it is unloaded.
// So an output that lies in one is copied. Unlike `clone`, this keeps its strides.
__attribute__((noinline)) inline AtenTensorHandle copied_out(AtenTensorHandle handle) {
  const at::Tensor& x = tensor_of(handle);
  return handle_of({x.as_strided({span_of(x)}, {1}).clone().as_strided(x.sizes(), x.strides())}, 0);
}

__attribute__((noinline)) inline AtenTensorHandle output_of(const Results& result,
                                                            const Constants& constants) {
  torch::aot_inductor::RAIIAtenTensorHandle handle(handle_of(result, 0));
  const at::Tensor& x = tensor_of(handle);
  for (const auto& constant : constants) {
    if (x.defined() && x.is_alias_of(tensor_of(constant))) return copied_out(handle);
  }
  return handle.release();
}

// ATen has made a call at which the kernels failed. If they did not decline it, the fault is ours.
inline void warn_unless_declined(const std::string& failure) {
  for (const char* expected : {"kernel declined the call", "expected size", "stride", "bounds"}) {
    if (failure.empty() || failure.find(expected) != std::string::npos) return;
  }
  TORCH_WARN_ONCE("inductor_safe's kernels failed where ATen does not: ", failure);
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

// Export has settled every dtype, and a kernel must not be handed another.
struct WithoutAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autocast_dispatch_keyset};
};

inline bool onednn_is_on() { return at::globalContext().userEnabledMkldnn(); }

// `question` is one of torch's ops, which a build without oneDNN lacks.
inline bool onednn_takes(const char* question) {
  return at::hasMKLDNN() && Op(question, "")({}).value.toBool();
}

// oneDNN uses AVX-512 wherever the CPU has it, whatever ATen's capability.
inline int widest_register() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 16;
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  return has_avx512 ? 64 : 32;
#else
  return 16;
#endif
}

inline std::string default_dtype() {
  return "torch." + std::string(c10::getDtypeNames(c10::get_default_dtype_as_scalartype()).first);
}

inline std::string_view variable(const char* name) {
  const char* const value = std::getenv(name);
  return value ? value : "";
}

}  // namespace safe
