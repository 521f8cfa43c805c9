"""Searches through a container, which ask of each item whether it is, or equals, what is sought."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    BaseListVariable,
    ConstantVariable,
    DictItemsVariable,
    PolyfilledFunctionVariable,
    RangeVariable,
    StringFormatVariable,
    SymNodeVariable,
    UserFunctionVariable,
    polyfills,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import type_of
from inductor_safe.dynamo.patching import HASH, before, if_present
from inductor_safe.dynamo.remedies import attempt, leave_to_python

_CONTAINS = "sq_contains|sq_contains_impl"
_APPROXIMATED = "Dynamo only approximates a search among values that are not constants"


def _matches(item: Any, sought: Any) -> Any:
    # An int equals itself, and asking for the identity of one that changes would break the graph.
    return (not isinstance(item, int) and item is sought) or item == sought


def _contains(items: Iterable[Any], sought: Any) -> bool:
    for item in items:  # noqa: SIM110 (a generator would be traced less faithfully)
        if _matches(item, sought):
            return True
    return False


def _count(items: Iterable[Any], sought: Any) -> int:
    return len([None for item in items if _matches(item, sought)])


def _has_number(numbers: range, sought: int) -> bool:
    place = (sought - numbers.start) // numbers.step
    return 0 <= place < len(numbers) and numbers.start + place * numbers.step == sought


def _has_entry(entries: Any, sought: tuple[Any, Any]) -> Any:
    return sought[0] in entries and bool(_matches(entries[sought[0]], sought[1]))


def _holds_nan(variable: Any) -> bool:
    variable = variable.realize()
    if type_of(variable) in (tuple, list):
        return any(map(_holds_nan, getattr(variable, "items", ())))
    if isinstance(variable, SymNodeVariable):
        value = variable.sym_num.node.hint
    else:
        value = variable.value if isinstance(variable, ConstantVariable) else None
    return isinstance(value, float) and math.isnan(value)


def _refuse_nan(variable: Any, *_: Any) -> None:
    if _holds_nan(variable):
        leave_to_python("a search for NaN, which Python finds by its identity")


def _traced(search: Any, translator: Any, items: Any, sought: Any) -> Any:
    _refuse_nan(sought)
    if not attempt(_APPROXIMATED):
        return None
    return translator.inline_user_function_return(UserFunctionVariable(search), [items, sought], {})


def _are_constants(*variables: Any) -> bool:
    return all(variable.is_python_constant() for variable in variables)


def _in_sequence(items: Any, translator: Any, sought: Any) -> Any:
    if _are_constants(sought, *items.items):
        return _refuse_nan(sought)
    return _traced(_contains, translator, items, sought)


def _in_range(numbers: Any, translator: Any, sought: Any) -> Any:
    if _are_constants(numbers, sought):
        return ConstantVariable.create(sought.as_python_constant() in numbers.as_python_constant())
    if type_of(sought) is int:
        return _traced(_has_number, translator, numbers, sought)
    return leave_to_python("a search through a range for a value that changes")


def _in_entries(entries: Any, translator: Any, sought: Any) -> Any:
    if type_of(sought) is tuple and len(sought.items) == 2 and type_of(entries.dv_dict) is dict:
        return _traced(_has_entry, translator, entries.dv_dict, sought)
    return _traced(_contains, translator, entries, sought)


def _check_index(items: Any, translator: Any, args: Any, *_: Any) -> None:
    for sought in args[:1]:
        _refuse_nan(sought)


def _check_method(items: Any, translator: Any, name: str, args: Any, kwargs: Any) -> None:
    if name == "index":
        _check_index(items, translator, args)


def _check_comparison(items: Any, translator: Any, other: Any, *_: Any, **__: Any) -> None:
    """Sequences compare their items as a search does."""
    if isinstance(other, BaseListVariable):
        for item in list(items.items)[: len(other.items)]:
            _refuse_nan(item)


def _in_iterable(variable: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    if variable.fn is polyfills.impl_CONTAINS_OP_fallback:
        return _traced(_contains, translator, args[1], args[0])
    return None


def _count_of(variable: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    if variable.fn.__name__ != "countOf" or len(args) != 2:
        return None
    return _refuse_nan(args[1]) if _are_constants(*args) else _traced(_count, translator, *args)


@construct(
    "`in` or `count` meets a number that changes, a tensor, or an object with its own `__eq__`.",
    Remedy.TRACE,
    before(BaseListVariable, _CONTAINS, _in_sequence),
    before(BaseListVariable, "call_method", _check_method),
    *if_present(before(BaseListVariable, "_index_or_raise", _check_index)),
    before(BaseListVariable, "_seq_richcompare", _check_comparison),
    before(RangeVariable, _CONTAINS, _in_range),
    before(DictItemsVariable, _CONTAINS, _in_entries),
    before(UserFunctionVariable, "call_function", _in_iterable),
    before(PolyfilledFunctionVariable, "call_function", _count_of),
)
def membership(wrap: Any) -> Any:
    run = wrap(lambda x, n: (x + 1, 2 in [n, 7], 2 in [x], 1 in range(3)), dynamic=True)
    return run(torch.full((1,), 2), 2)


def _refuse_text(*_: Any) -> None:
    leave_to_python("a key that is formatted from a value that changes")


@construct(
    "A key of a dict or a set is NaN, or an f-string of a value that changes.",
    Remedy.BREAK,
    before(ConstantVariable, HASH, _refuse_nan),
    before(SymNodeVariable, HASH, _refuse_nan),
    before(StringFormatVariable, HASH, _refuse_text),
)
def keys_without_a_value(wrap: Any) -> Any:
    run = wrap(lambda x, n: (x + 1, {f"{n}": 1}.get("2")))
    return [run(torch.ones(1), n) for n in (4, 3, 2)]
