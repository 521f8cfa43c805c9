"""The limits that follow from a compiled graph being one autograd node. Each is told once."""

from __future__ import annotations

from torch.fx import GraphModule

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
