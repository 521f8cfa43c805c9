"""The order of a set. Dynamo keeps that of insertion, and Python that of its hash table."""

from __future__ import annotations

from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    BuiltinVariable,
    InstructionTranslatorBase,
    PyCodegen,
    SetVariable,
    create_instruction,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import (
    guard_that,
    is_immutable,
    is_in_torch,
    is_plain,
    type_of,
    value_at,
)
from inductor_safe.dynamo.patching import after, around, before
from inductor_safe.dynamo.remedies import (
    current_translator,
    leave_frame_to_python,
    leave_to_python,
    notes,
)

_IGNORE_ORDER = (sorted, set, frozenset, len, min, max, any, all)
_SET_OPCODES = ("SET_UPDATE", "CONTAINS_OP", "COMPARE_OP", "BINARY_OP")
_ONLY_READ = ("__contains__", "__len__", "__iter__", "issubset", "issuperset", "isdisjoint")


def _built_in_turn() -> set[Any]:
    """The sets whose members were added one by one, so that a real one can be built alike."""
    return notes("sets built in turn", set)


def _note_consumer(call: Any, builtin: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    consumers: list[Any] = notes("consumers", list)
    consumers.append((builtin.fn, current_translator()))
    try:
        made = call(builtin, translator, args, kwargs)
    finally:
        consumers.pop()
    if (builtin.fn is set or builtin.fn is frozenset) and isinstance(made, SetVariable):
        # Members of any other argument are added one by one. These size the table first.
        if not args or not issubclass(type_of(args[0]), set | frozenset | dict):
            _built_in_turn().add(made)
    elif builtin.fn.__name__ in ("ior", "iand", "isub", "ixor"):
        _built_in_turn().discard(args[0].realize())
    return made


def _note_literal(_: bool, translator: Any) -> None:
    instruction = translator.current_instruction
    if instruction.opname == "BUILD_SET":
        _built_in_turn().add(translator.stack[-1])
    elif instruction.opname == "SET_UPDATE":
        _built_in_turn().discard(translator.stack[-instruction.arg])


def _put_in_pythons_order(variable: Any) -> bool:
    keys = list(variable.items)
    if variable not in _built_in_turn() or not all(is_plain(key.vt) for key in keys):
        return False
    by_value = {key.vt.as_python_constant(): key for key in keys}
    real = set(iter(by_value))
    ordered = {by_value[value]: variable.items[by_value[value]] for value in real}
    notes("orders of insertion", dict)[variable] = keys
    variable.items = ordered
    _built_in_turn().discard(variable)
    notes("sets in order", dict)[variable] = list(ordered)
    return True


def _refuse_order(variable: Any, *_: Any) -> None:
    translator = current_translator()
    if type_of(variable) not in (set, frozenset) or len(variable.items) < 2:
        return
    consumer, caller = (notes("consumers", list) or [(None, None)])[-1]
    if caller is translator and consumer in _IGNORE_ORDER:
        return
    if translator.current_instruction.opname in _SET_OPCODES or notes("set methods", list):
        return
    is_polyfill = "polyfills" in translator.f_code.co_filename
    if is_in_torch(translator) and not is_polyfill:
        return
    if type(given := value_at(variable.source)) is set:
        if all(map(is_immutable, order := list(given))):  # Dynamo compares them as sets.
            text = f"{variable.source.name} keeps its order"
            guard_that(variable.source, lambda found: list(found) == order, text)
        return
    is_in_order = notes("sets in order", dict).get(variable) == list(variable.items)
    if not (is_in_order or _put_in_pythons_order(variable)):
        leave_to_python("the order of a set")


def _rebuild_in_turn(codegen: Any, variable: Any) -> bool | None:
    """Dynamo would add the members in an order of its own, which settles collisions otherwise."""
    if type(variable) is not SetVariable:
        return None
    is_known = variable in _built_in_turn() or variable in notes("sets in order", dict)
    if len(variable.items) > 1 and not is_known:
        leave_frame_to_python("a set whose order is not known, and that outlives a graph")
    first = [
        key for key in notes("orders of insertion", dict).get(variable, ()) if key in variable.items
    ]
    members = list(dict.fromkeys([*first, *variable.items]))
    codegen.foreach([key.vt for key in members])
    codegen.append_output(create_instruction("BUILD_SET", arg=len(members)))
    return True


def _inside_method(call: Any, variable: Any, translator: Any, name: str, *args: Any) -> Any:
    if name == "pop":
        _built_in_turn().discard(variable)
        _refuse_order(variable)
    if name not in _ONLY_READ:
        notes("sets in order", dict).pop(variable, None)
    if name not in (*_ONLY_READ, "add"):
        _built_in_turn().discard(variable)
    methods: list[str] = notes("set methods", list)
    methods.append(name)
    try:
        return call(variable, translator, name, *args)
    finally:
        methods.pop()


@construct(
    "The function goes through a set.",
    Remedy.TRACE,
    before(SetVariable, "tp_iter_impl", _refuse_order),
    before(SetVariable, "unpack_var_sequence", _refuse_order),
    before(PyCodegen, "call_reconstruct", _rebuild_in_turn),
    around(SetVariable, "call_method", _inside_method),
    around(BuiltinVariable, "call_function", _note_consumer),
    after(InstructionTranslatorBase, "step", _note_literal),
)
def order_of_sets(wrap: Any) -> Any:
    return wrap(lambda x, a, b: x[list({a, b})])(torch.arange(4), 3, 1)
