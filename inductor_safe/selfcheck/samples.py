"""The values on which forms are compared with ATen. They are the same on every run."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from inductor_safe.forms.probes import Terms, Values

# Past ATen's grain, so that threads split it, and no multiple of any vector's length.
POINTWISE_LENGTH = 65536 + 8192 + 77
# Next to each other in every combination, special values fill this many elements.
_PAIRS = 8192
# It takes this many 16-bit values to bring a sum within a rounding of float32 of a given number.
_TIE_MAKERS = 5

_FLOATS = (0, 0.1, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 5, 6, 20, 88.5, 103.9, 127, 255, 300, 710, 65504)
_LARGE = (2.0**24 + 1, 2.0**31, 2.0**32 + 5, 2.0**63, 1e30, 1e-8, math.inf)


def specials(dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.bool:
        return torch.tensor([False, True], device="cpu")
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        limits = (info.max, info.tiny, info.tiny * info.eps, info.tiny / 3, 1 + info.eps)
        sizes = [float(size) for size in (*_FLOATS, *_LARGE, *limits)]
        values = [*sizes, *(-size for size in sizes), math.nan]
        return torch.tensor(values, dtype=torch.float64, device="cpu").to(dtype)
    ends = torch.iinfo(dtype)
    sizes = [*range(9), 15, 16, 31, 32, 63, 64, 127, 255, 257, 2**15, 2**24 + 1, 2**31, 2**53 + 1]
    whole = [*sizes, *(-size for size in sizes), ends.min, ends.min + 1, ends.max]
    return torch.tensor(whole, device="cpu").to(dtype)


def sample(values: Values, dtype: torch.dtype, count: int, operand: int) -> torch.Tensor:
    """`count` values. `operand` tells the operands of one call apart."""
    generator = torch.Generator().manual_seed(1000 * count + operand)

    def whole(low: int, high: int) -> torch.Tensor:
        return torch.randint(low, high, (count,), generator=generator, device="cpu")

    if values == "small":
        return whole(0, 5).to(dtype)
    if values == "zeros":
        return ((whole(0, 2) * 2.0 - 1) * 0.0).to(dtype)
    if values == "faint":
        return (whole(1, 64) * 2.0**-77).to(dtype)
    if dtype.is_floating_point:
        normal = torch.randn(count, generator=generator, dtype=torch.float64, device="cpu")
        result = (normal * 2.0 ** whole(-4, 4)).to(dtype)
    else:
        result = (
            whole(0, 2).bool()
            if dtype == torch.bool
            else (whole(-(2**62), 2**62) >> whole(0, 63)).to(dtype)
        )
    if values == "ordinary":
        return result
    _add_hard_values(result, operand, whole(-(2**63), 2**63 - 1))
    if values == "nonzero":  # nor -1, over which the lowest integer overflows
        result[(result == 0) | (result == -1)] = 3
    return result


def cancelling(shape: Sequence[int], dim: int, dtype: torch.dtype, seed: int = 0) -> torch.Tensor:
    """Values of very different sizes, each with its negative somewhere along `dim`."""
    generator = torch.Generator().manual_seed(seed)
    rows, length = math.prod(shape) // shape[dim], shape[dim]

    def uniform(columns: int) -> torch.Tensor:
        return torch.rand(rows, columns, generator=generator, dtype=torch.float64, device="cpu")

    if not dtype.is_floating_point:
        return (uniform(length) * 2**62).to(dtype).view(*shape)
    half = torch.exp2(uniform((length + 1) // 2) * 20 - 13)
    paired = torch.cat(
        (-half[:, length % 2 :], half[:, length % 2 :], half[:, : length % 2] * 0), 1
    )
    mixed = paired.gather(1, uniform(length).argsort(1)).to(dtype)
    others = [size for d, size in enumerate(shape) if d != dim]
    return mixed.view(*others, length).movedim(-1, dim).contiguous()


def tying(shape: Sequence[int], terms: Terms, dtype: torch.dtype, seed: int = 0) -> torch.Tensor:
    """Values whose exact norm, or sum of exponentials, along dimension 1 is halfway between two
    numbers of `dtype`. The last bit of a float32 sum then decides how the result is rounded."""
    generator = torch.Generator().manual_seed(seed)
    rows, length, power = math.prod(shape) // shape[1], shape[1], 1 + (terms == "squares")
    is_norm, step = terms != "exponentials", torch.finfo(dtype).eps

    def uniform(columns: int) -> torch.Tensor:
        return torch.rand(rows, columns, generator=generator, dtype=torch.float64, device="cpu")

    def add_up(values: torch.Tensor) -> torch.Tensor:
        return (values.double() ** power if is_norm else values.double().exp()).sum(1, keepdim=True)

    # Of sizes so far apart that float32 cannot add them exactly.
    spread = uniform(length - _TIE_MAKERS) * (20 if terms == "magnitudes" else 9)
    drawn = torch.exp2(6 - spread) if is_norm else spread.amin(1, keepdim=True) - spread
    values = drawn.to(dtype)
    result = add_up(values) ** (1 / power)
    unit = torch.exp2(result.log2().floor()) * step
    goal = (((result / unit - 0.5).ceil() + 0.5) * unit) ** power
    for _ in range(_TIE_MAKERS):  # each fills most of what the one before it left
        gap = (goal - add_up(values)).clamp_min(0)
        filler = gap ** (1 / power) * (1 - step) if is_norm else gap.log() * (1 + step)
        values = torch.cat((values, filler.to(dtype)), 1)
    mixed = values.gather(1, uniform(length).argsort(1))
    return mixed.view(shape[0], *shape[2:], length).movedim(-1, 1).contiguous()


def _add_hard_values(result: torch.Tensor, operand: int, random: torch.Tensor) -> None:
    special, count = specials(result.dtype), len(result)
    picks = special[random.abs() % len(special)]
    if count < POINTWISE_LENGTH:  # sparse, so that most rows of a reduction stay finite
        rare = (random >> 20) % 29 == 0
        result[rare] = picks[rare]
        return
    places = torch.arange(_PAIRS, device="cpu")
    paired = special[places // len(special) ** min(operand, 1) % len(special)]
    result[:_PAIRS] = paired if operand < 2 else picks[:_PAIRS]
    result[-31:] = picks[-31:]
    if result.dtype.itemsize == 2 and operand == 0:
        every = torch.arange(65536, device="cpu").to(torch.int16)
        result[_PAIRS : _PAIRS + 65536] = every.view(result.dtype)
    elif result.dtype.is_floating_point:  # any bits at all, NaNs with payloads among them
        result[_PAIRS : 2 * _PAIRS] = random.view(result.dtype)[:_PAIRS]
