"""Batch norms in training, exchanged for functional twins that have forms.

Run by ATen, a twin would cost copies. So each exchange is taken back if its form refuses the call.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from inductor_safe.forms.table import aten
from inductor_safe.forms.variants import Variant
from inductor_safe.selection.choices import Selection, VariantFinder
from inductor_safe.selection.tensors import Tensors


@dataclass
class _Exchange:
    node: Node
    target: Any
    args: tuple[Any, ...]
    value: Any
    added: list[Node] = field(default_factory=list)

    @classmethod
    def of(cls, node: Node, twin: Any) -> _Exchange:
        exchange = cls(node, node.target, node.args, node.meta["val"])
        node.target = twin
        return exchange

    def take_back(self, selection: Selection) -> None:
        for node in reversed(self.added):
            selection.choices.pop(node, None)
            selection.reasons.pop(node, None)
            node.graph.erase_node(node)
        self.node.target, self.node.args, self.node.meta["val"] = self.target, self.args, self.value


def select_with_functional_batch_norm(
    graph: Graph, find_variants: VariantFinder, guess: Variant
) -> Selection:
    tensors = Tensors(graph)
    exchanges = list(_batch_norms(graph, tensors))
    selection = Selection(graph, Tensors(graph) if exchanges else tensors, find_variants, guess)
    for exchange in exchanges:
        if exchange.node not in selection.choices:
            exchange.take_back(selection)
    return selection


def _batch_norms(graph: Graph, tensors: Tensors) -> Iterator[_Exchange]:
    for node in graph.find_nodes(op="call_function", target=aten.native_batch_norm.default):
        if node.args[3:6] == (None, None, True):
            yield _Exchange.of(node, aten._native_batch_norm_legit.no_stats)
            node.args = node.args[:3] + node.args[5:]
    for node in graph.find_nodes(op="call_function", target=aten._native_batch_norm_legit.default):
        running = [x for x in node.args[3:5] if isinstance(x, Node) and tensors.layout(x)]
        if node.args[5] is not True or len(running) != 2:
            continue
        memory = [tensors.storages(x) for x in node.args if isinstance(x, Node)]
        if any(memory.count(tensors.storages(x)) > 1 for x in running):
            continue
        exchange = _Exchange.of(node, aten._native_batch_norm_legit_functional.default)
        node.meta["val"] = (*exchange.value, *(torch.empty_like(x.meta["val"]) for x in running))
        following = node.next
        while following.target is operator.getitem:
            following = following.next
        with graph.inserting_before(following):
            parts = [graph.call_function(operator.getitem, (node, k)) for k in (3, 4)]
            pairs = zip(running, parts, strict=True)
            copies = [graph.call_function(aten.copy_.default, pair) for pair in pairs]
        values = (*node.meta["val"][3:], *(x.meta["val"] for x in running))
        for added, value in zip((*parts, *copies), values, strict=True):
            added.meta = {**node.meta, "val": value}
            exchange.added.append(added)
        yield exchange
