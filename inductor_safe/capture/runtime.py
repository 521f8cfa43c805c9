"""The function that Dynamo calls in place of its graph."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from inductor_safe.capture.ambient import Ambient, kernel_switches
from inductor_safe.capture.autocast_cache import is_cached_by_autocast
from inductor_safe.capture.building import Builder, TraceFailed
from inductor_safe.capture.plans import Request
from inductor_safe.capture.refusal import Untraceable, report_failure
from inductor_safe.capture.signature import TensorSpec, Values
from inductor_safe.capture.training import TrainingVariant
from inductor_safe.capture.variant import Variant

MOST_VARIANTS = 16


class CapturedGraph:
    """Compiles a variant for each set of conditions that Dynamo's guards do not tell apart."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._read = builder.signature.read
        self._variants: list[tuple[Any, Callable[[Values], bool], Variant]] = []
        self._lock = threading.RLock()
        self._compiles_more = True
        self._float32_with_gradient = [
            index
            for index, spec in enumerate(builder.signature.inputs)
            if isinstance(spec, TensorSpec) and spec.requires_grad and spec.dtype == torch.float32
        ]

    def __call__(self, *args: Any) -> Any:
        if (
            torch._C._are_functorch_transforms_active()
            or torch.autograd.forward_ad._current_level >= 0
        ):
            return self._builder.eager(*args)
        values = self._read(args)
        conditions = kernel_switches(), self._weights(args)
        for traced_under, holds, variant in self._variants:
            if traced_under == conditions and holds(values):
                return variant(args, values)
        return self._compile_and_call(args, values, conditions)

    def _weights(self, args: Sequence[Any]) -> tuple[int, ...]:
        """The arguments that autocast, inside the graph or around it, casts only once."""
        if not self._builder.signature.enters_autocast and not torch.is_autocast_enabled("cpu"):
            return ()
        return tuple(i for i in self._float32_with_gradient if is_cached_by_autocast(args[i]))

    def _compile_and_call(self, args: Sequence[Any], values: Values, conditions: Any) -> Any:
        try:
            variant = self._variant_for(args, values, conditions)
        except TraceFailed as failure:
            assert isinstance(failure.__cause__, Exception)
            error = failure.__cause__
        else:
            return variant(args, values) if variant else self._builder.eager(*args)
        result = self._builder.eager(*args)  # If eager refuses the call too, that is the error.
        report_failure(error, self._builder.raise_on_failure)
        self._compiles_more = False
        return result

    def _variant_for(self, args: Sequence[Any], values: Values, conditions: Any) -> Variant | None:
        with self._lock:
            for traced_under, holds, variant in self._variants:
                if traced_under == conditions and holds(values):
                    return variant
            if not self._compiles_more:
                return None
            request = Request(values, Ambient.current(), conditions[1])
            try:
                if len(self._variants) == MOST_VARIANTS:
                    raise Untraceable(f"it needed more than {MOST_VARIANTS} traces")
                self._builder.signature.require_match(args, values)
                built = self._builder.forward(request)
            except TraceFailed:
                raise
            except Untraceable as refusal:
                refusal.record()
            except Exception as error:
                report_failure(error, self._builder.raise_on_failure)
            else:
                variant = (TrainingVariant if built.plan.roots else Variant)(
                    self._builder, request, built
                )
                self._variants.append((conditions, built.guard.holds, variant))
                return variant
            self._compiles_more = False
            return None
