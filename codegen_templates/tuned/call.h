// The call from a wrapper into a tuned kernel: finds the launch for these tensors, and runs it.
#pragma once

#include "runtime/binding.h"
#include "tuned/entry.h"

extern "C" {
#pragma GCC visibility push(default)
extern char PyLong_Type[], PyTuple_Type[], _Py_NoneStruct[];
void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
PyObject* PyBytes_FromStringAndSize(const char*, intptr_t);
char* PyBytes_AsString(PyObject*);
intptr_t PyBytes_Size(PyObject*);
PyObject* PyDict_GetItem(PyObject*, PyObject*);
PyObject* PyObject_CallFunctionObjArgs(PyObject*, ...);
PyObject* PyTuple_GetItem(PyObject*, intptr_t);
PyObject* PyTuple_Pack(intptr_t, ...);
intptr_t PyTuple_Size(PyObject*);
#pragma GCC visibility pop
}

namespace safe::tuned {

// Which of the call's arguments an operand is a view of, or -1, and how many bytes into it.
struct View {
  int64_t argument, offset;
};

// A view of each operand follows it, and then its stages.
struct Launch {
  int64_t work, stage_count;
  int64_t weights;  // the argument that is packed
};

// Its plan follows it. Later stages compute some results again, in other orders.
struct Stage {
  int64_t entry, plan_words;
};

class Reference {
 public:
  explicit Reference(PyObject* owned = nullptr) : object(owned) {}
  Reference(const Reference&) = delete;
  ~Reference() { Py_DecRef(object); }
  PyObject* release() { return std::exchange(object, nullptr); }
  PyObject* object;
};

inline PyObject* const none = reinterpret_cast<PyObject*>(_Py_NoneStruct);

inline void* type_of(PyObject* object) {
  return read_vector<void*>(reinterpret_cast<char*>(object) + tensor_objects.type_offset);
}

// All that a launch depends on. It is empty for a subclass, which only ATen may be given.
inline PyObject* key_of(PyObject* const* arguments, intptr_t count) {
  constexpr int longest = 160;
  int64_t words[longest], *next = words;
  for (PyObject* const* argument = arguments; argument != arguments + count; ++argument) {
    void* const handle = handle_of(*argument);
    void* const data = data_of(*argument);
    int64_t rank = 0, *sizes, *strides;
    int32_t dtype;
    const bool is_number = type_of(*argument) == PyLong_Type;
    const bool is_known = is_number || (data && !tensor_dtype(handle, &dtype) && !tensor_rank(handle, &rank) &&
                                        !tensor_sizes(handle, &sizes) && !tensor_strides(handle, &strides));
    if (!is_known || next + 1 + 2 * rank > words + longest) return PyBytes_FromStringAndSize("", 0);
    const bool is_parameter = type_of(*argument) == tensor_objects.parameter_type;
    *next++ = is_number ? PyLong_AsLongLong(*argument)
                        : rank << 32 | dtype << 8 | is_parameter << 7 | uintptr_t(data) % 64;
    for (int64_t d = 0; d < rank; ++d) *next++ = sizes[d], *next++ = strides[d];
  }
  const intptr_t bytes = numbers_fit() ? (next - words) * sizeof *next : 0;
  return PyBytes_FromStringAndSize(reinterpret_cast<char*>(words), bytes);
}

struct Prepared : Producer {
  const Launch* launch;
  Call call;

  static bool run_stages(const Producer& self, Worker* epilogue, const void* closure) {
    const Prepared& prepared = static_cast<const Prepared&>(self);
    Call call = prepared.call;
    call.epilogue = epilogue, call.closure = closure;
    auto* stage = reinterpret_cast<const Stage*>(reinterpret_cast<const View*>(prepared.launch + 1) + most_operands);
    for (int64_t left = prepared.launch->stage_count; left; --left, call.packed = nullptr) {
      const int64_t* const plan = reinterpret_cast<const int64_t*>(stage + 1);
      if (reinterpret_cast<Entry*>(stage->entry)(plan, &call) != done) return false;
      stage = reinterpret_cast<const Stage*>(plan + stage->plan_words);
    }
    return true;
  }
};

// The arguments are a dict of launches, and then tensors and numbers. A launch is a tuple of its
// words, a function that makes the results, and one that gives the packed weights or None.
//
// Returns the results, or else the key, with one more byte if its kernel declined. With `Later`,
// that comes with the address of a `Producer` or 0, and with what keeps that alive.
template <bool Later>
PyObject* call_tuned(PyObject*, PyObject* const* arguments, intptr_t count) {
  const auto answer = [](Reference& result, void* address = nullptr, PyObject* kept = none) {
    if (!Later) return result.release();
    const Reference number(PyLong_FromVoidPtr(address));
    return number.object ? PyTuple_Pack(3, result.object, number.object, kept) : nullptr;
  };
  PyObject* const launches = *arguments++;
  Reference key(key_of(arguments, count - 1));
  if (!key.object) return nullptr;
  const Reference found(PyDict_GetItem(launches, key.object));
  Py_IncRef(found.object);  // another thread may evict it
  if (!found.object || flushes_denormals()) return answer(key);

  Prepared prepared{{Prepared::run_stages}};
  prepared.launch = reinterpret_cast<const Launch*>(PyBytes_AsString(PyTuple_GetItem(found.object, 0)));
  const View* const views = reinterpret_cast<const View*>(prepared.launch + 1);
  for (int k = 0; k < most_operands; ++k) {
    if (views[k].argument >= 0)
      prepared.call.operands[k] = static_cast<char*>(data_of(arguments[views[k].argument])) + views[k].offset;
  }
  Reference packed;
  if (PyObject* const pack = PyTuple_GetItem(found.object, 2); pack != none) {
    packed.object = PyObject_CallFunctionObjArgs(pack, arguments[prepared.launch->weights], nullptr);
    if (!packed.object) return nullptr;
    prepared.call.packed = data_of(packed.object);
  }
  Reference results(PyObject_CallFunctionObjArgs(PyTuple_GetItem(found.object, 1), nullptr));
  if (!results.object) return nullptr;
  const bool are_several = type_of(results.object) == PyTuple_Type;
  for (intptr_t k = 0; k < (are_several ? PyTuple_Size(results.object) : 1); ++k) {
    prepared.call.results[k] = data_of(are_several ? PyTuple_GetItem(results.object, k) : results.object);
  }
  if (Later && prepared.launch->stage_count == 1) {
    const Reference copy(PyBytes_FromStringAndSize(reinterpret_cast<char*>(&prepared), sizeof prepared));
    const Reference kept(copy.object ? PyTuple_Pack(3, copy.object, found.object, packed.object ? packed.object : none) : nullptr);
    return kept.object ? answer(results, PyBytes_AsString(copy.object), kept.object) : nullptr;
  }
  const bool has_run = (WithoutGil(prepared.launch->work), prepared.run(prepared, nullptr, nullptr));
  if (has_run) return answer(results);
  // The byte after those of a `bytes` is always there, and is zero.
  Reference longer(PyBytes_FromStringAndSize(PyBytes_AsString(key.object), PyBytes_Size(key.object) + 1));
  return longer.object ? answer(longer) : nullptr;
}

// A number that changes with a tensor's address, and with any of a few cache lines of its bytes.
// The arguments are the tensor, and the offset and the length of those bytes.
inline PyObject* sample(PyObject*, PyObject* const* arguments, intptr_t) {
  constexpr int lines = 16;
  const char* const data = static_cast<const char*>(data_of(arguments[0]));
  const int64_t offset = PyLong_AsLongLong(arguments[1]), bytes = PyLong_AsLongLong(arguments[2]);
  uint64_t digest = uintptr_t(data);
  for (int line = 0; data && bytes >= 64 && line < lines; ++line) {
    // One line in each stretch, at multiples of the golden ratio, which fall in step with no rows.
    const double place = (line + (line * 0x9e3779b9u) * 0x1p-32) / lines;
    const char* const start = data + offset + (line + 1 < lines ? int64_t(place * (bytes - 64)) : bytes - 64);
    for (int at = 0; at < 64; at += 8) {
      digest = (digest ^ read_vector<uint64_t>(start + at)) * 0x9e3779b97f4a7c15;
      digest ^= digest >> 32;
    }
  }
  return PyLong_FromVoidPtr(reinterpret_cast<void*>(digest));
}

template <PyObject* (*Function)(PyObject*, PyObject* const*, intptr_t)>
PyObject* as_python_function() {
  static PyMethodDef definition{"tuned", Function, python_fastcall, nullptr};
  return PyCFunction_NewEx(&definition, nullptr, nullptr);
}

}  // namespace safe::tuned
