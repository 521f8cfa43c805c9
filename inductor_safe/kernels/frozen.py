"""The packed copies of frozen weights. One serves all sizes, and lives as long as its weight."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from inductor_safe.kernels import native_code
from inductor_safe.kernels.placement import Placement


class _Packed(NamedTuple):
    version: int | None  # a tensor that was made in inference mode counts none
    storage: Any  # while it is held, no new weights can come to lie at the same address
    copies: dict[int, tuple[int, Tensor]]  # each with the sample that the weight gave


_by_weight: dict[int, _Packed] = {}
_forms: dict[Hashable, int] = {}  # numbered, since a number is quicker to look up


def copies_for(
    layout: Hashable, placement: Placement, offset: int, pack: Callable[[int], Tensor]
) -> Callable[[Tensor], Tensor]:
    """A function that gives a weight's packed copy, and packs it again after a change.

    `pack` takes the address of the operand, which lies `offset` bytes into the weight. `layout` is
    all else that decides what it writes. A write through `.data` counts no version, so a few cache
    lines of the operand are read at each call.
    """
    form, nbytes = (layout, placement[:3], offset), placement.nbytes
    number, sample = _forms.setdefault(form, id(form)), native_code.python_function("sample")

    def packed(weight: Tensor) -> Tensor:
        known, now = _by_weight.get(id(weight)), sample(weight, offset, nbytes)
        if known is None or (known.version is not None and known.version != weight._version):
            known = _begin(weight)
        then, copy = known.copies.get(number, (None, None))
        if copy is None or then != now:
            if copy is not None or known.storage is not weight.untyped_storage():
                known = _begin(weight)
            copy = pack(weight.data_ptr() + offset)
            known.copies[number] = now, copy
        return copy

    return packed


def _begin(weight: Tensor) -> _Packed:
    if id(weight) not in _by_weight:
        weakref.finalize(weight, _by_weight.pop, id(weight), None)
        _watch_optimizers()
    version = None if weight.is_inference() else weight._version
    known = _by_weight[id(weight)] = _Packed(version, weight.untyped_storage(), {})
    return known


@functools.cache
def _watch_optimizers() -> None:
    """A step with `fused=True` counts no version, and may change no line that is sampled."""

    def forget(optimizer: Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if known := _by_weight.get(id(weight)):
                    known.copies.clear()

    register_optimizer_step_post_hook(torch.compiler.disable(forget))


def copies_of(weight: Tensor) -> list[Tensor]:
    known = _by_weight.get(id(weight))
    return [copy for _, copy in known.copies.values()] if known else []
