"""Ops whose vector loop and scalar tail give different bits, so that position matters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import sympy
import torch

from inductor_safe.forms.call import Argument, Call, Operand, require
from inductor_safe.forms.primitives import libm, vector_math
from inductor_safe.host.plain_eager import plain_eager
from inductor_safe.ir.expr import Choose, Expr, Number
from inductor_safe.ir.index import InTail
from inductor_safe.ir.sizes import Size, tidy

ATEN_GRAIN = 32768

Math = Callable[[str, Expr], Expr]


@dataclass(frozen=True)
class AtenLoop:
    """ATen's vector loop or its scalar loop. Called, it is that loop's `Math`."""

    call: Call
    is_vector: bool

    def __call__(self, name: str, x: Expr) -> Expr:
        return vector_math(self.call, name, x) if self.is_vector else libm(name, x)

    def multiply_add(self, a: Expr, b: Expr | Number, c: Expr | Number) -> Expr:
        call = self.call
        return (call.vector_multiply_add if self.is_vector else call.multiply_add)(a, b, c)


@functools.cache
def signs_from_zeros(op: Callable[..., torch.Tensor], *numbers: float) -> tuple[list[bool], ...]:
    """Whether ATen gives -0 at the start and at the end of a row, for (0, -0) and for (-0, 0)."""
    with plain_eager():
        zeros = torch.zeros(257, dtype=torch.float32, device="cpu")
        return tuple(op(a, -a, *numbers).signbit()[::256].tolist() for a in (zeros, -zeros))


def _has_scalar_tails() -> bool:
    """In torch 2.16 a vector loop ends with a partial vector. `lerp` tells the two loops apart."""
    start, end = signs_from_zeros(torch.ops.aten.lerp, 1.0)[0]
    return start != end


def by_position(
    call: Call,
    operands: Sequence[Argument],
    *,
    body: Expr,
    tail: Expr,
    all_threads_above: int | None = None,
) -> Expr:
    """`body` for the elements that ATen's loop over `operands` vectorises, `tail` for the rest."""
    output = call.output
    if not output.order:
        require(_has_scalar_tails(), "the strides of a single element choose ATen's loop")
        return tail
    strides = [_broadcast_strides(call, operand) for operand in operands]
    steps = [of_operand[output.order[-1]] for of_operand in strides]
    for step in steps:
        call.assume(isinstance(step, int) or sympy.Gt(step, 1), "a changing stride is 0 or 1")
    # The vector loop needs every operand contiguous, but for at most one that stands still.
    if any(step not in (0, 1) for step in steps) or steps.count(0) > 1:
        return tail

    row = _row_length(call, strides)
    vectorised = 2 * call.variant.vector_bytes // call.dtype.itemsize if _has_scalar_tails() else 1
    if isinstance(row, int) and row < vectorised:
        return tail
    serial = isinstance(output.numel, int) and output.numel <= (all_threads_above or ATEN_GRAIN)
    if serial and row % vectorised == 0:
        return body
    condition = InTail(
        output.offset_of(call.index), output.numel, row, vectorised, all_threads_above
    )
    return Choose(body.dtype, (tail, body), condition)


def with_either_math(
    call: Call,
    operands: Sequence[Operand],
    arithmetic: Callable[[AtenLoop], Expr],
    all_threads_above: int | None = None,
) -> Expr:
    """The same arithmetic on vector functions in the body, and on libm's in the tail."""
    call.require_moving(operands[-1])
    body, tail = (
        arithmetic(AtenLoop(call, is_vector=True)),
        arithmetic(AtenLoop(call, is_vector=False)),
    )
    return by_position(call, operands, body=body, tail=tail, all_threads_above=all_threads_above)


def multiply_add_by_position(
    call: Call, operands: Sequence[Operand], a: Expr, b: Expr, c: Expr | Number
) -> Expr:
    """`a * b + c` in a loop over `operands`, which may be fused in its scalar tail alone."""
    body, tail = call.vector_multiply_add(a, b, c), call.multiply_add(a, b, c)
    return body if body is tail else by_position(call, operands, body=body, tail=tail)


def _broadcast_strides(call: Call, operand: Argument) -> list[Size]:
    if not isinstance(operand, Operand) or operand.layout.numel == 1:
        return [0] * call.output.rank
    require(operand.dtype == call.dtype, "ATen first copies an operand to another dtype")
    layout = operand.layout
    own = [layout.strides[d] if d in layout.order else 0 for d in range(layout.rank)]
    return [0] * (call.output.rank - layout.rank) + own


def _row_length(call: Call, strides: Sequence[Sequence[Size]]) -> Size:
    """The length of the inner loop, once ATen has merged the dimensions that it can."""
    innermost, *others = reversed(call.output.order)
    row = call.output.sizes[innermost]
    for d in others:
        gaps = [tidy(of_operand[d] - row * of_operand[innermost]) for of_operand in strides]
        if any(gap != 0 for gap in gaps):
            apart = sympy.Or(*(sympy.Ne(gap, 0) for gap in gaps))
            call.assume(apart, "two changing sizes happen to be equal")
            break
        row = tidy(row * call.output.sizes[d])
    return row
