"""Generators and iterators, which Dynamo runs to their end whenever they leave a graph."""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    InstructionTranslatorBase,
    ListIteratorVariable,
    LocalGeneratorObjectVariable,
    ObservedException,
    OutputGraph,
    PyCodegen,
    SideEffects,
    VariableTracker,
    convert_frame,
    has_ended,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.gate.kinds import Kind, kind_of
from inductor_safe.dynamo.gate.values import is_native, is_of_torch
from inductor_safe.dynamo.guarding import function_of, is_in_program, next_opname, type_of
from inductor_safe.dynamo.patching import (
    after,
    always,
    around,
    before,
    is_converting,
)
from inductor_safe.dynamo.remedies import (
    EarlierCall,
    leave_frame_to_python,
    notes,
)


def _origins() -> dict[int, tuple[Any, EarlierCall]]:
    return notes("origins of iterators", dict)


def _note_origin(_: Any, translator: Any, function: Any, args: Any, kwargs: Any) -> None:
    made, called = translator.stack[-1], function_of(function)
    if not made.is_realized() or made.source or id(made) in _origins():
        return
    if any(called is lazy for lazy in (map, zip, filter)):  # These are built anew from their parts.
        parts: list[Any] = []
        VariableTracker.visit(parts.append, made)
        lists = [arg.items for arg in args if type_of(arg) is list]
        found = [
            p
            for p in parts
            if any(vars(p).get("items") is own for own in lists) and hasattr(p, "index")
        ]
    else:
        is_builtin = isinstance(called, type) and is_native(called) and called not in (type, super)
        is_stand_in = (
            is_builtin and not is_of_torch(called) and not issubclass(type_of(made), called)
        )
        found = [made] if is_stand_in or kind_of(made) is Kind.ITERATOR else []
    for part in found:
        _origins().setdefault(
            id(part), (part, EarlierCall.now("an iterator that outlives a graph"))
        )


def _refuse_escape(_: Any, variable: Any) -> None:
    if id(variable) in _origins():
        _origins()[id(variable)][1].leave_to_python()
    elif type(variable).__name__ == "DunderDictVariable" and not variable.source:
        leave_frame_to_python("a new object's `__dict__` that outlives a graph")  # as a copy


def _refuse_return(output: Any, translator: Any, *_: Any, **__: Any) -> None:
    if translator.stack and translator.current_instruction.opname.startswith("RETURN"):
        _refuse_escape(None, translator.stack[-1])


def _refuse_kept(_: Any, output: Any, *__: Any, **___: Any) -> None:
    """A stand-in that is an object of a class is built with the trace's other new objects."""
    for variable in list(output.side_effects.id_to_variable.values()):
        if id(variable) in _origins():
            _refuse_escape(None, variable)


def _may_get_tensors(has_tensor: Any, frame: Any) -> bool:
    """Dynamo would give up on the rest of a function whose tensors all come from a generator."""
    values = frame.f_locals.values() if is_converting() else ()
    return has_tensor(frame) or any(type(value) is types.GeneratorType for value in values)


@construct(
    "An iterator, or a stand-in for a native object, outlives a graph.",
    Remedy.BREAK,
    after(InstructionTranslatorBase, "call_function", _note_origin),
    before(PyCodegen, "call_reconstruct", _refuse_escape),
    before(OutputGraph, "compile_subgraph", _refuse_return),
    after(OutputGraph, "compile_subgraph", _refuse_kept),
    always(convert_frame, "has_tensor_in_frame", _may_get_tensors),
    report="pytorch#146628, pytorch#198190",
)
def escaping_generators(wrap: Any) -> Any:
    def halvings(state: Any) -> Iterator[Any]:
        yield state.mul_(0.5)

    state = torch.ones(2)
    wrap(lambda state: (state + 1, halvings(state)))(state)
    return state


def _note_snapshot(_: Any, translator: Any, function: Any, args: Any, kwargs: Any) -> None:
    made = translator.stack[-1]
    if function_of(function) is reversed and type(made) is ListIteratorVariable:
        container = getattr(args[0], "dv_dict", args[0]).realize()  # the dict behind a view
        notes("read in reverse", list).append((container, made))


def _refuse_change(effects: Any, changed: Any) -> None:
    for container, iterator in notes("read in reverse", list):
        if container is changed and not iterator.is_exhausted:
            leave_frame_to_python("a change to a container that is being gone through")


@construct(
    "A list changes while it is read in reverse.",
    Remedy.BREAK,
    after(InstructionTranslatorBase, "call_function", _note_snapshot),
    before(SideEffects, "mutation", _refuse_change),
)
def iterators_over_copies(wrap: Any) -> Any:
    def total(x: Any, gains: Any) -> Any:
        for gain in reversed(gains):
            gains[0], x = 5, x * gain
        return x

    return wrap(total)(torch.ones(2), [2, 3])


def _refuse_stray_stop(advance: Any, generator: Any, *args: Any) -> Any:
    try:
        return advance(generator, *args)
    except ObservedException as error:
        last = generator.inline_tracer.current_instruction.opname
        is_stray = "StopIteration" in type(error).__name__ and last.startswith(("CALL", "RAISE"))
        if is_stray and "polyfills" not in generator.get_filename():
            leave_frame_to_python("a `StopIteration` inside a generator")
        raise


@construct(
    "A `StopIteration` rises inside a generator. Python turns it into a `RuntimeError`.",
    Remedy.BREAK,
    around(LocalGeneratorObjectVariable, "tp_iternext_impl", _refuse_stray_stop),
)
def stray_stops(wrap: Any) -> Any:
    return wrap(lambda x, rows: x + sum(next(iter(row)) for row in rows))(torch.ones(2), [[1], []])


def _cleans_up(instruction: Any) -> bool:
    entry = getattr(instruction, "exn_tab_entry", None)
    is_handled = entry is not None and entry.target.opname == "PUSH_EXC_INFO"
    return is_handled or instruction.opname in (
        "SETUP_FINALLY",
        "SETUP_WITH",
        "GET_YIELD_FROM_ITER",
    )


def _note_cleanup(_: Any, translator: Any, function: Any, *__: Any) -> None:
    made = translator.stack[-1]
    is_generator = type(made) is LocalGeneratorObjectVariable and is_in_program(made.inline_tracer)
    if is_generator and any(map(_cleans_up, made.inline_tracer.instructions)):
        following = translator.instructions[translator.instruction_pointer :][:2]
        is_of_loop = [step.opname for step in following] == ["GET_ITER", "FOR_ITER"]
        is_new = hasattr(function, "get_code") and function.get_code() is made.get_code()
        notes("generators that clean up", dict).setdefault(made, is_of_loop and is_new)


def _close_with_loop(translator: Any) -> None:
    """Only the loop refers to such a generator, so Python closes it when the loop is left."""
    is_of_loop = notes("generators that clean up", dict)
    is_popped = is_of_loop and next_opname(translator) in ("POP_TOP", "POP_ITER")
    if is_popped and is_of_loop.get(generator := translator.stack[-1]):
        generator.call_method(translator, "close", [], {})


def _refuse_open(*_: Any, **__: Any) -> None:
    if not all(map(has_ended, notes("generators that clean up", dict))):
        leave_frame_to_python("a generator with a `try` that does not run to its end")


@construct(
    "A generator has a `try` or a `with`, which Python leaves when its last reference goes.",
    Remedy.BREAK,
    after(InstructionTranslatorBase, "call_function", _note_cleanup),
    before(InstructionTranslatorBase, "step", _close_with_loop),
    before(OutputGraph, "compile_subgraph", _refuse_open),
    report="pytorch#188834",
)
def abandoned_generators(wrap: Any) -> Any:
    log = []

    def stream(x: Any) -> Iterator[Any]:
        try:
            yield x * 2
        finally:
            log.append("closed")

    return wrap(lambda x: next(stream(x)))(torch.ones(2)), log
