"""Single calls that stay whole in the graph and are run, and differentiated, by eager.

ATen's composite ops and derivative formulas ask `isTensorSubclassLike`, which is true under any
tracer, and some then take a branch with other arithmetic or fewer checks.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from inductor_safe.capture import layouts
from inductor_safe.capture.edges import Tape, target_of
from inductor_safe.capture.recorder import Recorder
from inductor_safe.capture.refusal import Untraceable
from inductor_safe.compat.core import (
    GuardOnDataDependentSymNode,
    HigherOrderOperator,
    enable_python_dispatcher,
    in_function_transform,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
)
from inductor_safe.host.ambient import Autocast


@dataclass(frozen=True)
class _Operand:
    index: int


@dataclass
class Pullback:
    """What one run of an `EagerCall` leaves for the backward pass."""

    operands: Sequence[Any] = ()
    results: Sequence[Any] = ()


@dataclass(frozen=True, eq=False)
class EagerCall:
    """A node's target. Returns the call's results, flattened, and then a `Pullback` if needed."""

    name: str
    function: Callable[..., Any]
    arguments: Any
    requires_grad: tuple[bool, ...]
    grad_enabled: bool
    autocast: Autocast

    @property
    def __name__(self) -> str:
        return f"eager_{self.name}"

    @property
    def is_differentiated(self) -> bool:
        return self.grad_enabled and any(self.requires_grad)

    def run(self, operands: Sequence[Any]) -> tuple[list[Any], Any]:
        operands = [
            value.detach().requires_grad_(wanted) if isinstance(value, Tensor) else value
            for value, wanted in zip(operands, self.requires_grad, strict=True)
        ]
        args, kwargs = map_aggregate(
            self.arguments, lambda v: operands[v.index] if isinstance(v, _Operand) else v
        )
        with torch.set_grad_enabled(self.grad_enabled), self.autocast.applied():
            return operands, self.function(*args, **kwargs)

    def __call__(self, *given: Any) -> tuple[Any, ...]:
        operands, result = self.run(given)
        results = tree_leaves(result)
        detached = tuple(r.detach() if isinstance(r, Tensor) else r for r in results)
        return (*detached, Pullback(operands, results)) if self.is_differentiated else detached


def eager_gradients(
    pullback: Pullback, wanted: Sequence[int], *gradients: Tensor | None, always: bool = True
) -> tuple[Tensor, ...]:
    """`always` gives zeros for a missing gradient, since the graph has been traced to use it."""
    arrived = [
        pair for pair in zip(pullback.results, gradients, strict=True) if pair[1] is not None
    ]
    return torch.autograd.grad(
        [result for result, _ in arrived],
        [pullback.operands[index] for index in wanted],
        [gradient for _, gradient in arrived],
        retain_graph=True,
        allow_unused=True,
        materialize_grads=always,
    )


def record_eager_call(
    recorder: Recorder, name: str, function: Any, args: Any, kwargs: Any, *, one_node: bool
) -> Any:
    """`one_node` says that eager's autograd gives each operand a single addend."""
    if in_function_transform():
        raise Untraceable(f"{name} cannot be traced, and is inside a function transform")
    operands: list[Any] = []
    seen: dict[int, _Operand] = {}

    def lift(value: Any) -> Any:
        if not isinstance(value, (Tensor, *layouts.SYMBOLIC)):
            return value
        if id(value) not in seen:
            seen[id(value)] = _Operand(len(operands))
            operands.append(value)
        return seen[id(value)]

    call = EagerCall(
        name,
        function,
        map_aggregate((args, kwargs), lift),
        tuple(isinstance(value, Tensor) and value.requires_grad for value in operands),
        torch.is_grad_enabled(),
        replace(Autocast.current(), caches_weights=False),
    )
    try:
        traced = _TracedCall(recorder, call, operands, one_node)
    except GuardOnDataDependentSymNode as error:
        raise Untraceable(f"the results of {name} depend on a tensor's values") from error
    if not call.is_differentiated:
        recorder.emit(call, operands, {}, traced.results)
        return tree_unflatten(traced.results, traced.structure)
    return tree_unflatten(_Differentiable.apply(traced, *operands), traced.structure)


class _TracedCall:
    """What fake tensors can tell about an `EagerCall`."""

    def __init__(
        self, recorder: Recorder, call: EagerCall, operands: list[Any], one_node: bool
    ) -> None:
        self.recorder, self.call, self.operands = recorder, call, operands
        tensors = [value for value in operands if isinstance(value, Tensor)]
        versions = [tensor._version for tensor in tensors]
        draws = recorder.random_calls
        with recorder.paused(), enable_python_dispatcher():
            leaves, result = call.run(operands)
            results, self.structure = tree_flatten(result)
            made = [value for value in results if isinstance(value, Tensor)]
            if versions != [tensor._version for tensor in tensors]:
                raise Untraceable(f"{call.name} cannot be traced, and writes to an argument")
            if any(
                new.untyped_storage() is old.untyped_storage() for new in made for old in tensors
            ):
                raise Untraceable(f"{call.name} cannot be traced, and returns a view")
            self.is_differentiable = [getattr(r, "grad_fn", None) is not None for r in results]
            self.reached = self._operands_reached(leaves, made, one_node)
            # Real kernels are asked for strides only where running them has no other effect.
            self.may_run = recorder.random_calls == draws and _is_builtin(call.function)
            self.results = [r.detach() if isinstance(r, Tensor) else r for r in results]
            self.results = self._with_real_strides(
                self.results, lambda *real: tree_leaves(call.run(real)[1]), operands
            )

    def _operands_reached(self, leaves: list[Any], made: list[Tensor], one_node: bool) -> list[int]:
        roots = [tensor for tensor in made if tensor.grad_fn is not None]
        if not roots:
            return []
        wanted = self.call.requires_grad
        owners = {target_of(leaf): i for i, leaf in enumerate(leaves) if wanted[i]}
        addends = Counter(edge.owner for edge in Tape(roots, owners).edges)
        if not one_node and any(count > 1 for count in addends.values()):
            raise Untraceable(f"{self.call.name} cannot be traced, and uses an operand twice")
        return sorted(addends)

    def _with_real_strides(self, fakes: Any, kernel: Callable[..., Any], args: Any) -> Any:
        if not self.may_run:
            return fakes
        name = f"{kernel.__name__} {self.call}"
        return layouts.as_the_kernel_gives(fakes, name, kernel, tuple(args))

    def record_gradients(self, pullback: Node, gradients: Sequence[Any]) -> list[Any]:
        def real_gradients(operands: Any, incoming: Any) -> tuple[Tensor, ...]:
            return eager_gradients(self.call(*operands)[-1], self.reached, *incoming, always=False)

        with self.recorder.paused():
            fakes = [torch.empty_like(self.operands[index]) for index in self.reached]
            fakes = self._with_real_strides(fakes, real_gradients, (self.operands, gradients))
        self.recorder.emit(eager_gradients, (pullback, self.reached, *gradients), {}, fakes)
        found = dict(zip(self.reached, fakes, strict=True))
        return [found.get(index) for index in range(len(self.operands))]


def _is_builtin(function: Any) -> bool:
    if isinstance(function, HigherOrderOperator):
        return False
    module = getattr(function, "__module__", None) or "torch"
    return module.startswith("torch") and not module.startswith("torch._ops")


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, traced: _TracedCall, *operands: Any) -> tuple[Any, ...]:
        node = traced.recorder.emit(traced.call, operands, {}, (*traced.results, Pullback()))
        ctx.traced, ctx.pullback = traced, list(node.users)[-1]
        ctx.set_materialize_grads(False)
        pairs = zip(traced.results, traced.is_differentiable, strict=True)
        ctx.mark_non_differentiable(*(r for r, flag in pairs if isinstance(r, Tensor) and not flag))
        return tuple(traced.results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        if all(gradient is None for gradient in gradients):
            return (None,) * (1 + len(ctx.traced.operands))
        return (None, *ctx.traced.record_gradients(ctx.pullback, gradients))
