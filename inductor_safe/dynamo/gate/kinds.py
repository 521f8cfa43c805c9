"""The kinds of arguments, in whose terms the list of faithful calls is written."""

from __future__ import annotations

import enum
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    BaseListVariable,
    ConstDictVariable,
    SetVariable,
    StringFormatVariable,
    SymNodeVariable,
    VariableTracker,
)
from inductor_safe.dynamo.gate.values import OpaqueVariable, is_native
from inductor_safe.dynamo.guarding import defines, is_plain, is_torchs, type_of
from inductor_safe.dynamo.remedies import leave_frame_to_python, leave_to_python

# Whether a call is faithful for these positional and named arguments.
Rule = Callable[[Sequence[Any], dict[str, Any]], bool]


class Kind(enum.Flag):
    INT = enum.auto()  # a constant or a symbol, as the next two are
    BOOL = enum.auto()
    FLOAT = enum.auto()
    STR = enum.auto()
    CONSTANT = enum.auto()  # any other that is immutable, such as None or a dtype
    TENSOR = enum.auto()
    SEQUENCE = enum.auto()
    DICT = enum.auto()
    SET = enum.auto()
    ITERATOR = enum.auto()
    CALLABLE = enum.auto()
    OBJECT = enum.auto()  # of a class that is written in Python, or of one of torch's
    OTHER = enum.auto()

    NUMBER = INT | BOOL | FLOAT
    SCALAR = NUMBER | STR | CONSTANT
    CONTAINER = SEQUENCE | DICT | SET
    ITERABLE = CONTAINER | ITERATOR | STR | TENSOR | OBJECT | CONSTANT
    KNOWN = SCALAR | ITERABLE | CALLABLE
    ANY = KNOWN | OTHER


_KINDS_OF_TYPES: dict[type, Kind] = {
    **{int: Kind.INT, bool: Kind.BOOL, float: Kind.FLOAT, str: Kind.STR},
    **dict.fromkeys((list, tuple, torch.Size, range, slice), Kind.SEQUENCE),
    **dict.fromkeys((set, frozenset, type({}.keys()), type({}.items())), Kind.SET),
    **dict.fromkeys((dict, types.MappingProxyType, type({}.values())), Kind.DICT),
}


def kind_of(variable: Any) -> Kind:
    cls = type_of(variable)
    if cls in (int, bool, float):
        return _KINDS_OF_TYPES[cls]
    variable = variable.realize()
    if isinstance(variable, OpaqueVariable | StringFormatVariable):
        return Kind.OTHER
    if cls in _KINDS_OF_TYPES:
        return _KINDS_OF_TYPES[cls]
    if issubclass(cls, torch.Tensor):
        return Kind.TENSOR
    if issubclass(cls, type):
        return Kind.CALLABLE
    if issubclass(cls, BaseException):
        return Kind.OTHER
    if is_plain(variable):
        return Kind.CONSTANT
    if not is_native(cls) or is_torchs(cls):
        return Kind.OBJECT
    for kind, name in ((Kind.ITERATOR, "__next__"), (Kind.CALLABLE, "__call__")):
        if any(name in vars(owner) for owner in cls.__mro__):
            return kind
    return Kind.DICT if hasattr(cls, "__iter__") else Kind.OBJECT


def takes(*kinds: Kind, rest: Kind | None = None, **named: Kind) -> Rule:
    """Arguments may be left out. A call that Python would refuse is Dynamo's to refuse."""

    def rule(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        wanted: list[Any] = [*kinds[: len(args)], *[rest] * (len(args) - len(kinds))]
        pairs: list[Any] = [
            *zip(args, wanted, strict=True),
            *((v, named.get(k)) for k, v in kwargs.items()),
        ]
        return all(k is not None and (k == Kind.ANY or kind_of(v) in k) for v, k in pairs)

    return rule


def anything(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return True


def either(*rules: Rule) -> Rule:
    return lambda args, kwargs: any(rule(args, kwargs) for rule in rules)


def both(*rules: Rule) -> Rule:
    return lambda args, kwargs: all(rule(args, kwargs) for rule in rules)


def each(holds: Callable[[Any], bool]) -> Rule:
    return lambda args, kwargs: all(map(holds, (*args, *kwargs.values())))


def members(variable: Any) -> list[Any] | None:
    """Those of a builtin container, or of the one that an instance of a subclass is built on."""
    variable = variable.realize()
    variable = vars(variable).get("_base_vt") or vars(variable).get("dv_dict") or variable
    if isinstance(variable, ConstDictVariable):
        return [*(key.vt for key in variable.items), *variable.items.values()]
    if isinstance(variable, SetVariable):
        return [key.vt for key in variable.items]
    return list(variable.items) if isinstance(variable, BaseListVariable) else None


def leaves(variable: VariableTracker, depth: int = 0) -> Iterator[Any]:
    if depth > 8 or (found := members(variable)) is None:  # A list may hold itself.
        yield variable.realize()
        return
    for member in found:
        yield from leaves(member, depth + 1)


def is_data(variable: Any, depth: int = 0) -> bool:
    """Constants, in any nest of builtin containers. Python itself can compute with them."""
    if is_plain(variable):
        return True
    is_nest = depth < 8 and is_native(type_of(variable)) and variable.realize().is_python_constant()
    found = members(variable) if is_nest else None
    return found is not None and all(is_data(member, depth + 1) for member in found)


def takes_indices(variable: Any) -> bool:
    """Whether it asks a subscript only for its `__index__`, and keeps nothing of it."""
    is_of_layers = type_of(variable) in (torch.nn.ModuleList, torch.nn.Sequential)
    return is_of_layers or kind_of(variable) in Kind.SEQUENCE | Kind.TENSOR | Kind.STR


def is_bound_of_slice(variable: Any) -> bool:
    return (
        type_of(variable) is type(None) or kind_of(variable) in Kind.INT | Kind.BOOL | Kind.TENSOR
    )


def is_hashable(variable: Any) -> bool:
    if type_of(variable) is tuple:
        return all(map(is_hashable, variable.items))
    return type_of(variable).__hash__ is not None


def is_comparable(variable: Any) -> bool:
    """Whether `==` is all that a container asks of its members: they ask `is` first."""

    def is_simple(leaf: Any) -> bool:
        if isinstance(leaf, SymNodeVariable):
            return type_of(leaf) is not float
        cls: Any = type_of(leaf)
        is_by_address = cls.__eq__ is object.__eq__ and kind_of(leaf) is not Kind.OTHER
        return is_plain(leaf) or is_by_address or issubclass(cls, enum.Enum)

    return all(map(is_simple, leaves(variable)))


def is_read_as_python_does(entries: Any) -> bool:
    """Python copies a subclass of `dict` without asking it, and Dynamo asks."""
    cls = type_of(entries)
    has_own = any(defines(cls, name) for name in ("__getitem__", "keys", "items"))
    return not (has_own and getattr(cls, "__iter__", None) is dict.__iter__)


def has_nan(operands: Sequence[Any]) -> bool:
    parts = (leaf for operand in operands for leaf in leaves(operand))
    return any(type_of(p) is float and p.is_python_constant() and not is_plain(p) for p in parts)


def refuse_call(what: str, operands: Sequence[Any]) -> None:
    parts = [leaf for operand in operands for leaf in leaves(operand)]
    for part in parts:
        if isinstance(part, OpaqueVariable):
            part.refuse()
    # Python finds NaN by its identity, which a graph break would lose too.
    (leave_frame_to_python if has_nan(operands) else leave_to_python)(what)
