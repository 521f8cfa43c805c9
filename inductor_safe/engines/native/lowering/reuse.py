"""Writing over a dead tensor saves an allocation, and finds the memory still in cache."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence

from torch.fx import Node

from inductor_safe.engines.native.lowering.anchors import Anchor
from inductor_safe.engines.native.lowering.grouping import Group
from inductor_safe.forms.table import aten
from inductor_safe.ir.index import position_among
from inductor_safe.ir.nest import Level, LoopKind
from inductor_safe.selection.choices import Selection
from inductor_safe.selection.tensors import Tensors, is_aten, schema_of

# Ops that are often left to ATen, where each shares one kernel with its in-place twin.
IN_PLACE_OPS = {
    getattr(aten, name).default: getattr(aten, f"{name}_").default
    for name in (
        *("gelu", "mish", "sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
        *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "erf", "erfc"),
    )
}


class Reuse:
    def __init__(self, steps: Iterable[Group | Node], tensors: Tensors, selection: Selection):
        self.tensors, self.selection = tensors, selection
        self._last_use: dict[int, Group | Node] = {}
        self._shared: set[int] = set()
        for step in steps:
            may_keep_a_reference = (
                isinstance(step, Node) and not is_aten(step) and step.target is not operator.getitem
            )
            for node in step.leaves if isinstance(step, Group) else step.all_input_nodes:
                self._last_use.update(dict.fromkeys(tensors.storages(node), step))
                self._shared |= tensors.storages(node) if may_keep_a_reference else set()

    def in_kernel(self, group: Group, results: Sequence[Anchor]) -> dict[Node, Node]:
        """The results that can take over the memory of an input, each with that input."""
        domain, leaves = group.domain, group.leaves
        may_decline = any(anchor.may_decline for anchor in group.anchors)
        if domain.sweep not in (LoopKind.FLAT, LoopKind.ROWS) or may_decline:
            return {}
        loads = [found for anchor in group.anchors for found in anchor.loads_in(domain)]
        in_step = (Level.ELEMENT, position_among(domain.elements), ())
        spare = [
            leaf
            for leaf in sorted(leaves, reverse=True)  # the newest is likeliest to be in cache
            if not any(anchor.target is leaf for anchor in group.anchors)
            and self._is_spare(leaf, group)
            and sum(self.tensors.storages(x) == self.tensors.storages(leaf) for x in leaves) == 1
            and all((at, x.index, x.args) == in_step for at, x in loads if x.buffer == leaf.name)
        ]
        reuses = {}
        for anchor in (anchor for anchor in results if not anchor.is_column_sum):
            wanted = (anchor.layout.dtype, anchor.layout.numel, Level.ELEMENT)
            for leaf in spare:
                layout = self.tensors.known_layout(leaf)
                if (layout.dtype, layout.numel, anchor.level_in(domain)) == wanted:
                    reuses[anchor.node] = leaf
                    spare.remove(leaf)
                    break
        return reuses

    def can_run_in_place(self, call: Node) -> bool:
        if call.target not in IN_PLACE_OPS:
            return False
        (operand,) = call.all_input_nodes
        layout, root = self.tensors.layout(call), self.tensors.root(operand)
        return (
            layout is not None
            and layout == self.tensors.layout(operand)
            and self._is_spare(root, call)
            and self.tensors.known_layout(root).numel == layout.numel
        )

    def _is_spare(self, root: Node, step: Group | Node) -> bool:
        layout = self.tensors.layout(root)
        if layout is None or not layout.is_dense:
            return False
        storage = self.tensors.storage(root)
        if self._last_use[storage] is not step or storage in self._shared:
            return False
        if self.selection.source(root):
            return True
        # Of ATen's ops, only one that returns a single new tensor surely keeps no other view of it.
        if not is_aten(root) or any(result.alias_info for result in schema_of(root).returns):
            return False
        return not any(storage in self.tensors.storages(x) for x in root.all_input_nodes)
