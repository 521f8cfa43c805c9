"""An anchor is a value that is computed once, with the expression for one of its elements."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from inductor_safe.engines.native.lowering.inlining import Inlining
from inductor_safe.forms import Access
from inductor_safe.ir.expr import ColumnSum, Expr, Load, Spread, cost, may_decline, walk
from inductor_safe.ir.index import Index
from inductor_safe.ir.layout import Layout
from inductor_safe.ir.nest import Domain, Level, LoopKind, walk_levels
from inductor_safe.selection import calls
from inductor_safe.selection.writes import target_of


@dataclass(frozen=True, eq=False)
class Anchor:
    node: Node
    op: Node  # the node itself, or the op of several outputs that it is one of
    layout: Layout
    value: Expr
    domain: Domain
    # The tensor that a `copy_` writes into. Any other anchor makes a new one.
    target: Node | None
    # The nodes whose work this is, views included, and the tensors and numbers that they take.
    members: frozenset[Node]
    leaves: tuple[Node, ...]
    assumptions: tuple[Any, ...]

    @functools.cached_property
    def index(self) -> Index:
        return self.layout.offset_of(self.layout.own_index)

    @functools.cached_property
    def may_decline(self) -> bool:
        return any(map(may_decline, walk([self.value])))

    @functools.cached_property
    def cost(self) -> int:
        return cost([self.value])

    @functools.cached_property
    def goes_in_passes(self) -> bool:
        """Whether it goes through its operands several times, and computes them each time."""
        is_layered = self.domain.sweep == LoopKind.LAYERS
        return is_layered and any(isinstance(expr, Spread) for expr in walk([self.value]))

    @property
    def is_column_sum(self) -> bool:
        return isinstance(self.value, ColumnSum)

    def level_in(self, domain: Domain) -> Level:
        is_by_element = self.is_column_sum or self.layout.numel == domain.elements
        return Level.ELEMENT if is_by_element else Level.RESULT

    def loads_in(self, domain: Domain) -> list[tuple[Level, Load]]:
        return self._loads[self.level_in(domain)]

    @functools.cached_property
    def _loads(self) -> dict[Level, list[tuple[Level, Load]]]:
        walked = {level: walk_levels([(level, self.value)]) for level in Level}
        return {key: [(at, x) for at, x in walked[key] if isinstance(x, Load)] for key in Level}


class _Builder:
    def __init__(self, inlining: Inlining) -> None:
        self.inlining, self.selection, self.tensors = inlining, inlining.selection, inlining.tensors
        self.members: set[Node] = set()
        self.leaves: dict[Node, None] = {}
        self.assumptions: dict[Any, None] = {}
        self._values: dict[tuple[Node, tuple[Index, ...]], calls.Lowered] = {}

    def collect(self, node: Node, is_anchor: bool = False) -> None:
        source = self.selection.source(node)
        if node in self.members:
            return
        if source and (is_anchor or node in self.inlining.inlined):
            self.members.update((node, source[0]))
            self.assumptions.update(dict.fromkeys(self.selection.choices[source[0]].assumptions))
            operands = source[0].all_input_nodes
        elif self.tensors.is_view(node):
            self.members.add(node)
            operands = node.all_input_nodes
        else:
            self.leaves[node], operands = None, []
        for operand in operands:
            self.collect(operand)

    def lower(self, op: Node, index: Sequence[Index] | None) -> calls.Lowered:
        choice = self.selection.choices[op]
        call = calls.new_call(self.tensors, choice.outputs, choice.dtype, choice.variant, index)
        if (op, call.index) not in self._values:
            arguments = calls.arguments(self.tensors, op, self._read)
            self._values[op, call.index] = calls.run_form(choice.form, call, *arguments)
        return self._values[op, call.index]

    def _read(self, argument: Node, index: Sequence[Index]) -> Expr:
        root = self.tensors.root(argument)
        source = self.selection.source(root)
        if source is None or root not in self.inlining.inlined:
            return calls.load(self.tensors, argument, index)
        if root is not argument:
            view, base = map(self.tensors.known_layout, (argument, root))
            index = view.index_in(base, index)
        return self.lower(source[0], index).values[source[1]]


def anchor_at(node: Node, inlining: Inlining) -> Anchor | None:
    source = inlining.selection.source(node)
    if source is None or node in inlining.inlined:
        return None
    op, output = source
    choice, builder = inlining.selection.choices[op], _Builder(inlining)
    builder.collect(node, is_anchor=True)
    lowered, layout = builder.lower(op, None), choice.outputs[output]
    is_write = choice.form.access == Access.WRITE
    return Anchor(
        node,
        op,
        layout,
        lowered.values[output],
        lowered.domain or Domain(LoopKind.FLAT, layout.numel),
        inlining.tensors.root(target_of(op)) if is_write else None,
        frozenset(builder.members),
        tuple(builder.leaves),
        tuple(builder.assumptions),
    )
