"""Parts of Python's object model that Dynamo passes by."""

from __future__ import annotations

import abc
import copy
import dataclasses
import enum
import inspect
import types
from collections.abc import Iterator
from typing import Any, get_args

import torch

from inductor_safe.compat.dynamo import (
    BuiltinVariable,
    ConstantVariable,
    SideEffects,
    TensorVariable,
    UserDefinedClassVariable,
    UserDefinedObjectVariable,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import (
    UNKNOWN,
    before_class_lookup,
    guard_that,
    guard_together,
    is_programs,
    source_for,
    type_of,
    value_at,
)
from inductor_safe.dynamo.patching import GETATTR, HASH, before, if_present
from inductor_safe.dynamo.remedies import leave_frame_to_python, leave_to_python, notes

_CONTROL_COPIES = ("__getstate__", "__reduce__", "__getnewargs__", "__getnewargs_ex__")


def _defines(cls: type, name: str) -> bool:
    return any(name in vars(owner) for owner in cls.__mro__ if is_programs(owner))


def _refuse_making(variable: Any, *_: Any) -> None:
    if _defines(type(variable.value), "__call__"):
        leave_to_python("a call of a class whose metaclass defines `__call__`")
    if _defines(variable.value, "__del__"):  # The piece after a break would keep it alive.
        leave_frame_to_python("an object that has a `__del__`")


@construct(
    "The function makes an object whose class has a `__del__`, or whose metaclass a `__call__`.",
    Remedy.BREAK,
    before(UserDefinedClassVariable, "call_function", _refuse_making),
)
def metaclasses(wrap: Any) -> Any:
    class Single(type):
        def __call__(cls) -> Any:
            return only

    class Options(metaclass=Single):
        gain = 1

    only = types.SimpleNamespace(gain=2)
    return wrap(lambda x: x * Options().gain)(torch.ones(2))


def _refuse_descriptor(cls: type, name: str) -> None:
    if _defines(type(inspect.getattr_static(cls, name, None)), "__get__"):
        leave_to_python("a descriptor that is read through its class")
    meta = type(cls)
    is_plain = not hasattr(type(inspect.getattr_static(meta, name, None)), "__get__")
    if is_plain and _defines(meta, name) and not name.startswith("_"):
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


def _refuse_copy(variable: Any, translator: Any, name: str, *_: Any, **__: Any) -> None:
    cls = type(variable.value)
    if name == "__reduce_ex__" and not _defines(cls, name):
        slots = getattr(cls, "__slots__", ())
        has_members = issubclass(cls, list | dict | set | tuple) or bool(slots)
        if has_members or any(_defines(cls, method) for method in _CONTROL_COPIES):
            leave_to_python("a copy of an object that is more than its attributes")


@construct(
    "`copy` is given an object with `__getstate__`, slots or members. Dynamo copies `__dict__`.",
    Remedy.BREAK,
    before(UserDefinedObjectVariable, GETATTR, _refuse_copy),
)
def copied_objects(wrap: Any) -> Any:
    class Options:
        gain = 1

        def __getstate__(self) -> Any:
            return {"gain": 2}

    return wrap(lambda x, options: x * copy.copy(options).gain)(torch.ones(2), Options())


def _refuse_key(variable: Any, *_: Any) -> None:
    cls = type(variable.value)
    if _defines(cls, "__eq__") and not issubclass(cls, enum.Enum):
        leave_to_python("a key that has an `__eq__` of its own")


@construct(
    "An object with its own `__eq__` is a key of a dict or a set. Dynamo compares addresses.",
    Remedy.BREAK,
    *if_present(before(UserDefinedObjectVariable, HASH, _refuse_key)),
)
def equal_keys(wrap: Any) -> Any:
    @dataclasses.dataclass(unsafe_hash=True)
    class Key:
        size: int

    return wrap(lambda x, a, b: x * len({a, b}))(torch.ones(2), Key(1), Key(1))


def _is_deletion(variable: Any) -> bool:
    return type(variable).__name__ == "DeletedVariable"


def _guard_own_attribute(item: Any, name: str) -> None:
    """Deleting an attribute succeeds only if the instance itself has it."""

    def has_it(found: Any) -> bool:
        return name in object.__getattribute__(found, "__dict__")

    if type(item.value).__dictoffset__ and value_at(item.source) is item.value:
        is_there = has_it(item.value)
        text = f"{item.source.name} {'has' if is_there else 'lacks'} its own {name}"
        guard_together([item.source], lambda found: has_it(found) == is_there, text)


def _guard_deletion(item: Any, translator: Any, name: Any, value: Any, *_: Any) -> None:
    if (value is None or _is_deletion(value)) and name.is_python_constant():
        _guard_own_attribute(item, name.as_python_constant())


def _check_deletion(effects: Any, item: Any, name: str, value: Any, *_: Any, **__: Any) -> None:
    if not isinstance(item, UserDefinedObjectVariable) or not type(item.value).__dictoffset__:
        return
    is_there = name in object.__getattribute__(item.value, "__dict__")
    if _is_deletion(value) and value_at(item.source) is item.value:
        _guard_own_attribute(item, name)
    elif is_there and _is_deletion(effects.store_attr_mutations.get(item, {}).get(name)):
        leave_to_python("an attribute that is deleted and set again")


def _refuse_deletion(variable: Any, translator: Any, name: str, *_: Any, **__: Any) -> None:
    if name == "__delattr__":
        leave_to_python("the deletion of a tensor's attribute")


@construct(
    "An attribute is deleted, and Dynamo does not guard on whether the object had it beforehand.",
    Remedy.GUARD,
    before(SideEffects, "store_attr", _check_deletion),
    *if_present(before(SideEffects, "store_instance_dict_attr", _check_deletion)),
    before(UserDefinedObjectVariable, "method_setattr_standard|tp_setattro_impl", _guard_deletion),
    before(TensorVariable, "call_method", _refuse_deletion),
)
def deleted_attributes(wrap: Any) -> Any:
    def borrow(x: Any, owner: Any) -> Any:
        owner.gain = 2
        del owner.gain
        return x + 1

    run, owner = wrap(borrow), type("Owner", (), {"__module__": __name__})()
    run(torch.ones(2), owner)
    owner.gain = 3
    return run(torch.ones(2), owner), hasattr(owner, "gain")
