"""What a form is given: one call of its op, seen from one element of the output."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import sympy
import torch

from inductor_safe.forms.variants import Variant
from inductor_safe.host import environment
from inductor_safe.ir.dtypes import held
from inductor_safe.ir.expr import Expr, Number, Parameter, constant
from inductor_safe.ir.index import ZERO, Index
from inductor_safe.ir.layout import Layout
from inductor_safe.ir.nest import Domain
from inductor_safe.ir.sizes import Hints, Size


class Refusal(Exception):
    """The form does not cover this call, which is then ATen's."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Refusal(otherwise)


def _unsteady_targets() -> tuple[torch.dtype, ...]:
    """On ARM, ATen's vector and scalar loops convert a double to these in different ways."""
    if not environment.is_arm():
        return ()
    has_sve = torch.backends.cpu.get_cpu_capability().startswith("SVE")
    return (torch.int8, torch.int16, torch.int32, *[torch.float16] * has_sve)


_UNSTEADY_TARGETS = _unsteady_targets()


def converted(elements: Expr, dtype: torch.dtype) -> Expr:
    is_unsteady = elements.dtype == torch.float64 and dtype in _UNSTEADY_TARGETS
    require(not is_unsteady, "ATen's conversion depends on the element's place")
    return elements.to(dtype)


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor argument."""

    layout: Layout
    buffer: str
    at: Callable[[Sequence[Index]], Expr]

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype


@dataclass(frozen=True)
class Symbolic:
    """A number argument that is known only when the program runs."""

    value: Size
    dtype: torch.dtype
    is_size: bool  # `value` is made of the symbols of the graph's shapes


Scalar: TypeAlias = Number | Symbolic
Argument: TypeAlias = Operand | Scalar


def size_of(number: int | Symbolic) -> Size:
    if isinstance(number, Symbolic):
        require(number.is_size, "a size depends on data")
        return number.value
    return number


@dataclass
class Call:
    outputs: tuple[Layout, ...]
    dtype: torch.dtype
    variant: Variant
    index: tuple[Index, ...]
    hints: Hints
    # Filled in by the form: what must hold when the kernel runs, and what a reduction sweeps.
    assumptions: list[Any] = field(default_factory=list)
    domain: Domain | None = None

    @property
    def output(self) -> Layout:
        return self.outputs[0]

    def assume(self, condition: Any, otherwise: str) -> None:
        """Rely on a condition on symbolic sizes. The kernel declines calls where it is false."""
        if isinstance(condition, bool) or not condition.free_symbols:
            require(condition, otherwise)
        else:
            require(condition.xreplace(self.hints) != sympy.false, otherwise)
            self.assumptions.append(condition)

    def require_moving(self, x: Argument) -> None:
        """ATen's compiler takes a product of broadcast values out of the loop, which unfuses it."""
        layout = x.layout if isinstance(x, Operand) else None
        is_whole = layout and layout.numel == self.output.numel
        moves = layout and all(layout.strides[d] != 0 for d in layout.order)
        require(is_whole and moves, "an operand of a multiply-add is broadcast")

    def read(
        self, x: Argument, dtype: torch.dtype | None = None, index: Sequence[Index] | None = None
    ) -> Expr:
        """An operand, broadcast to this element and cast as ATen casts it before the op."""
        if isinstance(x, Operand):
            index = self.index if index is None else index
            trailing = index[len(index) - x.layout.rank :]
            pairs = zip(trailing, x.layout.sizes, strict=True)
            elements = x.at([ZERO if size == 1 else at for at, size in pairs])
            return converted(elements, dtype or self.dtype)
        if isinstance(x, Symbolic):
            value: Expr = Parameter(x.dtype, (), x.value)
        else:
            require(isinstance(x, (int, float)), f"an operand is a {type(x).__name__}")
            require(isinstance(x, float) or -(2**63) <= x < 2**63, "an integer is too large")
            value = constant(x)
        return value.to(dtype or self.dtype)

    @staticmethod
    def is_float(x: Scalar) -> bool:
        return x.dtype.is_floating_point if isinstance(x, Symbolic) else isinstance(x, float)

    def wide(self, x: Argument) -> Expr:
        return self.read(x).wide

    def scalar(self, x: Argument, dtype: torch.dtype | None = None) -> Expr:
        """A Scalar argument. Unlike an operand, ATen raises if it does not fit the dtype."""
        dtype = dtype or self.dtype
        if isinstance(x, Symbolic) and dtype not in (x.dtype, torch.float64, torch.bool):
            is_exact = dtype.is_floating_point or x.dtype == torch.int64
            require(is_exact, "a changing float becomes an integer")
            limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
            for bound in (sympy.Ge(x.value, limits.min), sympy.Le(x.value, limits.max)):
                self.assume(bound, "a number does not fit")
        return self.read(x, dtype)

    def wide_scalar(self, x: Argument) -> Expr:
        """A Scalar argument that stays in float32 when the tensors are 16-bit floats."""
        return self.scalar(x, held(self.dtype) if self.dtype.is_floating_point else self.dtype)

    def multiply_add(self, a: Expr, b: Expr | Number, c: Expr | Number) -> Expr:
        """`a * b + c` where ATen's compiler was free to contract it."""
        if self.variant.fused and a.dtype.is_floating_point:
            return a.apply("fma({}, {}, {})", b, c)
        return a * b + c

    def vector_multiply_add(self, a: Expr, b: Expr | Number, c: Expr | Number) -> Expr:
        """`a * b + c` where ATen wrote it with the operators of its vector class."""
        return self.multiply_add(a, b, c) if self.variant.fuses_operators else a * b + c
