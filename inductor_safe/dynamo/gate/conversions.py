"""Conversions between Python's types, which Dynamo skips or makes once and for all."""

from __future__ import annotations

import operator
import types
from typing import Any

import torch
from torch.fx import Proxy

from inductor_safe.compat.dynamo import (
    BuiltinVariable,
    InstructionTranslatorBase,
    OutputGraph,
    UserDefinedObjectVariable,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import function_of, is_programs, type_of
from inductor_safe.dynamo.guards.lookups import guard_classes
from inductor_safe.dynamo.patching import before, if_present
from inductor_safe.dynamo.remedies import leave_to_python

_TAKE_WHOLE_NUMBERS = {"range": 0, "enumerate": 1, "repeat": 1}  # from this argument on
_BITWISE = (operator.and_, operator.or_, operator.xor, operator.iand, operator.ior, operator.ixor)


def _guard_text(variable: Any, *_: Any) -> None:
    for name in ("__str__", "__repr__"):
        guard_classes(type_of(variable), name)


def _text_by_repr(builtin: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    is_of_object = len(args) == 1 and not kwargs and builtin.fn is str
    if is_of_object and isinstance(args[0], UserDefinedObjectVariable):
        cls: Any = type_of(args[0])
        _guard_text(args[0])
        if cls.__str__ is object.__str__ and cls.__repr__ is not object.__repr__:
            return BuiltinVariable(repr).call_function(translator, args, {})
    return None


@construct(
    "`str` is given an object that has only a `__repr__`. Dynamo takes its text for a constant.",
    Remedy.TRACE,
    before(BuiltinVariable, "call_function", _text_by_repr),
    *if_present(before(UserDefinedObjectVariable, "tp_str_impl", _guard_text)),
)
def text_of_objects(wrap: Any) -> Any:
    class Named:
        def __init__(self, name: str) -> None:
            self.name = name

        def __repr__(self) -> str:
            return self.name

    run = wrap(lambda x, named: (x + 1, str(named)))
    return [run(torch.ones(1), Named(name)) for name in "ab"]


def _refuse_conversion(translator: Any, function: Any, args: Any, kwargs: Any) -> None:
    called = function_of(function)
    if called is float and args and isinstance(args[0], UserDefinedObjectVariable):
        cls = type_of(args[0])
        if hasattr(cls, "__index__") and not hasattr(cls, "__float__"):
            leave_to_python("`float` of an object that has only an `__index__`")
    is_plain = isinstance(called, type | types.FunctionType)
    if is_plain and called.__name__ in _TAKE_WHOLE_NUMBERS and not is_programs(called):
        numbers = (*args[_TAKE_WHOLE_NUMBERS[called.__name__] :], *kwargs.values())
        if any(type_of(number) in (float, bool) for number in numbers):
            leave_to_python("a float or a bool in place of an int")


def _refuse_mixed_bits(output: Any, kind: str, target: Any, args: Any, *_: Any, **__: Any) -> None:
    if any(target is bitwise for bitwise in _BITWISE):
        values = [a.node.meta.get("example_value") if isinstance(a, Proxy) else a for a in args]
        kinds = set(map(type, values))
        if torch.SymBool in kinds and kinds & {int, torch.SymInt}:
            leave_to_python("a bitwise operation on a changing bool and an int")


@construct(
    "A number of one type stands in for another, as in `(n > 2) & 1`, and is not converted.",
    Remedy.BREAK,
    before(InstructionTranslatorBase, "call_function", _refuse_conversion),
    before(OutputGraph, "create_proxy", _refuse_mixed_bits),
)
def numbers_of_another_type(wrap: Any) -> Any:
    return wrap(lambda x, n: (x + 1, (n > 2) & 1), dynamic=True)(torch.ones(1), 3)
