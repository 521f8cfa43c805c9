"""Cuts a kernel into stages at each tile call and reduction, which need a whole block at once."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

from inductor_safe.ir.dtypes import held
from inductor_safe.ir.expr import (
    Cast,
    Checked,
    Constant,
    Expr,
    IndexValue,
    Load,
    Parameter,
    Reduce,
    Spread,
    Tile,
    walk,
)
from inductor_safe.ir.index import POSITION
from inductor_safe.ir.nest import Kernel, Level, Store, level_below, walk_levels


@dataclass
class Stage:
    """The calls that come first, then one loop over the block."""

    level: Level
    calls: list[Tile | Reduce] = field(default_factory=list)
    checks: list[Expr] = field(default_factory=list)
    spills: list[Expr] = field(default_factory=list)  # left in scratch for a later stage
    stores: list[Store] = field(default_factory=list)

    @property
    def roots(self) -> list[Expr]:
        return [*self.checks, *self.spills, *(store.value for store in self.stores)]


def in_memory(expr: Expr) -> bool:
    """Whether a block of `expr` can be read where it lies, with no copy to scratch."""
    if not isinstance(expr, Load) or expr.args or held(expr.dtype) != expr.dtype:
        return False
    return expr.index.terms == POSITION.terms


def _is_cheap(expr: Expr) -> bool:
    while isinstance(expr, Cast) and expr.dtype == held(expr.args[0].dtype):
        expr = expr.args[0]
    if isinstance(expr, Load):
        return not expr.args and expr.index.step in (0, 1)
    return isinstance(expr, (Constant, Parameter, IndexValue, Spread))


def schedule(kernel: Kernel) -> list[Stage]:
    """The stages in an order that suits a block of whole rows: results, then their elements."""
    roots = [*kernel.checks, *((store.level, store.value) for store in kernel.stores)]
    phase: dict[Expr, int] = {}
    stages: dict[tuple[int, bool], Stage] = {}

    def stage(number: int, level: Level) -> Stage:
        return stages.setdefault((number, level == Level.ELEMENT), Stage(level))

    for level, expr in walk_levels(roots):
        is_call = isinstance(expr, (Tile, Reduce))
        phase[expr] = max((phase[arg] for arg in expr.args), default=0) + is_call
        if isinstance(expr, (Tile, Reduce)):
            stage(phase[expr], level).calls.append(expr)
        if isinstance(expr, Checked):
            stage(phase[expr], level).checks.append(expr)
        for arg in expr.args if is_call or isinstance(expr, Spread) else ():
            spills = stage(phase[arg], level_below(level, expr)).spills
            is_there = isinstance(arg, (Tile, Reduce)) or (is_call and in_memory(arg))
            if not is_there and arg not in spills:
                spills.append(arg)
    last = max(phase.values())
    for store in kernel.stores:  # an input is overwritten only once nothing will read it again
        stage(last if store.in_place else phase[store.value], store.level).stores.append(store)

    ordered = [stages[key] for key in sorted(stages)]
    _keep_for_later(ordered)
    return ordered


def _keep_for_later(stages: list[Stage]) -> None:
    """Spill what one loop computes and a later loop would compute again."""
    computed_in: dict[Level, dict[Expr, Stage]] = collections.defaultdict(dict)
    for stage in stages:
        earlier = computed_in[stage.level]

        def stops(expr: Expr, earlier: dict[Expr, Stage] = earlier) -> bool:
            return isinstance(expr, (Tile, Reduce, Spread)) or expr in earlier

        for expr in walk(stage.roots, lambda expr: () if stops(expr) else expr.args):
            if expr in earlier and expr not in earlier[expr].spills:
                earlier[expr].spills.append(expr)
        certain = list(walk(stage.roots, lambda expr: () if stops(expr) else expr.certain_args))
        earlier.update({x: stage for x in certain if not stops(x) and not _is_cheap(x)})
