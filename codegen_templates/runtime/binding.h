// The call from Python into a kernel, and the check that its tensors are the traced ones.
//
// The few names needed from Python's stable ABI are declared here, so a build does not need
// Python's headers. Tensors are read through libtorch's stable C interface.
#pragma once

#include <initializer_list>

#include "runtime/threads.h"

extern "C" {
struct PyObject;
struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject*, PyObject* const*, intptr_t);
  int flags;
  const char* doc;
};
#pragma GCC visibility push(default)
long long PyLong_AsLongLong(PyObject*);
PyObject* PyLong_FromVoidPtr(void*);
double PyFloat_AsDouble(PyObject*);
PyObject* PyBool_FromLong(long);
PyObject* PyErr_Occurred();
void PyErr_Clear();
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject*, PyObject*);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
#pragma GCC visibility pop
}

#define SAFE_EXPORT extern "C" __attribute__((visibility("default")))

namespace safe {

constexpr int python_fastcall = 0x80;

// Where things sit inside a Python tensor object. The loader measures and checks them.
struct TensorObjects {
  intptr_t type_offset, handle_offset;
  void *tensor_type, *parameter_type;
};
inline TensorObjects tensor_objects;

inline const auto tensor_data = borrow_as<int(void*, void**)>("aoti_torch_get_data_ptr");
inline const auto tensor_dtype = borrow_as<int(void*, int32_t*)>("aoti_torch_get_dtype");
inline const auto tensor_rank = borrow_as<int(void*, int64_t*)>("aoti_torch_get_dim");
inline const auto tensor_sizes = borrow_as<int(void*, int64_t**)>("aoti_torch_get_sizes");
inline const auto tensor_strides = borrow_as<int(void*, int64_t**)>("aoti_torch_get_strides");

inline void* handle_of(PyObject* object) {
  char* const bytes = reinterpret_cast<char*>(object);
  void* const type = read_vector<void*>(bytes + tensor_objects.type_offset);
  const bool plain = type == tensor_objects.tensor_type || type == tensor_objects.parameter_type;
  return plain ? bytes + tensor_objects.handle_offset : nullptr;
}

__attribute__((noinline)) inline void* data_of(PyObject* object) {
  void* const handle = handle_of(object);
  void* data = nullptr;
  return handle && tensor_data(handle, &data) == 0 ? data : nullptr;
}

// The tensor's data if it has this dtype and these (size, stride) pairs, and null otherwise.
__attribute__((noinline)) inline void* data_if(PyObject* object, int32_t dtype,
                                               std::initializer_list<int64_t> layout) {
  void* const data = data_of(object);
  if (!data) return nullptr;
  void* const handle = handle_of(object);
  int32_t actual_dtype;
  int64_t rank, *sizes, *strides;
  if (tensor_dtype(handle, &actual_dtype) || tensor_rank(handle, &rank)) return nullptr;
  if (actual_dtype != dtype || size_t(2 * rank) != layout.size()) return nullptr;
  if (rank == 0) return data;
  if (tensor_sizes(handle, &sizes) || tensor_strides(handle, &strides)) return nullptr;
  const int64_t* traced = layout.begin();
  for (int64_t d = 0; d < rank; ++d, traced += 2) {
    if (sizes[d] != traced[0] || (sizes[d] != 1 && strides[d] != traced[1])) return nullptr;
  }
  return data;
}

template <class A, class B>
SAFE_INLINE bool apart(const A* a, int64_t a_span, const B* b, int64_t b_span) {
  return uintptr_t(a + a_span) <= uintptr_t(b) || uintptr_t(b + b_span) <= uintptr_t(a);
}

// A number too large for the kernel is left to ATen, which raises its own error.
inline bool numbers_fit() {
  if (!PyErr_Occurred()) return true;
  PyErr_Clear();
  return false;
}

// Arithmetic on a larger number than this could overflow an address.
SAFE_INLINE bool is_addressable(int64_t number) {
  return -(int64_t{1} << 40) < number && number < int64_t{1} << 40;
}

// Lets other Python threads run during a kernel that is long enough to repay the hand-over.
class WithoutGil {
 public:
  explicit WithoutGil(int64_t elements) : state_(elements > 8192 ? PyEval_SaveThread() : nullptr) {}
  ~WithoutGil() {
    if (state_) PyEval_RestoreThread(state_);
  }

 private:
  void* const state_;
};

template <bool (*Kernel)(PyObject* const*)>
PyObject* python_function() {
  const auto call = [](PyObject*, PyObject* const* arguments, intptr_t) {
    return PyBool_FromLong(!flushes_denormals() && Kernel(arguments));
  };
  static PyMethodDef definition{"kernel", call, python_fastcall, nullptr};
  return PyCFunction_NewEx(&definition, nullptr, nullptr);
}

}  // namespace safe

// Returns the name of a routine that libtorch lacks, or null if the library is ready.
SAFE_EXPORT __attribute__((weak)) const char* safe_prepare(const safe::TensorObjects* objects) {
  safe::tensor_objects = *objects;
  return safe::missing_routine;
}
