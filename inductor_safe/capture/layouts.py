"""Strides: the ones real kernels give, and descriptions that hold for any sizes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx.node import map_aggregate

from inductor_safe.compat.core import (
    DisableTorchFunction,
    disable_current_modes,
    set_conj,
    statically_known_true,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
)
from inductor_safe.host.ambient import ProcessState
from inductor_safe.tensors.dummy_tensors import dummy_tensor

log = logging.getLogger("inductor_safe")

SYMBOLIC = (SymInt, SymFloat, SymBool)


@dataclass(frozen=True)
class Nesting:
    """The dimensions that advance through memory, innermost first, and which leave a gap."""

    dims: tuple[tuple[int, bool], ...]

    @classmethod
    def of(cls, sizes: Sequence[int], strides: Sequence[int]) -> Nesting:
        dims, reach = [], 1
        for dim in sorted(range(len(sizes)), key=lambda d: (strides[d], sizes[d] > 1, -d)):
            if strides[dim]:
                dims.append((dim, sizes[dim] > 1 and strides[dim] != reach))
                reach = strides[dim] * sizes[dim] if sizes[dim] > 1 else reach
        return cls(tuple(dims))

    def strides(self, sizes: Sequence[Any]) -> tuple[Any, ...]:
        strides, reach = [0] * len(sizes), 1
        for dim, gap in self.dims:
            strides[dim] = 2 * reach if gap else reach
            reach = strides[dim] * torch.sym_max(sizes[dim], 1)
        return tuple(strides)


def hint(number: Any) -> Any:
    """A number's value in the call being traced, or None if that depends on data."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def hints(numbers: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(hint(number) for number in numbers)


def is_symbolic(tensor: Tensor) -> bool:
    return any(isinstance(n, SymInt) for n in (*tensor.shape, *tensor.stride()))


@dataclass(frozen=True)
class _Described:
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_conj: bool

    @classmethod
    def of(cls, tensor: Tensor) -> _Described:
        return cls(hints(tensor.shape), hints(tensor.stride()), tensor.dtype, tensor.is_conj())

    def stand_in(self, is_divisor: bool) -> Tensor:
        tensor = dummy_tensor(self.sizes, self.strides, self.dtype, is_divisor=is_divisor)
        return tensor.conj() if self.is_conj else tensor


_observed: dict[str, list[Any] | None] = {}
_MOST_OBSERVED = 20_000


def as_the_kernel_gives(
    result: Any, name: str, kernel: Callable[..., Any], args: Any, *, pointwise: bool = False
) -> Any:
    """`result`, a fake of `kernel(*args)`, with the strides and dtypes of the real one.

    Fake kernels get these wrong for some ops, and `reshape`, `contiguous` and `matmul` choose
    their ATen calls by them. The real kernel is asked once, on constant tensors.
    """
    fakes, structure = tree_flatten(result)
    known = True

    def describe(value: Any) -> Any:
        nonlocal known
        if isinstance(value, Tensor):
            described = _Described.of(value)
            known &= None not in described.sizes + described.strides
            return described
        known &= value is None or hint(value) is not None
        return hint(value)

    described = map_aggregate(args, describe)
    if not known:
        return result
    key = f"{name} {ProcessState.current()} {torch.get_num_threads()} {described}"
    if key not in _observed:
        if len(_observed) > _MOST_OBSERVED:
            _observed.clear()
        _observed[key] = _observe(name, kernel, described, pointwise)
    real = _observed[key]
    if real is None or len(real) != len(fakes):
        return result
    return tree_unflatten(list(map(_corrected, fakes, real)), structure)


def as_view_gives(result: Tensor, source: Tensor) -> Tensor:
    """`result`, a fake of `source.view(...)`, with the real strides along its sizes of one.

    They address nothing, but `matmul` chooses by them.
    """
    if 0 in hints(result.shape):
        return result
    strides, following = list(result.stride()), source.stride(-1) if source.dim() else 1
    for dim in reversed(range(result.dim())):
        if statically_known_true(result.size(dim) == 1):
            strides[dim] = following
        following = strides[dim] * result.size(dim)
    if hints(strides) == hints(result.stride()):
        return result
    return result.as_strided(result.shape, strides, result.storage_offset())


def _observe(
    name: str, kernel: Callable[..., Any], described: Any, pointwise: bool
) -> list[Any] | None:
    with disable_current_modes(), DisableTorchFunction():
        try:
            args = map_aggregate(
                described, lambda v: v.stand_in(pointwise) if isinstance(v, _Described) else v
            )
            results = tree_leaves(kernel(*args))
        except (RuntimeError, IndexError, ValueError) as error:
            log.debug("%s refuses constant operands, so its fake strides stand: %s", name, error)
            return None
    dense = [isinstance(r, Tensor) and r.layout == torch.strided for r in results]
    return [_Described.of(r) if ok else type(r) for r, ok in zip(results, dense, strict=True)]


def _corrected(fake: Any, real: _Described | type) -> Any:
    if real is type(None):
        return None
    if (
        not (isinstance(fake, Tensor) and isinstance(real, _Described))
        or _Described.of(fake) == real
    ):
        return fake
    if not is_symbolic(fake):
        sizes, strides = real.sizes, real.strides
    elif hints(fake.shape) == real.sizes:
        sizes, strides = fake.shape, Nesting.of(real.sizes, real.strides).strides(fake.shape)
    else:
        return fake
    corrected = torch.empty_strided(sizes, strides, dtype=real.dtype)
    set_conj(corrected, real.is_conj)
    return corrected
