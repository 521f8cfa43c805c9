"""Cuts a sweep over layers into passes: one more for each result that its elements wait for.

Scratch holds one layer's rows. So between two passes only results are kept, and what a later pass
needs of the elements it computes again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inductor_safe.engines.native.codegen.stages import Stage, in_memory, keep_for_later
from inductor_safe.ir.expr import BlockCall, Checked, Expr, Reduce, Spread, walk
from inductor_safe.ir.nest import Kernel, Level, Store, walk_levels


@dataclass(frozen=True)
class LayerPass:
    """Stages on the results so far, then stages on each layer, which end in the reductions."""

    on_results: list[Stage]
    on_elements: list[Stage]
    reductions: list[Reduce]


def layer_passes(kernel: Kernel) -> Iterator[LayerPass]:
    roots = [*kernel.checks, *((store.level, store.value) for store in kernel.stores)]
    parts = list(walk_levels(roots))
    waits: dict[Expr, int] = {}  # for how many passes
    for _, expr in parts:
        waits[expr] = max((waits[arg] for arg in expr.args), default=0) + isinstance(expr, Reduce)
    for number in range(max(waits.values()) + 1):
        ending = (x for _, x in parts if isinstance(x, Reduce) and waits[x] == number + 1)
        reductions = list(dict.fromkeys(x.with_part(0) for x in ending))
        due = [(level, x) for level, x in parts if waits[x] == number]
        handed_on = {
            Level.RESULT: [x.args[0] for _, x in due if isinstance(x, Spread)],
            Level.ELEMENT: [arg for x in reductions for arg in x.args if not in_memory(arg)],
        }
        on_results, on_elements = (
            _stages(
                level,
                [x for at, x in due if at == level and isinstance(x, Checked)],
                handed_on[level],
                [s for s in kernel.stores if s.level == level and waits[s.value] == number],
            )
            for level in (Level.RESULT, Level.ELEMENT)
        )
        yield LayerPass(on_results, on_elements, reductions)


def _stages(
    level: Level, checks: Sequence[Expr], spills: Sequence[Expr], stores: Sequence[Store]
) -> list[Stage]:
    """Within one level only tile calls cut a loop."""
    phase: dict[Expr, int] = {}
    stages = [Stage(level)]

    def leave_in_scratch(expr: Expr) -> None:
        if not isinstance(expr, (BlockCall, Reduce)) and expr not in stages[phase[expr]].spills:
            stages[phase[expr]].spills.append(expr)

    def operands(expr: Expr) -> Sequence[Expr]:
        return () if isinstance(expr, (Reduce, Spread)) else expr.args

    for expr in walk([*checks, *spills, *(store.value for store in stores)], operands):
        phase[expr] = max((phase[x] for x in operands(expr)), default=0) + isinstance(
            expr, BlockCall
        )
        if isinstance(expr, BlockCall):
            stages += [Stage(level)] * (phase[expr] == len(stages))
            stages[phase[expr]].calls.append(expr)
            for arg in expr.args:
                if not in_memory(arg):
                    leave_in_scratch(arg)
    for check in checks:
        stages[phase[check]].checks.append(check)
    for spill in spills:
        leave_in_scratch(spill)
    for store in stores:
        stages[phase[store.value]].stores.append(store)
    keep_for_later(stages)
    return stages
