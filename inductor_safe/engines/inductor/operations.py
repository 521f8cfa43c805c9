"""The C++ of each operation in a loop body: our replacement for Inductor's tables of overrides.

Inductor has one table for scalars and one for `at::vec`. Here every value is one of our vectors,
in every kind of loop. A value that is the same in all lanes is only marked as such.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Callable
from typing import Any

import sympy
import torch

from inductor_safe.compat.inductor import BracesBuffer, CppOverrides, V, ops
from inductor_safe.engines.spelling import literal
from inductor_safe.ir.dtypes import CPP_TYPES, held
from inductor_safe.ir.expr import BlockCall, Constant
from inductor_safe.ir.index import InTail

# `negative_lanes` works in 32 bits.
_LARGEST_STEP = 2**20


class OpKind(str, enum.Enum):
    """What one of our operations is. Its detail is text, unless said otherwise."""

    APPLY = "apply"  # a template from the table of forms
    CHECK = "check"  # a mask that must hold, or the kernel declines the call
    NUMBER = "number"  # an index that is the same in every lane, converted once
    NEGATIVE = "negative"  # whether an index is below zero
    IN_TAIL = "in_tail"  # whether ATen computes an element in its scalar tail; an `InTail`
    TILE = "tile"  # a math routine, best called on a block of elements; a `BlockCall`
    COLUMN = "column"  # a value on its way down a column, with that column and the three sizes


TAKES_INDICES = (OpKind.NUMBER, OpKind.NEGATIVE, OpKind.IN_TAIL, OpKind.COLUMN)


class Described(str):
    """Text that carries an object of ours through Inductor's traces, which take only text."""

    detail: Any

    @classmethod
    def of(cls, text: str, detail: Any) -> Described:
        described = cls(text)
        described.detail = detail
        return described


def operation(kind: OpKind, dtype: torch.dtype, detail: str, *operands: Any) -> Any:
    """Inline assembly is the one op that Inductor's analyses pass on and never simplify."""
    return ops.inline_asm_elementwise(*operands, asm=detail, constraints=kind.value, dtype=dtype)


def lane_of(dtype: torch.dtype) -> str:
    return CPP_TYPES[held(dtype)]


def per_lane(text: str) -> str:
    return f"[&](int lane) SAFE_LAMBDA {{ return {text}; }}"


class VectorForms(CppOverrides):
    @staticmethod
    def constant(value: Any, dtype: torch.dtype) -> Any:
        kernel, text = V.kernel, float(value).hex() if dtype.is_floating_point else str(int(value))
        line = f"splat<{kernel.lanes}>({literal(Constant(dtype, (), text))})"
        variable = kernel.cse.generate(kernel.compute, line, dtype=dtype)
        if dtype == torch.int64:  # Inductor makes a constant of an index that has no symbol
            kernel.places[variable] = kernel.place_of(sympy.Integer(value))
        return variable

    @staticmethod
    def index_expr(expr: sympy.Expr, dtype: torch.dtype) -> Any:
        kernel = V.kernel
        place, lane = kernel.place_of(kernel.in_this_lane(expr)), lane_of(dtype)
        if place.step is None:
            text = f"from_lanes<Vec<{lane}, {kernel.lanes}>>({per_lane(place.of_lane)})"
        else:
            text = f"ramp<{lane}, {kernel.lanes}>({place.first}, {place.step})"
        variable = kernel.cse.generate(kernel.compute, text, dtype=dtype)
        variable.update_on_args("index_expr", (expr, dtype), {})
        variable.is_vec = place.step != 0
        kernel.places[variable] = place
        return variable

    @staticmethod
    def masked(mask: Any, body: Callable[[], Any], other: Any) -> Any:
        """Lanes outside the mask are left undefined, since a `where` follows."""
        kernel, code = V.kernel, BracesBuffer()
        with kernel.only_where(mask) as lanes:
            code.writeline(f"if_any_lane({lanes}, {kernel.count}, [&]() SAFE_LAMBDA")
            with kernel.swap_buffers(code), code.indent():
                result = body()
                code.writeline(f"return {result};")
        code.writeline(")")
        result = getattr(result, "value", result)
        variable = kernel.cse.generate(kernel.compute, code, dtype=result.dtype)
        variable.update_on_args("masked", (mask, result), {})
        return variable

    @staticmethod
    def inline_asm_elementwise(  # type: ignore[override]
        *operands: Any, asm: Any, constraints: str, dtype: torch.dtype
    ) -> Any:
        return _SPELLINGS[OpKind(constraints)](V.kernel, dtype, asm, *operands)


def _apply(kernel: Any, dtype: torch.dtype, template: str, *operands: Any) -> str:
    return re.sub(r"\bcount\b", kernel.count, template.format(*operands))


def _check(kernel: Any, dtype: torch.dtype, detail: str, valid: Any) -> Any:
    invalid = f"~{valid} & {kernel.mask}" if kernel.mask else f"~{valid}"
    kernel.compute.writeline(f"verdict.require(!any_lane({invalid}, {kernel.count}));")
    return valid


def _number(kernel: Any, dtype: torch.dtype, detail: str, index: Any) -> str:
    return f"splat<{kernel.lanes}>({lane_of(dtype)}({kernel.places[index].first}))"


def _mask_by_lane(kernel: Any, test: str) -> str:
    return f"from_lanes<Mask<{kernel.lanes}>>({per_lane(f'-int({test})')}, {kernel.count})"


def _negative(kernel: Any, dtype: torch.dtype, detail: str, index: Any) -> str:
    place = kernel.places[index]
    if place.step is None or abs(place.step) > _LARGEST_STEP:
        return _mask_by_lane(kernel, f"{place.of_lane} < 0")
    return f"negative_lanes<{kernel.lanes}>({place.first}, {place.step})"


def _in_tail(kernel: Any, dtype: torch.dtype, text: Described, *indices: Any) -> str:
    condition: InTail = text.detail
    place, *sizes = (kernel.places[index] for index in indices)
    (total, row), grain = (size.first for size in sizes), ""
    if condition.all_threads_above is not None:
        grain = f", {total} > {condition.all_threads_above} ? 1 : aten_grain"
    share = total if condition.whole_rows else f"aten_share({total}, threads{grain})"
    tails = kernel.kept_for_block(f"Tails({total}, {row}, {condition.vectorised}, {share})")
    if place.step is None:
        return _mask_by_lane(kernel, f"{tails}.has({place.of_lane})")
    function = "tail_lanes_of_block" if kernel.finds_tail(tails, place) else "tail_lanes"
    return f"{function}<{kernel.lanes}>({tails}, {place.first}, {place.step}, {kernel.count})"


def _tile(kernel: Any, dtype: torch.dtype, text: Described, *operands: Any) -> str:
    tile: BlockCall = text.detail
    return kernel.call_routine(tile, operands)


def _column(kernel: Any, dtype: torch.dtype, detail: str, value: Any, *indices: Any) -> Any:
    kernel.column, *kernel.column_shape = (kernel.places[index].first for index in indices)
    return value


_SPELLINGS: dict[OpKind, Callable[..., Any]] = {
    OpKind.APPLY: _apply,
    OpKind.CHECK: _check,
    OpKind.NUMBER: _number,
    OpKind.NEGATIVE: _negative,
    OpKind.IN_TAIL: _in_tail,
    OpKind.TILE: _tile,
    OpKind.COLUMN: _column,
}
