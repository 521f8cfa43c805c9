"""Text with tensors or changing numbers in it. Dynamo makes it after the graph, not in its turn."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    InstructionTranslatorBase,
    StringFormatVariable,
    SymNodeVariable,
    TensorVariable,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import is_plain, type_of
from inductor_safe.dynamo.patching import after, before
from inductor_safe.dynamo.remedies import EarlierCall, notes
from inductor_safe.dynamo.torch_semantics.replay import memory_of, written_memory

_FIELD_THAT_READS = re.compile(r"{[^{}!:]*[.\[]")
_FIELD_WITH_FORMAT = re.compile(r"{[^{}!:]*:[^}]")


def _parts(variable: Any) -> list[Any]:
    variable = variable.realize()
    if type_of(variable) in (tuple, torch.Size):
        return [part for item in variable.items for part in _parts(item)]
    return [variable]


def reads_no_attribute(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    is_known = bool(args) and type_of(args[0]) is str and is_plain(args[0])
    return is_known and not _FIELD_THAT_READS.search(args[0].as_python_constant())


def can_be_formatted(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the text runs no code of the program's, and cannot raise."""
    has_format = _FIELD_WITH_FORMAT.search(args[0].as_python_constant())

    def fits(part: Any) -> bool:
        if type(part) is TensorVariable:
            return not has_format or part.ndim == 0
        is_number = isinstance(part, SymNodeVariable) or type_of(part) is float
        return is_number or isinstance(part, StringFormatVariable) or is_plain(part)

    return all(fits(part) for arg in (*args[1:], *kwargs.values()) for part in _parts(arg))


def _tensors_in(text: Any) -> list[Any]:
    parts = (
        part for value in (*text.sym_args, *text.sym_kwargs.values()) for part in _parts(value)
    )
    return [part.as_proxy().node for part in parts if type(part) is TensorVariable]


def _note_text(_: Any, translator: Any, *__: Any) -> None:
    if type(text := translator.stack[-1]) is StringFormatVariable:
        for node in _tensors_in(text):
            call = EarlierCall.now("the text of a tensor that is written to in the same graph")
            notes("formatted tensors", dict).setdefault(node, call)


def _refuse_stale_text(text: Any, codegen: Any) -> None:
    for node in _tensors_in(text):
        call = notes("formatted tensors", dict).get(node)
        if call and memory_of(node) in written_memory(node.graph):
            call.leave_to_python()


@construct(
    "A tensor is both formatted and changed.",
    Remedy.BREAK,
    after(InstructionTranslatorBase, "call_function", _note_text),
    before(StringFormatVariable, "reconstruct", _refuse_stale_text),
)
def text_of_changed_values(wrap: Any) -> Any:
    return wrap(lambda x: (f"{x}", x.add_(1)))(torch.ones(2))
