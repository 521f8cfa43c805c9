"""The entry point that `torch.compile(backend="inductor_safe")` loads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from inductor_safe import capture
from inductor_safe.compiler import compile_aten_graph


def inductor_safe(graph: GraphModule, example_inputs: Sequence[Any], **kwargs: Any) -> Callable[..., Any]:
    return capture.compile_graph(
        graph, example_inputs, compile_aten=compile_aten_graph, inductor_options={}, raise_on_failure=True
    )
