"""Cuts a kernel into stages at each step that needs a whole block at once, such as a reduction."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

from inductor_safe.ir.dtypes import held
from inductor_safe.ir.expr import (
    Cast,
    Checked,
    ColumnSum,
    Constant,
    Expr,
    IndexValue,
    Load,
    OnBlock,
    Parameter,
    Reduce,
    Spread,
    walk,
)
from inductor_safe.ir.index import POSITION, Index
from inductor_safe.ir.nest import Domain, Kernel, Level, LoopKind, Store, level_below, walk_levels


@dataclass
class Stage:
    """The calls that come first, then one loop over the block."""

    level: Level
    calls: list[OnBlock] = field(default_factory=list)
    checks: list[Expr] = field(default_factory=list)
    spills: list[Expr] = field(default_factory=list)  # left in scratch for a later stage
    stores: list[Store] = field(default_factory=list)

    @property
    def roots(self) -> list[Expr]:
        return [*self.checks, *self.spills, *(store.value for store in self.stores)]


def _is_plain_load(expr: Expr, index: Index) -> bool:
    if not isinstance(expr, Load) or expr.args or held(expr.dtype) != expr.dtype:
        return False
    return expr.index.terms == index.terms


def in_memory(expr: Expr) -> bool:
    """Whether a block of `expr` can be read where it lies, with no copy to scratch."""
    return _is_plain_load(expr, POSITION)


def is_same_row(call: Expr, arg: Expr, domain: Domain) -> bool:
    """A reducer of several operands can also read one that repeats in every row where it lies."""
    may_take = isinstance(call, Reduce) and len(call.args) > 1 and domain.sweep == LoopKind.ROWS
    return may_take and _is_plain_load(arg, POSITION % domain.length)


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
        is_call = isinstance(expr, OnBlock)
        phase[expr] = max((phase[arg] for arg in expr.args), default=0) + is_call
        if isinstance(expr, OnBlock):
            stage(phase[expr], level).calls.append(expr)
        if isinstance(expr, Checked):
            stage(phase[expr], level).checks.append(expr)
        for arg in expr.args if is_call or isinstance(expr, Spread) else ():
            spills = stage(phase[arg], level_below(level, expr)).spills
            is_there = isinstance(arg, OnBlock) or (is_call and in_memory(arg))
            if not (is_there or is_same_row(expr, arg, kernel.domain) or arg in spills):
                spills.append(arg)
    last = max(phase.values())
    # An input is overwritten only once nothing will read it again. Column sums come last too.
    for store in kernel.stores:
        is_late = store.in_place or isinstance(store.value, ColumnSum)
        stage(last if is_late else phase[store.value], store.level).stores.append(store)

    ordered = [stages[key] for key in sorted(stages)]
    keep_for_later(ordered)
    return ordered


def keep_for_later(stages: list[Stage]) -> None:
    """Spill what one loop computes and a later loop would compute again."""
    computed_in: dict[Level, dict[Expr, Stage]] = collections.defaultdict(dict)
    for stage in stages:
        earlier = computed_in[stage.level]

        def stops(expr: Expr, earlier: dict[Expr, Stage] = earlier) -> bool:
            return isinstance(expr, (OnBlock, Spread)) or expr in earlier

        for expr in walk(stage.roots, lambda expr: () if stops(expr) else expr.args):
            if expr in earlier and expr not in earlier[expr].spills:
                earlier[expr].spills.append(expr)
        certain = list(walk(stage.roots, lambda expr: () if stops(expr) else expr.certain_args))
        earlier.update({x: stage for x in certain if not stops(x) and not _is_cheap(x)})
