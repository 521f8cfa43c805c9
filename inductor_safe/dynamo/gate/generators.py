"""Generators and iterators, which Dynamo runs to their end whenever they leave a graph."""

from __future__ import annotations

import inspect
import types
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    InstructionTranslator,
    InstructionTranslatorBase,
    ListIteratorVariable,
    LocalGeneratorObjectVariable,
    ObservedException,
    OutputGraph,
    VariableTracker,
    convert_frame,
    has_ended,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import function_of, next_opname, type_of
from inductor_safe.dynamo.patching import (
    after,
    always,
    around,
    before,
    if_present,
    is_converting,
    our_translator,
)
from inductor_safe.dynamo.remedies import (
    EarlierCall,
    callers,
    leave_frame_to_python,
    leave_to_python,
    notes,
)

_DELEGATING_OR_HANDLING = ("GET_YIELD_FROM_ITER", "SETUP_FINALLY", "SETUP_WITH")


def _origins() -> dict[int, tuple[Any, EarlierCall]]:
    return notes("origins of iterators", dict)


def _running_generator(translator: Any) -> Any:
    return next((c for c in callers(translator) if c.f_code.co_flags & inspect.CO_GENERATOR), None)


def _note_origin(_: Any, translator: Any, function: Any, args: Any, kwargs: Any) -> None:
    made = translator.stack[-1]
    is_generator = type(made) is LocalGeneratorObjectVariable
    is_over_list = type(made) is ListIteratorVariable and function_of(function) in (iter, reversed)
    if (is_generator or is_over_list) and id(made) not in _origins():
        _origins()[id(made)] = made, EarlierCall.now("an iterator that outlives a graph")
        if is_generator:
            notes("open generators", dict)[made] = translator.inline_depth
            maker = _running_generator(translator)
            notes("made since a yield", dict).setdefault(maker, set()).add(id(made))
    elif args and any(function_of(function) is lazy for lazy in (map, zip, filter)):
        lists = [arg.items for arg in args if type_of(arg) is list]

        def note(part: Any) -> None:
            if type(part) is ListIteratorVariable and any(part.items is own for own in lists):
                call = EarlierCall.now("an iterator that outlives a graph")
                _origins().setdefault(id(part), (part, call))

        VariableTracker.visit(note, made)


def _refuse_escape(variable: Any, *_: Any) -> None:
    if id(variable) in _origins():
        _origins()[id(variable)][1].leave_to_python()


def _may_clean_up(generator: Any) -> bool:
    instructions = generator.inline_tracer.instructions
    return not has_ended(generator) and any(
        _has_handler(instruction) or instruction.opname.startswith(_DELEGATING_OR_HANDLING)
        for instruction in instructions
    )


def _refuse_held(generator: Any, *_: Any) -> None:
    """The frames that resume a function hold their arguments, which puts off such a `finally`."""
    is_break = our_translator.get().output.compile_subgraph_reason.graph_break
    if is_break and id(generator) in _origins() and _may_clean_up(generator):
        leave_frame_to_python("a generator with a `try` that is alive at a graph break")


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
    before(LocalGeneratorObjectVariable, "reconstruct", _refuse_held),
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


def _note_snapshot(_: Any, translator: Any, function: Any, args: Any, kwargs: Any) -> None:
    made = translator.stack[-1]
    if function_of(function) is reversed and type(made) is ListIteratorVariable:
        container = getattr(args[0], "dv_dict", args[0])  # the dict behind a view
        if type_of(container) in (list, deque, dict, OrderedDict):
            _watch(made.items, container)


def _note_loop(translator: Any) -> None:
    queue = translator.stack[-1] if next_opname(translator) == "GET_ITER" else None
    if queue is not None and type_of(queue) is deque and hasattr(queue, "maxlen"):
        _watch(queue.items, queue)


def _members(container: Any) -> list[Any]:
    items = container.items
    return list(items.values() if isinstance(items, dict) else items) if not callable(items) else []


def _watch(read: list[Any], container: Any) -> None:
    """`read` is the list that Dynamo's iterator goes through."""
    notes("watched", dict)[id(read)] = read, container, _members(container)


def _refuse_stale(iterator: Any, *_: Any) -> None:
    if watched := notes("watched", dict).get(id(iterator.items)):
        _, container, items = watched
        if list(map(id, items)) != list(map(id, _members(container))):
            leave_frame_to_python("a change to a container that is being gone through")


def _refuse_draining(iterator: Any, *_: Any) -> None:
    _refuse_stale(iterator)
    if iterator.source:
        leave_to_python("the end of an iterator that the function was given")


@construct(
    "A list changes while it is read in reverse, or an iterator that was passed in is used up.",
    Remedy.BREAK,
    after(InstructionTranslatorBase, "call_function", _note_snapshot),
    before(InstructionTranslatorBase, "step", _note_loop),
    *if_present(before(ListIteratorVariable, "tp_iternext_impl", _refuse_stale)),
    before(ListIteratorVariable, "unpack_var_sequence", _refuse_draining),
)
def iterators_over_copies(wrap: Any) -> Any:
    rest = iter((1, 2))
    return wrap(lambda x, rest: x * len([*rest]))(torch.ones(2), rest), list(rest)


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
    *if_present(around(LocalGeneratorObjectVariable, "tp_iternext_impl", _refuse_stray_stop)),
)
def stray_stops(wrap: Any) -> Any:
    return wrap(lambda x, rows: x + sum(next(iter(row)) for row in rows))(torch.ones(2), [[1], []])


def _has_handler(instruction: Any) -> bool:
    entry = getattr(instruction, "exn_tab_entry", None)
    # From Python 3.12 on, every generator has a handler that only rewords StopIteration.
    return entry is not None and entry.target.opname != "CALL_INTRINSIC_1"


def _is_in_try(generator: Any) -> bool:
    inner = generator.inline_tracer
    if has_ended(generator) or not inner.instruction_pointer:
        return False
    is_handled = _has_handler(inner.current_instruction)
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
    # Dynamo links a generator's frame to its maker, so those that resumed it cannot be searched.
    if due and (running := _running_generator(translator)):
        due = [g for g in due if id(g) in notes("made since a yield", dict).get(running, ())]
    alive = _reachable(roots, translator.output.side_effects) if due else set()
    for generator in due:
        depths[generator] = translator.inline_depth
        if id(generator) not in alive:
            del depths[generator]
            generator.call_method(translator, "close", [], {})


def _close_after_step(goes_on: bool, translator: Any) -> None:
    if not notes("open generators", dict):
        return
    if translator.current_instruction.opname.startswith("YIELD"):
        notes("made since a yield", dict).pop(translator, None)
    elif goes_on:
        frames = [(caller.stack, caller.symbolic_locals) for caller in callers(translator)]
        _close_unreachable(translator, frames)


def _close_at_return(translator: Any, *_: Any) -> None:
    _close_unreachable(translator, translator.stack[-1:])


def _refuse_lost(compile_subgraph: Any, *args: Any, **kwargs: Any) -> Any:
    """At a graph break, Dynamo forgets what is held only by a variable that is not read again."""
    is_any_open = any(map(_is_in_try, notes("open generators", dict)))
    compiled = compile_subgraph(*args, **kwargs)  # starts again if one of them is handed on
    if is_any_open:
        leave_frame_to_python("a generator that is inside its `try` at a graph break")
    return compiled


@construct(
    "A generator is dropped inside its `try` or `with`, which Python then leaves at once.",
    Remedy.TRACE,
    after(InstructionTranslatorBase, "step", _close_after_step),
    before(InstructionTranslator, "_return", _close_at_return),
    around(OutputGraph, "compile_subgraph", _refuse_lost),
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
