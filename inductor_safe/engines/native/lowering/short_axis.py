"""Writes out a short innermost axis, so that vectors go across it and not along it.

Along an axis of two or three elements every lane needs its own address and its own branch. With
one store for each place on the axis, those become constants and the loads have a fixed step.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from inductor_safe.ir.expr import Choose, Expr, IndexValue, Load, if_all_negative, walk
from inductor_safe.ir.index import POSITION, AllNegative, Index, Quotient
from inductor_safe.ir.nest import Domain, Kernel, LoopKind
from inductor_safe.ir.sizes import exact_quotient

_LONGEST = 4
# What a load with an address per lane costs, against one with a fixed step.
_BY_LANE_COST = 3


def written_out(kernel: Kernel) -> Kernel:
    if kernel.domain.sweep != LoopKind.FLAT:
        return kernel
    parts = list(walk(kernel.roots))
    for length in range(2, _LONGEST + 1):
        rows = exact_quotient(kernel.domain.elements, length)
        if rows is not None and _pays(kernel, parts, length):
            copies = [_at(parts, POSITION * length + place) for place in range(length)]
            stores = (
                dataclasses.replace(
                    store,
                    index=store.index.at(POSITION * length + place),
                    value=copies[place][store.value],
                )
                for store in kernel.stores
                for place in range(length)
            )
            checks = tuple((level, copy[x]) for level, x in kernel.checks for copy in copies)
            return Kernel(
                Domain(LoopKind.FLAT, rows), kernel.inputs, kernel.outputs, (*stores,), checks
            )
    return kernel


def _quotients(index: Index) -> Iterator[Quotient]:
    for atom in index.terms:
        if isinstance(atom, Quotient):
            yield atom
            yield from _quotients(atom.index)


def _pays(kernel: Kernel, parts: list[Expr], length: int) -> bool:
    def follows_axis(index: Index) -> bool:
        return any(q.divisor == length and q.index.step == 1 for q in _quotients(index))

    conditions = (part.condition for part in parts if isinstance(part, Choose))
    if any(any(map(follows_axis, c.indices)) for c in conditions if isinstance(c, AllNegative)):
        return True
    indices = [part.index for part in parts if isinstance(part, Load)]
    indices += [store.index for store in kernel.stores]
    return _BY_LANE_COST * sum(map(follows_axis, indices)) > len(indices)


def _at(parts: list[Expr], position: Index) -> dict[Expr, Expr]:
    """Each of `parts`, which come operands first, at another position."""
    moved: dict[Expr, Expr] = {}
    for part in parts:
        args = tuple(moved[arg] for arg in part.args)
        if isinstance(part, Load):
            moved[part] = Load(part.dtype, args, part.buffer, part.index.at(position), part.strides)
        elif isinstance(part, IndexValue):
            moved[part] = IndexValue(part.dtype, (), part.index.at(position))
        elif not isinstance(part, Choose):
            moved[part] = part.with_args(args)
        elif isinstance(part.condition, AllNegative):
            moved[part] = if_all_negative((x.at(position) for x in part.condition.indices), *args)
        else:
            index = part.condition.index.at(position)
            moved[part] = Choose(part.dtype, args, dataclasses.replace(part.condition, index=index))
    return moved
