// Functions borrowed from the libtorch that is already loaded. They are looked up when a kernel
// library loads, so a build needs neither torch's headers nor its libraries.
#pragma once

#include <dlfcn.h>

#include "simd/vector.h"

namespace safe {

#ifdef __APPLE__
#define SAFE_LIBTORCH "libtorch_cpu.dylib"
#else
#define SAFE_LIBTORCH "libtorch_cpu.so"
#endif

inline const char* missing_routine = nullptr;

inline void* borrow_if_there(const char* name) {
  static void* const libtorch = dlopen(SAFE_LIBTORCH, RTLD_LAZY | RTLD_NOLOAD);
  return libtorch ? dlsym(libtorch, name) : nullptr;
}

inline void* borrow(const char* name) {
  void* const found = borrow_if_there(name);
  if (!found) missing_routine = name;
  return found;
}

template <class Signature>
Signature* borrow_as(const char* name) {
  return reinterpret_cast<Signature*>(borrow(name));
}

// One of MKL's vector math functions, which eager calls for exp, log, sqrt, tanh and their kin.
// Its results do not depend on position or length, and a call costs as much as 30 elements.
template <class T>
SAFE_INLINE void mkl_tile(void* routine, int64_t count, T* to, const T* from) {
  constexpr int64_t high_accuracy_no_flush_no_errors = 0x140102;
  using Signature = void(int64_t, const T*, T*, int64_t);
  reinterpret_cast<Signature*>(routine)(count, from, to, high_accuracy_no_flush_no_errors);
}

// Without this, MKL calls from two threads contend for its own thread pool.
class MklOnThisThread {
 public:
  explicit MklOnThisThread(void* routine)
      : set_threads_(reinterpret_cast<int (*)(int)>(routine)), before_(set_threads_(1)) {}
  ~MklOnThisThread() { set_threads_(before_); }

 private:
  int (*const set_threads_)(int);
  const int before_;
};

// One of SLEEF's functions on L lanes, which ATen's vector loops call.
template <int L, class T, class... More>
SAFE_INLINE void sleef_tile(void* routine, int64_t count, T* to, const T* from, const More*... more) {
  using V = Vec<T, L>;
  static_assert(is_register<V>, "the routine takes its operands in registers");
  const auto function = reinterpret_cast<V (*)(V, Vec<More, L>...)>(routine);
  int64_t i = 0;
  for (; i + L <= count; i += L) {
    write_vector(to + i, function(read_vector<V>(from + i), read_vector<V>(more + i)...));
  }
  if (i < count) {
    const auto rest = [&](const T* operand) SAFE_LAMBDA {
      return from_lanes<V>([&](int lane) SAFE_LAMBDA { return operand[i + lane]; }, int(count - i));
    };
    write_vector(to + i, function(rest(from), rest(more)...));  // scratch is padded
  }
}

}  // namespace safe
