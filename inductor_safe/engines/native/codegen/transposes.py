"""Finds the kernels that read a tensor across its rows, as a transpose does."""

from __future__ import annotations

from dataclasses import dataclass

from inductor_safe.ir.expr import Load, walk
from inductor_safe.ir.index import POSITION, Quotient
from inductor_safe.ir.nest import Kernel, LoopKind
from inductor_safe.ir.sizes import Hints, Size, exact_quotient, hint, tidy

_CACHE_LINE = 64
_SHORTEST_ROW = 16


@dataclass(frozen=True)
class Transposed:
    rows: Size
    length: Size
    # These run down the patch in memory, so they are read by squares and turned.
    turned: tuple[Load, ...]


def transposed_for(kernel: Kernel, hints: Hints) -> Transposed | None:
    """None unless a load takes each element of a row from another cache line."""
    if kernel.domain.sweep != LoopKind.FLAT:
        return None
    for load in walk(kernel.roots):
        if (
            isinstance(load, Load)
            and hint(load.index.step, hints) * load.dtype.itemsize >= _CACHE_LINE
        ):
            lengths = [atom.divisor for atom in _quotients(load) if atom.index == POSITION]
            length = min(lengths, key=lambda size: hint(size, hints), default=0)
            is_long = hint(length, hints) >= _SHORTEST_ROW
            if is_long and (rows := exact_quotient(kernel.domain.elements, length)):
                # A load under a condition may be out of range elsewhere.
                certain = walk(kernel.roots, lambda expr: expr.certain_args)
                turned = (x for x in certain if isinstance(x, Load) and _runs_down(x, length))
                return Transposed(rows, length, tuple(turned))
    return None


def _quotients(load: Load) -> list[Quotient]:
    return [atom for atom in load.index.terms if isinstance(atom, Quotient)]


def _runs_down(load: Load, length: Size) -> bool:
    index = load.index
    steady_in_a_row = all(
        atom.index == POSITION and exact_quotient(atom.divisor, length) is not None
        for atom in _quotients(load)
    )
    to_next_row = tidy(index.step * length + index.terms.get(Quotient(POSITION, length), 0))
    return not load.args and steady_in_a_row and to_next_row == 1
