"""The entry point that `torch.compile(backend="inductor_safe")` loads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from inductor_safe import capture, compiler, settings
from inductor_safe.eager_graph import run_eagerly
from inductor_safe.verification.graphs import is_forward_of, private_copy
from inductor_safe.verification.judge import Judge
from inductor_safe.verification.runtime import CheckedGraph, fall_back_or_raise


class Backend:
    """An object, not a function, because `keeps_eager_bits` follows the environment."""

    __name__ = "inductor_safe"

    @property
    def keeps_eager_bits(self) -> bool:
        """How `capture` recognises our compilations while Dynamo traces."""
        return not settings.switched_off()

    def __call__(
        self,
        graph: GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        if settings.switch() is False:
            stock = torch._TorchCompileInductorWrapper(
                mode, settings.inductor_options(options), None
            )
            return stock(graph, example_inputs)
        chosen = settings.read(mode, options)
        compile_graph = functools.partial(
            capture.compile_graph,
            compile_aten=compiler.compile_aten_graph,
            inductor_options=chosen.inductor_options,
            raise_on_failure=chosen.on_mismatch == "raise",
        )

        def compile_exactly(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            compiled = compile_graph(graph, inputs)
            return run_eagerly(graph) if is_forward_of(graph, compiled) else compiled

        if chosen.verify == "off":
            return compile_exactly(graph, example_inputs)
        reference = private_copy(graph)
        compiled = compile_graph(graph, example_inputs)
        if is_forward_of(graph, compiled):
            return run_eagerly(graph)
        return CheckedGraph(
            reference,
            compiled,
            Judge(compile_exactly),
            functools.partial(fall_back_or_raise, chosen.on_mismatch),
            every_call=chosen.verify == "always",
            other_orders=chosen.verify == "order",
            # Each set of incoming gradients costs a compilation, so rehearse the likely one.
            from_loss=True,
        ).run

    def __reduce__(self) -> str:
        # Copies of the compile arguments keep this one object, so Dynamo's cache still matches.
        return "inductor_safe"


inductor_safe = Backend()
