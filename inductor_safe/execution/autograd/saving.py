"""What a compiled node keeps between its forward and its backward pass, and for how long."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from inductor_safe.capture.signature import Values
from inductor_safe.compat.core import current_graph_task_id
from inductor_safe.execution.autograd.repetition import ForwardPass, Gradients, Start
from inductor_safe.execution.building import BuiltBackward
from inductor_safe.host.ambient import is_in_checkpoint
from inductor_safe.host.interruptions import comes_from_a_handler

_FREED = "Trying to backward through the graph a second time. Specify retain_graph=True"
_OVERWRITTEN = (
    "one of the variables needed for gradient computation has been modified by an inplace operation"
)


@dataclass(slots=True)
class Saved:
    specialization: Any  # only carried, for the node
    forward: ForwardPass
    values: Values
    start: Start | None
    others: Sequence[Any]
    tensors: Sequence[Any]

    def copy(self) -> Saved:
        return replace(self)

    def clear(self) -> None:
        self.start, self.others, self.tensors = None, (), ()


class SavedByNode:
    """Its methods take the node, since a reference to it would be a cycle."""

    __slots__ = ("_freed", "_leftovers", "_recomputed_in", "_saved")

    def __init__(self, ctx: Any, saved: Saved) -> None:
        self._freed: int | None = None  # once a pass has freed nodes: one bit for each of eager's
        self._leftovers: list[tuple[Tensor, int] | None] = []
        self._recomputed_in: int | None = None  # under a checkpoint: the last backward pass
        self._saved: Saved | None = saved
        tensors = _detached(saved)
        if not is_in_checkpoint():
            ctx.save_for_backward(*tensors)
            saved.tensors = ()
            return
        # When the checkpoint repeats the call, Dynamo may pick another graph, which saves other
        # tensors. So every graph saves one token, which carries its tensors and its programs.
        token = torch.empty(0, device="cpu")
        saved.tensors = tensors
        token.untyped_storage().saved = saved  # type: ignore[attr-defined]
        ctx.save_for_backward(token, *_with_history(saved).values())
        self._saved, self._recomputed_in = None, -1

    def load(self, ctx: Any, gradients: Gradients) -> Saved:
        if self._freed is not None:
            pairs = zip(ctx.roots, gradients, strict=False)
            is_freed = any(g is not None and root.frees & self._freed for root, g in pairs)
            if is_freed or self._saved is None:
                raise RuntimeError(_FREED)
        elif self._recomputed_in not in (None, current_graph_task_id()):
            token, *originals = ctx.saved_tensors
            self._saved = found = token.untyped_storage().saved
            if len(_with_history(found)) != len(originals):
                raise CheckpointError("a recomputation had other inputs than its forward pass")
            found.start.adopt(dict(zip(_with_history(found), originals, strict=True)))
            self._recomputed_in = current_graph_task_id()
        assert self._saved is not None
        return self._saved.copy()

    def unpack(self, ctx: Any, saved: Saved, built: BuiltBackward | None) -> bool:
        """Fill in the tensors, and say whether all that `built` reads are still there.

        As in eager, a tensor is checked for writes only if these gradients need it.
        """
        if self._freed is not None:
            read = _read_by(built, saved, self._leftovers)
            if any(kept is not None and kept[0]._version != kept[1] for kept in read):
                raise RuntimeError(_OVERWRITTEN)
            saved.tensors = [kept[0] if kept else torch.empty(0) for kept in self._leftovers]
            return all(read)
        if self._recomputed_in is None:
            try:
                saved.tensors = ctx.saved_tensors
            except RuntimeError as error:
                raw = ctx._raw_saved_tensors
                if built is None or any(t.unpack_hook for t in raw) or comes_from_a_handler(error):
                    raise
                places = enumerate(raw, len(saved.others))
                saved.tensors = [t.data if k in built.unread else t.unpack() for k, t in places]
        return True

    def hooked_inputs(self) -> list[Tensor]:
        inputs = self._saved.start.inputs if self._saved and self._saved.start else ()
        return [value for value in inputs if getattr(value, "_backward_hooks", None)]

    def forget_recomputed(self) -> None:
        if self._recomputed_in is not None and self._freed is None:
            self._saved = None

    def release(
        self, ctx: Any, saved: Saved, gradients: Gradients, built: BuiltBackward | None
    ) -> None:
        """Keep only what the outputs need whose own nodes eager would not have freed."""
        earlier, freed = self._freed, self._freed or 0
        for root, gradient in zip(ctx.roots, gradients, strict=True):
            freed |= 0 if gradient is None else root.frees
        self._freed = freed
        ctx.maybe_clear_saved_tensors()
        remaining = [root for root in ctx.roots if not root.frees & freed]
        if not remaining or self._saved is None:
            self._saved, self._leftovers = None, []
            return
        if not any(root.frees for root in remaining):
            self._saved.start = None
        inputs = saved.forward.saved_inputs or ()
        unread = built.unread if built else ()
        now = self._leftovers if earlier is not None else [_versioned(t) for t in saved.tensors]
        self._leftovers = [
            kept if place in inputs or place + len(saved.others) in unread else None
            for place, kept in enumerate(now)
        ]
        self._saved.tensors = ()


def _versioned(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor, tensor._version


def _read_by(built: BuiltBackward | None, saved: Saved, tensors: Sequence[Any]) -> list[Any]:
    places = enumerate(tensors, len(saved.others))
    return [tensor for place, tensor in places if built and place not in built.unread]


def _detached(saved: Saved) -> list[Tensor]:
    """Detached, they can be neither an output of the node nor a view of one.

    An input is saved as it is, as in eager, so that a later assignment to its `data` shows.
    """
    forward = saved.forward
    if forward.saved_inputs is None:
        assert saved.start is not None
        given = {id(saved.start.inputs[index]) for index in forward.only_read}
        forward.saved_inputs = {k for k, t in enumerate(saved.tensors) if id(t) in given}
    inputs = forward.saved_inputs
    return [t if place in inputs else t.detach() for place, t in enumerate(saved.tensors)]


def _with_history(saved: Saved) -> dict[int, Tensor]:
    """The differentiable inputs that are no leaves, in the order of the node's edges."""
    assert saved.start is not None
    inputs = {index: saved.start.inputs[index] for index in saved.forward.edges}
    return {index: tensor for index, tensor in inputs.items() if tensor.grad_fn is not None}
