"""Operands that are built to tell one order of additions from another.

`right` is fixed and positive. Along the terms it takes only three values, so `left` can be chosen
to make terms cancel exactly. What is then left of a sum is its rounding errors, which differ
between any two orders, and which show even in a 16-bit result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from inductor_safe.engines.native.products.problems import Geometry, Placement, Problem

# `left` repeats this many different rows. It is a prime, so that it falls in step with no tile.
_PATTERNS = 13
_END_WIDTHS = (3, 6, 12, 24, 48, 160)
# A smaller problem, or one in which few results share a row or a column, gets more rounds.
_CHEAP_WORK, _MORE_ROUNDS = 2**25, 3


@dataclass(frozen=True)
class Specimen:
    patterns: Tensor  # rows by terms
    bias: str
    has_infinite_right: bool = False


class Telling:
    """One set of operands, laid out as the problem's, and the samples to fill them with."""

    def __init__(self, problem: Problem, geometry: Geometry) -> None:
        self._problem, self._terms = problem, geometry.terms
        self._random = torch.Generator().manual_seed(geometry.terms)
        self.left, self.right = problem.left.new(problem.dtype), problem.right.new(problem.dtype)
        self._count = min(_PATTERNS, math.prod(geometry.batch) * geometry.rows)
        self._fill_right()
        scales = {"zero": 0.0, "minus zero": -0.0, "plain": 1.0, "small": 2.0**-10}
        self._biases = {name: self._bias(problem.bias, scale) for name, scale in scales.items()}
        is_thin = min(geometry.rows, geometry.columns) < 4
        rounds = _MORE_ROUNDS if is_thin or geometry.work <= _CHEAP_WORK else 1
        # The first two tell the shapes of sums apart, wherever the bias may enter.
        self.samples = [self._sample(self._cancelling(), "zero") for _ in range(2)]
        self.samples += [*self._special(), *(s for k in range(rounds) for s in self._ordinary(k))]
        self.samples.append(Specimen(self.samples[-1].patterns, "plain", has_infinite_right=True))

    def _uniform(self, *sizes: int) -> Tensor:
        return torch.rand(sizes, generator=self._random, dtype=torch.float32, device="cpu")

    def _signed(self, *sizes: int) -> Tensor:
        return (1 + self._uniform(*sizes)) * torch.where(self._uniform(*sizes) < 0.5, -1, 1)

    def _fill_right(self) -> None:
        """The three values lie far apart, so that a sample can make a product leave the range."""
        problem, taps = self._problem, self._problem.taps
        kinds = (self._uniform(self._terms // taps) * 3).long()
        kinds[-1] = 1  # so that a sample can make the last product vanish
        far = 1 if problem.dtype == torch.float16 else 2.0**40
        scales = torch.tensor([1, 1 / far, far], dtype=torch.float32, device="cpu")
        by_term = ((1 + self._uniform(3)) / 2 * scales)[kinds]
        self._kinds, self._scales = (
            kinds.repeat_interleave(taps),
            scales[kinds].repeat_interleave(taps),
        )
        self._groups = self._kinds * taps + torch.arange(self._terms, device="cpu") % taps
        right = _unexpanded(self.right)
        if problem.window:
            by_term = by_term.repeat(problem.window.groups).view(-1, *[1] * (right.dim() - 2))
            by_column = self._uniform(len(right), 1, *right.shape[2:])
        else:
            by_term, by_column = (
                by_term[:, None],
                self._uniform(*right.shape[:-2], 1, right.shape[-1]),
            )
        by_column = (1 + by_column) / 4.01
        torch.mul(by_term.to(problem.dtype), by_column.to(problem.dtype), out=right)

    def _bias(self, placement: Placement | None, scale: float) -> Tensor | None:
        if placement is None:
            return None
        bias = placement.new(self._problem.dtype)
        own = _unexpanded(bias)
        own.copy_(self._signed(*own.shape) * scale) if scale else own.fill_(scale)
        return bias

    def _sample(self, products: Tensor, bias: str) -> Specimen:
        return Specimen((products / self._scales).to(self._problem.dtype), bias)

    def _cancelling(self, width: int | None = None) -> Tensor:
        """Terms of many sizes, in pairs that cancel. With `width`, only those near the two ends."""
        count, terms = self._count, self._terms
        places = torch.arange(terms, device="cpu")
        if width:
            places = places[(places < width) | (places >= terms - width)]
        groups = self._groups[places]
        turns = (groups + self._uniform(count, len(places)).double()).argsort()
        values = self._signed(*turns.shape) * 2.0 ** (self._uniform(*turns.shape) * 20 - 10).floor()
        # Which turns have a partner is the same in every row.
        _, sizes = groups.unique(return_counts=True)
        ends = sizes.cumsum(0)
        is_second = (
            torch.arange(len(places), device="cpu") - (ends - sizes).repeat_interleave(sizes)
        ) % 2 == 1
        values = torch.where(is_second, -values.roll(1, 1), values)
        values[:, ends[sizes % 2 == 1] - 1] *= 2.0**-18
        return values.new_zeros(count, terms).scatter_(1, places[turns], values)

    def _ordinary(self, turn: int) -> Iterator[Specimen]:
        yield self._sample(self._signed(self._count, self._terms), "plain")
        yield self._sample(self._cancelling(), "small")
        for k, width in enumerate(_END_WIDTHS):
            if k % 2 == turn % 2:
                yield self._sample(self._cancelling(width), "small")
        yield self._sample(
            self._signed(self._count, self._terms)
            * (self._uniform(self._count, self._terms) < 0.5),
            "plain",
        )

    def _special(self) -> Iterator[Specimen]:
        sizes, dtype = (self._count, self._terms), self._problem.dtype
        limits = torch.finfo(dtype)
        smallest = limits.smallest_normal * limits.eps
        zeros = self._uniform(*sizes) * -0.0
        yield Specimen(zeros.to(dtype), "minus zero")
        # Products that round to -0 show which chains started from +0: all, or a few of them.
        vanishing = torch.where(self._kinds == 1, -smallest, zeros)
        yield Specimen(vanishing.to(dtype), "minus zero")
        if dtype == torch.bfloat16:
            # Its products are exact, so only those out of range show where FMA is used.
            is_early = torch.arange(self._terms, device="cpu") < self._terms // 2
            yield Specimen(torch.where(is_early, vanishing, zeros).to(dtype), "minus zero")
            overflowing = torch.where(is_early, 2.0**100, -(2.0**100)) * (self._kinds == 2)
            yield Specimen((overflowing + zeros).to(dtype), "plain")
            last = zeros.clone()
            last[:, -1] = -smallest
            yield Specimen(last.to(dtype), "minus zero")
        few = self._uniform(*sizes) * self._terms < 12
        mixed = torch.where(few, vanishing, zeros)
        denormal = self._signed(*sizes) * limits.smallest_normal / 4 * (self._kinds != 2)
        mixed[1::2] = (denormal * few)[1::2]
        yield Specimen(mixed.to(dtype), "minus zero")
        if self._count == 1:
            yield Specimen((denormal * few).to(dtype), "zero")
        # Products that overflow show whether they are rounded before they are added.
        huge = self._signed(*sizes) * (limits.max / 2.01) / self._scales.clamp(min=8) * 8 * few
        huge[2::4, -1], huge[3::4, 0] = math.inf, math.nan
        yield Specimen(huge.to(dtype), "plain")

    def fill(self, sample: Specimen) -> Tensor | None:
        """Fills the operands, and returns the bias."""
        left = _unexpanded(self.left)
        rows = torch.arange(left.numel() // self._terms, device="cpu") % self._count
        left.copy_(sample.patterns.index_select(0, rows).view(left.shape))
        return self._biases[sample.bias]

    def fill_row(self, sample: Specimen, row: int) -> Tensor | None:
        """As `fill`, for one row of the first matrix."""
        line = self.left[row] if self._problem.window or self.left.dim() == 2 else self.left[0, row]
        line.copy_(sample.patterns[row % self._count].view(line.shape))
        return self._biases[sample.bias]

    def first_terms_of_right(self) -> Tensor:
        right = _unexpanded(self.right)
        return right[:, 0] if self._problem.window else right[..., 0, :]


def _unexpanded(tensor: Tensor) -> Tensor:
    sizes = [size if step else 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(sizes, tensor.stride())
