"""One call of a product, described by all that may decide eager's order of additions."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inductor_safe.ir.dtypes import short_name
from inductor_safe.tensors.overlap import may_overlap

ALIGNMENT = 64
_FEWEST_16_BIT_TERMS = 16
SPARE_PLACES = 16  # the kernels read whole vectors from a convolution's table of places


class Placement(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int  # in bytes

    @classmethod
    def of(cls, tensor: Tensor) -> Placement:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.data_ptr() % ALIGNMENT)

    @property
    def span(self) -> int:
        return 1 + sum((n - 1) * step for n, step in zip(self.sizes, self.strides, strict=True))

    def overlaps(self, first_dim: int) -> bool:
        """Whether elements share memory. A dimension before `first_dim` may be expanded."""
        dims = enumerate(zip(self.strides, self.sizes, strict=True))
        return may_overlap(dim for d, dim in dims if d >= first_dim or dim[0])

    def new(self, dtype: torch.dtype) -> Tensor:
        """Weights that are mapped from a file may start at any byte."""
        memory = torch.UntypedStorage(self.span * dtype.itemsize + ALIGNMENT, device="cpu")
        shifted = memory[(self.misalignment - memory.data_ptr()) % ALIGNMENT :]
        return torch.empty(0, dtype=dtype, device="cpu").set_(shifted, 0, self.sizes, self.strides)


class Strides(NamedTuple):
    """`Operand` and `Result` of product_plan.h. An operand's `across` goes from term to term."""

    offset: int
    outer: int
    inner: int
    line: int
    across: int

    def from_line(self, line: int, across: int = 0) -> Strides:
        return self._replace(offset=self.offset + line * self.line + across * self.across)

    def turned(self) -> Strides:
        return self._replace(line=self.across, across=self.line)


class Rectangle(NamedTuple):
    row: int
    rows: int
    column: int
    columns: int

    def cut(self, matrix: Tensor) -> Tensor:
        return matrix.narrow(-2, self.row, self.rows).narrow(-1, self.column, self.columns)


@dataclass(frozen=True)
class Geometry:
    """A problem as the kernels see it: a batch of matrices, each of rows by columns."""

    batch: tuple[int, int]
    rows: int
    columns: int
    terms: int
    left: Strides
    right: Strides
    bias: Strides
    out: Strides

    @property
    def work(self) -> int:
        return math.prod(self.batch) * self.rows * self.columns * self.terms

    def turned(self) -> Geometry:
        sizes = (self.batch, self.columns, self.rows, self.terms)
        return Geometry(*sizes, self.right, self.left, self.bias.turned(), self.out.turned())

    def within(self, part: Rectangle, is_convolution: bool) -> Geometry:
        # A convolution's offset counts in its table of places.
        right = self.right._replace(offset=part.column) if is_convolution else None
        return replace(
            self,
            rows=part.rows,
            columns=part.columns,
            left=self.left.from_line(part.row),
            right=right or self.right.from_line(part.column),
            bias=self.bias.from_line(part.row, part.column),
            out=self.out.from_line(part.row, part.column),
        )

    def matrices(self, out: Tensor) -> Tensor:
        return out.as_strided((*self.batch, self.rows, self.columns), self.out[1:])


class Window(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


def by_aten(window: Window | None, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """Of a convolution, the weights are `left` and the images are `right`."""
    if window:
        no_padding = (0,) * len(window.stride)
        return torch.convolution(right, left, bias, *window[:3], False, no_padding, window.groups)
    if left.dim() == 2:
        return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)
    return torch.bmm(left, right) if bias is None else torch.baddbmm(bias, left, right)


@dataclass(frozen=True)
class Problem:
    dtype: torch.dtype
    left: Placement
    right: Placement
    bias: Placement | None
    window: Window | None
    is_frozen: bool
    threads: int
    switches: tuple[Any, ...]  # torch's other settings that choose among its kernels

    @property
    def taps(self) -> int:
        return math.prod(self.left.sizes[2:]) if self.window else 1

    @property
    def is_padded(self) -> bool:
        return bool(self.window and any(self.window.padding))

    @property
    def name(self) -> str:
        left, right = ("x".join(map(str, side.sizes)) for side in (self.left, self.right))
        sizes = f"convolution_{right}_{left}" if self.window else f"product_{left}_{right}"
        return f"{sizes}_{short_name(self.dtype)}"

    def obstacle(self) -> str | None:
        """Why neither the kernels nor the probes can take these operands."""
        placements = [side for side in (self.left, self.right, self.bias) if side]
        if any(0 in side.sizes for side in placements):
            return "an operand is empty"
        if self.dtype.itemsize == 2 and self._fewest_terms() < _FEWEST_16_BIT_TERMS:
            return "a 16-bit sum of so few terms hides its order"
        if self.dtype.itemsize == 2 and self.is_padded and self.left.sizes[1] == 1:
            return "a 16-bit sum over one channel hides its order at the border"
        batch_dims = 0 if self.window else len(self.left.sizes) - 2
        if self.left.overlaps(batch_dims) or self.right.overlaps(batch_dims):
            return "an operand's elements share memory"
        if self.bias and self.bias.overlaps(len(self.bias.sizes)):
            return "the bias's elements share memory"
        return None

    def _fewest_terms(self) -> int:
        """Of any result. Taps in the padding do not count, nor do results that have no others."""
        if not self.window:
            return self.left.sizes[-1]
        terms = self.left.sizes[1]
        axes = zip(self.left.sizes[2:], self.right.sizes[2:], *self.window[:3], strict=True)
        for taps, size, stride, padding, dilation in axes:
            reach = range(0, taps * dilation, dilation)
            starts = range(-padding, size + padding - reach[-1], stride)
            near_ends = (*starts[: padding + 1], *starts[-padding - 1 :])
            inside = (sum(0 <= start + tap < size for tap in reach) for start in near_ends)
            terms *= min(filter(None, inside), default=0)
        return terms

    def geometry(self, out: Placement) -> Geometry:
        if self.window:
            return self._convolution(self.window, out)
        batch, rows, columns = (1, *out.sizes)[-3:]
        left, right, result = ((0, *side.strides)[-3:] for side in (self.left, self.right, out))
        steps = zip(self.bias.sizes, self.bias.strides, strict=True) if self.bias else ()
        bias = (0, 0, 0, *(step if size > 1 else 0 for size, step in steps))[-3:]
        return Geometry(
            (1, batch),
            rows,
            columns,
            self.left.sizes[-1],
            Strides(0, 0, *left),
            Strides(0, 0, *right).turned(),
            Strides(0, 0, *bias),
            Strides(0, 0, *result),
        )

    def _convolution(self, window: Window, out: Placement) -> Geometry:
        """The weights are taken to be contiguous: the launch makes them so."""
        rows, channels = self.left.sizes[0] // window.groups, self.left.sizes[1]
        terms, columns = channels * self.taps, math.prod(out.sizes[2:])
        image, channel = self.right.strides[:2]
        bias = self.bias.strides[0] if self.bias else 0
        pixel = next(
            (out.strides[d] for d in range(len(out.sizes) - 1, 1, -1) if out.sizes[d] > 1), 1
        )
        return Geometry(
            (out.sizes[0], window.groups),
            rows,
            columns,
            terms,
            Strides(0, 0, rows * terms, terms, 1),
            Strides(0, image, channels * channel, columns + SPARE_PLACES, channel),
            Strides(0, 0, rows * bias, bias, 0),
            Strides(0, out.strides[0], rows * out.strides[1], out.strides[1], pixel),
        )
