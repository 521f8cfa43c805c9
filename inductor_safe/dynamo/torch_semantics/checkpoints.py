"""`checkpoint`, which in eager runs its function's Python a second time in the backward pass."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from inductor_safe.compat.dynamo import (
    CheckpointHigherOrderVariable,
    InstructionTranslatorBase,
    LocalSource,
    PyCodegen,
    code_context,
    pass_top_through,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import guard, is_immutable, source_for, value_at
from inductor_safe.dynamo.patching import after, around, our_translator
from inductor_safe.dynamo.remedies import leave_to_python, limit_here, may_break_graph, notes
from inductor_safe.fallback.limits import Limit

_READS = ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF", "BINARY_SUBSCR", "BINARY_OP")
_HAS_CHANGED = (
    "Python state has changed since a checkpoint's forward pass, and this one backward pass "
    "repeats the old"
)


def _changes() -> list[bool]:
    """Not empty once the state under a checkpoint of this function has been seen to change."""
    context = code_context.get_context(our_translator.get().f_code)
    return context.setdefault("inductor_safe_checkpoints", [])


def _trace_body(call: Any, variable: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return call(variable, translator, args, kwargs)
    given = kwargs.get("use_reentrant")
    if given is None or given.as_python_constant() is not False:
        # It adds to `.grad` at once, and only if an argument has a gradient.
        leave_to_python("a checkpoint with `use_reentrant=True`")
    elif _changes():
        leave_to_python("a checkpoint whose Python state changes before the backward pass")
    if may_break_graph():
        guard(source_for(_changes()), "SEQUENCE_LENGTH")
    open_ones: list[Limit] = notes("open checkpoints", list)
    open_ones.append(limit_here(_HAS_CHANGED, "Later calls leave the checkpoint to Python"))
    try:
        return call(variable, translator, args, kwargs)
    finally:
        open_ones.pop()


def _note_read(_: bool, translator: Any) -> None:
    open_ones = notes("open checkpoints", list)
    if open_ones and translator.current_instruction.opname in _READS and translator.stack:
        source = translator.stack[-1].source
        if is_immutable(value := value_at(source)) and not isinstance(value, type):
            notes("state under checkpoints", dict).setdefault(source, open_ones[-1])


def _root(source: Any) -> Any:
    return _root(source.base) if hasattr(source, "base") else source


def _watch_state(_: None, codegen: Any, name: str) -> None:
    if not (state := notes("state under checkpoints", dict)):
        return
    roots = list({root for root in map(_root, state) if isinstance(root, LocalSource)})
    names, changes, limit = (
        [root.local_name for root in roots],
        _changes(),
        next(iter(state.values())),
    )
    # The sources' names hold the program's own names and keys as literals.
    text = f"lambda L: ({', '.join(source.name for source in state)},)"
    read = eval(text, {"G": our_translator.get().f_globals})

    def watch(outputs: Any, *values: Any) -> Any:
        found = dict(zip(names, values, strict=True))
        then = read(found)

        def compare(_: Any) -> None:
            try:
                is_same = read(found) == then
            except (AttributeError, LookupError):
                is_same = False
            if not is_same and not changes:
                changes.append(True)
                limit.warn()

        for node in {getattr(output, "grad_fn", None) for output in outputs or ()} - {None}:
            node.register_prehook(compare)  # type: ignore[union-attr]
        return outputs

    installed = our_translator.get().output.install_global("__watch", torch.compiler.disable(watch))
    pass_top_through(codegen, installed, roots)


@construct(
    "A checkpoint is reentrant, or Python state that it reads changes before the backward pass.",
    Remedy.BREAK,
    around(CheckpointHigherOrderVariable, "call_function", _trace_body),
    after(InstructionTranslatorBase, "step", _note_read),
    after(PyCodegen, "make_call_generated_code", _watch_state),
)
def checkpoints(wrap: Any) -> Any:
    weight = torch.ones(2, requires_grad=True)
    run = wrap(lambda x: checkpoint(lambda t: t * weight, x, use_reentrant=True))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        return run(torch.ones(2)).requires_grad
