"""The entry point that `torch.compile(backend="inductor_safe")` loads."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import Graph, GraphModule

from inductor_safe import compat, settings, toggle
from inductor_safe.compat.stock import SkipFrame, StockInductor
from inductor_safe.decisions import Cause, EagerGraph
from inductor_safe.errors import UnsupportedTorchError
from inductor_safe.fallback.fallback import Fallback, because

_NO_GRAPH = GraphModule({}, Graph())

unsupported: EagerGraph | None = None
if sys.platform == "win32":
    unsupported = because(Cause.UNSUPPORTED_PLATFORM, "no kernels are built on Windows")
else:
    try:
        from inductor_safe import pipeline
        from inductor_safe.execution.optimizers.steps import with_fused_update
        from inductor_safe.execution.optimizers.updates import FusedUpdates
    except UnsupportedTorchError as error:
        unsupported = because(Cause.UNSUPPORTED_TORCH, str(error))


class Backend:
    """An object, not a function, because `keeps_eager_bits` follows the environment."""

    __name__ = "inductor_safe"

    def __init__(self) -> None:
        self._has_compiled = False

    @property
    def keeps_eager_bits(self) -> bool:
        """How our patches recognise our compilations while Dynamo traces."""
        return not (unsupported or settings.switched_off())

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
            stock = StockInductor(mode, settings.inductor_options(options), None)
            return stock(graph, example_inputs)
        chosen = settings.read(mode, options)
        is_first, self._has_compiled = not self._has_compiled, True
        if unsupported:
            # Dynamo has traced without our patches, and may have rewritten the program.
            Fallback(graph, chosen.on_fallback, quiet=not is_first).announce(unsupported)
            raise SkipFrame(str(unsupported.reason))
        if is_first and (untested := compat.why_untested()):
            warnings.warn(untested, RuntimeWarning, stacklevel=1)
        is_free = self.may_run_uncompiled(mode, options)
        return pipeline.compile_with(chosen, graph, example_inputs, may_run_uncompiled=is_free)

    def optimizer_steps(
        self, mode: str | None, options: Mapping[str, Any] | None
    ) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """What turns the `step` of an optimizer into one whose update is fused."""
        chosen = settings.read(mode, options)
        updates = FusedUpdates(pipeline.engine_for(chosen), chosen.on_mismatch, chosen.on_fallback)
        return lambda step: with_fused_update(step, updates)

    def may_run_uncompiled(self, mode: str | None, options: Mapping[str, Any] | None) -> bool:
        """Not where somebody is looking for faults, which that could hide."""
        chosen = settings.read(mode, options)
        is_strict = "raise" in (chosen.on_fallback, chosen.on_mismatch) or chosen.verify == "always"
        return not (is_strict or settings.switched_off() or os.environ.get(toggle.JOURNAL))

    def report_fallback(
        self,
        why: EagerGraph,
        crash: Exception | None,
        mode: str | None,
        options: Mapping[str, Any] | None,
    ) -> None:
        """For a call that runs uncompiled before it has a graph."""
        chosen = settings.read(mode, options)
        if crash and chosen.on_mismatch == "raise":
            raise crash
        Fallback(_NO_GRAPH, chosen.on_fallback).announce(why)

    def __reduce__(self) -> str:
        # Copies of the compile arguments keep this one object, so Dynamo's cache still matches.
        return "inductor_safe"


inductor_safe = Backend()
