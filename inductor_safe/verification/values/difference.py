"""How one value departs from eager's: the kind of fault, its extent, and an example."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from inductor_safe.tensors.bits import as_integers, differing, elements, inner_tensors, same_bits
from inductor_safe.verification.values.nesting import Outline

# A float is "rounded" differently if it is within this many epsilons of the tensor's scale.
_ROUNDING_EPSILONS = {1: 2, 2: 8, 4: 1024, 8: 1024}


class Kind(enum.Enum):
    """Gravest first."""

    ERROR = "error"
    STRUCTURE = "type or shape"
    NAN = "NaN"
    INFINITY = "infinity"
    FLIPPED_BOOL = "flipped bool"
    INDEX = "flipped index or integer"
    VALUE = "wrong value"
    BITS = "other bits"  # where only digests were kept
    GENERATOR = "random state"
    ALIASING = "shared memory"
    STRIDES = "strides"
    SIGN_OF_ZERO = "sign of zero"
    ROUNDING = "rounding"

    @property
    def rank(self) -> int:
        return list(Kind).index(self)


@dataclass(frozen=True)
class Difference:
    """`expected` and `actual` are text, so that NaN and infinity survive JSON."""

    where: str
    kind: Kind
    expected: str
    actual: str
    index: tuple[int, ...] | None = None
    count: int | None = None
    total: int | None = None
    ulps: int | None = None

    @property
    def gravity(self) -> tuple[int, int]:
        """A sort key that puts gross faults before last-bit ones."""
        return self.kind.rank, -(self.ulps or 0)

    @property
    def extent(self) -> str:
        parts = [self.kind.value]
        if self.count is not None:
            parts.append(f"{self.count} of {self.total} elements differ")
        if self.ulps:
            parts.append(f"worst {self.ulps} ULP{'s' if self.ulps > 1 else ''}")
        return ", ".join(parts)

    @property
    def example(self) -> str:
        place = f"at {list(self.index)} " if self.index else ""
        return f"{place}expected {self.expected}, got {self.actual}"

    def __str__(self) -> str:
        return f"{self.where}: {self.extent}; {self.example}"


def compare_leaves(
    actual: Mapping[str, Any], expected: Mapping[str, Any], *, strides: bool = False
) -> list[Difference]:
    """Compare two results that have been taken apart into labelled leaves. Gravest first."""
    found = []
    for where in {**expected, **actual}:
        if where not in actual or where not in expected:
            sides = (_outline(s[where]) if where in s else "nothing" for s in (expected, actual))
            found.append(Difference(where, Kind.STRUCTURE, next(sides), next(sides)))
        elif difference := compare_values(where, actual[where], expected[where], strides=strides):
            found.append(difference)
    return sorted(found, key=lambda difference: difference.gravity)


def compare_values(
    where: str, actual: Any, expected: Any, *, strides: bool = False
) -> Difference | None:
    """Compare two leaves of a result."""
    if isinstance(actual, Tensor) and isinstance(expected, Tensor):
        if not same_bits(actual, expected):
            return _describe(where, actual, expected)
        if strides and significant_strides(actual) != significant_strides(expected):
            return Difference(where, Kind.STRIDES, str(expected.stride()), str(actual.stride()))
        return None
    if type(actual) is not type(expected):
        return Difference(where, Kind.STRUCTURE, _outline(expected), _outline(actual))
    # Unlike ==, repr tells the two zeros apart and takes all NaNs for one value.
    inexact = isinstance(actual, float | complex)
    if repr(actual) == repr(expected) if inexact else actual == expected:
        return None
    kind = {bool: Kind.FLIPPED_BOOL, Outline: Kind.STRUCTURE}.get(type(actual), Kind.VALUE)
    return Difference(where, kind, repr(expected), repr(actual))


def significant_strides(tensor: Tensor) -> list[int]:
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return []
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _outline(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value) if isinstance(value, Outline | None) else type(value).__name__
    shape = [list(row.shape) for row in value.unbind()] if value.is_nested else list(value.shape)
    layout = "" if value.layout == torch.strided else f" {value.layout}"
    device = "" if value.is_cpu else f" on {value.device}"
    return f"{value.dtype}{shape}{layout}{device}"


def _describe(where: str, actual: Tensor, expected: Tensor) -> Difference:
    if _outline(actual) != _outline(expected):
        return Difference(where, Kind.STRUCTURE, _outline(expected), _outline(actual))
    for name, part in inner_tensors(expected).items():
        if not same_bits(other := inner_tensors(actual).get(name, actual), part):
            return _describe(f"{where}.{name}", other, part)
    if inner_tensors(actual):
        return Difference(where, Kind.STRUCTURE, type(expected).__name__, type(actual).__name__)
    if expected.is_nested:
        actual, expected = (
            torch.cat([r.flatten() for r in t.unbind()]) for t in (actual, expected)
        )
    if expected.is_quantized and not same_bits(actual.dequantize(), expected.dequantize()):
        actual, expected = actual.dequantize(), expected.dequantize()
    got, want = elements(actual).cpu(), elements(expected).cpu()
    mask = differing(got, want)
    ulps = None
    if want.is_floating_point():
        kind, place, ulps = _classify_floats(got.flatten(), want.flatten(), mask.flatten())
    else:
        kind = Kind.FLIPPED_BOOL if want.dtype == torch.bool else Kind.INDEX
        place = _first(mask.flatten())
    index = _unravel(place, want.shape)
    shown = repr(want[index].item()), repr(got[index].item())
    count = int((mask.any(-1) if expected.is_complex() else mask).count_nonzero())
    return Difference(where, kind, *shown, index, count, expected.numel(), ulps)


def _classify_floats(got: Tensor, want: Tensor, mask: Tensor) -> tuple[Kind, int, int | None]:
    """The gravest kind present, the place of an example of it, and the worst finite distance."""
    places = mask.nonzero().flatten()
    wrong, right = (as_integers(side)[places].view(want.dtype) for side in (got, want))
    a, b = wrong.double(), right.double()
    finite = a.isfinite() & b.isfinite()
    ulps, worst = None, 0
    if finite.any():
        up, down = _ordinals(wrong), _ordinals(right)
        # The distance can exceed int64 only across zero, where float64 is near enough to rank.
        across = (up < 0) != (down < 0)
        distance = torch.where(across, up.double() - down.double(), (up - down).double()).abs()
        worst = int(distance.masked_fill(~finite, -1).argmax())
        ulps = abs(int(up[worst]) - int(down[worst]))
    if (nan := a.isnan() | b.isnan()).any():
        return Kind.NAN, int(places[_first(nan)]), ulps
    if not finite.all():
        return Kind.INFINITY, int(places[_first(~finite)]), ulps
    if not ulps:
        return Kind.SIGN_OF_ZERO, int(places[0]), ulps
    # Cancellation makes a last-bit error many ULPs wide, so size is judged against the tensor.
    wide = want if want.element_size() > 1 else want.float()
    scale = wide.nan_to_num(0, 0, 0).abs_().max().item()
    slack = _ROUNDING_EPSILONS[want.element_size()]
    error = (a - b).abs()
    if ulps > slack and error.max() > slack * torch.finfo(want.dtype).eps * scale:
        return Kind.VALUE, int(places[error.argmax()]), ulps
    if (zeros := (a == 0) & (b == 0)).any():
        return Kind.SIGN_OF_ZERO, int(places[_first(zeros)]), ulps
    return Kind.ROUNDING, int(places[worst]), ulps


def _ordinals(values: Tensor) -> Tensor:
    """Floats numbered so that neighbours differ by one, and both zeros are 0."""
    patterns = as_integers(values)
    magnitude = (patterns & torch.iinfo(patterns.dtype).max).long()
    return torch.where(patterns < 0, -magnitude, magnitude)


def _first(mask: Tensor) -> int:
    return int(mask.to(torch.uint8).argmax())


def _unravel(place: int, shape: torch.Size) -> tuple[int, ...]:
    index = []
    for size in reversed(shape):
        place, position = divmod(place, size)
        index.append(position)
    return tuple(reversed(index))
