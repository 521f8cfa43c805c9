"""Decides which fused values are computed wherever they are read, and which once, as anchors."""

from __future__ import annotations

import bisect
import collections
from dataclasses import dataclass

from torch.fx import Graph, Node, map_arg

from inductor_safe.forms import Access
from inductor_safe.forms.needs import Need
from inductor_safe.ir.sizes import hint
from inductor_safe.selection.choices import Choice, Selection
from inductor_safe.selection.tensors import is_aten, schema_of
from inductor_safe.selection.writes import target_of

# A value this cheap is computed again rather than kept: a fill, or a load and one op.
_FREE_COST = 2
# So is one this cheap if it is far larger than the tensors that it is made from.
_SMALL_COST = 6
# And one this cheap in each pass through layers, which finds its operands in the cache.
MOST_COST_PER_PASS = 10
# These bound the size of a kernel's source and the depth of recursion, not any result.
_MOST_COST = 300
_MOST_DEPTH = 32
# The source grows by a factor with each `cat` of a `cat`, and each shuffle of a shuffle.
_MOST_BRANCHES = 16
_MOST_SHUFFLES = 3


@dataclass(frozen=True)
class _Tree:
    """A value together with everything that is computed in its place."""

    cost: int
    depth: int
    branches: int
    shuffles: int
    has_tiles: bool
    has_tails: bool
    leaves: frozenset[Node]


class Inlining:
    def __init__(self, graph: Graph, selection: Selection) -> None:
        self.selection, self.tensors = selection, selection.tensors
        self.inlined: dict[Node, _Tree] = {}
        self.escaping: set[Node] = set()
        self._place = {node: at for at, node in enumerate(graph.nodes)}
        self._calls: list[int] = []
        self._unknown_writes: list[int] = []
        self._writes: dict[int, list[int]] = collections.defaultdict(list)
        for node, at in self._place.items():
            self._note_effects(node, at)
        for node in graph.nodes:
            source = selection.source(node)
            if source and selection.choices[source[0]].form.access != Access.WRITE:
                self._decide(node, source[0])

    def _note_effects(self, node: Node, at: int) -> None:
        choice = self.selection.choices.get(node)
        if node in self.selection.reasons:
            self._calls.append(at)
            if not is_aten(node) or schema_of(node).is_mutable or "batch_norm" in str(node.target):
                self._unknown_writes.append(at)
        elif choice and choice.form.access == Access.WRITE:
            self._writes[self.tensors.storage(target_of(node))].append(at)

    def _decide(self, node: Node, source: Node) -> None:
        choices = self.selection.choices
        uses = list(self.tensors.uses(node))
        if any(user not in choices or self._needs_memory(user, arg) for user, arg in uses):
            self.escaping.add(node)
            return
        choice = choices[source]
        if choice.form.access == Access.REDUCTION or choice.may_decline:
            return
        tree = self._tree(source, choice)
        if not uses or (self._pays(node, tree, uses) and self._can_wait(node, source, tree, uses)):
            self.inlined[node] = tree

    def _needs_memory(self, user: Node, argument: Node) -> bool:
        access = self.selection.choices[user].form.access
        return access in (Access.GATHER, Access.WRITE) and user.args[0] is argument

    def _tree(self, source: Node, choice: Choice) -> _Tree:
        roots = [self.tensors.root(x) for x in source.all_input_nodes if self.tensors.layout(x)]
        below = [self.inlined[root] for root in roots if root in self.inlined]
        leaves = frozenset(root for root in roots if root not in self.inlined)
        operands = self._operand_trees(source)
        branches = [tree.branches if tree else 1 for tree in operands]
        moved = zip(operands, choice.shuffles, strict=True)
        is_piecewise = choice.form.access == Access.PIECEWISE
        return _Tree(
            cost=max(choice.cost - len(below), 0) + sum(tree.cost for tree in below),
            depth=1 + max((tree.depth for tree in below), default=0),
            branches=sum(branches) if is_piecewise else max(branches, default=1),
            shuffles=max((tree.shuffles + moves for tree, moves in moved if tree), default=0),
            has_tiles=choice.has_tiles or any(tree.has_tiles for tree in below),
            has_tails=choice.has_tails or any(tree.has_tails for tree in below),
            leaves=leaves.union(*(tree.leaves for tree in below)),
        )

    def _operand_trees(self, source: Node) -> list[_Tree | None]:
        """One for each tensor argument, repeats included; None if it is read from memory."""
        given: list[Node] = []
        map_arg((source.args, source.kwargs), given.append)
        return [self.inlined.get(self.tensors.root(x)) for x in given if self.tensors.layout(x)]

    def _pays(self, node: Node, tree: _Tree, uses: list[tuple[Node, Node]]) -> bool:
        if tree.cost > _MOST_COST or tree.depth > _MOST_DEPTH:
            return False
        if tree.branches > _MOST_BRANCHES or tree.shuffles > _MOST_SHUFFLES:
            return False
        evaluated = 0
        for user, argument in uses:
            choice, read = self.selection.choices[user], self.tensors.known_layout(argument)
            access, output = choice.form.access, choice.outputs[0]
            if tree.has_tiles and access == Access.PIECEWISE:
                return False  # a tile call takes every element, also those out of range
            if tree.has_tails and read.sizes == output.sizes and read.order != output.order:
                return False  # across the grain, every element would be a run of its own
            if Need.PASSES in choice.needs and tree.cost > MOST_COST_PER_PASS:
                return False
            is_broadcast = access in (Access.POINTWISE, Access.WRITE, Access.GATHER)
            evaluated += self._count(output.numel if is_broadcast else read.numel)
            if access == Access.REDUCTION and argument is not user.args[0]:
                evaluated += self._count(output.numel)
        once = self._count(self.tensors.known_layout(node).numel)
        operands = sum(self._count(self.tensors.known_layout(x).numel) for x in tree.leaves)
        return evaluated <= once or tree.cost <= (
            _SMALL_COST if 8 * operands <= once else _FREE_COST
        )

    def _can_wait(
        self, node: Node, source: Node, tree: _Tree, uses: list[tuple[Node, Node]]
    ) -> bool:
        """Whether the value may be computed as late as its last use."""
        made = self._place[source]
        last = max((self._place[user] for user, _ in uses), default=made)
        writes = [self._writes.get(self.tensors.storage(leaf), []) for leaf in tree.leaves]
        if tree.leaves and any(_between(at, made, last) for at in (self._unknown_writes, *writes)):
            return False
        if not _between(self._calls, made, last):
            return True
        # Waiting keeps the operands alive, which must not cost more memory than the value would.
        kept = (x for x in tree.leaves if x.op == "call_function" and self._last_use(x) < last)
        return sum(map(self._bytes, kept)) <= self._bytes(node)

    def _last_use(self, root: Node) -> int:
        return max(self._place[user] for user, _ in self.tensors.uses(root))

    def _count(self, size: object) -> int:
        return hint(size, self.tensors.hints)

    def _bytes(self, node: Node) -> int:
        layout = self.tensors.known_layout(node)
        return self._count(layout.numel) * layout.dtype.itemsize


def _between(places: list[int], after: int, up_to: int) -> bool:
    following = bisect.bisect_right(places, after)
    return following < len(places) and places[following] <= up_to
