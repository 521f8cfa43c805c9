"""Outputs that feed other outputs of the same graph.

In eager, the gradient of the later output passes through the earlier one, where a hook,
`retain_grad` or `autograd.grad` can see it. So each later output gets a small node, a tap, with an
edge to the earlier ones. If nobody watches those, the edges carry nothing and the compiled program
does all the work. Otherwise they carry eager's addends, from a repetition of the forward pass.
"""

from __future__ import annotations

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from inductor_safe.capture.outputs import Root
from inductor_safe.compat.core import (
    current_graph_task_id,
    engine_run_backward,
    is_checkpoint_valid,
    will_engine_execute_node,
)
from inductor_safe.execution.repetition import Repetition

# A tap keeps a smaller output alive, to see its hooks.
_MOST_BYTES_HELD = 1 << 22


class Taps:
    """What the taps of one call share with its compiled node. It refers to no autograd node."""

    def __init__(self, roots: Sequence[Root], repeat: Callable[[Any], Repetition | None]) -> None:
        self.roots, self._repeat = roots, repeat
        self._task = -1
        self._repetition: Repetition | None = None
        self.whole_gradients: list[Tensor | None] = []

    def put_on(self, results: list[Any]) -> None:
        watches: list[_Lookout] = []
        rivals: dict[int, list[Any]] = {}
        ranked = sorted(enumerate(self.roots), key=lambda pair: pair[1].rank)
        core = results[ranked[0][1].result].grad_fn
        for index, root in ranked:
            if root.follows:
                earlier = [self.roots[k] for k in root.follows]
                fed = [results[other.result] for other in earlier for _ in range(other.uses)]
                results[root.result] = _Tap.apply(root.stays_a_view, results[root.result], *fed)
                tap = results[root.result].grad_fn
                tap.taps, tap.index, tap.core = self, index, core
                tap.watches = tuple(watches)  # only earlier ones, which make no cycle
                # Of the taps with edges to one output, the last to run passes on the addends.
                tap.rivals = [list(rivals[k]) for k in root.follows]
                for k in root.follows:
                    rivals[k].append(tap)
            if root.uses:
                rivals[index] = []
                watches.append(_Lookout(results[root.result]))

    def repetition(self) -> Repetition | None:
        """The one that serves the running backward pass, if somebody is watching."""
        return self._repetition if self._task == current_graph_task_id() else None

    def arrive(self, tap: Any, gradient: Tensor | None) -> Repetition | None:
        if self._task != current_graph_task_id():
            self._task, self._repetition = current_graph_task_id(), None
            if _is_watched(tap):
                self._repetition = self._repeat(tap.core)
                self.whole_gradients = [None] * len(self.roots)
        if self._repetition is not None:
            self.whole_gradients[tap.index] = gradient
        return self._repetition

    def finish(self) -> None:
        self._repetition, self.whole_gradients = None, []


class _Lookout:
    def __init__(self, output: Tensor) -> None:
        self._output: Callable[[], Tensor | None] = lambda: output
        self._hooks: Any = None
        if output.nbytes > _MOST_BYTES_HELD:
            # Hooks outlive their tensor. `register_hook` puts them into a dict that is there.
            self._output = weakref.ref(output)
            self._hooks = output._backward_hooks = OrderedDict()
            output.grad_fn._register_hook_dict(output)  # type: ignore[union-attr]

    def has_watcher(self) -> bool:
        output = self._output()
        is_seen = output is not None and (output._backward_hooks or output.retains_grad)
        return bool(self._hooks or is_seen)


def _asked_for() -> list[Any]:
    """The nodes at which `autograd.grad`, or `backward` with `inputs`, collects gradients."""
    frame = None if is_checkpoint_valid() else sys._getframe()
    while frame is not None and frame.f_code is not engine_run_backward.__code__:
        frame = frame.f_back
    inputs = () if frame is None else frame.f_locals["args"][3]
    return [wanted.grad_fn if isinstance(wanted, Tensor) else wanted.node for wanted in inputs]


def _is_watched(tap: Any) -> bool:
    """It is decided once in a backward pass, and for all the outputs of a call."""
    if any(watch.has_watcher() for watch in tap.watches):
        return True
    nodes = (node for node in _asked_for() if node is not None and node is not tap)
    return any(node is tap.core or getattr(node, "taps", None) is tap.taps for node in nodes)


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stays_a_view: bool, output: Tensor, *earlier: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return output if stays_a_view else output.detach()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        taps: Taps = ctx.taps
        repetition = taps.arrive(ctx, gradient)
        passed_on: list[Tensor | None] = []
        for index, rivals in zip(taps.roots[ctx.index].follows, ctx.rivals, strict=True):
            if repetition is None or any(map(will_engine_execute_node, rivals)):
                passed_on += [None] * taps.roots[index].uses
            else:
                passed_on += repetition.addends_of_root(index, taps.whole_gradients)
        return None, gradient, *passed_on
