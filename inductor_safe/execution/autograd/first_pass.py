"""A call under a checkpoint whose recomputation has taken another graph, or other numbers.

Eager then runs the first pass's nodes on the tensors that the second pass saved. That is the
plain gradient unless Python state has changed in between.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointError

from inductor_safe.execution.autograd.repetition import Repetition
from inductor_safe.execution.autograd.saving import Saved


class _Layout(NamedTuple):
    size: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


def _described(value: Any) -> Any:
    """A float that changes comes as a tensor with no dimensions."""
    if not isinstance(value, Tensor):
        return value
    if value.ndim or value.dtype != torch.float64 or value.requires_grad:
        return _Layout(value.size(), value.stride(), value.dtype)
    return _Number(value.item().hex())  # type: ignore[union-attr]


class _Number(NamedTuple):
    digits: str


def _names(specialization: Any) -> list[str]:
    return [node.name for node in specialization.builder.graph.graph.find_nodes(op="placeholder")]


class FirstPass:
    """It keeps no activation alive."""

    def __init__(self, specialization: Any, inputs: Sequence[Any]) -> None:
        self._specialization = specialization
        self._inputs = list(map(_described, inputs[: specialization.forward.argument_count]))

    def differs_from(self, second: Saved) -> bool:
        if second.start is None:
            return False
        inputs = list(map(_described, second.start.inputs[: len(self._inputs)]))
        return second.specialization is not self._specialization or inputs != self._inputs

    def with_tensors_of(self, second: Saved) -> Repetition:
        start, recomputed, wanted = second.start, list[Tensor](), list[Tensor]()
        if start is None or (inputs := start.arguments()) is None:
            raise CheckpointError("an input of a compiled graph was overwritten in a recomputation")

        def place_of(tensor: Tensor) -> int:
            wanted.append(tensor.detach())
            return len(wanted) - 1

        with saved_tensors_hooks(lambda t: recomputed.append(t.detach()), lambda saved: saved):
            Repetition(second.forward, inputs, start.generator, attached=False)
        by_name = dict(zip(_names(second.specialization), inputs, strict=False))
        pairs = zip(self._inputs, map(by_name.get, _names(self._specialization)), strict=True)
        given, forward = [_stand_in(*pair) for pair in pairs], self._specialization.forward
        generator = torch.get_rng_state() if start.generator is None else start.generator
        with saved_tensors_hooks(place_of, recomputed.__getitem__):
            repetition = Repetition(forward, given, generator, attached=False)
        kinds = [[(t.shape, t.dtype) for t in tensors] for tensors in (wanted, recomputed)]
        if kinds[0] != kinds[1][: len(wanted)]:
            raise CheckpointError("a recomputation saved other tensors than its forward pass")
        return repetition


def _stand_in(described: Any, present: Any) -> Any:
    """A tensor's values do not matter, since all that is saved from them is replaced."""
    if isinstance(described, _Number):
        return torch.tensor(float.fromhex(described.digits), dtype=torch.float64, device="cpu")
    if not isinstance(described, _Layout):
        return described
    if _described(present) == described:
        return present
    return torch.empty_strided(*described[:2], dtype=described.dtype, device="cpu").zero_()
