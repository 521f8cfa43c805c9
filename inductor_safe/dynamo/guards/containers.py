"""Containers whose order, bounds or missing entries Dynamo loses sight of."""

from __future__ import annotations

import functools
import operator
from collections import OrderedDict, defaultdict
from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    AttrSource,
    BuiltinVariable,
    ConstDictVariable,
    ListVariable,
    OutputGraph,
    SetVariable,
    SideEffects,
    VariableBuilder,
    VariableTracker,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import (
    guard,
    guard_together,
    is_in_program,
    is_plain,
    moves_in,
    type_of,
    value_at,
)
from inductor_safe.dynamo.patching import after, before, our_translator
from inductor_safe.dynamo.remedies import current_translator, leave_to_python

_READ_ALL_KEYS = (operator.not_, operator.mod, str, repr, ascii, format)


def _guard_missing_key(variable: Any, translator: Any, key: Any) -> None:
    if variable.source and key not in variable:
        is_hashable = is_plain(key) and type_of(key) is not slice
        if is_hashable and isinstance(value_at(variable.source), dict):
            is_absent = key.as_python_constant() not in value_at(variable.source)
            if is_absent:
                guard(variable.source, "DICT_NOT_CONTAINS", key=key.as_python_constant())
        else:
            variable.install_dict_keys_match_guard()


def _guard_factory(variable: Any, builder: Any, value: Any) -> None:
    if type(value) is defaultdict:
        guard(AttrSource(builder.source, "default_factory"), "ID_MATCH")


@construct(
    "A missing key, as in `os.environ.get`, is there at a later call, or gets another default.",
    Remedy.GUARD,
    after(VariableBuilder, "_wrap", _guard_factory),
    before(ConstDictVariable, "getitem_const_raise_exception_if_absent", _guard_missing_key),
)
def missing_keys(wrap: Any) -> Any:
    def scale(x: Any, gains: Any) -> Any:
        try:
            return x * gains["all"]
        except KeyError:
            return x + 1

    return [wrap(scale)(torch.ones(2), gains) for gains in ({}, {"all": 5})]


def _guard_keys(_: Any, variable: Any) -> None:
    is_dict = variable.is_realized() and isinstance(variable, ConstDictVariable)
    if is_dict and isinstance(value_at(variable.source), dict):
        variable.install_dict_keys_match_guard()


def _guard_keys_of_operands(result: Any, builtin: Any, translator: Any, args: Any, *_: Any) -> None:
    if builtin.fn in _READ_ALL_KEYS:
        VariableTracker.visit(functools.partial(_guard_keys, result), list(args))


def _go_through(variable: Any, translator: Any, name: str, args: Any, *_: Any) -> None:
    """Dynamo would read the keys past its own guards, and past ours on the order of a set."""
    if name == "extend" and args and isinstance(args[0], ConstDictVariable | SetVariable):
        args[0].unpack_var_sequence(translator)


def _guard_shown_keys(variable: Any, *_: Any) -> None:
    is_shown_as_plain_dict = type(variable) is ConstDictVariable
    if is_shown_as_plain_dict and isinstance(variable.items, OrderedDict):
        leave_to_python("`__repr__` of an `OrderedDict`")
    _guard_keys(None, variable)


@construct(
    "A dict is tested for truth, or turned into text or a list, and later has other keys.",
    Remedy.GUARD,
    after(ConstDictVariable, "as_python_constant", _guard_keys),
    after(BuiltinVariable, "call_function", _guard_keys_of_operands),
    before(ListVariable, "call_method", _go_through),
    *(
        before(kind, name, _guard_shown_keys)
        for kind in (ConstDictVariable, *ConstDictVariable.__subclasses__())
        for name in {"repr_impl", "tp_repr_impl"} & set(vars(kind))
    ),
)
def added_keys(wrap: Any) -> Any:
    run = wrap(lambda x, layers: x + bool(layers[0]) + len(str(layers)))
    return [run(torch.ones(2), [gains]) for gains in ({}, {"all": 5})]


def _replay_in_order(effects: Any, variable: Any) -> None:
    if isinstance(variable, ConstDictVariable):
        variable.should_reconstruct_all |= isinstance(variable.items, OrderedDict)
        # Dynamo may write the whole dict back, in the order that it had when it was traced.
        if isinstance(value_at(variable.source), dict):
            variable.install_dict_keys_match_guard()
            our_translator.get().output.guard_on_key_order.add(variable.source)


@construct(
    "The function reorders an `OrderedDict`, or changes a dict whose order varies.",
    Remedy.TRACE,
    before(SideEffects, "mutation", _replay_in_order),
    report="pytorch#198189",
)
def reordered_entries(wrap: Any) -> Any:
    recent = OrderedDict(red=1, green=2)
    wrap(lambda recent, x: (recent.move_to_end("red"), x + 1))(recent, torch.ones(2))
    return list(recent)


def _guard_order(_: Any, variable: Any, *__: Any, **___: Any) -> None:
    is_given = is_in_program(current_translator()) and isinstance(value_at(variable.source), dict)
    if is_given and len(variable.items) > 1:
        our_translator.get().output.guard_on_key_order.add(variable.source)


def _guard_keywords(variable: Any, builder: Any, value: Any) -> None:
    if isinstance(value, functools.partial) and len(value.keywords) > 1:
        builder.tx.output.guard_on_key_order.add(AttrSource(builder.source, "keywords"))


@construct(
    "A dict is copied, unpacked or passed as keywords, and later has its keys in another order.",
    Remedy.GUARD,
    after(ConstDictVariable, "install_dict_keys_match_guard", _guard_order),
    after(VariableBuilder, "_wrap", _guard_keywords),
)
def order_of_keys(wrap: Any) -> Any:
    run = wrap(lambda x, gains: x * next(iter({**gains}.values())))
    return [run(torch.ones(2), gains) for gains in ({"a": 2, "b": 3}, {"b": 3, "a": 2})]


def _has_moves(moves: list[int], entries: Any) -> bool:
    return moves_in(entries) == moves


def _guard_moves(_: Any, output: Any, *__: Any, **___: Any) -> None:
    for source in output.guard_on_key_order:
        if isinstance(entries := value_at(source), OrderedDict) and len(entries) > 1:
            holds = functools.partial(_has_moves, moves_in(entries))
            guard_together([source], holds, f"{source.name} keeps its order")


@construct(
    "The order of an `OrderedDict` matters, and `move_to_end` changes it between calls.",
    Remedy.GUARD,
    after(OutputGraph, "compile_subgraph", _guard_moves),
)
def moved_entries(wrap: Any) -> Any:
    gains = OrderedDict(a=2, b=3)
    run = wrap(lambda x: x * next(iter(gains.values())))
    run(torch.ones(2))
    gains.move_to_end("a")
    return run(torch.ones(2))
