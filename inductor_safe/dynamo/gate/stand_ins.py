"""Functions for which Dynamo has a stand-in that behaves otherwise."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    CallFunctionNoArgsSource,
    InstructionTranslatorBase,
    OutputGraph,
    shape_as_tensor,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import (
    function_of,
    guard,
    is_in_program,
    is_programs,
    next_opname,
    source_for,
    type_of,
)
from inductor_safe.dynamo.patching import after, before, our_translator
from inductor_safe.dynamo.remedies import callers, leave_frame_to_python, leave_to_python

_UNFAITHFUL = (
    itertools.groupby,  # reads all of its input at once
    shape_as_tensor,  # gives a `torch.Size`
    sys.getrecursionlimit,  # is read once
)
_ASK_FOR_THE_ERROR = (sys.exc_info, getattr(sys, "exception", sys.exc_info))
_autocast_dtype = functools.partial(torch.get_autocast_dtype, "cpu")
_SEE_THE_LOCALS = ("locals", "eval", "exec")


def _is_polyfill(variable: Any) -> bool:
    has_code = variable.is_realized() and hasattr(type(variable), "get_filename")
    return has_code and not variable.source and "polyfills" in variable.get_filename()


def _refuse_call(translator: Any, function: Any, args: Any, kwargs: Any) -> None:
    if not is_in_program(translator):
        return
    called = function_of(function)
    if any(called is known for known in _UNFAITHFUL):
        leave_to_python(f"`{called.__name__}`")
    if any(called is known for known in _ASK_FOR_THE_ERROR) and not len(translator.exn_vt_stack):
        leave_to_python("a question about the error that a caller is handling")
    if (called is type or called is isinstance) and args and _is_polyfill(args[0]):
        leave_frame_to_python("the type of an object from `itertools`, `operator` or `enumerate`")
    if called is weakref.ref and args and not args[0].source:
        leave_frame_to_python("a weak reference to an object that the function makes")


def _refuse_folding(_: Any, translator: Any, function: Any, args: Any, kwargs: Any) -> None:
    """Where all is constant, Dynamo computes with copies, and the result shares nothing."""
    called, made = function_of(function), translator.stack[-1]
    if called is max or called is min or called is sum:
        chosen = made.items if called is sum and type_of(made) in (list, tuple) else [made]
        if any(type_of(item) in (list, dict, set) and item.is_python_constant() for item in chosen):
            leave_to_python(f"`{called.__name__}` of lists")


@construct(
    "The function calls `itertools.groupby`, `sys.exc_info` or another that Dynamo simplifies.",
    Remedy.BREAK,
    before(InstructionTranslatorBase, "call_function", _refuse_call),
    after(InstructionTranslatorBase, "call_function", _refuse_folding),
)
def simplified_functions(wrap: Any) -> Any:
    def count(x: Any) -> Any:
        groups = list(itertools.groupby("aab"))
        return x + len(list(groups[0][1]))

    return wrap(count)(torch.ones(2))


def _guard_autocast_dtype(translator: Any, function: Any, *_: Any) -> None:
    if (called := function_of(function)) is torch.get_autocast_dtype or called is torch.autocast:
        guard(CallFunctionNoArgsSource(source_for(_autocast_dtype)), "ID_MATCH")


@construct(
    "The default dtype of autocast changes. Dynamo guards it only while autocast is on.",
    Remedy.GUARD,
    before(InstructionTranslatorBase, "call_function", _guard_autocast_dtype),
)
def dtype_of_autocast(wrap: Any) -> Any:
    run = wrap(lambda x: x.to(torch.get_autocast_dtype("cpu")))
    run(torch.ones(2))
    with torch.autocast("cpu", torch.float16, enabled=False):
        return run(torch.ones(2))


def _refuse_pattern(translator: Any) -> None:
    if next_opname(translator) != "MATCH_CLASS":
        return
    step = translator.instructions[translator.instruction_pointer]
    cls = function_of(translator.stack[-2])
    if isinstance(cls, type) and is_programs(cls):
        # Outside a `try`, the AttributeError of a missing attribute breaks the graph anyway.
        is_in_try = any(
            caller.block_stack or getattr(caller.current_instruction, "exn_tab_entry", None)
            for caller in callers(translator)
        )
        has_parts = step.arg or translator.stack[-1].as_python_constant()
        if (step.arg and not hasattr(cls, "__match_args__")) or (has_parts and is_in_try):
            leave_to_python("a class pattern that may not fit")


@construct(
    "A class pattern in `match` names an attribute that is missing, or has no `__match_args__`.",
    Remedy.BREAK,
    before(InstructionTranslatorBase, "step", _refuse_pattern),
)
def class_patterns(wrap: Any) -> Any:
    class Plain:
        pass

    def choose(x: Any, value: Any) -> Any:
        match value:
            case Plain(_):  # type: ignore[misc]
                return x + 1

    return wrap(choose)(torch.ones(2), Plain())


def _refuse_pieces(*_: Any, **__: Any) -> None:
    root = our_translator.get()
    if not root.current_instruction.opname.startswith("RETURN"):
        loads = (step.argval for step in root.instructions if step.opname == "LOAD_GLOBAL")
        if any(name in _SEE_THE_LOCALS and name not in root.f_globals for name in loads):
            leave_frame_to_python("a function that looks at its own variables")


@construct(
    "The function calls `locals` or `eval`. A graph break drops the variables that look unused.",
    Remedy.BREAK,
    before(OutputGraph, "compile_subgraph", _refuse_pieces),
)
def local_variables(wrap: Any) -> Any:
    def names(x: Any) -> Any:
        gain = 2
        torch.compiler.disable(len)(x)
        return x + ("gain" in locals())

    return wrap(names)(torch.ones(2))
