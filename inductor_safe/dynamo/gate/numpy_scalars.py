"""NumPy's scalars, as in `x / np.sqrt(d)`. NumPy itself computes with them, while Dynamo traces.

Beside a tensor, torch takes one for the Python number that it holds.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Sequence
from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    AttrSource,
    CallFunctionNoArgsSource,
    ConstantVariable,
    SymNodeVariable,
    VariableBuilder,
    VariableTracker,
    code_context,
    size_hint,
)
from inductor_safe.decisions import log
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.gate.kinds import leaves, members, takes_indices
from inductor_safe.dynamo.gate.values import OpaqueVariable, is_of_torch
from inductor_safe.dynamo.guarding import (
    can_guard,
    guard,
    guard_that,
    is_immutable,
    is_plain,
    number_of,
    type_of,
)
from inductor_safe.dynamo.patching import before, our_translator
from inductor_safe.dynamo.remedies import current_translator, may_break_graph

_PURE = ("prod", "sum", "mean", "min", "max", "round", "clip")
# These take their dtype from a NumPy scalar, or refuse one.
_TELL_THEM_APART = ("tensor", "as_tensor", "asarray", "new_tensor", "new", "setitem", "__setitem__")
# After this many values, computing with one is left to Python instead of being compiled again.
_MOST_VALUES = 3


class NumpyScalarVariable(OpaqueVariable):
    def fixed(self) -> Any:
        """Its value, on which the compiled code now depends."""
        if self.source:
            bits, context = (
                self.value.tobytes(),
                code_context.get_context(our_translator.get().f_code),
            )
            seen = context.setdefault(f"inductor_safe {self.source.name}", set())
            if len(seen | {bits}) > _MOST_VALUES and may_break_graph():
                self.refuse()
            seen.add(bits)
            text = f"{self.source.name} is {self.value!r}"
            guard_that(self.source, lambda found: found.tobytes() == bits, text)
        return self.value

    def as_number(self) -> Any:
        """If it changes from call to call, Dynamo makes an argument of it."""
        source = self.source and CallFunctionNoArgsSource(AttrSource(self.source, "item"))
        return VariableTracker.build(current_translator(), self.value.item(), source).realize()

    def bool_impl(self, translator: Any) -> Any:
        return ConstantVariable.create(bool(self.fixed()))

    nb_bool_impl = bool_impl

    def nb_index_impl(self, translator: Any) -> Any:
        return (
            ConstantVariable.create(int(self.fixed()))
            if self.value.dtype.kind in "iu"
            else self.refuse()
        )

    def reconstruct(self, codegen: Any) -> None:
        codegen.append_output(codegen.create_load_const_unchecked(self.value))


def _is_scalar(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    is_numpys = numpy and isinstance(value, numpy.generic) and type(value).__module__ == "numpy"
    return bool(is_numpys) and value.dtype.kind in "biuf" and value.itemsize <= 8


def _is_pure(callee: Any) -> bool:
    numpy = sys.modules["numpy"]
    is_constructor = isinstance(callee, type) and issubclass(callee, numpy.number)
    is_ufunc = isinstance(callee, numpy.ufunc) and getattr(numpy, callee.__name__, None) is callee
    return is_constructor or is_ufunc or any(callee is getattr(numpy, name) for name in _PURE)


def _is_known(leaf: Any) -> bool:
    is_size = isinstance(leaf, SymNodeVariable) and type_of(leaf) is int
    is_size = is_size and size_hint(leaf.sym_num) < float("inf")
    return is_size or type(leaf) is NumpyScalarVariable or is_plain(leaf)


def _value_of(variable: Any) -> Any:
    variable = variable.realize()
    if type(variable) is NumpyScalarVariable:
        return variable.fixed()
    if type_of(variable) in (list, tuple, torch.Size):
        return type_of(variable)(map(_value_of, variable.items))
    return number_of(variable)


def _computed(callee: Any, operands: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    given = [*operands, *kwargs.values()]
    is_nested = any(members(part) is not None for arg in given for part in members(arg) or ())
    are_sequences = all(
        members(a) is None or type_of(a) in (list, tuple, torch.Size) for a in given
    )
    if is_nested or not are_sequences or not all(_is_known(x) for a in given for x in leaves(a)):
        return None
    args, named = list(map(_value_of, operands)), {k: _value_of(v) for k, v in kwargs.items()}
    try:
        with sys.modules["numpy"].errstate(all="raise"):
            result = callee(*args, **named)
    except (ArithmeticError, ValueError, TypeError) as error:
        log.debug("NumPy raised %r, so Python makes the call", error)
        return None
    if _is_scalar(result):
        return NumpyScalarVariable(result)
    return VariableTracker.build(current_translator(), result) if is_immutable(result) else None


def _counts_as_number(scalar: Any, callee: Any) -> bool:
    """Torch's functions that are written in Python ask `isinstance`, or compute with it."""
    is_native = not isinstance(callee, types.FunctionType | type)
    kind, name = scalar.dtype.kind, getattr(callee, "__name__", "")
    return name not in _TELL_THEM_APART and (
        isinstance(scalar, float) or (is_native and kind in "if")
    )


def call(
    function: Any,
    callee: Any,
    is_pure: bool,
    operands: Sequence[Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """The result of a call that gives or takes NumPy's scalars, if it needs no graph break."""
    if "numpy" not in sys.modules:
        return None
    is_operator = getattr(callee, "__module__", None) == "_operator"
    takes_numbers = is_operator or (is_of_torch(callee) and not isinstance(callee, type))
    if _is_pure(callee) and can_guard(function.source):
        guard(function.source, "ID_MATCH")
        return _computed(callee, operands, kwargs)
    if not (is_pure or takes_numbers) or hasattr(type(function.realize()), "get_code"):
        return None
    given = [*operands, *kwargs.values()]
    scalars = [arg.realize() for arg in given if type_of(arg).__module__ == "numpy"]
    if not scalars or any(type(scalar) is not NumpyScalarVariable for scalar in scalars):
        return None
    has_tensor = any(type_of(arg) in (torch.Tensor, torch.nn.Parameter) for arg in given)
    if is_operator and callee.__name__ == "getitem" and takes_indices(operands[0]):
        return function.call_function(
            current_translator(), [args[0], scalars[0].nb_index_impl(None)], {}
        )
    if is_pure and not has_tensor:
        return _computed(callee, operands, kwargs)
    if not takes_numbers or (is_operator and not has_tensor):
        return None
    if not all(_counts_as_number(scalar.value, callee) for scalar in scalars):
        return scalars[0].refuse()

    def converted(arg: Any) -> Any:
        return arg.realize().as_number() if type_of(arg).__module__ == "numpy" else arg

    named = {name: converted(arg) for name, arg in kwargs.items()}
    return function.call_function(current_translator(), list(map(converted, args)), named)


def _admit(builder: Any, value: Any) -> Any:
    if not (_is_scalar(value) and can_guard(builder.source)):
        return None
    guard(builder.source, "TYPE_MATCH")
    return NumpyScalarVariable(value, source=builder.source)


@construct(
    "A NumPy scalar meets a tensor. Dynamo makes a tensor of it, which changes the result's dtype.",
    Remedy.TRACE,
    before(VariableBuilder, "__call__", _admit),
)
def numpy_scalars(wrap: Any) -> Any:
    import numpy as np

    return wrap(lambda x: x.sum() / np.log(2))(torch.ones(2))
