"""Generators and iterators, which Dynamo runs to their end whenever they leave a graph."""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    InstructionTranslator,
    InstructionTranslatorBase,
    ListIteratorVariable,
    LocalGeneratorObjectVariable,
    VariableTracker,
    convert_frame,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import function_of
from inductor_safe.dynamo.patching import after, always, before
from inductor_safe.dynamo.remedies import (
    EarlierCall,
    callers,
    is_converting,
    notes,
)


def _origins() -> dict[int, tuple[Any, EarlierCall]]:
    return notes("origins of iterators", dict)


def _note_origin(_: Any, translator: Any, function: Any, args: Any, kwargs: Any) -> None:
    made = translator.stack[-1]
    is_generator = type(made) is LocalGeneratorObjectVariable
    is_lazy = is_generator or (type(made) is ListIteratorVariable and function_of(function) is iter)
    if is_lazy and id(made) not in _origins():
        _origins()[id(made)] = made, EarlierCall.now("an iterator that outlives a graph")
        if is_generator:
            notes("open generators", dict)[made] = translator.inline_depth


def _refuse_escape(variable: Any, *_: Any) -> None:
    if id(variable) in _origins():
        _origins()[id(variable)][1].leave_to_python()


def _refuse_return(translator: Any, *_: Any) -> None:
    if translator.stack:
        _refuse_escape(translator.stack[-1])


def _may_get_tensors(has_tensor: Any, frame: Any) -> bool:
    """Dynamo would give up on the rest of a function whose tensors all come from a generator."""
    values = frame.f_locals.values() if is_converting() else ()
    return has_tensor(frame) or any(type(value) is types.GeneratorType for value in values)


@construct(
    "A generator, or an iterator over a list, is returned, stored or alive at a graph break.",
    Remedy.BREAK,
    after(InstructionTranslatorBase, "call_function", _note_origin),
    before(LocalGeneratorObjectVariable, "reconstruct", _refuse_escape),
    before(ListIteratorVariable, "reconstruct", _refuse_escape),
    before(InstructionTranslator, "_return", _refuse_return),
    always(convert_frame, "has_tensor_in_frame", _may_get_tensors),
    report="pytorch#146628, pytorch#198190",
)
def escaping_generators(wrap: Any) -> Any:
    def halvings(state: Any) -> Iterator[Any]:
        yield state.mul_(0.5)

    state = torch.ones(2)
    wrap(lambda state: (state + 1, halvings(state)))(state)
    return state


def _is_in_try(generator: Any) -> bool:
    inner = generator.inline_tracer
    if inner.generator_exhausted or not inner.instruction_pointer:
        return False
    entry = getattr(inner.current_instruction, "exn_tab_entry", None)
    # From Python 3.12 on, every generator has a handler that only rewords StopIteration.
    is_handled = entry is not None and entry.target.opname != "CALL_INTRINSIC_1"
    return is_handled or bool(inner.block_stack) or any(map(_is_generator, inner.stack))


def _is_generator(variable: Any) -> bool:
    return type(variable) is LocalGeneratorObjectVariable


def _reachable(roots: list[Any], effects: Any) -> set[int]:
    found: set[int] = set()
    seen: dict[int, Any] = {}

    def visit(variable: Any) -> None:
        found.add(id(variable))
        VariableTracker.visit(visit, effects.store_attr_mutations.get(variable), seen)
        if isinstance(variable, LocalGeneratorObjectVariable):
            inner = variable.inline_tracer
            VariableTracker.visit(visit, [inner.stack, inner.symbolic_locals], seen)

    given = [v for v in effects.id_to_variable.values() if v.source is not None]
    VariableTracker.visit(visit, [roots, given], seen)
    return found


def _close_unreachable(translator: Any, roots: list[Any]) -> None:
    """CPython closes a generator when the last reference to it goes."""
    depths: dict[Any, int] = notes("open generators", dict)
    # In a deeper call, one of Dynamo's own builtins may be holding it.
    due = [g for g, depth in depths.items() if translator.inline_depth <= depth and _is_in_try(g)]
    alive = _reachable(roots, translator.output.side_effects) if due else set()
    for generator in due:
        depths[generator] = translator.inline_depth
        if id(generator) not in alive:
            del depths[generator]
            generator.call_method(translator, "close", [], {})


def _close_after_step(goes_on: bool, translator: Any) -> None:
    if goes_on and notes("open generators", dict):
        frames = [(caller.stack, caller.symbolic_locals) for caller in callers(translator)]
        _close_unreachable(translator, frames)


def _close_at_return(translator: Any, *_: Any) -> None:
    _close_unreachable(translator, translator.stack[-1:])


@construct(
    "A generator is dropped inside its `try` or `with`, which Python then leaves at once.",
    Remedy.TRACE,
    after(InstructionTranslatorBase, "step", _close_after_step),
    before(InstructionTranslator, "_return", _close_at_return),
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
