"""Gathers the anchors between two ATen calls into kernels, and puts the kernels in order."""

from __future__ import annotations

import collections
import enum
import graphlib
from collections.abc import Iterator
from dataclasses import dataclass

from torch.fx import Node

from inductor_safe.engines.native.lowering.anchors import Anchor
from inductor_safe.engines.native.lowering.inlining import MOST_COST_PER_PASS
from inductor_safe.ir.index import position_among
from inductor_safe.ir.nest import DEEPEST_STRIP, Domain, Level, LoopKind
from inductor_safe.ir.sizes import Hints, Size, hint
from inductor_safe.selection.tensors import Tensors

# Past this a kernel runs out of registers and compiles slowly.
_MOST_COST = 400
# How many earlier readers of a tensor an anchor asks to join.
_SIBLINGS = 4


class _After(enum.Enum):
    """Why one anchor must come after another."""

    READS_VALUE = enum.auto()  # may share a kernel if it reads the element just computed
    OVERWRITES = enum.auto()  # may share a kernel if it writes the element just read
    RAISES_LATER = enum.auto()  # may share a kernel, whose ATen calls keep the program's order
    STRICTLY = enum.auto()


@dataclass(eq=False)
class Group:
    anchors: list[Anchor]
    domain: Domain

    @property
    def leaves(self) -> list[Node]:
        inside = {anchor.node for anchor in self.anchors}
        return list(dict.fromkeys(x for a in self.anchors for x in a.leaves if x not in inside))


class Segment:
    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self._by_node: dict[Node, Anchor] = {}
        self._group: dict[Anchor, Group] = {}
        self._needs: dict[Anchor, list[tuple[Anchor, _After]]] = {}
        self._readers: dict[int, list[Anchor]] = collections.defaultdict(list)
        self._last_write: dict[int, Anchor] = {}
        self._last_check: Anchor | None = None

    def add(self, anchor: Anchor) -> None:
        needs = self._needs[anchor] = list(self._dependencies(anchor))
        self._group[anchor] = Group([anchor], anchor.domain)
        same_op = [self._by_node[n] for n in anchor.op.users if n in self._by_node]
        related = (other for other, why in needs if why != _After.RAISES_LATER)
        producers = sorted(related, key=lambda a: a.node, reverse=True)
        for other in (
            *(a for a in same_op if a.op is anchor.op),
            *producers,
            *self._siblings(anchor),
        ):
            self._try_merge(self._group[other], self._group[anchor])
        self._by_node[anchor.node] = anchor
        for leaf in anchor.leaves:
            for storage in self.tensors.storages(leaf):
                self._readers[storage].append(anchor)
        if anchor.target:
            self._last_write[self.tensors.storage(anchor.target)] = anchor
        if anchor.may_decline:
            self._last_check = anchor

    def groups(self) -> list[Group]:
        """Each group after those that it needs, and otherwise in the program's order."""
        groups = list(dict.fromkeys(self._group.values()))
        sorter = graphlib.TopologicalSorter({g: self._needed_by(g) for g in groups})
        sorter.prepare()
        ready: list[Group] = []
        ordered = []
        while sorter.is_active():
            ready = sorted((*ready, *sorter.get_ready()), key=lambda g: g.anchors[0].node)
            ordered.append(ready.pop(0))
            sorter.done(ordered[-1])
        return ordered

    def _dependencies(self, anchor: Anchor) -> Iterator[tuple[Anchor, _After]]:
        for leaf in anchor.leaves:
            if leaf in self._by_node:
                why = _After.STRICTLY if leaf is anchor.target else _After.READS_VALUE
                yield self._by_node[leaf], why
            for storage in self.tensors.storages(leaf) & self._last_write.keys():
                yield self._last_write[storage], _After.STRICTLY
        if anchor.target:
            for reader in self._readers[self.tensors.storage(anchor.target)]:
                yield reader, _After.OVERWRITES
        # An error must find the writes before it done, and those after it not.
        if anchor.target or anchor.may_decline:
            for other in self._by_node.values():
                if other.may_decline if anchor.target else other.target:
                    yield other, _After.STRICTLY
        if anchor.may_decline and self._last_check:
            yield self._last_check, _After.RAISES_LATER

    def _siblings(self, anchor: Anchor) -> Iterator[Anchor]:
        """Anchors that sweep the same tensor, which one kernel would read once for both."""
        for leaf in anchor.leaves:
            layout = self.tensors.layout(leaf)
            if layout and self._is_about(layout.numel, anchor.domain.elements):
                for other in self._readers[self.tensors.storage(leaf)][: -_SIBLINGS - 1 : -1]:
                    # Threads that store in strips of columns would share a cache line in each row.
                    is_alike = (
                        other.domain == anchor.domain or layout.numel == other.domain.elements
                    )
                    if is_alike and other.domain.elements == anchor.domain.elements:
                        yield other

    def _is_about(self, numel: Size, elements: Size) -> bool:
        """So a tensor still counts as swept when it is padded, or its border is cut off."""
        small, large = sorted(hint(size, self.tensors.hints) for size in (numel, elements))
        return 4 * large <= 5 * small

    def _needed_by(self, group: Group) -> set[Group]:
        needed = {self._group[other] for a in group.anchors for other, _ in self._needs[a]}
        return needed - {group}

    def _try_merge(self, first: Group, second: Group) -> None:
        domain = _common_domain(first.domain, second.domain)
        if first is second or domain is None:
            return
        anchors = sorted(first.anchors + second.anchors, key=lambda anchor: anchor.node)
        if sum({anchor.op: anchor.cost for anchor in anchors}.values()) > _MOST_COST:
            return
        pair = (first, second)
        for later in anchors:
            for earlier, why in self._needs[later]:
                crosses = (
                    self._group[earlier] in pair and self._group[earlier] is not self._group[later]
                )
                if crosses and not _may_share(earlier, later, why, domain, self.tensors.hints):
                    return
        if not all(self._writes_in_step(a, anchors, domain) for a in anchors if a.target):
            return
        if self._reaches_through_others(first, second) or self._reaches_through_others(
            second, first
        ):
            return
        first.anchors, first.domain = anchors, domain
        self._group.update(dict.fromkeys(anchors, first))

    def _writes_in_step(self, write: Anchor, anchors: list[Anchor], domain: Domain) -> bool:
        """Whether the kernel reads the written memory only at the element being written."""
        assert write.target is not None
        storage = self.tensors.storage(write.target)
        leaves = {leaf for anchor in anchors for leaf in anchor.leaves}
        aliases = {leaf.name for leaf in leaves if storage in self.tensors.storages(leaf)}
        loads = (x for anchor in anchors for _, x in anchor.loads_in(domain) if x.buffer in aliases)
        return (
            domain.sweep == LoopKind.FLAT
            and aliases == {write.target.name}
            and all(load.index == write.index and not load.args for load in loads)
        )

    def _reaches_through_others(self, later: Group, earlier: Group) -> bool:
        waiting = list(self._needed_by(later) - {earlier})
        seen = set(waiting)
        while waiting:
            fresh = self._needed_by(waiting.pop()) - seen
            if earlier in fresh:
                return True
            seen |= fresh
            waiting += fresh
        return False


def _common_domain(a: Domain, b: Domain) -> Domain | None:
    if a == b:
        return a
    for flat, reducing in ((a, b), (b, a)):
        if flat.sweep == LoopKind.FLAT != reducing.sweep:
            return reducing if flat.elements in (reducing.elements, reducing.results) else None
    return None


def _holds_whole_results(domain: Domain, hints: Hints) -> bool:
    is_shallow = hint(domain.length, hints) <= DEEPEST_STRIP
    return domain.sweep == LoopKind.ROWS or (domain.sweep == LoopKind.COLUMNS and is_shallow)


def _may_share(earlier: Anchor, later: Anchor, why: _After, domain: Domain, hints: Hints) -> bool:
    if why != _After.READS_VALUE:
        return why != _After.STRICTLY
    if earlier.is_column_sum or (later.goes_in_passes and earlier.cost > MOST_COST_PER_PASS):
        return False
    made_at = earlier.level_in(domain)
    for level, load in later.loads_in(domain):
        if load.buffer != earlier.node.name:
            continue
        if level == made_at:
            in_step = position_among(earlier.layout.numel)
        elif level == Level.ELEMENT and _holds_whole_results(domain, hints):
            in_step = domain.result_of_element
        else:
            return False
        if load.args or load.index != in_step:
            return False
    return True
