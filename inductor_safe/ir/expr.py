"""Expressions: the value of one element, as a function of the loop position.

Equal expressions are one object, so a value that is needed twice is computed once. Nothing here
simplifies arithmetic: `x * 1` and `x + 0` stay as they are written.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from inductor_safe.host import environment, forking
from inductor_safe.ir.dtypes import HALF_FLOATS, held
from inductor_safe.ir.index import AllNegative, Condition, Index, InTail
from inductor_safe.ir.sizes import Size

Number: TypeAlias = bool | int | float

_known: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
_lock = forking.lock()


class _Interned(type):
    def __call__(cls, *fields: Any) -> Any:
        with _lock:
            found = _known.get((cls, fields))
            if found is None:
                found = _known[cls, fields] = super().__call__(*fields)
        return found


@dataclass(frozen=True, eq=False, repr=False)
class Expr(metaclass=_Interned):
    """Operators work as on a C++ scalar of `dtype`: every result is rounded or wrapped to it."""

    dtype: torch.dtype
    args: tuple[Expr, ...]

    def with_args(self, args: Iterable[Expr]) -> Expr:
        rest = (getattr(self, field.name) for field in dataclasses.fields(self)[2:])
        return type(self)(self.dtype, tuple(args), *rest)

    @property
    def certain_args(self) -> tuple[Expr, ...]:
        """The operands that are evaluated whenever this is."""
        return self.args

    def to(self, dtype: torch.dtype) -> Expr:
        return self if dtype == self.dtype else Cast(dtype, (self,))

    @property
    def wide(self) -> Expr:
        """The value in the type that ATen computes in: float32 for the 16-bit floats."""
        return self.to(torch.float32) if self.dtype in HALF_FLOATS else self

    def like(self, other: Expr | Number) -> Expr:
        if not isinstance(other, Expr):
            return constant(other).to(self.dtype)
        if other.dtype != self.dtype:
            raise TypeError(f"a form mixes {self.dtype} and {other.dtype} without a cast")
        return other

    def apply(self, template: str, *others: Expr | Number) -> Expr:
        """The C++ `template` on this and `others`, with the result brought back to `dtype`."""
        operands = (self, *map(self.like, others))
        lane = torch.bool if self.dtype == torch.bool else held(self.dtype)
        return Apply(lane, tuple(x.to(lane) for x in operands), template).to(self.dtype)

    def compare(self, template: str, other: Expr | Number) -> Expr:
        operands = (self, self.like(other))
        return Apply(torch.bool, tuple(x.to(held(x.dtype)) for x in operands), template)

    def __add__(self, other: Expr | Number) -> Expr:
        return self.apply("{} + {}", other)

    def __sub__(self, other: Expr | Number) -> Expr:
        return self.apply("{} - {}", other)

    def __mul__(self, other: Expr | Number) -> Expr:
        return self.apply("{} * {}", other)

    def __truediv__(self, other: Expr | Number) -> Expr:
        return self.apply("{} / {}", other)

    def __radd__(self, other: Number) -> Expr:
        return self.like(other) + self

    def __rsub__(self, other: Number) -> Expr:
        return self.like(other) - self

    def __rmul__(self, other: Number) -> Expr:
        return self.like(other) * self

    def __rtruediv__(self, other: Number) -> Expr:
        return self.like(other) / self

    def __neg__(self) -> Expr:
        return self.apply("-{}")

    def __abs__(self) -> Expr:
        return self.apply("magnitude({})")

    def __and__(self, other: Expr | Number) -> Expr:
        return self.apply("{} & {}", other)

    def __or__(self, other: Expr | Number) -> Expr:
        return self.apply("{} | {}", other)

    def __xor__(self, other: Expr | Number) -> Expr:
        return self.apply("{} ^ {}", other)

    def __invert__(self) -> Expr:
        return self.apply("~{}")

    def __lt__(self, other: Expr | Number) -> Expr:
        return self.compare("less({}, {})", other)

    def __le__(self, other: Expr | Number) -> Expr:
        return self.compare("less_equal({}, {})", other)

    def __gt__(self, other: Expr | Number) -> Expr:
        return self.like(other) < self

    def __ge__(self, other: Expr | Number) -> Expr:
        return self.like(other) <= self

    def eq(self, other: Expr | Number) -> Expr:
        return self.compare("equal({}, {})", other)

    def ne(self, other: Expr | Number) -> Expr:
        return self.compare("not_equal({}, {})", other)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value until the kernel runs; use `where`")


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Expr):
    text: str  # as text, so that 0.0 and -0.0 are two constants

    @property
    def value(self) -> Number:
        return float.fromhex(self.text) if self.dtype.is_floating_point else int(self.text)

    def to(self, dtype: torch.dtype) -> Expr:
        return self if dtype == self.dtype else _converted(self, dtype)


@functools.lru_cache(maxsize=4096)
def _converted(number: Constant, dtype: torch.dtype) -> Expr:
    value = torch.tensor(number.value, dtype=number.dtype, device="cpu").to(dtype).item()
    return Constant(dtype, (), value.hex() if isinstance(value, float) else str(int(value)))


def constant(value: Number) -> Expr:
    """A Python number with the dtype that ATen wraps it in."""
    if isinstance(value, float):
        return Constant(torch.float64, (), value.hex())
    return Constant(torch.bool if isinstance(value, bool) else torch.int64, (), str(int(value)))


@dataclass(frozen=True, eq=False, repr=False)
class Parameter(Expr):
    """A number that Python passes on each call."""

    value: Size

    def to(self, dtype: torch.dtype) -> Expr:
        rounds_once = dtype == torch.float16 and environment.is_arm()
        if held(dtype) == torch.float32 and self.dtype.itemsize == 8 and not rounds_once:
            return Parameter(torch.float32, (), self.value).to(dtype)  # converted once, as a scalar
        return super().to(dtype)


@dataclass(frozen=True, eq=False, repr=False)
class IndexValue(Expr):
    index: Index


@dataclass(frozen=True, eq=False, repr=False)
class Load(Expr):
    """The element of `buffer` at `index`, plus each of `args` times its stride."""

    buffer: str
    index: Index
    strides: tuple[Size, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Expr):
    template: str


@dataclass(frozen=True, eq=False, repr=False)
class Cast(Expr):
    pass


@dataclass(frozen=True, eq=False, repr=False)
class Checked(Expr):
    """The mask `args[0]`. If it is false for any element, the kernel declines the call."""


@dataclass(frozen=True, eq=False, repr=False)
class Choose(Expr):
    """`args[0]` where the condition holds and `args[1]` elsewhere. Only that one is read."""

    condition: Condition

    @property
    def certain_args(self) -> tuple[Expr, ...]:
        # A vector body is safe everywhere, so a tail is laid over it.
        return self.args[1:] if isinstance(self.condition, InTail) else ()


def if_all_negative(indices: Iterable[Index], then: Expr, otherwise: Expr) -> Expr:
    """A choice by position. Only the chosen side is read, so the other may be out of range."""
    open_questions = []
    for index in indices:
        if index.terms or not isinstance(index.constant, int):
            open_questions.append(index)
        elif index.constant >= 0:
            return otherwise
    if not open_questions or then is otherwise:
        return then
    return Choose(then.dtype, (then, then.like(otherwise)), AllNegative(tuple(open_questions)))


@dataclass(frozen=True, eq=False, repr=False)
class OnBlock(Expr):
    """A step that takes a whole block of its operands at once."""


@dataclass(frozen=True, eq=False, repr=False)
class BlockCall(OnBlock):
    """A routine of libtorch's, called on a whole block of elements by the C++ `caller`."""

    caller: str
    routine: str
    is_faster: bool = False  # than the call that ATen makes


@dataclass(frozen=True, eq=False, repr=False)
class Scan(OnBlock):
    """Per element: what the C++ `scanner` makes of `args[0]`, along its row or column so far."""

    scanner: str
    abreast: int


@dataclass(frozen=True, eq=False, repr=False)
class ColumnSum(Expr):
    """Per column, in a sweep over rows: the sum of the per-element product of `args`.

    It is whole only when the kernel ends, so it is stored as it is and nothing there reads it.
    """

    fused: bool


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(OnBlock):
    """Per result: output `part` of the C++ `reducer` on the per-element `args`."""

    reducer: str
    part: int
    parts: int
    may_decline: bool
    abreast: int  # how many rows the reducer wants at a time

    def with_part(self, part: int) -> Reduce:
        rest = (self.parts, self.may_decline, self.abreast)
        return Reduce(self.dtype, self.args, self.reducer, part, *rest)


@dataclass(frozen=True, eq=False, repr=False)
class Spread(Expr):
    """Per element: the per-result `args[0]` of its row."""


def walk(
    roots: Sequence[Expr], children: Callable[[Expr], Sequence[Expr]] = lambda expr: expr.args
) -> Iterator[Expr]:
    """Every expression under `roots` once, operands first."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        expr, expanded = stack.pop()
        if expanded:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            stack.extend((child, False) for child in reversed(children(expr)))


def may_decline(expr: Expr) -> bool:
    return isinstance(expr, Checked) or (isinstance(expr, Reduce) and expr.may_decline)


def cost(roots: Sequence[Expr]) -> int:
    """A rough count of vector instructions per element."""
    return sum(map(_own_cost, walk(roots)))


def _own_cost(expr: Expr) -> int:
    if isinstance(expr, (Constant, Parameter)):
        return 0
    if isinstance(expr, Cast):
        if expr.dtype in HALF_FLOATS:
            return 3
        return 0 if expr.dtype == held(expr.args[0].dtype) else 1
    if isinstance(expr, Apply):
        if "exp" in expr.template or "each_lane" in expr.template:
            return 16
        return 4 if "/" in expr.template or "sqrt" in expr.template else 1
    return 24 if isinstance(expr, BlockCall) else 1
