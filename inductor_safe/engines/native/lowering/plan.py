"""The steps of a program, in the order in which they run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node

from inductor_safe.decisions import Cause, Reason
from inductor_safe.engines.native.lowering.anchors import Anchor, anchor_at
from inductor_safe.engines.native.lowering.concatenation import write_pieces_in_place
from inductor_safe.engines.native.lowering.grouping import Group, Segment
from inductor_safe.engines.native.lowering.inlining import Inlining
from inductor_safe.engines.native.lowering.reuse import Reuse
from inductor_safe.engines.native.lowering.short_axis import written_out
from inductor_safe.forms.variants import Variant, candidates
from inductor_safe.ir.expr import Expr, Load, Spread
from inductor_safe.ir.nest import Kernel, Level, Store, level_below, walk_levels
from inductor_safe.selection import writes
from inductor_safe.selection.choices import VariantFinder
from inductor_safe.selection.functional_batch_norm import select_with_functional_batch_norm
from inductor_safe.selection.preparation import prepared
from inductor_safe.selection.tensors import Tensors
from inductor_safe.selection.tuned_calls import TunedCall


@dataclass
class KernelStep:
    kernel: Kernel
    ops: list[Node]
    # The nodes that ATen runs if the kernel declines a call, and what they start from.
    members: list[Node]
    leaves: list[Node]
    results: list[Node]
    # Results that take over the memory of an input that is not needed again.
    reuses: dict[Node, Node]
    assumptions: list[Any]


@dataclass
class Plan:
    graph: Graph
    tensors: Tensors
    # A node stands for itself: an ATen call, arithmetic on numbers, or one of several outputs.
    steps: list[KernelStep | Node] = field(default_factory=list)
    reasons: dict[Node, Reason] = field(default_factory=dict)
    # ATen calls that may write their result over their operand.
    in_place: set[Node] = field(default_factory=set)
    tuned: Mapping[Node, TunedCall] = field(default_factory=dict)


def plan_graph(
    original: Graph,
    find_variants: VariantFinder,
    *,
    first_guess: Variant | None = None,
    fuse_lone_ops: bool = False,
) -> Plan:
    graph = prepared(original)

    def select() -> Inlining:
        selection = select_with_functional_batch_norm(
            graph, find_variants, first_guess or candidates()[0]
        )
        writes.forward_writes(graph, selection)
        return Inlining(graph, selection)

    inlining = select()
    if write_pieces_in_place(graph, inlining):
        inlining = select()
    return _Planner(graph, inlining, fuse_lone_ops).plan()


class _Planner:
    def __init__(self, graph: Graph, inlining: Inlining, fuse_lone_ops: bool) -> None:
        self.graph, self.inlining, self.fuse_lone_ops = graph, inlining, fuse_lone_ops
        self.selection, self.tensors = inlining.selection, inlining.tensors
        self.reasons = dict(self.selection.reasons)
        self.stored = set(inlining.escaping)

    def plan(self) -> Plan:
        order = list(self._grouped())
        for step in order:
            if isinstance(step, Group):
                self.stored.update(step.leaves)
        order = [unfused for step in order for unfused in self._unless_slower(step)]
        reuse = Reuse((*order, self.graph.output_node()), self.tensors, self.selection)
        steps = [self._kernel_step(s, reuse) if isinstance(s, Group) else s for s in order]
        in_place = {s for s in order if isinstance(s, Node) and reuse.can_run_in_place(s)}
        return Plan(self.graph, self.tensors, steps, self.reasons, in_place, self.selection.tuned)

    def _grouped(self) -> Iterator[Group | Node]:
        segment = Segment(self.tensors)
        for node in self.graph.nodes:
            anchor = anchor_at(node, self.inlining)
            is_fused = node in self.selection.choices or self.selection.source(node)
            if anchor:
                segment.add(anchor)
            elif node in self.reasons or node.op in ("output", "call_method", "call_module"):
                yield from segment.groups()
                segment = Segment(self.tensors)
            if node.op.startswith("call") and not is_fused and not self.tensors.is_view(node):
                yield node

    def _ops(self, group: Group) -> list[Node]:
        return [node for node in _members(group) if node in self.selection.choices]

    def _unless_slower(self, step: Group | Node) -> list[Group | Node]:
        if isinstance(step, Node):
            return [step]
        if not any(a.node in self.stored or a.target or a.may_decline for a in step.anchors):
            return []
        op, *others = self._ops(step)
        if others or self.fuse_lone_ops or self.selection.choices[op].pays_alone:
            return [step]
        operands = (self.tensors.root(x) for x in op.all_input_nodes)
        if all(x in self.selection.tuned and len(x.users) == 1 for x in operands):
            return [step]  # as an epilogue it finds its operand in the cache
        self.reasons[op] = Reason(Cause.NOT_FASTER)
        return [op, *(anchor.node for anchor in step.anchors if anchor.node is not op)]

    def _kernel_step(self, group: Group, reuse: Reuse) -> KernelStep:
        values, domain = _joined(group), group.domain
        results = [a for a in group.anchors if a.node in self.stored and not a.target]
        reuses = reuse.in_kernel(group, results)
        stores = []
        for anchor in group.anchors:
            target = anchor.target or reuses.get(anchor.node)
            if target or anchor in results:
                name, level = (target or anchor.node).name, anchor.level_in(domain)
                stores.append(Store(name, anchor.index, values[anchor], level, bool(target)))
        leaves = group.leaves
        kernel = Kernel(
            domain,
            inputs={x.name: layout for x in leaves if (layout := self.tensors.layout(x))},
            outputs={a.node.name: a.layout for a in results if a.node not in reuses},
            stores=tuple(stores),
            checks=tuple((a.level_in(domain), values[a]) for a in group.anchors if a.may_decline),
        )
        assumptions = dict.fromkeys(c for anchor in group.anchors for c in anchor.assumptions)
        made = [anchor.node for anchor in results]
        return KernelStep(
            written_out(kernel),
            self._ops(group),
            _members(group),
            leaves,
            made,
            reuses,
            list(assumptions),
        )


def _members(group: Group) -> list[Node]:
    return sorted({member for anchor in group.anchors for member in anchor.members})


def _joined(group: Group) -> dict[Anchor, Expr]:
    """Each anchor's value, with the values of the group's other anchors in place of their loads."""
    made: dict[str, tuple[Level, Expr]] = {}
    rebuilt: dict[tuple[Level, Expr], Expr] = {}
    values = {}
    for anchor in group.anchors:
        root = (anchor.level_in(group.domain), anchor.value)
        for level, expr in walk_levels([root]):
            if isinstance(expr, Load) and expr.buffer in made:
                made_at, value = made[expr.buffer]
                rebuilt[level, expr] = value if made_at == level else Spread(value.dtype, (value,))
            elif (level, expr) not in rebuilt:
                below = level_below(level, expr)
                rebuilt[level, expr] = expr.with_args(rebuilt[below, arg] for arg in expr.args)
        values[anchor] = rebuilt[root]
        made[anchor.node.name] = (root[0], values[anchor])
    return values
