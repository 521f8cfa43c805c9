"""Which writes Dynamo may put off until after the graph, and which keys it may hash."""

from __future__ import annotations

import enum
import types
import weakref
from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    ConstantVariable,
    HashableTracker,
    OutputGraph,
    PythonModuleVariable,
    SetAttrBuiltinVariable,
    SetVariable,
    SideEffects,
    VariableTracker,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.gate.kinds import Kind, kind_of, leaves, members
from inductor_safe.dynamo.guarding import defines, is_plain, type_of
from inductor_safe.dynamo.patching import around, before, our_translator
from inductor_safe.dynamo.remedies import leave_frame_to_python, leave_to_python

# The names of Dynamo's models of a closure's variable and of a global.
_VARIABLES = ("CellVariable", "NewGlobalVariable")
_WHOLE_STATE = ("__dict__", "__class__")


def _is_faithful(owner: Any, value: Any) -> bool:
    if type(owner).__name__ in _VARIABLES:
        return True
    if issubclass(type_of(owner), enum.Enum):  # Dynamo may take it for a new object.
        return False
    if type(value).__name__ == "DeletedVariable":  # No guard says that it was there before.
        return not owner.source and kind_of(owner) is Kind.OBJECT
    if isinstance(owner, PythonModuleVariable):
        # Torch's modules hold settings, and the function's own globals have a model already.
        is_own = vars(owner.value) is our_translator.get().f_globals
        return not is_own and not owner.value.__name__.startswith("torch.backends")
    return not owner.source or type_of(owner) is not types.FunctionType


def _check_write(effects: Any, owner: Any, name: str, value: Any, *_: Any, **__: Any) -> None:
    if not _is_faithful(owner.realize(), value):
        home = owner.value if isinstance(owner, PythonModuleVariable) else type_of(owner)
        leave_to_python(f"a change to `{home.__name__}.{name}`")


def _assign(call: Any, builtin: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    if len(args) == 3 and is_plain(args[1]) and args[1].as_python_constant() in _WHOLE_STATE:
        leave_to_python("an assignment to an object's `__dict__` or `__class__`")
    call(builtin, translator, args, kwargs)
    return ConstantVariable.create(None)  # Dynamo's `setattr` may give the value.


def _check_change(effects: Any, container: Any) -> None:
    if isinstance(container, SetVariable) and container.source:
        leave_to_python("a change to a set, which Dynamo would build anew in another order")


def _holds(container: Any, sought: Any, depth: int = 0) -> bool:
    """Through the containers that the function has made. A look at others would guard them."""
    # A view, a proxy or a bound method holds the container that it was taken from.
    owner = vars(container).get("dv_dict") or vars(container).get("obj")
    parts = [owner] if isinstance(owner, VariableTracker) else members(container) or ()
    found = (member.realize() for member in parts if member.is_realized())
    return depth < 8 and any(
        member is sought or (not member.source and _holds(member, sought, depth + 1))
        for member in found
    )


def _refuse_cycles(output: Any, *_: Any, **__: Any) -> None:
    """Dynamo would put a copy of a given container into it, in the place of itself."""
    effects = output.side_effects
    for variable in effects.id_to_variable.values():
        if variable.source and effects.is_modified(variable) and _holds(variable, variable):
            leave_frame_to_python("a container that comes to hold itself")


@construct(
    "A given set is changed, or an attribute is deleted, or set on a function or on some modules.",
    Remedy.BREAK,
    before(SideEffects, "store_attr", _check_write),
    around(SetAttrBuiltinVariable, "call_function", _assign),
    before(SideEffects, "mutation", _check_change),
    before(OutputGraph, "compile_subgraph", _refuse_cycles),
)
def unlisted_writes(wrap: Any) -> Any:
    def borrow(x: Any, owner: Any) -> Any:
        owner.gain = 2
        del owner.gain
        return x + 1

    run, owner = wrap(borrow), type("Owner", (), {"__module__": __name__})()
    run(torch.ones(2), owner)
    owner.gain = 3
    return run(torch.ones(2), owner), hasattr(owner, "gain")


def _is_hashed_faithfully(part: Any) -> bool:
    kind, cls = kind_of(part), type_of(part)
    if cls in (weakref.ref, types.MethodType):  # Two of these may be equal and not the same.
        return False
    if kind is Kind.OBJECT and not issubclass(cls, enum.Enum):
        return cls.__hash__ is not None and not defines(cls, "__eq__")
    if kind is Kind.FLOAT:
        return is_plain(part)
    if kind is Kind.SEQUENCE:
        return cls in (range, torch.Size)
    return kind is not Kind.OTHER or issubclass(cls, BaseException)


def _check_key(tracker: Any, key: Any) -> None:
    # Dynamo hashes the keys of a dict that it is given without a look at them, and guards them.
    if key.is_realized() or not key.is_hashable_lazy():
        is_frozen = issubclass(type_of(key), tuple | frozenset) and not defines(
            type_of(key), "__eq__"
        )
        if not all(map(_is_hashed_faithfully, leaves(key) if is_frozen else [key.realize()])):
            leave_to_python(f"a key that is a `{type_of(key).__name__}`")


@construct(
    "A key of a dict or a set is NaN, a text that changes, or an object with its own `__eq__`.",
    Remedy.BREAK,
    before(HashableTracker, "__init__", _check_key),
)
def unlisted_keys(wrap: Any) -> Any:
    run = wrap(lambda x, n: (x + 1, {f"{n}": 1}.get("2")))
    return [run(torch.ones(1), n) for n in (4, 3, 2)]
