"""How a form describes the calls on which it is compared with ATen."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

Values = Literal["hard", "ordinary", "zeros", "nonzero", "small", "loud_end", "faint"]
Terms = Literal["magnitudes", "squares", "exponentials"]


@dataclass(frozen=True)
class Sample:
    """A tensor argument. With no shape it is a long pointwise operand, of the dtype under test."""

    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None
    # hard: zeros, denormals, extremes, NaN and every 16-bit value, among random ones.
    # ordinary: finite, of mixed size and sign. zeros: of both signs. small: 0 to 4.
    # loud_end: ordinary, but the last few of each row outweigh the rest.
    # faint: so small that their squares are denormal in float32, and so inexact.
    values: Values = "hard"
    gapped: bool = False  # in rows with gaps between them
    # Along this dimension the values cancel, so that a sum is nothing but its rounding errors.
    cancels_along: int | None = None
    # Along dimension 1 these terms add up to a tie in 16 bits, which the order of the sum breaks.
    ties: Terms | None = None


@dataclass(frozen=True, eq=False)
class Probe:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    op: Any  # None: the form's first op
    only: tuple[torch.dtype, ...] | None


def probe(
    *args: Any, op: Any = None, only: tuple[torch.dtype, ...] | None = None, **kwargs: Any
) -> Probe:
    return Probe(args, kwargs, op, only)


class TestedDtype:
    """Stands for the dtype under test in a probe's arguments."""


X = Sample()
MASK = Sample(dtype=torch.bool)
ZEROS = Sample(values="zeros")
NONZERO = Sample(values="nonzero")
SMALL = Sample(values="small")
DTYPE = TestedDtype()

UNARY = (probe(X),)
BINARY = (probe(X, X),)


def ordinary(*shape: int) -> Sample:
    return Sample(shape, values="ordinary")


def sum_along(dim: int, *shape: int) -> Probe:
    return probe(Sample(shape, cancels_along=dim), [dim])


def tied(terms: Terms, *shape: int) -> Sample:
    return Sample(shape, ties=terms)


def hard(*shape: int) -> Sample:
    return Sample(shape)


def indices(*shape: int) -> Sample:
    return Sample(shape, torch.int64, "small")


# Rows shorter than a vector, with a tail, and long.
ROWS = [hard(301, 7), ordinary(301, 3), ordinary(301, 63), ordinary(67, 1003)]
