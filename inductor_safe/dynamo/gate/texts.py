"""Formatted text. Dynamo makes it while it traces, or after the graph, but never in its turn."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from inductor_safe.compat.core import has_storage, is_alias_of, tree_leaves
from inductor_safe.compat.dynamo import (
    BuiltinVariable,
    ConstantVariable,
    ConstDictVariable,
    InstructionTranslatorBase,
    SetVariable,
    StringFormatVariable,
    SymNodeVariable,
    TensorVariable,
    VariableTracker,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import has_effects, is_programs, type_of
from inductor_safe.dynamo.patching import after, before
from inductor_safe.dynamo.remedies import EarlierCall, leave_to_python, notes

_UNCHANGING = (ConstantVariable, StringFormatVariable, SymNodeVariable)
_FIELD_THAT_READS = re.compile(r"{[^{}!:]*[.\[]")
_FIELD_WITH_FORMAT = re.compile(r"{[^{}!:]*:[^}]")


def _leaves(variable: Any, containers: tuple[type, ...]) -> list[Any]:
    """The parts of a value that are neither one of `containers`, nor a number or a string."""
    variable = variable.realize()
    if isinstance(variable, _UNCHANGING):
        return []
    if type_of(variable) in containers and isinstance(getattr(variable, "items", None), list):
        return [leaf for item in variable.items for leaf in _leaves(item, containers)]
    return [variable]


def _changeable_parts(variable: Any) -> list[Any]:
    return _leaves(variable, (tuple, torch.Size))


def _shown_parts(variable: Any) -> list[Any]:
    return _leaves(variable, (tuple, torch.Size, list))


def _has_own_text(variable: Any) -> bool:
    methods = (getattr(type_of(variable), name) for name in ("__format__", "__str__", "__repr__"))
    return any(hasattr(method, "__code__") and is_programs(method) for method in methods)


def _is_scalar(variable: Any) -> bool:
    return isinstance(variable, TensorVariable) and variable.ndim == 0


def _check_format(builtin: Any, translator: Any, args: Any, kwargs: Any) -> None:
    if builtin.fn is not str.format or not args or not args[0].is_python_constant():
        return
    parts = [part for value in (*args[1:], *kwargs.values()) for part in _shown_parts(value)]
    if not parts:
        return
    template = str(args[0].as_python_constant())
    if _FIELD_THAT_READS.search(template):
        leave_to_python("a template that reads an attribute or an item")
    elif _FIELD_WITH_FORMAT.search(template) and not all(map(_is_scalar, parts)):
        leave_to_python("a format that a value may refuse")
    elif any(map(_has_own_text, parts)):
        leave_to_python("the text of an object whose class makes its own")


@construct(
    "Formatting reads an attribute, may raise, or runs a method of the program.",
    Remedy.BREAK,
    before(BuiltinVariable, "call_function", _check_format),
)
def text_that_runs_code(wrap: Any) -> Any:
    class Counter:
        calls = 0

    def count(x: torch.Tensor) -> Any:
        Counter.calls += 1
        return x + 1, "{.calls}".format(Counter)  # noqa: UP032

    return wrap(count)(torch.ones(2))


def _state_of(variable: Any) -> list[Any]:
    state: list[Any] = []

    def note(part: Any) -> None:
        if part.is_realized():
            state.append(part)
            if isinstance(part, ConstDictVariable | SetVariable):
                state.extend(key.vt for key in part.items)

    VariableTracker.visit(note, variable)
    return state


@dataclass(frozen=True)
class _Showing:
    """One formatting of a value."""

    value: Any
    state: list[Any]
    last_node: Node | None
    call: EarlierCall

    def is_stale(self, output: Any) -> bool:
        if list(map(id, self.state)) != list(map(id, _state_of(self.value))):
            return True
        # Writes to Python objects are made after the text, wherever they stand in the program.
        has_writes = has_effects(output) or any(output.side_effects.store_attr_mutations.values())
        if has_writes and not all(map(_is_tensor, _changeable_parts(self.value))):
            return True
        # Any op may write, some without a sign of it, and an object may hide any tensor.
        later = self._later_operands(output.root_tracer.graph)
        return any(
            not _is_tensor(part) or _may_share(_example(part.as_proxy().node), operand)
            for part in _shown_parts(self.value)
            for operand in later
        )

    def _later_operands(self, graph: Any) -> list[torch.Tensor]:
        nodes = list(graph.nodes)
        start = nodes.index(self.last_node) + 1 if self.last_node in nodes else 0
        ops = (node for node in nodes[start:] if node.op != "output")
        operands = tree_leaves([_example(given) for op in ops for given in op.all_input_nodes])
        return [operand for operand in operands if isinstance(operand, torch.Tensor)]


def _is_tensor(variable: Any) -> bool:
    return type(variable) is TensorVariable


def _may_share(first: torch.Tensor, second: torch.Tensor) -> bool:
    return not (has_storage(first) and has_storage(second)) or is_alias_of(first, second)


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _showings(value: Any) -> list[_Showing]:
    return notes("formatted values", dict).setdefault(id(value), [])


def _note_text(_: Any, translator: Any, *__: Any) -> None:
    text = translator.stack[-1]
    seen: dict[int, Any] = notes("texts", dict)
    if type(text) is not StringFormatVariable or id(text) in seen:
        return
    seen[id(text)] = text
    last_node = next(iter(reversed(translator.output.root_tracer.graph.nodes)), None)
    for value in [*text.sym_args, *text.sym_kwargs.values()]:
        if _changeable_parts(value):
            call = EarlierCall.now("the text of a value that may change in the same graph")
            _showings(value).append(_Showing(value, _state_of(value), last_node, call))


def _refuse_stale_text(text: Any, codegen: Any) -> None:
    for value in [*text.sym_args, *text.sym_kwargs.values()]:
        for showing in _showings(value):
            if showing.is_stale(codegen.tx.output):
                return showing.call.leave_to_python()


@construct(
    "A tensor, a container or an object is both formatted and changed.",
    Remedy.BREAK,
    after(InstructionTranslatorBase, "call_function", _note_text),
    before(StringFormatVariable, "reconstruct", _refuse_stale_text),
)
def text_of_changed_values(wrap: Any) -> Any:
    return wrap(lambda x: (f"{x}", x.add_(1)))(torch.ones(2))
