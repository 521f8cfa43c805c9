"""Reads at places that other tensors name. On a bad index the kernel declines and ATen raises."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from inductor_safe.forms.call import Call, Operand, require
from inductor_safe.forms.primitives import checked, size_value, where
from inductor_safe.forms.probes import hard, indices, probe
from inductor_safe.forms.table import Access, aten, form
from inductor_safe.ir.dtypes import ALL
from inductor_safe.ir.expr import Expr, Load
from inductor_safe.ir.index import ZERO, Index

_SOURCE = hard(5, 7, 37)


def _looked_up(
    source: Operand, index: Sequence[Index], places: Mapping[int, Expr], wraps: bool = False
) -> Expr:
    """`source` at `index`, but for the dimensions in `places`."""
    layout, offsets = source.layout, []
    for d, place in places.items():
        limit, at = size_value(layout.sizes[d]), place.to(torch.int64)
        at = where(at < 0, at + limit, at) if wraps else at
        offsets.append(checked((at >= 0) & (at < limit), at, 0))
    start = layout.offset_of([ZERO if d in places else at for d, at in enumerate(index)])
    strides = tuple(layout.strides[d] for d in places)
    return Load(layout.dtype, tuple(offsets), source.buffer, start, strides)


def _gather_form(*ops: Any, probes: Any) -> Any:
    return form(*ops, dtypes=ALL, probes=probes, access=Access.GATHER, pays_alone=False)


@_gather_form(aten.embedding.default, probes=[probe(hard(5, 37), indices(3, 11))])
def embedding(call: Call, table: Operand, rows: Operand, *for_backward: Any) -> Expr:
    return _looked_up(table, (ZERO, call.index[-1]), {0: rows.at(call.index[:-1])})


@_gather_form(aten.index_select.default, probes=[probe(_SOURCE, d, indices(19)) for d in (1, 2)])
def index_select(call: Call, source: Operand, dim: int, places: Operand) -> Expr:
    require(source.layout.rank and places.layout.rank == 1, "an operand has no dimensions")
    dim %= source.layout.rank
    return _looked_up(source, call.index, {dim: places.at([call.index[dim]])})


@_gather_form(aten.gather.default, probes=[probe(_SOURCE, d, indices(4, 7, 19)) for d in (1, 2)])
def gather(
    call: Call, source: Operand, dim: int, places: Operand, *, sparse_grad: bool = False
) -> Expr:
    require(0 < source.layout.rank == places.layout.rank, "an operand has no dimensions")
    return _looked_up(source, call.index, {dim % source.layout.rank: places.at(call.index)})


@_gather_form(
    aten.index.Tensor,
    probes=[
        probe(_SOURCE, [None, indices(3, 11)]),
        probe(_SOURCE, [indices(3, 1), None, indices(19)]),
    ],
)
def index(call: Call, source: Operand, picks: Sequence[Operand | None]) -> Expr:
    """The picks' broadcast shape takes their place if they are adjacent, and comes first if not."""
    given = {d: pick for d, pick in enumerate(picks) if pick is not None}
    require(all(p.dtype in (torch.int64, torch.int32) for p in given.values()), "a mask selects")
    rank = max(pick.layout.rank for pick in given.values())
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0
    among_picks = call.index[first : first + rank]
    others = iter(call.index[:first] + call.index[first + rank :])
    at = [ZERO if d in given else next(others) for d in range(source.layout.rank)]
    places = {d: call.read(pick, pick.dtype, among_picks) for d, pick in given.items()}
    return _looked_up(source, at, places, wraps=True)
