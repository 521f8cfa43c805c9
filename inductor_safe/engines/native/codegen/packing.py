"""Which loops can take more elements at a time than a vector has 32-bit lanes."""

from __future__ import annotations

import enum
from collections.abc import Collection

import torch

from inductor_safe.engines.native.codegen.addresses import Addresses
from inductor_safe.engines.native.codegen.stages import Stage
from inductor_safe.ir.expr import Apply, Cast, Choose, Constant, Expr, Load, Parameter, cost, walk
from inductor_safe.ir.index import AllNegative, Quotient
from inductor_safe.ir.sizes import hint

_BYTES = (torch.bool, torch.uint8)
# The lowest byte of these results depends only on the lowest bytes of the operands.
_WRAPPING = {*(f"{{}} {op} {{}}" for op in "+-*&|^"), "~{}", "-{}", "where({}, {}, {})"}
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "larger_or_second", "smaller_or_second")
_ORDERING = {f"{name}({{}}, {{}})" for name in _COMPARISONS}
# A packed step is long, and a shorter run would waste much of its last.
_SHORTEST_RUN_OF_BYTES, _SHORTEST_RUN_OF_PAIRS = 32, 256
# A loop on pairs is compiled once for each of four vectors, which has to pay.
_MOST_PAIRED_COST, _FEWEST_PAIRED = 48, 16384


class Packing(enum.Enum):
    """The value ends the names of the C++ functions that load and store."""

    NONE = ""
    BYTES = "_bytes"  # masks and uint8, each in a lane of one byte
    PAIRS = "_pairs"  # bfloat16, as in simd/pairs.h


def packing_of(stage: Stage, in_scratch: Collection[Expr], addresses: Addresses) -> Packing:
    parts, frame = list(walk(stage.roots)), addresses.frame
    loads = [part for part in parts if isinstance(part, Load)]
    indices = [x.index for x in loads] + [store.index for store in stage.stores]
    if stage.spills or any(part in in_scratch for part in parts) or any(x.args for x in loads):
        return Packing.NONE
    if any(index.step not in (0, 1) for index in indices):
        return Packing.NONE
    conditions = (part.condition for part in parts if isinstance(part, Choose))
    indices += [index for c in conditions if isinstance(c, AllNegative) for index in c.indices]
    if any(map(addresses.is_by_lane, indices)):
        return Packing.NONE
    divisors = (q.divisor for index in indices for q in index.terms if isinstance(q, Quotient))
    elements = hint(frame.kernel.domain.elements, frame.hints)
    run = min((hint(divisor, frame.hints) for divisor in divisors), default=elements)
    stored = [store.value for store in stage.stores]
    if all(x.dtype in _BYTES for x in (*loads, *stored)) and all(map(_works_on_bytes, parts)):
        return Packing.BYTES if run >= _SHORTEST_RUN_OF_BYTES else Packing.NONE
    streamed = [x for x in loads if x.index.step] + stored
    if all(x.dtype == torch.bfloat16 for x in streamed) and all(map(_works_on_pairs, parts)):
        is_long = run >= _SHORTEST_RUN_OF_PAIRS and elements >= _FEWEST_PAIRED
        return Packing.PAIRS if is_long and cost(stage.roots) <= _MOST_PAIRED_COST else Packing.NONE
    return Packing.NONE


def cast_of_bytes(expr: Cast) -> str:
    if expr.dtype == torch.bool:
        return "not_equal({}, Vec<uint8_t, L>{{}})"
    return "{} & 1" if expr.args[0].dtype == torch.bool else "{}"


def _fits_a_byte(expr: Expr) -> bool:
    if isinstance(expr, Constant):
        return 0 <= expr.value <= 255
    return (
        expr.args[0] if isinstance(expr, Cast) else expr
    ).dtype in _BYTES or expr.dtype in _BYTES


def _works_on_bytes(expr: Expr) -> bool:
    """Whether the lowest byte of the value can be found from those of its operands."""
    if expr.dtype not in (*_BYTES, torch.int32):
        return False
    if isinstance(expr, Apply):
        is_exact = expr.template in _ORDERING and all(map(_fits_a_byte, expr.args))
        return is_exact or expr.template in _WRAPPING
    if isinstance(expr, Cast):
        return expr.dtype != torch.bool or _fits_a_byte(expr.args[0])
    if isinstance(expr, Choose):
        return isinstance(expr.condition, AllNegative)
    return isinstance(expr, (Load, Constant))


def _works_on_pairs(expr: Expr) -> bool:
    """Whether it can be computed without knowing which element is in which lane."""
    if isinstance(expr, Apply):
        return "count" not in expr.template and expr.dtype.itemsize <= 4
    return isinstance(expr, (Load, Cast, Constant, Parameter)) and expr.dtype.itemsize <= 4
