"""Inputs that feed only outputs which a backward pass leaves out.

Eager never reaches them. Autograd follows every edge of a compiled node, and would call their hooks
with `None`, and an `autograd.Function` before them with zeros. So those sit this pass out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from inductor_safe.compat.core import current_graph_task_id
from inductor_safe.execution.autograd.repetition import Gradients, targets_before


class _Hook:
    def __init__(self, hook: Callable[[Any], Any]) -> None:
        self.__wrapped__, self.idle_in = hook, -1

    def __call__(self, gradient: Tensor | None) -> Any:
        is_idle = gradient is None and self.idle_in == current_graph_task_id()
        return None if is_idle else self.__wrapped__(gradient)


def _excuse_hooks(tensor: Tensor) -> None:
    hooks: Any = tensor._backward_hooks or {}
    for key, hook in list(hooks.items()):
        hooks[key] = excused = hook if isinstance(hook, _Hook) else _Hook(hook)
        excused.idle_in = current_graph_task_id()


def _excuse_function(node: Any) -> None:
    """Autograd looks the node's method up when it runs it, which is after the node's hooks."""
    task, count = current_graph_task_id(), len(node.needs_input_grad)

    def skip(*_: Any) -> tuple[None, ...]:
        del node.apply, node.apply_boxed
        return (None,) * count

    def look(gradients: Gradients) -> None:
        handle.remove()
        if task == current_graph_task_id() and all(gradient is None for gradient in gradients):
            node.apply = node.apply_boxed = skip

    handle = node.register_prehook(look)


def excuse(edges: Sequence[Any], addends: Gradients, hooked: Sequence[Tensor]) -> None:
    """`edges` are the node's `next_functions`, and `hooked` its inputs that have hooks."""
    served = {edge for edge, addend in zip(edges, addends, strict=True) if addend is not None}
    if not (idle := {node for node, _ in set(edges) - served if node is not None}):
        return
    for tensor in hooked:
        _excuse_hooks(tensor)
    for node in idle | {node for node, _ in targets_before(list(idle))}:
        if hasattr(node, "variable"):
            _excuse_hooks(node.variable)
        elif isinstance(node, BackwardCFunction) and not _is_ours(node):
            _excuse_function(node)


def _is_ours(node: Any) -> bool:
    return node._forward_cls.__module__.startswith("inductor_safe.")
