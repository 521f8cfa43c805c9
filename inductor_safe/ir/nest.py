"""A kernel before it is C++: the loops it runs, and the values it stores."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from inductor_safe.ir.expr import Expr, Reduce, Spread
from inductor_safe.ir.index import POSITION, Index, row_among
from inductor_safe.ir.layout import Layout
from inductor_safe.ir.sizes import Size, product

# Whole columns that are longer than this leave no room in the cache for a strip worth reading.
DEEPEST_STRIP = 512


class Level(enum.Enum):
    """What the position counts: a reduction's inputs, or its results."""

    ELEMENT = enum.auto()
    RESULT = enum.auto()


class LoopKind(enum.Enum):
    FLAT = "flat"  # no reduction
    ROWS = "rows"  # each result comes from consecutive elements, which may then use it
    COLUMNS = "columns"  # each result comes from elements that lie `columns` apart, and may use it
    LAYERS = "layers"  # each result comes from one row of every layer, which may use it
    TOTAL = "total"  # one result, to which every thread adds its share


@dataclass(frozen=True)
class Domain:
    """Elements as `layers` x `outer` x `length` x `columns`, reduced over `layers` and `length`."""

    sweep: LoopKind
    outer: Size
    length: Size = 1
    columns: Size = 1
    layers: Size = 1

    @property
    def elements(self) -> Size:
        return product((self.layers, self.outer, self.length, self.columns))

    @property
    def results(self) -> Size:
        return product((self.outer, self.columns))

    @property
    def result_of_element(self) -> Index:
        """In a sweep over rows, layers or columns."""
        if self.sweep in (LoopKind.ROWS, LoopKind.LAYERS):
            row = row_among(self.results, self.length)
            return row if self.layers == 1 else row % self.results
        outer = row_among(self.outer, product((self.length, self.columns)))
        return outer * self.columns + POSITION % self.columns


@dataclass(frozen=True)
class Store:
    buffer: str
    index: Index
    value: Expr
    level: Level
    in_place: bool  # the buffer is one of the inputs


@dataclass(frozen=True)
class Kernel:
    domain: Domain
    # Every tensor whose layout the fused ops' bits depend on, whether or not it is read.
    inputs: Mapping[str, Layout]
    outputs: Mapping[str, Layout]
    stores: tuple[Store, ...]
    # Evaluated for every element even if no store needs them, since they may decline the call.
    checks: tuple[tuple[Level, Expr], ...]

    @property
    def roots(self) -> list[Expr]:
        return [*(store.value for store in self.stores), *(check for _, check in self.checks)]


def level_below(level: Level, expr: Expr) -> Level:
    """The level of the operands of `expr`."""
    if isinstance(expr, Reduce):
        return Level.ELEMENT
    return Level.RESULT if isinstance(expr, Spread) else level


def walk_levels(roots: Iterable[tuple[Level, Expr]]) -> Iterator[tuple[Level, Expr]]:
    """Every expression under `roots` with its level, once, operands first."""
    seen: set[tuple[Level, Expr]] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, expanded = stack.pop()
        if expanded:
            yield item
        elif item not in seen:
            seen.add(item)
            stack.append((item, True))
            below = level_below(*item)
            stack.extend(((below, child), False) for child in reversed(item[1].args))
