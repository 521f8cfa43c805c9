"""Operands that are built to tell one order of additions from another.

`right` is fixed and positive. Along the terms it takes only three values, so `left` can be chosen
to make terms cancel exactly. What is then left of a sum is its rounding errors, which differ
between any two orders, and which show even in a 16-bit result.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from inductor_safe.engines.native.products.problems import Geometry, Placement, Problem
from inductor_safe.host import environment

# `left` repeats this many different rows. It is a prime, so that it falls in step with no tile.
_PATTERNS = 13
_END_WIDTHS = (3, 6, 12, 24, 48, 160)
# A smaller problem, or one in which few results share a row or a column, gets more rounds.
_CHEAP_WORK, _MORE_ROUNDS = 2**25, 3
# A shorter sum has few pairs to cancel and few roundings, so it takes many samples to see one.
_FEW_TERMS = 32
# Scaled by this, `right` loses no bit unless it is float16, and any term can round to zero.
_SHRINKING = 2.0**-80


@dataclass(frozen=True)
class Specimen:
    patterns: Tensor  # rows by terms
    bias: str
    right: Literal["varied", "even", "shrunk"] = "varied"
    infinite_term: int | None = None  # of `right`


Operands = tuple[Tensor, Tensor, Tensor | None]


class Telling:
    """One set of operands, laid out as the problem's, and the samples to fill them with."""

    def __init__(self, problem: Problem, geometry: Geometry) -> None:
        self._problem, self._terms, self._dtype = problem, geometry.terms, problem.dtype
        self._random = torch.Generator().manual_seed(geometry.terms)
        self._count = min(_PATTERNS, math.prod(geometry.batch) * geometry.rows)
        self._places = torch.arange(self._terms, device="cpu")
        kinds = (self._uniform(self._terms // problem.taps) * 3).long()
        kinds[-1] = 1  # so that the last product can be denormal
        # In float32 the three values lie far apart, so that a product can leave the range.
        far = 2.0**40 if self._dtype == torch.float32 else 1
        scales = torch.tensor([1, 1 / far, far], dtype=torch.float32, device="cpu")
        self._kinds = kinds.repeat_interleave(problem.taps)
        self._scales = scales[self._kinds]
        by_term = ((1 + self._uniform(3)) / 2 * scales)[kinds]
        self._left, self._varied = problem.left.new(self._dtype), self._right(by_term, varied=True)
        # The taps of a convolution cancel only on an image that is the same in every place.
        # Where padding hides some taps, 16 bits show an order only if each tap cancels by itself.
        self._cancels_by_tap = problem.is_padded and problem.taps > 1 and self._dtype.itemsize == 2
        by_term = by_term[-1].repeat(len(by_term)) if self._cancels_by_tap else by_term
        self._even = self._right(by_term, varied=False) if problem.taps > 1 else self._varied
        self._is_shrunk = False
        biases = {"zero": 0.0, "minus zero": -0.0, "plain": 1.0, "small": 2.0**-10}
        self._biases = {name: self._bias(problem.bias, scale) for name, scale in biases.items()}
        is_thin = min(geometry.rows, geometry.columns) < 4
        rounds = _MORE_ROUNDS if is_thin or geometry.work <= _CHEAP_WORK else 1
        # The first two tell the shapes of sums apart, wherever the bias may enter.
        self.samples = [self._cancelling("zero"), self._cancelling("zero")]
        self.samples += [sample for turn in range(rounds) for sample in self._ordinary(turn)]
        if is_thin and self._dtype.itemsize == 2:  # orders may differ only in the last few terms
            widths = (3, 4, 5, 6) * 5
            self.samples[-1:-1] = [self._cancelling("zero", width, stark=True) for width in widths]
        if rounds > 1 and self._terms < _FEW_TERMS and self._dtype == torch.float32:
            self.samples[-1:-1] = [self._alike(share=1, bias="small") for _ in range(_FEW_TERMS)]
        # A library that skips the zeros of `left` would miss the NaNs that infinities make.
        infinite = [replace(self.samples[-1], infinite_term=term) for term in (0, -1)]
        self.samples += [*self._zeros(rounds), *self._extremes()]
        self.with_finite_right = len(self.samples)
        self.samples += infinite

    def _uniform(self, *sizes: int) -> Tensor:
        return torch.rand(sizes, generator=self._random, dtype=torch.float32, device="cpu")

    def _signed(self, *sizes: int) -> Tensor:
        return (1 + self._uniform(*sizes)) * torch.where(self._uniform(*sizes) < 0.5, -1, 1)

    def _right(self, by_term: Tensor, *, varied: bool) -> Tensor:
        whole = self._problem.right.new(self._dtype)
        right = _unexpanded(whole)
        if window := self._problem.window:
            pixel = [1] * (right.dim() - 2)
            by_term = by_term.repeat(window.groups).view(-1, *pixel)
            by_column = self._uniform(len(right), 1, *(right.shape[2:] if varied else pixel))
        else:
            by_term = by_term[:, None]
            by_column = self._uniform(*right.shape[:-2], 1, right.shape[-1])
        by_column = ((1 + by_column) / 4.01).to(self._dtype)
        torch.mul(by_term.to(self._dtype), by_column.expand_as(right), out=right)
        return whole

    def _bias(self, placement: Placement | None, scale: float) -> Tensor | None:
        if placement is None:
            return None
        bias = placement.new(self._dtype)
        own = _unexpanded(bias)
        own.copy_((self._signed(*own.shape) if scale else self._uniform(*own.shape)) * scale)
        return bias

    def _cancelling(
        self, bias: str, width: int | None = None, stark: bool = False, by_tap: bool = False
    ) -> Specimen:
        """Terms of many sizes, in pairs that cancel. With `width`, only those near the two ends.

        With `stark` there are two sizes, so far apart that adding one to the other always rounds.
        """
        places = self._places
        if width:
            places = places[(places < width) | (places >= self._terms - width)]
        kinds = places % self._problem.taps if by_tap else self._kinds[places]
        turns = (kinds + self._uniform(self._count, len(places)).double()).argsort()
        values, draws = self._signed(*turns.shape), self._uniform(*turns.shape)
        values *= 2.0 ** (draws.round() * 14 - 7 if stark else (draws * 20 - 10).floor())
        # Which turns have a partner is the same in every row.
        _, sizes = kinds.unique(return_counts=True)
        ends = sizes.cumsum(0)
        within_kind = self._places[: len(places)] - (ends - sizes).repeat_interleave(sizes)
        values = torch.where(within_kind % 2 == 1, -values.roll(1, 1), values)
        values[:, ends[sizes % 2 == 1] - 1] *= 0 if stark else 2.0**-18
        terms = values.new_zeros(self._count, self._terms).scatter_(1, places[turns], values)
        return Specimen((terms / self._scales).to(self._dtype), bias, "even")

    def _ordinary(self, turn: int) -> Iterator[Specimen]:
        yield self._cancelling("small")
        yield from (self._cancelling("small", width) for width in _END_WIDTHS[turn % 2 :: 2])
        if self._cancels_by_tap:
            taps = self._problem.taps
            for width, stark in itertools.product((None, taps, 2 * taps), (False, True)):
                yield self._cancelling("zero", width, stark, by_tap=True)
        yield from (self._alike(share, "plain") for share in (1, 0.5))

    def _alike(self, share: float, bias: str) -> Specimen:
        """Terms of about one size, of which `share` are not zero."""
        sizes = (self._count, self._terms)
        terms = self._signed(*sizes) * (self._uniform(*sizes) < share)
        return Specimen((terms / self._scales).to(self._dtype), bias)

    def _zeros(self, rounds: int) -> Iterator[Specimen]:
        """Zeros, and products that round to zero, show which chains start from +0.

        One chain that ends in +0 hides all the others, so any term must be able to round to -0.
        """
        sizes, limits = (self._count, self._terms), torch.finfo(self._dtype)
        minus = self._uniform(*sizes) * -0.0
        yield Specimen(minus.to(self._dtype), "minus zero")
        # No product of float16 vanishes. Of our bfloat16 kernels, only pairs keep such a call.
        has_pairs = self._dtype == torch.bfloat16 and environment.has_bfloat16_pairs()
        if self._dtype != torch.float32 and not has_pairs:
            return
        minus, vanishing = minus.to(self._dtype), (minus - limits.smallest_normal).to(self._dtype)
        if self._problem.bias:
            yield Specimen(vanishing, "zero", "shrunk")
        few = self._uniform(*sizes) * self._terms < min(6, self._terms / 2)
        masks = [self._places >= 0, self._places < self._terms - 1, few]
        if rounds > 1:  # the largest power of two reaches every lane, and no tail
            masks += [~few, self._places < 2 ** (self._terms.bit_length() - 1)]
        for vanishes in masks:
            yield Specimen(torch.where(vanishes, vanishing, minus), "minus zero", "shrunk")
        yield Specimen(vanishing * self._signed(*sizes).sign().to(self._dtype), "zero", "shrunk")

    def _extremes(self) -> Iterator[Specimen]:
        sizes, limits = (self._count, self._terms), torch.finfo(self._dtype)
        few = self._uniform(*sizes) * self._terms < 12
        denormal = self._signed(*sizes) * limits.smallest_normal / 4 * (self._scales <= 1) * few
        yield Specimen(denormal.to(self._dtype), "zero")
        if self._dtype == torch.bfloat16:
            yield self._flushed()
        huge = self._signed(*sizes) * (limits.max / 2.01) / self._scales.clamp(min=8) * 8 * few
        huge[2::4, -1], huge[3::4, 0] = math.inf, math.nan
        yield Specimen(huge.to(self._dtype), "plain")
        # A library that pads the terms may multiply an end by 0. A kernel may decline `huge`.
        ends = self._signed(*sizes) / self._scales
        ends[::2, -1], ends[1::2, 0] = math.inf, -math.inf
        yield Specimen(ends.to(self._dtype), "plain")

    def _flushed(self) -> Specimen:
        """A normal result that is smaller if denormal sums or denormal operands count as zero."""
        multiples = torch.tensor([1] * 7 + [16] + [0.5] * 8, dtype=torch.float32, device="cpu")
        multiples = torch.nn.functional.pad(multiples, (0, self._terms - len(multiples)))
        terms = multiples * self._signed(self._count, self._terms).abs()
        limits = torch.finfo(self._dtype)
        return Specimen((terms * limits.smallest_normal).to(self._dtype), "zero")

    def _operands(self, sample: Specimen) -> Operands:
        if self._is_shrunk != (sample.right == "shrunk"):  # in place, as it is as large as a weight
            self._is_shrunk = not self._is_shrunk
            _unexpanded(self._varied).mul_(_SHRINKING if self._is_shrunk else 1 / _SHRINKING)
        right = self._even if sample.right == "even" else self._varied
        return self._left, right, self._biases[sample.bias]

    @contextlib.contextmanager
    def filled(self, index: int) -> Iterator[Operands]:
        sample, left = self.samples[index], _unexpanded(self._left)
        rows = torch.arange(left.numel() // self._terms, device="cpu") % self._count
        left.copy_(sample.patterns.index_select(0, rows).view(left.shape))
        operands = self._operands(sample)
        if (term := sample.infinite_term) is None:
            yield operands
            return
        right = _unexpanded(self._varied)
        terms = right[:, term] if self._problem.window else right[..., term, :]
        before = terms.clone()
        terms.fill_(math.inf)
        yield operands
        terms.copy_(before)

    def with_row_filled(self, index: int, row: int) -> Operands:
        """As `filled`, for one row of the first matrix, and a sample whose `right` is finite."""
        sample, left = self.samples[index], self._left
        line = left[row] if self._problem.window or left.dim() == 2 else left[0, row]
        line.copy_(sample.patterns[row % self._count].view(line.shape))
        return self._operands(sample)


def _unexpanded(tensor: Tensor) -> Tensor:
    sizes = [size if step else 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(sizes, tensor.stride())
