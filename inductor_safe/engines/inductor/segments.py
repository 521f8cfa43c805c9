"""Cuts a graph into the stretches that Inductor compiles, and the calls that stay between them.

Inductor may reorder whatever it is given. So a segment holds only ops whose order cannot be seen,
and it can always be run again by ATen: one that may fail writes to nothing that outlives it.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from inductor_safe.decisions import Cause, Reason
from inductor_safe.forms import Access
from inductor_safe.forms.needs import Need
from inductor_safe.forms.variants import Variant, candidates
from inductor_safe.selection import writes
from inductor_safe.selection.choices import Selection, VariantFinder
from inductor_safe.selection.preparation import prepared
from inductor_safe.selection.tensors import Tensors, is_aten, schema_of, tensors_in

OFFERS = frozenset({Need.TILES, Need.POSITION, Need.ROWS, Need.COLUMNS})

# The one failure after which ATen may run a segment that writes to its inputs.
NOTHING_WRITTEN = "an inductor_safe kernel declined the call before any write"

_LITERALS = (
    *(type(None), bool, int, float, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


def select(
    original: Graph,
    find_variants: VariantFinder,
    first_guess: Variant | None = None,
    *,
    fuse_lone_ops: bool = False,
    has_tuned_calls: bool = False,
) -> tuple[Graph, Selection]:
    """A copy of the graph, with a form or a reason for each op."""
    graph = prepared(original, has_tuned_calls=has_tuned_calls)
    guess = first_guess or candidates()[0]
    selection = Selection(graph, Tensors(graph), find_variants, guess, OFFERS)
    writes.forward_writes(graph, selection)
    for node, reason in list(_better_left_to_aten(graph, selection, fuse_lone_ops)):
        del selection.choices[node]
        selection.reasons[node] = reason
    return graph, selection


def _better_left_to_aten(
    graph: Graph, selection: Selection, fuse_lone_ops: bool
) -> Iterator[tuple[Node, Reason]]:
    tensors = selection.tensors
    names: dict[int, set[Node]] = collections.defaultdict(set)
    for node in graph.nodes:
        if node.users and torch.is_tensor(node.meta.get("val")):
            for storage in tensors.storages(node):
                names[storage].add(tensors.root(node))
    for node, choice in selection.choices.items():
        follows_form = any(selection.source(tensors.root(x)) for x in node.all_input_nodes)
        users = (user for user, _ in tensors.uses(node))
        leads_to_form = any(x in selection.choices or x.target is operator.getitem for x in users)
        # Down columns, only what is computed on the way in makes up for ATen's finer threads.
        pays = Need.COLUMNS not in choice.needs and (choice.pays_alone or leads_to_form)
        if is_write(selection, node) and len(names[tensors.storage(writes.target_of(node))]) > 1:
            yield node, Reason(Cause.OUTSIDE_FORM, "Inductor cannot see the target's other names")
        elif not (pays or follows_form or fuse_lone_ops):
            yield node, Reason(Cause.NOT_FASTER)


def is_write(selection: Selection, node: Node) -> bool:
    return node in selection.choices and selection.choices[node].form.access == Access.WRITE


def is_size(tensors: Tensors, node: Node) -> bool:
    """Whether `node` is a number that follows from the sizes of the graph's inputs."""
    is_free = node.op == "placeholder" or tensors.is_number(node)
    value = node.meta.get("val")
    return is_free and isinstance(value, torch.SymInt) and tensors.size(value) is not None


def made_on_demand(tensors: Tensors, node: Node) -> bool:
    """Views, sizes and constants have no place of their own in the order of a program."""
    return node.op == "get_attr" or tensors.is_view(node) or is_size(tensors, node)


@dataclass
class GraphSegment:
    selection: Selection
    nodes: list[Node] = field(default_factory=list)

    @functools.cached_property
    def inputs(self) -> list[Node]:
        """Whole tensors, never views, and the numbers that are no sizes."""
        tensors, inside = self.selection.tensors, set(self.nodes)
        roots = (tensors.root(operand) for node in self.nodes for operand in node.all_input_nodes)
        return [x for x in dict.fromkeys(roots) if x not in inside and not is_size(tensors, x)]

    @functools.cached_property
    def outputs(self) -> list[Node]:
        tensors, inside = self.selection.tensors, set(self.nodes)
        return [x for x in self.nodes if any(user not in inside for user, _ in tensors.uses(x))]

    @property
    def writes_to_inputs(self) -> bool:
        written = (node for node in self.nodes if is_write(self.selection, node))
        return any(self.selection.tensors.root(writes.target_of(x)) in self.inputs for x in written)


def cut(
    graph: Graph, selection: Selection, *, apart: Container[Node] = (), inside: Container[Node] = ()
) -> list[GraphSegment | Node]:
    """The steps of a program, without its inputs, its output and what is made on demand.

    The calls that are to stay `apart` are in no segment, and those `inside` are worth one.
    """
    cutter = _Cutter(selection, inside)
    for node in graph.nodes:
        if node in apart:
            cutter.close()
            cutter.steps.append(node)
        elif node.op.startswith("call") and not made_on_demand(selection.tensors, node):
            cutter.add(node)
    cutter.close()
    return cutter.steps


class _Cutter:
    def __init__(self, selection: Selection, tuned: Container[Node]) -> None:
        self.selection, self.tensors, self._tuned = selection, selection.tensors, tuned
        self.steps: list[GraphSegment | Node] = []
        self._open: dict[Node, None] = {}
        self._up_to_last_risk = 0  # how many of the open nodes it takes to cover all that may fail
        self._has_written = False

    def close(self, count: int | None = None) -> None:
        nodes = list(self._open)
        closed = nodes[:count]
        if any(node in self.selection.choices or node in self._tuned for node in closed):
            self.steps.append(GraphSegment(self.selection, closed))
        else:
            self.steps += closed
        self._open = dict.fromkeys(nodes[len(closed) :])
        self._up_to_last_risk, self._has_written = 0, False

    def add(self, node: Node) -> None:
        choice = self.selection.choices.get(node)
        if node.target is operator.getitem and node.args[0] in self._open:
            follows_risk = self._up_to_last_risk == len(self._open)
            self._open[node] = None
            self._up_to_last_risk += follows_risk
        elif is_write(self.selection, node):
            if self.tensors.root(writes.target_of(node)) not in self._open:
                if self._up_to_last_risk:
                    self.close(self._up_to_last_risk)
                self._has_written = True
            self._open[node] = None
        elif choice and not choice.may_decline:
            self._open[node] = None
        elif choice or self._is_plain_call(node):
            if self._has_written:
                self.close()
            self._open[node] = None
            self._up_to_last_risk = len(self._open)
        else:
            takes_no_tensor = self.tensors.is_number(node)
            if self._has_written or not takes_no_tensor:
                self.close()
            self.steps.append(node)

    def _is_plain_call(self, node: Node) -> bool:
        """Whether `node` only makes new tensors, of layouts that the trace knows."""
        if not is_aten(node) or not self.tensors.keeps_metadata:
            return False
        schema, tensors = schema_of(node), self.tensors
        is_random = torch.Tag.nondeterministic_seeded in node.target.tags  # type: ignore[union-attr]
        draws = is_random and not is_attention_without_dropout(node)
        if schema.is_mutable or draws or any(result.alias_info for result in schema.returns):
            return False
        arguments: list[Any] = []
        map_aggregate((node.args, node.kwargs), arguments.append)
        for x in arguments:
            if not isinstance(x, Node) and not isinstance(x, _LITERALS):
                return False
            if isinstance(x, Node) and not (is_size(tensors, x) or tensors.layout(x)):
                return False
        value = node.meta.get("val")
        results = [node] if torch.is_tensor(value) else list(node.users)
        is_unpacked = torch.is_tensor(value) or all(x.target is operator.getitem for x in results)
        is_flat = isinstance(value, (tuple, list)) and all(
            part is None or torch.is_tensor(part) for part in value
        )
        made = list(tensors_in(value))
        taken = set().union(*map(tensors.storages, node.all_input_nodes))
        return (
            (torch.is_tensor(value) or is_flat)
            and is_unpacked
            and all(map(tensors.layout, results))
            and all(tensors.size(n) is not None for x in made for n in (*x.shape, *x.stride()))
            and 0 < len(made) == len(tensors.storages(node) - taken)
        )


def is_attention_without_dropout(node: Node) -> bool:
    """Attention is tagged as random, whatever its probability of dropout."""
    names = [argument.name for argument in schema_of(node).arguments]
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return "dropout_p" in names and not given.get("dropout_p")
