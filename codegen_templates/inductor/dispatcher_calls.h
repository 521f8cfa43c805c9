// Calls any op through ATen's dispatcher, with the arguments that Python would give it.
//
// Inductor's C++ wrapper has C shims for a few ops only. For the rest it goes back to Python, or
// to a proxy that passes numbers differently from eager.
#pragma once

#include <ATen/ScalarOps.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/inductor/aoti_runtime/utils.h>

#include <initializer_list>
#include <vector>

namespace safe {

struct Default {};
struct None {};
struct Cpu {};
struct Complex { double real, imaginary; };
struct Argument;
struct Items { std::initializer_list<Argument> items; };

// Refers to a value for the length of one call. It has no destructor, so long wrappers build fast.
struct Argument {
  enum { absent, none, cpu, flag, whole, real, complex, text, tensor, value, list } kind;
  union {
    int64_t as_whole;
    Complex as_complex;
    const char* as_text;
    const at::Tensor* as_tensor;
    const c10::IValue* as_value;
    struct { const Argument *begin, *end; } as_list;
  };
  Argument(Default) : kind(absent) {}
  Argument(None) : kind(none) {}
  Argument(Cpu) : kind(cpu) {}
  Argument(bool x) : kind(flag), as_whole(x) {}
  Argument(int64_t x) : kind(whole), as_whole(x) {}
  Argument(double x) : kind(real), as_complex{x, 0} {}
  Argument(Complex x) : kind(complex), as_complex(x) {}
  Argument(const char* x) : kind(text), as_text(x) {}
  Argument(AtenTensorHandle x) : kind(tensor), as_tensor(reinterpret_cast<const at::Tensor*>(x)) {}
  Argument(const c10::IValue& x) : kind(value), as_value(&x) {}
  Argument(Items x) : kind(list), as_list{x.items.begin(), x.items.end()} {}
};

inline c10::IValue untyped(const Argument& x) {
  switch (x.kind) {
    case Argument::cpu: return c10::Device(c10::kCPU);
    case Argument::flag: return x.as_whole != 0;
    case Argument::whole: return x.as_whole;
    case Argument::real: return x.as_complex.real;
    case Argument::complex: return c10::complex<double>(x.as_complex.real, x.as_complex.imaginary);
    case Argument::text: return x.as_text;
    case Argument::tensor: return *x.as_tensor;
    case Argument::value: return *x.as_value;
    default: return {};
  }
}

// Converts as Python's argument parser does. `length` is that of a list of fixed length.
inline c10::IValue typed(const Argument& x, c10::TypePtr type, int length = 0) {
  c10::IValue value = untyped(x);
  if (const auto optional = type->cast<c10::OptionalType>()) {
    if (x.kind != Argument::list && value.isNone()) return value;
    type = optional->getElementType();
  }
  if (const auto list = type->cast<c10::ListType>(); list && !value.isList()) {
    const c10::TypePtr element = list->getElementType();
    c10::impl::GenericList items(element);
    if (x.kind == Argument::list) {
      for (auto item = x.as_list.begin; item != x.as_list.end; ++item) {
        items.push_back(typed(*item, element));
      }
    } else {
      for (int k = 0; k < std::max(length, 1); ++k) items.push_back(typed(x, element));
    }
    return items;
  }
  if (type->kind() == c10::TypeKind::TensorType) {
    if (value.isNone()) return at::Tensor();
    if (value.isScalar()) return at::native::wrapped_scalar_tensor(value.toScalar());
  }
  if (type->kind() == c10::TypeKind::FloatType && value.isScalar()) return value.toScalar().toDouble();
  if (type->kind() == c10::TypeKind::IntType && value.isBool()) return int64_t(value.toBool());
  if (type->kind() == c10::TypeKind::BoolType && value.isInt()) return value.toInt() != 0;
  return value;
}

// What an op returned: nothing, one value, or a tuple or list of them.
struct Results {
  mutable c10::IValue value;
  __attribute__((noinline)) ~Results() {}
  __attribute__((noinline)) void forget() const { value = c10::IValue(); }
  __attribute__((noinline)) c10::IValue item(int64_t k) const {
    if (value.isTuple()) return value.toTupleRef().elements().at(k);
    return value.isList() ? value.toListRef().at(k) : value;
  }
};

__attribute__((noinline)) inline AtenTensorHandle handle_of(const Results& results, int64_t k) {
  const c10::IValue item = results.item(k);
  return reinterpret_cast<AtenTensorHandle>(new at::Tensor(item.isNone() ? at::Tensor() : item.toTensor()));
}

// The int8 weights of a widened product, in the dtype of its other factor.
inline c10::IValue widened(Argument weights, Argument other) {
  return untyped(weights).toTensor().to(untyped(other).toTensor().scalar_type());
}

class Op {
 public:
  constexpr Op(const char* name, const char* overload) : name_(name), overload_(overload) {}

  __attribute__((noinline)) Results operator()(std::initializer_list<Argument> arguments) const {
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name_, overload_);
    const auto& parameters = op.schema().arguments();
    TORCH_CHECK(parameters.size() == arguments.size(), "this torch has another schema for ", name_);
    torch::jit::Stack stack;
    stack.reserve(parameters.size());
    for (const Argument& given : arguments) {
      const c10::Argument& parameter = parameters[stack.size()];
      stack.push_back(given.kind == Argument::absent
                          ? parameter.default_value().value()
                          : typed(given, parameter.type(), parameter.N().value_or(0)));
    }
    op.callBoxed(stack);
    if (stack.size() == 1) return {std::move(stack[0])};
    return {c10::ivalue::Tuple::create(std::move(stack))};
  }

 private:
  const char *name_, *overload_;
};

}  // namespace safe
