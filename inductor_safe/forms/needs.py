"""What a form's arithmetic needs of an engine, beyond computing one element at a time."""

from __future__ import annotations

import enum
from collections.abc import Iterable

from inductor_safe.ir.expr import BlockCall, Choose, ColumnSum, Expr, Reduce, Scan, Spread
from inductor_safe.ir.index import InTail
from inductor_safe.ir.nest import Domain, LoopKind


class Need(enum.Enum):
    TILES = "calls of a math routine on a block of elements"
    POSITION = "eager's split between vector loop and scalar tail"
    ROWS = "reductions along rows"
    COLUMNS = "reductions down columns"
    LAYERS = "sums over layers"
    TOTAL = "reductions that eager splits between threads"
    PASSES = "second pass through layers"
    PRODUCTS = "sums of products"
    SCANS = "scans"


EVERY_NEED = frozenset(Need)


def needs_of(parts: Iterable[Expr], domain: Domain | None) -> frozenset[Need]:
    """Read from the arithmetic of one call, so that no entry of the table can misstate them."""
    needs = {Need[domain.sweep.name]} if domain and domain.sweep != LoopKind.FLAT else set()
    for part in parts:
        if isinstance(part, BlockCall):
            needs.add(Need.TILES)
        elif isinstance(part, Scan):
            needs.add(Need.SCANS)
        elif isinstance(part, ColumnSum) or (isinstance(part, Reduce) and len(part.args) > 1):
            needs.add(Need.PRODUCTS)
        elif isinstance(part, Spread) and Need.LAYERS in needs:
            needs.add(Need.PASSES)
        elif isinstance(part, Choose) and isinstance(part.condition, InTail):
            needs.add(Need.POSITION)
    return frozenset(needs)
