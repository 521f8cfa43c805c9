"""Finds the ops that depart from eager when they are fed eager's inputs.

First every op is tried alone. Then the rest of the graph is tried with those ops cut out. While
it still departs, the fault needs several ops at once: neighbouring pairs are tried, and failing
that the group is shrunk until no op can be dropped from it. Each step compiles its candidates
side by side, and repeated layers share one compilation.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from inductor_safe.fallback.eager_graph import run_eagerly
from inductor_safe.host.ambient import Ambient
from inductor_safe.verification.locate.pieces import (
    Group,
    Piece,
    Trace,
    cut,
    joint_call,
    side_by_side,
)
from inductor_safe.verification.replay.effects import op_name
from inductor_safe.verification.replay.graph_call import GraphCall
from inductor_safe.verification.replay.graphs import Compiler, compile_alone
from inductor_safe.verification.replay.observation import (
    compare_backward,
    compare_forward,
    describe_error,
    observe,
)
from inductor_safe.verification.values.difference import Difference

Progress = Callable[[str], None]

_MOST_COMPILATIONS = 40
# Above this many ops, compiling the backward pass of their groups would double the wait.
_LARGE_GRAPH = 64


@dataclass(frozen=True)
class Departure:
    piece: Piece
    direction: str
    difference: Difference

    @property
    def gravity(self) -> tuple[int, bool, int]:
        kind, distance = self.difference.gravity
        return kind, self.direction == "backward", distance


class _OutOfBudget(Exception):
    pass


class Locator:
    """After `search`, `departures` holds the answer and `notes` says what it may lack."""

    def __init__(
        self, graph: GraphModule, call: GraphCall, compiler: Compiler, progress: Progress
    ) -> None:
        self._trace = Trace(graph, call)
        self._compiler, self._progress = compiler, progress
        self._compilations = 0
        self._known: dict[Group, Departure | None] = {}
        self.departures: list[Departure] = []
        self.notes: list[str] = []

    def search(self) -> None:
        ops = self._trace.ops
        try:
            self._progress(f"trying {len(ops)} ops one by one")
            self.departures += self._departing([(op,) for op in ops if not self._trace.unpacks(op)])
            if self.departures and len(ops) > _LARGE_GRAPH and self._trace.gradients:
                self._trace.call = dataclasses.replace(self._trace.call, backward=False)
                self.notes.append("gradients were tried op by op, not for fused groups of ops")
            regions: dict[Ambient, list[Node]] = defaultdict(list)
            for op in ops:
                regions[self._trace.ambient[op]].append(op)
            for region in regions.values():
                self._search_groups(region)
        except _OutOfBudget:
            self.notes.append(f"the search stopped after {_MOST_COMPILATIONS} compilations")

    def _search_groups(self, region: Sequence[Node]) -> None:
        while True:
            # Cutting a group's last op out breaks the group and leaves its other ops in play.
            blamed = {departure.piece.group[-1] for departure in self.departures}
            rest = self._whole(op for op in region if op not in blamed)
            if len(rest) < 2:
                return
            self._progress(f"{len(self.departures)} found; trying the other {len(rest)} together")
            if not self._departing([rest]):
                return
            self._progress("they differ only together; looking for the smallest groups")
            found = self._departing(self._pairs(rest)) or [self._shrink(rest)]
            self.departures += found

    def _whole(self, ops: Iterable[Node]) -> Group:
        """`ops` without those that unpack the results of an op that is not among them."""
        kept: dict[Node, None] = {}
        for op in ops:
            if not self._trace.unpacks(op) or op.args[0] in kept:
                kept[op] = None
        return tuple(kept)

    def _pairs(self, group: Group) -> list[Group]:
        members = set(group)
        pairs = [(a, b) for b in group for a in b.all_input_nodes if a in members]
        return [pair for pair in pairs if not any(map(self._trace.unpacks, pair))]

    def _shrink(self, group: Group) -> Departure:
        """Delta debugging: drop ever smaller runs of ops for as long as the rest departs."""
        step = len(group) // 2
        while step:
            starts = range(0, len(group), step)
            rests = [self._whole(group[:i] + group[i + step :]) for i in starts]
            if found := self._departing([rest for rest in rests if rest]):
                group = min((departure.piece.group for departure in found), key=len)
                step = min(step, len(group) // 2)
                self._progress(f"narrowed to {len(group)} ops")
            else:
                step //= 2
        return self._departing([group])[0]

    def _departing(self, groups: Sequence[Group]) -> list[Departure]:
        batches: dict[Ambient, dict[Any, list[Piece]]] = defaultdict(lambda: defaultdict(list))
        for group in dict.fromkeys(groups):
            if group not in self._known:
                self._known[group] = None
                piece = cut(self._trace, group)
                batches[piece.call.ambient][piece.signature].append(piece)
        for batch in batches.values():
            # Like ops next to each other share kernels, and a compiler's time goes by kernels.
            self._try(sorted(batch.values(), key=lambda family: op_name(family[0].group[-1])))
        return [found for group in dict.fromkeys(groups) if (found := self._known[group])]

    def _try(self, families: list[list[Piece]]) -> None:
        """Each family holds pieces with one signature. A batch that fails is tried in halves."""
        if self._compilations == _MOST_COMPILATIONS:
            raise _OutOfBudget
        self._compilations += 1
        try:
            settled = self._try_together(families)
        except Exception as error:
            settled = len(families) == 1
            if settled:
                names = ", ".join(op.name for op in families[0][0].group[:5])
                self.notes.append(f"could not try {names} alone: {describe_error(error)}")
        if not settled:
            middle = len(families) // 2
            self._try(families[:middle])
            self._try(families[middle:])

    def _try_together(self, families: list[list[Piece]]) -> bool:
        firsts = [family[0] for family in families]
        graph = side_by_side(firsts, self._trace.module)
        compiled = compile_alone(self._compiler, graph, joint_call(firsts)[0])
        eager = run_eagerly(graph)
        for turn in range(max(map(len, families))):
            pieces = [family[min(turn, len(family) - 1)] for family in families]
            call, owners = joint_call(pieces)
            actual, expected = observe(compiled, call), observe(eager, call)
            errors = actual.error, expected.error, actual.backward_error, expected.backward_error
            if len(pieces) > 1 and any(errors):
                return False
            # A backward formula may read the forward result, so forward takes the blame first.
            for direction, compare in ("forward", compare_forward), ("backward", compare_backward):
                for difference in sorted(compare(actual, expected), key=lambda d: d.gravity):
                    owner = owners.get(difference.where, 0 if len(pieces) == 1 else None)
                    if owner is not None and not self._known[pieces[owner].group]:
                        piece = pieces[owner]
                        self._known[piece.group] = Departure(piece, direction, difference)
        return True
