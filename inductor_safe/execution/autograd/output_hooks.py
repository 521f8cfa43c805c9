"""A small node for each output of a graph that has several, where its hooks run.

So they run in eager's order, and not at all for an output that a backward pass leaves out.

In eager, the gradient of a later output may pass through an earlier one, where a hook,
`retain_grad` or `autograd.grad` can see it. So its node has edges to the earlier ones. If nobody
watches those, the edges carry nothing and the compiled program does all the work. Otherwise they
carry eager's addends, from a repetition of the forward pass.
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
from inductor_safe.execution.autograd.repetition import Repetition

# A hook node keeps a smaller output alive, to see its hooks.
_MOST_BYTES_HELD = 1 << 22


class OutputHooks:
    """What the hook nodes of one call share with its compiled node. It refers to neither."""

    def __init__(self, roots: Sequence[Root], repeat: Callable[[Any], Repetition | None]) -> None:
        self.roots, self._repeat = roots, repeat
        self._task = -1
        self._repetition: Repetition | None = None
        self.whole_gradients: list[Tensor | None] = []

    def put_on(self, results: list[Any]) -> None:
        watches: list[_Lookout] = []
        rivals: dict[int, list[Any]] = {}
        # The newest node runs first, and the hooks of one op's outputs run from left to right.
        ranked = sorted(enumerate(self.roots), key=lambda pair: (pair[1].rank, -pair[0]))
        core = results[ranked[0][1].result].grad_fn
        for index, root in ranked:
            earlier = [self.roots[k] for k in root.follows]
            fed = [results[other.result] for other in earlier for _ in range(other.uses)]
            results[root.result] = _OutputHook.apply(root.stays_a_view, results[root.result], *fed)
            hook = results[root.result].grad_fn
            hook.output_hooks, hook.index, hook.core = self, index, core
            hook.watches = tuple(watches)  # only earlier ones, which make no cycle
            # Of the hook nodes with edges to one output, the last to run passes on the addends.
            hook.rivals = [list(rivals[k]) for k in root.follows]
            for k in root.follows:
                rivals[k].append(hook)
            if root.uses:
                rivals[index] = []
                watches.append(_Lookout(results[root.result]))

    def repetition(self) -> Repetition | None:
        """The one that serves the running backward pass, if somebody is watching."""
        return self._repetition if self._task == current_graph_task_id() else None

    def arrive(self, hook: Any, gradient: Tensor | None) -> Repetition | None:
        if self._task != current_graph_task_id():
            self._task, self._repetition = current_graph_task_id(), None
            if _is_watched(hook):
                self._repetition = self._repeat(hook.core)
                self.whole_gradients = [None] * len(self.roots)
        if self._repetition is not None:
            self.whole_gradients[hook.index] = gradient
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


def _is_watched(hook: Any) -> bool:
    """It is decided once in a backward pass, and for all the outputs of a call."""
    if any(watch.has_watcher() for watch in hook.watches):
        return True
    nodes = (node for node in _asked_for() if node is not None and node is not hook)
    return any(
        node is hook.core or getattr(node, "output_hooks", None) is hook.output_hooks
        for node in nodes
    )


class _OutputHook(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stays_a_view: bool, output: Tensor, *earlier: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return output if stays_a_view else output.detach()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        output_hooks: OutputHooks = ctx.output_hooks
        repetition = output_hooks.arrive(ctx, gradient) if ctx.rivals else None
        passed_on: list[Tensor | None] = []
        for index, rivals in zip(output_hooks.roots[ctx.index].follows, ctx.rivals, strict=True):
            if repetition is None or any(map(will_engine_execute_node, rivals)):
                passed_on += [None] * output_hooks.roots[index].uses
            else:
                passed_on += repetition.addends_of_root(index, output_hooks.whole_gradients)
        return None, gradient, *passed_on
