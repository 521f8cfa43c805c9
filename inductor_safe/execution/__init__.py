"""Runs one of Dynamo's graphs as compiled programs.

`dispatch` picks a specialization for each call (`specialization`, `autograd_node`). `building`
gets its programs: from the `cache`, or by tracing and handing each graph to an engine.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from inductor_safe.capture import subclasses
from inductor_safe.capture.refusal import Untraceable
from inductor_safe.capture.signature import Signature
from inductor_safe.compat.core import tree_leaves
from inductor_safe.decisions import Cause
from inductor_safe.engines.interface import Engine
from inductor_safe.execution.autograd.first_backward import FirstBackward
from inductor_safe.execution.building import Builder
from inductor_safe.execution.dispatch import CapturedGraph
from inductor_safe.execution.unwrapping import UnwrappingGraph, on_first
from inductor_safe.fallback.fallback import Fallback, LeftToEager, because

__all__ = ["compile_graph"]


def compile_graph(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    engine: Engine,
    inductor_options: Mapping[str, Any],
    raise_on_failure: bool,
    on_fallback: str = "allow",
    awaits_backward: bool = False,
) -> Callable[..., Any]:
    """A function that equals `graph`, which is left as it was. It compiles when first called."""
    fallback = Fallback(graph, on_fallback)
    examples = [node.meta.get("example_value") for node in graph.graph.nodes]
    for value in tree_leaves([*example_inputs, *examples]):
        if isinstance(value, Tensor) and value.device.type != "cpu":
            why = because(Cause.NOT_ON_CPU, f"one is on {value.device.type}")
            return LeftToEager(fallback, why)
    count, flat = len(example_inputs), None
    try:
        if any(map(subclasses.is_wrapper, example_inputs)):
            flat = subclasses.unwrapped(graph, example_inputs)
            graph, example_inputs = flat.graph, flat.examples
        signature = Signature(graph, example_inputs, only_read=range(count, len(example_inputs)))
    except Untraceable as refusal:
        return LeftToEager(fallback, refusal.decision)
    first = FirstBackward(is_awaited=awaits_backward)
    captured = CapturedGraph(
        Builder(graph, signature, engine, inductor_options, raise_on_failure, fallback, first)
    )
    if flat is None:
        return captured
    fallback.eager = on_first(count, fallback.eager)
    return UnwrappingGraph(captured, flat.inner_of, count)
