"""Indices as functions of one loop position.

A kernel counts its elements with a single `POSITION`. An index is a sum of multiples of that
position and of floor quotients of other indices. A remainder is written `x - d * (x // d)`, so
that splitting a position into dimensions and multiplying by strides cancels back to the position
wherever a tensor is contiguous. No separate step merges dimensions.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from inductor_safe.ir.sizes import Size, exact_quotient, surely_less, tidy


@dataclass(frozen=True)
class Position:
    pass


@dataclass(frozen=True)
class Quotient:
    index: Index
    divisor: Size


@dataclass(frozen=True)
class Axis:
    """One of several nested loops, for an engine that does not count with a single position."""

    number: int
    size: Size


Atom = Position | Quotient | Axis


class Index:
    def __init__(self, terms: Mapping[Atom, Size] | None = None, constant: Size = 0) -> None:
        tidied = ((atom, tidy(factor)) for atom, factor in (terms or {}).items())
        self.terms: dict[Atom, Size] = {atom: factor for atom, factor in tidied if factor != 0}
        self.constant: Size = tidy(constant)

    @functools.cached_property
    def _key(self) -> tuple[frozenset[tuple[Atom, Size]], Size]:
        return frozenset(self.terms.items()), self.constant

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Index({self.terms}, {self.constant})"

    @property
    def step(self) -> Size:
        """How far the index moves per position while every quotient stays the same."""
        return self.terms.get(Position(), 0)

    @property
    def has_quotient(self) -> bool:
        return any(isinstance(atom, Quotient) for atom in self.terms)

    def at(self, position: Index) -> Index:
        """This index with `position` in the place of the loop position."""
        result = Index(constant=self.constant)
        for atom, factor in self.terms.items():
            if isinstance(atom, Quotient):
                result += atom.index.at(position) // atom.divisor * factor
            else:
                result += (Index({atom: 1}) if isinstance(atom, Axis) else position) * factor
        return result

    def __add__(self, other: Index | Size) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.constant + other)
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor
        return Index(terms, self.constant + other.constant)

    def __sub__(self, other: Index | Size) -> Index:
        return self + other * -1

    def __mul__(self, scale: Size) -> Index:
        terms = {atom: factor * scale for atom, factor in self.terms.items()}
        return Index(terms, self.constant * scale)

    def __floordiv__(self, divisor: Size) -> Index:
        whole: dict[Atom, Size] = {}
        rest: dict[Atom, Size] = {}
        for atom, factor in self.terms.items():
            times = exact_quotient(factor, divisor)
            if times is None:
                rest[atom] = factor
            else:
                whole[atom] = times
        times, left = split_constant(self.constant, divisor)
        return Index(whole, times) + _quotient(Index(rest, left), divisor)

    def __mod__(self, divisor: Size) -> Index:
        return self - (self // divisor) * divisor


def split_constant(constant: Size, divisor: Size) -> tuple[Size, Size]:
    """A whole number of divisors, and what is left."""
    if isinstance(constant, int) and isinstance(divisor, int):
        return divmod(constant, divisor)
    times = exact_quotient(constant, divisor)
    return (0, constant) if times is None else (times, 0)


def _stays_below(index: Index, bound: Size) -> bool:
    """Whether an index over axes is from 0 to less than `bound`, wherever the loops stand."""
    low = high = index.constant
    for atom, factor in index.terms.items():
        if not isinstance(atom, Axis):
            return False
        if surely_less(-1, factor):
            high += (atom.size - 1) * factor
        elif surely_less(factor, 1):
            low += (atom.size - 1) * factor
        else:
            return False
    return bool(index.terms) and surely_less(-1, low) and surely_less(high, bound)


def _quotient(index: Index, divisor: Size) -> Index:
    if index == ZERO or _stays_below(index, divisor):
        return ZERO
    factors = [divisor, *index.terms.values()]
    if all(isinstance(number, int) for number in (*factors, index.constant)):
        if not index.terms:
            return Index(constant=index.constant // divisor)
        common = math.gcd(*factors)
        terms = {atom: factor // common for atom, factor in index.terms.items()}
        index, divisor = Index(terms, index.constant // common), divisor // common
    if len(index.terms) == 1:
        ((atom, factor),) = index.terms.items()
        if isinstance(atom, Quotient) and factor == 1:
            return (atom.index + index.constant * atom.divisor) // tidy(atom.divisor * divisor)
    return Index({Quotient(index, divisor): 1})


ZERO = Index()
POSITION = Index({Position(): 1})


def position_among(count: Size) -> Index:
    """The position in a loop of `count` elements."""
    return ZERO if count == 1 else POSITION


def row_among(rows: Size, length: Size) -> Index:
    """The row of the position in a loop over `rows` rows."""
    return ZERO if rows == 1 else POSITION // length


@dataclass(frozen=True)
class AllNegative:
    indices: tuple[Index, ...]


@dataclass(frozen=True)
class InTail:
    """Whether ATen computes element `index` of a pointwise op outside its vector loop."""

    index: Index
    total: Size
    row: Size
    vectorised: int
    # Above this many elements the op gives every thread a share, whatever ATen's grain.
    all_threads_above: int | None = None
    whole_rows: bool = False  # no row is split between threads


Condition = AllNegative | InTail
