"""The limits that follow from a compiled graph being one autograd node. Each is told once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.fx import GraphModule

from inductor_safe.execution.autograd.repetition import Gradients, targets_before
from inductor_safe.fallback.limits import Limit, callers_line

_UNCOMPILED = "Leave the function uncompiled, with torch.compiler.disable"


class AutogradLimits:
    def __init__(self, graph: GraphModule) -> None:
        self._graph = graph
        self._told: set[str] = set()

    def _tell(self, what: str, way_out: str) -> None:
        if what not in self._told:
            Limit(what, way_out, callers_line()).warn()
            self._told.add(what)

    def tell_of_second_derivatives(self, *, is_in_order: bool) -> None:
        targets = (getattr(node.target, "__name__", "") for node in self._graph.graph.nodes)
        if "autograd_function_apply" in targets:
            self._tell("a traced autograd.Function has no second derivative", "Drop fullgraph=True")
        elif not is_in_order:
            self._tell(
                "the second derivatives of this one call may add up in another order",
                f"Later calls run eagerly and are exact. For this one too: {_UNCOMPILED}",
            )

    def tell_of_overwritten_input(self, why: str) -> None:
        self._tell(
            f"a forward pass has to be repeated, since {why}, and an input has been overwritten",
            f"Clone the input first, or: {_UNCOMPILED}",
        )

    def look_for_idle_inputs(
        self, inputs: Sequence[Any], edges: Sequence[int], addends: Gradients
    ) -> None:
        """Autograd visits an input that got no gradient. Eager would not have reached it."""
        served = {owner for owner, addend in zip(edges, addends, strict=True) if addend is not None}
        if any(_notices_a_visit(inputs[index]) for index in set(edges) - served):
            self._tell(
                "a hook or an autograd.Function before an unused output is run with no gradient",
                "Put torch._dynamo.graph_break() around the unused branch",
            )


def _notices_a_visit(tensor: Tensor) -> bool:
    nodes: list[Any] = [tensor.grad_fn, *(node for node, _ in targets_before([tensor.grad_fn]))]
    leaves = [tensor, *(node.variable for node in nodes if hasattr(node, "variable"))]
    custom = (node._forward_cls for node in nodes if isinstance(node, BackwardCFunction))  # type: ignore[attr-defined]
    return any(t._backward_hooks or t._post_accumulate_grad_hooks for t in leaves) or any(
        not cls.__module__.startswith("inductor_safe.") for cls in custom
    )
