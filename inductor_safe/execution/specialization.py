"""Calling one compiled forward program."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from inductor_safe.capture.autocast_cache import CastFinder
from inductor_safe.capture.outputs import Result
from inductor_safe.capture.plans import Request
from inductor_safe.capture.refusal import Untraceable
from inductor_safe.capture.signature import TensorSpec, Values
from inductor_safe.compat.core import DisableAutocast, storage_address
from inductor_safe.execution.building import Builder, BuiltForward
from inductor_safe.fallback.inspection import KernelComparison, Outcome

_comparison: ContextVar[tuple[Specialization, KernelComparison] | None] = ContextVar(
    "comparison", default=None
)


class Specialization:
    """A graph with no differentiable result."""

    def __init__(self, builder: Builder, request: Request, built: BuiltForward) -> None:
        self.builder, self.request, self.built = builder, request, built
        self.plan = plan = built.plan
        specs = builder.signature.inputs
        self._tensors = [
            i for i in plan.inputs if i < len(specs) and isinstance(specs[i], TensorSpec)
        ]
        self._cast_slots = [i for i in plan.inputs if i >= len(specs)]
        self.cast_weights = [request.weights[i - len(specs)] for i in self._cast_slots]
        self._find_casts = CastFinder()
        self._versioned = [i for i in plan.written if i not in plan.written_quietly]
        self._suspends_grad = request.ambient.grad_enabled and plan.suspends_grad
        in_order = tuple(map(Result, range(plan.result_count)))
        self._needs_assembly = plan.assembly.outputs != in_order
        self._is_settled = False  # whether the run-time check is done with it

    def why_eager(self, args: Sequence[Any]) -> str | None:
        """Why the program does not serve this one call."""
        if self.plan.written and self._writes_to_shared_memory(args):
            return "in some calls it writes to an input that overlaps another"
        if self._versioned and self._writes_to_inference_tensor(args):
            return "in some calls it writes to an inference tensor outside inference mode"
        return None

    def __call__(self, args: Sequence[Any], values: Values) -> Any:
        if why := self.why_eager(args):
            return self.builder.fallback.run(Untraceable(why).decision, *args)
        if not self._is_settled:
            inspector = self.builder.inspector
            outcome = inspector.before_forward(args) if inspector else Outcome(is_settled=True)
            if outcome.instead:
                return outcome.instead(*args)
            if outcome.comparison:
                return self._call_comparing(args, values, outcome)
            self._is_settled = outcome.is_settled
        return self._call(args, values)

    def _writes_to_inference_tensor(self, args: Sequence[Any]) -> bool:
        is_allowed = torch.is_inference_mode_enabled()
        return not is_allowed and any(args[index].is_inference() for index in self._versioned)

    def _call_comparing(self, args: Sequence[Any], values: Values, outcome: Outcome) -> Any:
        assert outcome.comparison is not None
        token = _comparison.set((self, outcome.comparison))
        try:
            results = self._call(args, values)
        finally:
            _comparison.reset(token)
        self._is_settled = outcome.comparison.finish(self.built.program.decisions)
        return results

    def _call(self, args: Sequence[Any], values: Values) -> Any:
        plan = self.plan
        inputs = args
        if self._cast_slots:
            inputs = [*args, *[None] * len(self.request.weights)]
            casts = self._find_casts([args[index] for index in self.cast_weights])
            for slot, cast in zip(self._cast_slots, casts, strict=True):
                inputs[slot] = cast
        results = self.results(inputs, values)
        if plan.grad_enabled_after != self.request.ambient.grad_enabled:
            torch.set_grad_enabled(plan.grad_enabled_after)
        return plan.assembly(args, results) if self._needs_assembly else tuple(results)

    def results(self, inputs: Sequence[Any], values: Values) -> Sequence[Any]:
        if self.plan.in_inference_mode:
            with torch.inference_mode():
                return self.run_program(inputs, values)
        if self._suspends_grad:
            with torch.no_grad():
                return self.run_program(inputs, values)
        return self.run_program(inputs, values)

    def run_program(self, inputs: Sequence[Any], values: Values) -> Sequence[Any]:
        plan = self.plan
        if plan.written_quietly:
            inputs = list(inputs)
            for index in plan.written_quietly:
                inputs[index] = inputs[index].data
        operands = [values[index] for index in plan.numbers]
        operands += [inputs[index] for index in plan.inputs]
        program: Any = self.built.program
        if not self._is_settled and (asked := _comparison.get()) and asked[0] is self:
            program = functools.partial(program.run_comparing, comparison=asked[1])
        if self.request.ambient.autocast.enabled:
            with DisableAutocast():
                results = program(operands)
        else:
            results = program(operands)
        if self._versioned:
            torch.autograd.graph.increment_version([inputs[index] for index in self._versioned])
        return results

    def _writes_to_shared_memory(self, args: Sequence[Any]) -> bool:
        """Dynamo does not guard on aliasing, and the trace took the inputs to be separate."""
        homes = [storage_address(args[index]) for index in self._tensors]
        # Memory that is shared with NumPy, or borrowed, may stand behind several storages.
        if len(set(homes)) == len(homes) and all(
            args[index].untyped_storage().resizable() for index in self.plan.written
        ):
            return False
        spans = sorted((*_span(args[i]), i in self.plan.written) for i in self._tensors)
        end_of_any = end_of_written = 0
        for start, end, is_written in spans:
            if start < (end_of_any if is_written else end_of_written):
                return True
            end_of_any = max(end_of_any, end)
            end_of_written = max(end_of_written, end) if is_written else end_of_written
        return False


def _span(tensor: Tensor) -> tuple[int, int]:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    reach = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + reach * tensor.element_size()
