"""Parts of Python's object model that Dynamo passes by."""

from __future__ import annotations

import abc
import inspect
import types
from collections.abc import Iterator
from typing import Any, get_args

import torch

from inductor_safe.compat.dynamo import (
    BuiltinVariable,
    ConstantVariable,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import (
    UNKNOWN,
    before_class_lookup,
    defines,
    guard_that,
    is_programs,
    source_for,
    type_of,
    value_at,
)
from inductor_safe.dynamo.patching import before
from inductor_safe.dynamo.remedies import leave_to_python, notes


def _refuse_descriptor(cls: type, name: str) -> None:
    if defines(type(inspect.getattr_static(cls, name, None)), "__get__"):
        leave_to_python("a descriptor that is read through its class")
    meta = type(cls)
    is_plain = not hasattr(type(inspect.getattr_static(meta, name, None)), "__get__")
    if is_plain and defines(meta, name) and not name.startswith("_"):
        leave_to_python("an attribute of a metaclass")


@construct(
    "A class is asked for a descriptor of the program's, or for an attribute of its metaclass.",
    Remedy.BREAK,
    *before_class_lookup(_refuse_descriptor),
)
def computed_class_attributes(wrap: Any) -> Any:
    class Tuned(type):
        gain = 2

    class Options(metaclass=Tuned):
        pass

    run = wrap(lambda x: x * Options.gain)
    run(torch.ones(2))
    Tuned.gain = 3
    return run(torch.ones(2))


def _classes_in(given: Any) -> Iterator[type]:
    if isinstance(given, type):
        yield given
    for part in given if isinstance(given, tuple) else get_args(given):
        yield from _classes_in(part)


def _guard_registration(kind: type, cls: type) -> None:
    """`register` cannot be undone, so only a no needs a guard."""
    asked: set[Any] = notes("abstract classes", set)
    if (kind, cls) not in asked and is_programs(cls) and not issubclass(kind, cls):
        asked.add((kind, cls))
        text = f"{kind.__name__} is not registered with {cls.__name__}"
        guard_that(source_for(cls), lambda cls: not issubclass(kind, cls), text)


def _check_instance(builtin: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    if builtin.fn is not isinstance or len(args) != 2 or not args[1].is_python_constant():
        return None
    given, asks_the_instance = args[1].as_python_constant(), False
    for cls in _classes_in(given):
        check = inspect.getattr_static(type(cls), "__instancecheck__")
        if check is vars(abc.ABCMeta)["__instancecheck__"]:
            _guard_registration(type_of(args[0]), cls)
        elif isinstance(check, types.FunctionType) and is_programs(cls):
            return leave_to_python("`isinstance` with a protocol, or a metaclass that decides it")
        else:  # `nn.Parameter` and `nn.Buffer` look for a mark on the tensor.
            asks_the_instance |= isinstance(check, types.FunctionType)
    source = args[0].source
    real = value_at(source) if asks_the_instance else UNKNOWN
    if type(real) is not torch.Tensor:
        return None
    answer = isinstance(real, given)
    text = f"isinstance({source.name}, {given}) is {answer}"
    guard_that(source, lambda found: isinstance(found, given) == answer, text)
    return ConstantVariable.create(answer)


@construct(
    "`isinstance` depends on more than the class: a protocol, `register`, or a metaclass decides.",
    Remedy.GUARD,
    before(BuiltinVariable, "call_function", _check_instance),
)
def instance_checks(wrap: Any) -> Any:
    run = wrap(lambda x: x + isinstance(x, torch.nn.Buffer))
    return run(torch.ones(2)), run(torch.nn.Buffer(torch.ones(2)))
