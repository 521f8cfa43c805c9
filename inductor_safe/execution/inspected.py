"""Runs a backward program in the way that the run-time check has asked for."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from inductor_safe.engines.interface import Program
from inductor_safe.fallback.inspection import Outcome


def run_inspected(
    program: Program,
    operands: list[Any],
    outcome: Outcome,
    owners: Sequence[tuple[int, torch.dtype]],
) -> tuple[Sequence[Any], Outcome]:
    """The addends, and the check's last word. `owners` has the input of each, and its dtype."""
    if outcome.instead is not None:
        return (), outcome
    if outcome.comparison:
        addends = program.run_comparing(operands, outcome.comparison)
        return addends, Outcome(is_settled=outcome.comparison.finish(program.decisions))
    addends = program(operands)
    return addends, outcome.review(_Sums(addends, owners)) if outcome.review else outcome


class _Sums(Mapping[int, Tensor]):
    """Each input's gradient as autograd will add it up, made only while it is looked at."""

    def __init__(self, addends: Sequence[Any], owners: Sequence[tuple[int, torch.dtype]]) -> None:
        self._addends: dict[int, list[Tensor]] = defaultdict(list)
        self._dtypes = dict(owners)
        for addend, (owner, _) in zip(addends, owners, strict=True):
            if addend is not None:
                self._addends[owner].append(addend)

    def __getitem__(self, owner: int) -> Tensor:
        if owner not in self._addends:
            raise KeyError(owner)
        return functools.reduce(torch.add, self._addends[owner]).to(self._dtypes[owner])

    def __iter__(self) -> Iterator[int]:
        return iter(self._addends)

    def __len__(self) -> int:
        return len(self._addends)
