"""Operands that are built to tell one order of additions from another.

Their terms come in pairs that cancel. What is then left of a sum is its rounding errors,
which differ between any two orders, and which show even in a 16-bit result. Each operand repeats a
few different lines. Their numbers are primes, so that they fall in step with no tile.
"""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from inductor_safe.kernels.placement import Placement, unexpanded

SIGNED_LINES, PLAIN_LINES = 13, 31
_MOST_VALUES, _LAST_TERMS = 1 << 16, 4
# No value is as large as twice this power of two.
TOP = 5


def _uniform(seed: int, *sizes: int) -> Tensor:
    source = torch.Generator().manual_seed(seed)
    return torch.rand(sizes, generator=source, dtype=torch.float32, device="cpu")


@functools.lru_cache(maxsize=16)
def _pairing(terms: int, seed: int) -> tuple[Tensor, Tensor]:
    """For each term its pair, and the sign that makes the two cancel."""
    turns = _uniform(terms + seed, terms).argsort()
    return turns // 2, 1.0 - 2 * (turns % 2).float()


@functools.lru_cache(maxsize=64)
def lines(
    dtype: torch.dtype,
    terms: int,
    pairing: int,
    seed: int = 0,
    *,
    signed: bool,
    taps: int = 1,
    even: bool = False,
    alone: bool = False,
) -> Tensor:
    """Lines by terms by taps. Any `signed` line cancels against any unsigned one of its `pairing`.

    With `even`, all values are of about one size, and so are the errors. With `alone`, the other
    operand has no small values, so this one has more and smaller ones.
    """
    count = SIGNED_LINES if signed else PLAIN_LINES
    count = min(count, max(3, _MOST_VALUES // (terms * taps)))
    pairs, signs = _pairing(terms, pairing)
    seed += pairing
    digits, sides, sizes = _uniform(2 * seed + signed, 3, count, (terms + 1) // 2, taps)
    if dtype == torch.int8:
        return (digits * 256 - 128).floor().index_select(1, pairs).to(dtype)
    if dtype.itemsize == 2:  # their products are exact, so sums round only if sizes lie far apart
        share, least = (0.5, 13) if alone else (0.3, 8)
        if signed:  # orders often differ only in the last terms, so those get both sizes
            last = pairs[-_LAST_TERMS:]
            is_large = (torch.arange(len(last), device="cpu") + pairing) % 2
            sizes[:, last] = share * (sizes[:, last] + is_large[:, None])
        drop = (sizes < share) * (least + (sizes * 10).floor())
    else:
        spreads = torch.tensor(((2,) if even else (3, 0, 10)) * (count + 2), device="cpu")
        drop = (sizes * spreads[seed % 3 :][:count, None, None]).floor()
    values = ((1 + digits) * (TOP - drop).exp2()).copysign(sides - 0.5)
    if terms % 2 and (even or dtype.itemsize == 2):  # the odd one out would hide the errors
        values[:, -1] *= 2.0**-10
    values = values.index_select(1, pairs)
    if signed and dtype.itemsize == 4:
        # If the halves of each pair were rounded alike, their errors would cancel too.
        values *= 1 + _uniform(seed, *values.shape) * 2.0**-20
    return (values * signs[:, None] if signed else values).to(dtype)


def fill(matrices: Tensor, table: Tensor) -> None:
    """Repeat the lines of `table` down each of the matrices."""
    matrices, period = unexpanded(matrices), len(table)
    *batch, height, width = matrices.shape
    table = table[:, :width]
    if math.prod(batch) > 1:  # each starts at another line
        turns = torch.arange(height + sum(batch), device="cpu") % period
        steps = (width,) * (len(batch) + 1)
        matrices.copy_(table[turns].as_strided(matrices.shape, (*steps, 1)))
        return
    matrix = matrices[(0,) * len(batch)]
    if matrix.stride(0) == 1 and height > 16 * period:  # so that the copy has long runs
        table = table.t().repeat(1, 8).t()
    repeat(matrix, table)


def repeat(tensor: Tensor, table: Tensor) -> None:
    """Along the first dimension."""
    whole = len(tensor) // len(table) * len(table)
    if whole:
        tensor[:whole].unflatten(0, (-1, len(table))).copy_(table)
    tensor[whole:].copy_(table[: len(tensor) - whole])


def bias(placement: Placement | None, seed: int) -> Tensor | None:
    """It is about as large as the errors, so its place in the order shows."""
    if placement is None:
        return None
    tensor = placement.empty()
    own = unexpanded(tensor)
    digits, sizes = _uniform(seed, 2, *own.shape)
    reach = 12 if placement.dtype.itemsize == 4 else 2
    own.copy_((digits - 0.5) * (sizes * reach - 9).floor().exp2())
    return tensor
