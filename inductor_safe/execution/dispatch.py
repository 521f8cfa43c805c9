"""The function that Dynamo calls in place of its graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from inductor_safe.capture.autocast_cache import is_cached_by_autocast
from inductor_safe.capture.plans import Request
from inductor_safe.capture.refusal import Untraceable
from inductor_safe.capture.signature import TensorSpec, Values
from inductor_safe.compat.core import count_dispatch_modes, in_function_transform
from inductor_safe.decisions import EagerGraph
from inductor_safe.execution.autograd.node import TrainingSpecialization
from inductor_safe.execution.building import Builder, TraceFailed
from inductor_safe.execution.specialization import Specialization
from inductor_safe.fallback.inspection import Inspector
from inductor_safe.host import forking, interruptions, overrides
from inductor_safe.host.ambient import Ambient, kernel_switches

MOST_TRACES = 16
_IN_TRANSFORM = Untraceable(
    "in some calls it is inside vmap or forward-mode differentiation"
).decision
_UNDER_MODE = Untraceable(
    "in some calls a dispatch mode sees its ops, and may change them"
).decision


class CapturedGraph:
    """Has a specialization for each set of conditions that Dynamo's guards do not tell apart."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._read = builder.signature.read
        self._specializations: list[tuple[Any, Callable[[Values], bool], Specialization]] = []
        self._watch_overrides = overrides.watcher(builder.graph)
        self._overrides, self._kernels = self._watch_overrides(), overrides.kernels()
        self._lock = forking.lock()
        self._refusal: EagerGraph | None = None  # once set, nothing more is compiled
        self._float32_with_gradient = [
            index
            for index, spec in enumerate(builder.signature.inputs)
            if isinstance(spec, TensorSpec) and spec.requires_grad and spec.dtype == torch.float32
        ]

    def __call__(self, *args: Any) -> Any:
        if in_function_transform():
            return self._builder.fallback.run(_IN_TRANSFORM, *args)
        if count_dispatch_modes():
            return self._builder.fallback.run(_UNDER_MODE, *args)
        if self._watch_overrides() != self._overrides:
            self._notice_overrides()
        values = self._read(args)
        conditions = kernel_switches(), self._weights(args)
        for traced_under, holds, specialization in self._specializations:
            if traced_under == conditions and holds(values):
                return specialization(args, values)
        return self._compile_and_call(args, values, conditions)

    def report_to(self, inspector: Inspector) -> None:
        self._builder.inspector = inspector

    def eager_runs(self) -> Sequence[EagerGraph]:
        return self._builder.fallback.reasons()

    def _notice_overrides(self) -> None:
        with self._lock:
            now, kernels = self._watch_overrides(), overrides.kernels()
            # Most registrations are of a library's own ops, and change nothing.
            if kernels or self._kernels or now[1:] != self._overrides[1:]:
                self._specializations, self._refusal = [], None
            self._overrides, self._kernels = now, kernels

    def _weights(self, args: Sequence[Any]) -> tuple[int, ...]:
        """The arguments that autocast, inside the graph or around it, casts only once."""
        if not self._builder.signature.enters_autocast and not torch.is_autocast_enabled("cpu"):
            return ()
        return tuple(i for i in self._float32_with_gradient if is_cached_by_autocast(args[i]))

    def _compile_and_call(self, args: Sequence[Any], values: Values, conditions: Any) -> Any:
        fallback = self._builder.fallback
        try:
            found = self._specialization_for(args, values, conditions)
        except TraceFailed as failure:
            assert isinstance(failure.__cause__, Exception)
            error = failure.__cause__
        else:
            if isinstance(found, EagerGraph):
                return fallback.run(found, *args)
            return found(args, values)
        result = fallback.eager(*args)  # If eager refuses the call too, that is the error.
        self._refusal = self._builder.why_eager(error)
        fallback.announce(self._refusal)
        return result

    def _specialization_for(
        self, args: Sequence[Any], values: Values, conditions: Any
    ) -> Specialization | EagerGraph:
        with interruptions.delivered(), self._lock:
            for traced_under, holds, specialization in self._specializations:
                if traced_under == conditions and holds(values):
                    return specialization
            if self._refusal:
                return self._refusal
            # Real inference mode would hand the recorder composite ops whole.
            request = Request(values, replace(Ambient.current(), inference=False), conditions[1])
            try:
                if len(self._specializations) == MOST_TRACES:
                    raise Untraceable(f"it needed more than {MOST_TRACES} traces")
                self._builder.signature.require_match(args, values)
                built = self._builder.forward(request)
            except TraceFailed:
                raise
            except Exception as error:
                self._refusal = self._builder.why_eager(error)
                return self._refusal
            kind = TrainingSpecialization if built.plan.roots else Specialization
            specialization = kind(self._builder, request, built)
            self._specializations.append((conditions, built.guard.holds, specialization))
            return specialization
