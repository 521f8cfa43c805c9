"""Second derivatives through a compiled node.

A backward pass with `create_graph=True` differentiates a repetition of the forward pass. In a later
pass, gradients then reach that repetition from the first derivatives, and the compiled node from
the outputs. Eager adds the two at every intermediate. So the compiled node hands its gradients to
a gate, which passes them into the repetition.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from inductor_safe.capture.edges import target_of
from inductor_safe.compat.core import get_sequence_nr, will_engine_execute_node
from inductor_safe.execution.autograd.repetition import Gradients, Repetition, targets_before


class Differentiated:
    def __init__(self, compiled_node: Any, repetition: Repetition) -> None:
        self._repetition = repetition
        self._mailbox: list[Gradients] = []
        self._token = _Gate.apply(self._mailbox, *repetition.roots)
        # The engine runs the newest node first. The gate must come right after the compiled node.
        place = compiled_node._sequence_nr()
        self._token.grad_fn._set_sequence_nr(place)
        compiled_node._set_sequence_nr(place + 1)
        self.is_in_order = not repetition.has_aliases
        roots = [root.grad_fn for root in repetition.roots if root.grad_fn is not None]
        before = targets_before(roots, since=repetition.first_node)
        nodes = {*roots, *(node for node, _ in before if node is not None)}
        self._nodes = [
            node
            for node in nodes
            if node._sequence_nr() >= repetition.first_node and not hasattr(node, "variable")
        ]
        for node in self._nodes:  # A strong reference would be a cycle.
            node.register_hook(functools.partial(_link, weakref.ref(self._token)))

    def takes_over(self, gradients: Gradients) -> bool:
        """Whether the running backward pass goes through the repetition, and so takes these."""
        if not will_engine_execute_node(self._token.grad_fn):
            self.is_in_order &= not any(map(will_engine_execute_node, self._nodes))
            return False
        self._mailbox[:] = [gradients]
        return True

    def addends(self, gradients: Gradients) -> list[Tensor | None]:
        first_new_node = get_sequence_nr()
        addends = self._repetition.addends(gradients)
        nodes = [addend.grad_fn for addend in addends if addend is not None]
        roots = map(target_of, self._repetition.roots)
        # At an output, eager adds the addends from outside one by one, and we add their sum.
        self.is_in_order &= targets_before(nodes, since=first_new_node).isdisjoint(roots)
        return addends


def _link(reference: weakref.ref[Tensor], made: Gradients, arrived: Gradients) -> Any:
    """Leads each derivative that a node has made to the gate, since it may be differentiated.

    One that is only handed on has other uses, whose addends a link would sum too early.
    """
    if not torch.is_grad_enabled() or (token := reference()) is None:
        return None
    new = {g for g in made if g is not None and g.grad_fn}.difference(arrived)
    links: dict[Any, Any] = {g: _Link.apply(g, token) for g in dict.fromkeys(made) if g in new}
    return tuple(links.get(g, g) for g in made)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mailbox: list[Gradients], *roots: Tensor) -> Tensor:
        ctx.mailbox, ctx.count = mailbox, len(roots)
        ctx.set_materialize_grads(False)
        return torch.empty(0, dtype=torch.float32, device="cpu")

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, _: None) -> Any:
        return None, *(ctx.mailbox.pop() if ctx.mailbox else [None] * ctx.count)


class _Link(torch.autograd.Function):
    """Makes the gate a part of every backward pass that uses a first derivative."""

    @staticmethod
    def forward(ctx: Any, addend: Tensor, token: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return addend.detach()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return gradient, None
