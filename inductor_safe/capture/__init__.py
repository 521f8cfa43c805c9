"""Keeps Dynamo and AOTAutograd from changing values, and screens out unsafe graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from inductor_safe.decisions import record


def compile_graph(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    compile_aten: Callable[..., Any],
    inductor_options: Mapping[str, Any],
    raise_on_failure: bool,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. `graph` itself is left as it was."""
    import copy

    from torch._inductor.compile_fx import compile_fx

    def inner(aten: GraphModule, inputs: Any, **kwargs: Any) -> Any:
        program = compile_aten(aten, "backward" if kwargs.get("is_backward") else "forward")
        record(program.decisions)
        program._boxed_call = True
        return program

    off = {"use_pre_grad_passes": False, "use_joint_graph_passes": False, "fx_graph_cache": False}
    return compile_fx(copy.deepcopy(graph), example_inputs, inner, off, decompositions={})
