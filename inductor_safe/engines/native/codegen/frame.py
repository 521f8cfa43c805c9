"""The names inside one kernel: its tensors, its numbers, its scratch and borrowed routines."""

from __future__ import annotations

from collections.abc import Iterable

import sympy

from inductor_safe.engines.native.codegen.streams import streamed_buffers
from inductor_safe.engines.native.codegen.transposes import transposed_for
from inductor_safe.ir.dtypes import CPP_TYPES, held
from inductor_safe.ir.expr import Expr, Spread, walk
from inductor_safe.ir.index import InTail
from inductor_safe.ir.nest import Kernel, Level, LoopKind
from inductor_safe.ir.sizes import Hints, Size

# Where the current block starts and ends, at each level.
BOUNDS = {Level.ELEMENT: ("begin", "end"), Level.RESULT: ("first_result", "last_result")}


def lane_type(expr: Expr) -> str:
    return CPP_TYPES[held(expr.dtype)]


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


class Frame:
    """Names come from the order of first use, so that repeated layers give the same text."""

    def __init__(self, kernel: Kernel, hints: Hints) -> None:
        self.kernel, self.hints = kernel, hints
        self.buffers = {name: f"in{k}" for k, name in enumerate(kernel.inputs)}
        self.buffers.update({name: f"out{k}" for k, name in enumerate(kernel.outputs)})
        self.numbers: dict[sympy.Expr, str] = {}
        self.in_addresses: dict[str, None] = {}  # those of the numbers that are not mere values
        self.slots: dict[tuple[Level, Expr], str] = {}
        self.tails: dict[str, str] = {}
        self.routines: dict[str, None] = {}
        self.producer = ""  # the address of the tuned call whose epilogue this kernel is, if any
        # Columns whose elements use their results go in strips.
        has_spread = any(isinstance(expr, Spread) for expr in walk(kernel.roots))
        self.in_strips = kernel.domain.sweep == LoopKind.COLUMNS and has_spread
        self.transposed = transposed_for(kernel, hints)
        streamed = () if self.transposed else streamed_buffers(kernel, hints)
        self.streams = {self.buffers[name] for name in streamed}

    def goes_by_row(self, level: Level) -> bool:
        """Whether a block is one row of a strip or patch, with the rows `above` it in scratch."""
        return level == Level.ELEMENT and (self.in_strips or self.transposed is not None)

    def size(self, size: Size) -> str:
        """Polynomials are computed here; anything else is computed by Python and passed in."""
        if isinstance(size, (int, sympy.Integer)):
            return str(size)
        if size.is_Add or size.is_Mul:
            if all(part.is_Integer or not part.is_number for part in size.args):
                joined = (" + " if size.is_Add else " * ").join(map(self.size, size.args))
                if size.as_numer_denom()[1] == 1:
                    return f"({joined})"
        elif size.is_Pow and size.exp.is_Integer and size.exp > 0:
            return "(" + " * ".join([self.size(size.base)] * int(size.exp)) + ")"
        self.in_addresses[self.value(size)] = None
        return self.value(size)

    def value(self, number: Size) -> str:
        """Computed by Python, where it cannot overflow."""
        if isinstance(number, (int, sympy.Integer)):
            return str(number)
        return self.numbers.setdefault(number, f"n{len(self.numbers)}")

    def slot(self, level: Level, expr: Expr) -> str:
        """Where the current block of `expr` starts."""
        return self.scratch(level, expr) + (" + above" if self.goes_by_row(level) else "")

    def scratch(self, level: Level, expr: Expr) -> str:
        return self.slots.setdefault((level, expr), f"scratch{len(self.slots)}") + ".data"

    def routine(self, name: str) -> str:
        self.routines[name] = None
        return f"borrowed_{name}"

    def tails_of(self, condition: InTail) -> str:
        total, grain = self.size(condition.total), ""
        if condition.all_threads_above is not None:
            grain = f", {total} > {condition.all_threads_above} ? 1 : aten_grain"
        share = total if condition.whole_rows else f"aten_share({total}, threads{grain})"
        arguments = f"{total}, {self.size(condition.row)}, {condition.vectorised}, {share}"
        return self.tails.setdefault(arguments, f"tails{len(self.tails)}")
