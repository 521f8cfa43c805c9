"""Runs a recipe: directly while tuning, or from a wrapper by the launch that tuned/call.h reads."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inductor_safe.build import pages
from inductor_safe.compat.core import empty_strided_cpu
from inductor_safe.kernels import frozen, native_code
from inductor_safe.kernels.family import Operands, Problem, Recipe, as_tuple
from inductor_safe.kernels.placement import Placement
from inductor_safe.kernels.plans import encode
from inductor_safe.kernels.registry import MICROKERNELS

# As in tuned/entry.h.
_MOST_OPERANDS, _MOST_RESULTS, _FAILED = 7, 3, 2
_Call = ctypes.c_void_p * (_MOST_OPERANDS + _MOST_RESULTS + 3)


class Launch(NamedTuple):
    words: bytes
    allocate: Callable[[], Any]
    packed: Callable[[Tensor], Tensor] | None


class Runner:
    def __init__(self, problem: Problem, recipe: Recipe) -> None:
        self.problem, self.recipe, self._dtype = problem, recipe, problem.first.dtype
        self.kernels = [MICROKERNELS[stage.microkernel] for stage in recipe.stages]
        self.plans = [problem.plan(recipe, stage) for stage in recipe.stages]
        makers = [*map(_maker, recipe.results)]
        self.allocate = (
            functools.partial(_make_each, makers) if problem.returns_tuple else makers[0]
        )

    def __call__(
        self, operands: Operands, packed: Tensor | None = None, out: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """The results, also where they are in doubt."""
        if packed is None:
            packed = self.pack(operands)
        results = as_tuple(self.allocate() if out is None else out)
        for kernel, plan in zip(self.kernels, self.plans, strict=True):
            call = _call(operands, results, packed if kernel.packer else None)
            if native_code.entry(kernel, self._dtype)(plan, call) == _FAILED:
                raise KernelFailed(f"{kernel.name} found no memory, or a thread flushes denormals")
        return results

    def pack(self, operands: Operands) -> Tensor | None:
        return self._packed(_call(operands)) if self.kernels[0].packer else None

    def _packed(self, call: Any) -> Tensor:
        pack = functools.partial(native_code.packer(self.kernels[0], self._dtype), self.plans[0])
        panels = pages.in_huge_pages(empty_strided_cpu((pack(call, None),), (1,), torch.uint8))
        pack(call, panels.data_ptr())
        return panels

    def launch(self, views: Sequence[tuple[int, int] | None]) -> Launch:
        """For each operand, `views` has the argument that it lies in, and its offset in bytes."""
        problem, packer = self.problem, self.kernels[0].packer
        weights = views[problem.weights] if packer and problem.weights is not None else None
        header = {"work": problem.work, "weights": weights[0] if weights else -1}
        words = [encode("tuned/call.h", "Launch", stage_count=len(self.plans), **header)]
        for view in (*views, *[None] * (_MOST_OPERANDS - len(views))):
            argument, offset = view or (-1, 0)
            words.append(encode("tuned/call.h", "View", argument=argument, offset=offset))
        for kernel, plan in zip(self.kernels, self.plans, strict=True):
            entry = native_code.entry_address(kernel, self._dtype)
            words += [encode("tuned/call.h", "Stage", entry=entry, plan_words=len(plan) // 8), plan]
        pages.keep_room_for(self.recipe.results[0].nbytes)
        packed = None
        if packer and weights and problem.weights is not None:
            placement = problem.operands[problem.weights]
            assert placement
            pack = functools.partial(self._packed_at, problem.weights)
            packed = frozen.copies_for((packer, problem.packing), placement, weights[1], pack)
        return Launch(b"".join(words), self.allocate, packed)

    def _packed_at(self, operand: int, address: int) -> Tensor:
        call = _Call()
        call[operand] = address
        return self._packed(call)


class KernelFailed(Exception):
    """A microkernel could not run at all. Nothing is learnt from that."""


def _call(operands: Operands, results: Operands = (), packed: Tensor | None = None) -> Any:
    tensors = [*operands, *[None] * (_MOST_OPERANDS - len(operands))]
    tensors += [*results, *[None] * (_MOST_RESULTS - len(results)), packed]
    return _Call(*(None if tensor is None else tensor.data_ptr() for tensor in tensors))


def _maker(result: Placement) -> Callable[[], Tensor]:
    make = functools.partial(empty_strided_cpu, result.sizes, result.strides, result.dtype)
    return make if result.nbytes < pages.FEWEST_BYTES else lambda: pages.in_huge_pages(make())


def _make_each(makers: Sequence[Callable[[], Tensor]]) -> tuple[Tensor, ...]:
    return tuple([make() for make in makers])
