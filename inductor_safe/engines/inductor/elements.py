"""Turns a form's expression into the inner function of one of Inductor's loops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import sympy
import torch

from inductor_safe.compat.inductor import FloorDiv, ops
from inductor_safe.engines.inductor.operations import Described, OpKind, operation
from inductor_safe.engines.spelling import cast
from inductor_safe.ir.expr import (
    Apply,
    BlockCall,
    Cast,
    Checked,
    Choose,
    Constant,
    Expr,
    IndexValue,
    Load,
    Parameter,
    walk,
)
from inductor_safe.ir.index import ZERO, AllNegative, Axis, Index, InTail, Quotient
from inductor_safe.ir.layout import Layout
from inductor_safe.ir.sizes import Size

Values = dict[Expr, Any]


class Source(Protocol):
    """A tensor as it was when a form read it."""

    @property
    def layout(self) -> Layout: ...

    @property
    def name(self) -> str | None:
        """The name of its buffer, or None if it is computed wherever it is read."""

    @property
    def element(self) -> Callable[[Sequence[sympy.Expr]], Any]: ...


# By the name of a tensor, or of a number that is passed as one. None for a size.
SourceFinder = Callable[[str], Source | None]


def axes_of(sizes: Sequence[Size]) -> tuple[Index, ...]:
    return tuple(ZERO if n == 1 else Index({Axis(d, n): 1}) for d, n in enumerate(sizes))


@functools.cache
def _symbol(axis: int) -> sympy.Symbol:
    return sympy.Symbol(f"axis{axis}", integer=True)


def _as_sympy(index: Index) -> sympy.Expr:
    total = sympy.sympify(index.constant)
    for atom, factor in index.terms.items():
        if isinstance(atom, Quotient):
            total += FloorDiv(_as_sympy(atom.index), atom.divisor) * factor
        else:
            assert isinstance(atom, Axis), "the position has been replaced"
            total += _symbol(atom.number) * factor
    return total


class Element:
    """Called with the loops' variables, it makes Inductor's `ops` compute `value`."""

    def __init__(self, value: Expr, position: Index, source_of: SourceFinder) -> None:
        self.value, self.position = value, position
        self.sources: dict[str, Source] = {}
        self._indices: dict[Expr, list[sympy.Expr]] = {}
        self._tails: dict[Expr, tuple[str, list[Expr]]] = {}
        for part in walk([value]):
            if isinstance(part, (Load, Parameter)):
                name = part.buffer if isinstance(part, Load) else str(part.value)
                if source := source_of(name):
                    self.sources[name] = source
            elif isinstance(part, Choose) and isinstance(part.condition, InTail):
                self._tails[part] = _tail_template(*part.args)
            self._indices[part] = [_as_sympy(index) for index in self._indices_of(part)]

    def _indices_of(self, part: Expr) -> Sequence[Index]:
        if isinstance(part, Load):
            source, offset = self.sources[part.buffer], part.index.at(self.position)
            return [offset] if source.name else source.layout.split(offset, source.layout.order)
        if isinstance(part, IndexValue):
            return [part.index.at(self.position)]
        if not isinstance(part, Choose):
            return ()
        if isinstance(part.condition, AllNegative):
            return [index.at(self.position) for index in part.condition.indices]
        sizes = (part.condition.total, part.condition.row)
        return [part.condition.index.at(self.position), *(Index(constant=n) for n in sizes)]

    def __call__(self, index: Sequence[sympy.Expr], reduced: Sequence[sympy.Expr] = ()) -> Any:
        variables = {_symbol(d): sympy.sympify(at) for d, at in enumerate((*index, *reduced))}
        return self._emit(self.value, variables)

    def _emit(self, root: Expr, variables: dict[Any, Any]) -> Any:
        values: Values = {}
        for part in walk([root], self._operands):
            indices = [index.xreplace(variables) for index in self._indices[part]]
            operands = [values[operand] for operand in self._operands(part)]
            if isinstance(part, Choose):
                values[part] = self._choice(part, indices, operands, variables)
            else:
                values[part] = self._plain(part, indices, operands)
        return values[root]

    def _operands(self, part: Expr) -> Sequence[Expr]:
        return self._tails[part][1] if part in self._tails else part.certain_args

    def _plain(self, part: Expr, indices: list[sympy.Expr], operands: list[Any]) -> Any:
        dtype = part.dtype
        if isinstance(part, Constant):
            return ops.constant(bool(part.value) if dtype == torch.bool else part.value, dtype)
        if isinstance(part, Parameter):
            return self._parameter(part)
        if isinstance(part, IndexValue):
            return ops.index_expr(indices[0], dtype)
        if isinstance(part, Load):
            return self._load(part, indices, operands)
        if isinstance(part, Checked):
            return operation(OpKind.CHECK, dtype, "check", *operands)
        if isinstance(part, BlockCall):
            return operation(OpKind.TILE, dtype, Described.of(part.routine, part), *operands)
        template = _template(part)
        return (
            operands[0] if template == "{}" else operation(OpKind.APPLY, dtype, template, *operands)
        )

    def _parameter(self, part: Parameter) -> Any:
        source = self.sources.get(str(part.value))
        if source is None:
            size = ops.index_expr(sympy.sympify(part.value), torch.int64)
            return operation(OpKind.NUMBER, part.dtype, str(part.dtype), size)
        given = Parameter(source.layout.dtype, (), part.value)
        loaded = ops.load(source.name, sympy.Integer(0))
        if given.dtype == part.dtype:
            return loaded
        return operation(OpKind.APPLY, part.dtype, _template(Cast(part.dtype, (given,))), loaded)

    def _load(self, part: Load, indices: list[sympy.Expr], places: list[Any]) -> Any:
        source = self.sources[part.buffer]
        if source.name is None:
            return source.element(indices)
        (offset,), bound = indices, sympy.sympify(source.layout.span + 1)
        for place, stride in zip(places, part.strides, strict=True):
            offset += ops.indirect_indexing(place, bound, check=False, wrap_neg=False) * stride
        return ops.load(source.name, offset)

    def _choice(
        self, part: Choose, indices: list[Any], operands: list[Any], variables: dict[Any, Any]
    ) -> Any:
        positions = [ops.index_expr(index, torch.int64) for index in indices]
        if isinstance(part.condition, InTail):
            text = Described.of(repr(part.condition), part.condition)
            in_tail = operation(OpKind.IN_TAIL, torch.bool, text, *positions)
            return operation(OpKind.APPLY, part.dtype, self._tails[part][0], in_tail, *operands)
        holds = functools.reduce(
            lambda a, b: operation(OpKind.APPLY, torch.bool, "{} & {}", a, b),
            (operation(OpKind.NEGATIVE, torch.bool, "negative", at) for at in positions),
        )

        def side(value: Expr, mask: Any) -> Any:
            if isinstance(value, Constant):
                return self._emit(value, variables)
            return ops.masked(mask, lambda: self._emit(value, variables), 0)

        fails = operation(OpKind.APPLY, torch.bool, "~{}", holds)
        sides = side(part.args[0], holds), side(part.args[1], fails)
        return operation(OpKind.APPLY, part.dtype, "where({}, {}, {})", holds, *sides)


def _template(part: Expr) -> str:
    if isinstance(part, Cast):
        return cast(part, "{}")
    assert isinstance(part, Apply), f"Inductor's loops have no {type(part).__name__}"
    return part.template


def _tail_template(tail: Expr, body: Expr) -> tuple[str, list[Expr]]:
    """One operation that computes `tail` only if a lane needs it, and its operands."""
    shared, operands = set(walk([body])), {body: "{1}"}

    def text(part: Expr) -> str:
        if part in shared or not isinstance(part, (Apply, Cast)):
            return operands.setdefault(part, f"{{{len(operands) + 1}}}")
        return f"({_template(part).format(*map(text, part.args))})"

    chosen = f"where({{0}}, {text(tail)}, {{1}})"
    return f"__builtin_expect(any_lane({{0}}, count), 0) ? {chosen} : {{1}}", list(operands)
