"""From Dynamo's graph to the ATen calls that eager would make, forward and backward.

patches       keeps Dynamo from rewriting the program
tracing       runs the graph on fake tensors (interpreter, interception, recorder, layouts)
              and cuts up the recording (outputs, edges, partition, mutation)
building      hands each graph to the compiler, or finds the program in the cache
runtime       picks a variant for each call (variant, training)
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from inductor_safe.capture.refusal import Untraceable, warn_eager
from inductor_safe.decisions import Cause

__all__ = ["compile_graph"]

_missing_seam: str | None = None
try:
    from inductor_safe.capture import patches
    from inductor_safe.capture.building import Builder, CompileAten
    from inductor_safe.capture.runtime import CapturedGraph
    from inductor_safe.capture.signature import Signature

    patches.install()
except (ImportError, AttributeError, KeyError, TypeError) as error:
    _missing_seam = f"torch {torch.__version__}: {error}"


def compile_graph(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    compile_aten: CompileAten,
    inductor_options: Mapping[str, Any],
    raise_on_failure: bool,
) -> Callable[..., Any]:
    """A function that equals `graph`, which is left as it was. It compiles when first called."""
    if _missing_seam:
        warn_eager(Cause.UNSUPPORTED_TORCH, _missing_seam)
        return graph.forward
    examples = [node.meta.get("example_value") for node in graph.graph.nodes]
    for value in tree_leaves([*example_inputs, *examples]):
        if isinstance(value, Tensor) and value.device.type != "cpu":
            warn_eager(Cause.NOT_ON_CPU, f"one is on {value.device.type}")
            return graph.forward
    try:
        signature = Signature(graph, example_inputs)
    except Untraceable as refusal:
        refusal.record()
        return graph.forward
    return CapturedGraph(
        Builder(graph, signature, compile_aten, inductor_options, raise_on_failure)
    )
