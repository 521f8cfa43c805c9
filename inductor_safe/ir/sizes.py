"""Sizes and strides: Python ints, or expanded sympy polynomials under dynamic shapes."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import sympy

Size: TypeAlias = Any  # int | sympy.Expr; sympy has no type information
Hints: TypeAlias = Mapping[sympy.Symbol, int]


def tidy(size: Size) -> Size:
    """The one spelling of a size, so that equal sizes compare equal."""
    return size if isinstance(size, int) else _expanded(size)


@functools.lru_cache(maxsize=8192)
def _expanded(size: Size) -> Size:
    size = sympy.expand(size, deep=False) if size.is_Function else sympy.expand(size)
    return int(size) if size.is_Integer else size


def product(sizes: Iterable[Size]) -> Size:
    total = 1
    for size in sizes:
        total = total * size
    return tidy(total)


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor` if that is whole for all values of the symbols."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if size % divisor == 0 else None
    return _cancelled(size, divisor)


@functools.lru_cache(maxsize=8192)
def _cancelled(size: Size, divisor: Size) -> Size | None:
    ratio = sympy.sympify(size) / divisor
    ratio = sympy.cancel(ratio) if isinstance(divisor, sympy.Add) else sympy.expand(ratio)
    return tidy(ratio) if ratio.as_numer_denom()[1] == 1 else None


def surely_less(a: Size, b: Size) -> bool:
    gap = tidy(b - a)
    return gap > 0 if isinstance(gap, int) else bool(gap.is_positive)


def hint(size: Size, hints: Hints) -> int:
    """The size in the call that was traced. It may guide speed, never results."""
    return size if isinstance(size, int) else int(size.xreplace(hints))
