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
    version: int | None
    sample: int
    layout: Hashable
    nbytes: int
    storage: Any  # while it is held, no new weights can come to lie at the same address
    copies: dict[int, Tensor]


_by_weight: dict[int, _Packed] = {}
_forms: dict[Hashable, int] = {}  # numbered, since a number is quicker to look up


def copies_for(
    form: Hashable, offset: int, pack: Callable[[int], Tensor]
) -> Callable[[Tensor], Tensor]:
    """A function that gives a weight's copy in this form, and packs it again after a change.

    `pack` takes the address that lies `offset` bytes into the weight. A write through `.data`
    counts no version, so a few cache lines of the weight are read at each call too.
    """
    number, sample = _forms.setdefault(form, id(form)), native_code.python_function("sample")

    def packed(weight: Tensor) -> Tensor:
        # A tensor that was made in inference mode counts no versions.
        version = None if weight.is_inference() else weight._version
        known = _by_weight.get(id(weight))
        if (
            known is None
            or known.version != version
            or known.layout != (weight.shape, weight.stride())
            or known.sample != sample(weight, known.nbytes)
        ):
            known = _begin(weight, version, sample)
        copy = known.copies.get(number)
        if copy is None:
            copy = known.copies[number] = pack(weight.data_ptr() + offset)
        return copy

    return packed


def _begin(weight: Tensor, version: int | None, sample: Callable[[Tensor, int], int]) -> _Packed:
    if id(weight) not in _by_weight:
        weakref.finalize(weight, _by_weight.pop, id(weight), None)
        _watch_optimizers()
    nbytes, layout = Placement.of(weight).nbytes, (weight.shape, weight.stride())
    known = _Packed(version, sample(weight, nbytes), layout, nbytes, weight.untyped_storage(), {})
    _by_weight[id(weight)] = known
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
    return list(known.copies.values()) if known else []
