"""Catches the gradients that really arrive at a compiled graph, and can replace its answer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from inductor_safe.verification.replay.effects import is_plain

Gradients = Mapping[int, Tensor | None]
# Takes the outputs' incoming gradients. Returns the inputs' right ones, or None to accept.
Review = Callable[[Gradients], Gradients | None]

# Maps an autograd node and the number of one of its results to a position in a sequence.
_Edges = dict[tuple[Any, int], int]


def watch_backward(inputs: Sequence[Any], outputs: Sequence[Any], review: Review) -> None:
    """Call `review` in the first backward pass through `outputs`.

    Does nothing unless a single autograd node leads to the inputs and no output is made from
    another, because only then can the graph's gradients be told from those around it.
    """
    input_edges = _edges(inputs)
    output_edges = {edge: i for edge, i in _edges(outputs).items() if edge not in input_edges}
    if (core := _only_way_in(input_edges, output_edges)) is None:
        return
    watch = _Watch([input_edges.get(edge) for edge in core.next_functions], review)
    for (node, number), place in output_edges.items():
        node.register_prehook(functools.partial(watch.arrive, number, place))
    core.register_prehook(watch.before)
    core.register_hook(watch.after)


def _edges(values: Sequence[Any]) -> _Edges:
    tensors = [(i, t) for i, t in enumerate(values) if isinstance(t, Tensor) and t.requires_grad]
    return {get_gradient_edge(tensor)[:2]: i for i, tensor in reversed(tensors)}


def _only_way_in(input_edges: _Edges, output_edges: _Edges) -> Node | None:
    pending = [node for node, _ in output_edges]
    seen, cores = set(pending), set()
    while pending:
        node = pending.pop()
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        inner = [edge for edge in edges if edge not in input_edges]
        if len(inner) < len(edges):
            cores.add(node)
        mixed = 0 < len(inner) < len(edges)
        if not edges or mixed or len(cores) > 1 or any(edge in output_edges for edge in inner):
            return None
        pending += {parent for parent, _ in inner} - seen
        seen.update(pending)
    return cores.pop() if cores else None


class _Watch:
    """Holds no autograd node, so that it does not keep the graph alive."""

    def __init__(self, input_places: list[int | None], review: Review) -> None:
        self._input_places = input_places
        self._review: Review | None = review
        self._arrived: dict[int, Tensor | None] = {}
        self._replacements: Gradients | None = None

    @torch.compiler.disable
    def arrive(self, number: int, place: int, incoming: Sequence[Tensor | None]) -> None:
        if self._review:
            self._arrived[place] = incoming[number]

    @torch.compiler.disable
    def before(self, _: Any) -> None:
        review, self._review = self._review, None
        arrived, self._arrived = self._arrived, {}
        # Under create_graph a replacement would have to be differentiable too.
        if review and not torch.is_grad_enabled() and all(map(is_plain, arrived.values())):
            self._replacements = review(arrived)

    @torch.compiler.disable
    def after(self, outgoing: Sequence[Tensor | None], _: Any) -> tuple[Any, ...] | None:
        if self._replacements is None:
            return None
        remaining, self._replacements = dict(self._replacements), None
        # Where several edges lead to one input, the first carries its whole gradient.
        return tuple(
            gradient if gradient is None or place is None else remaining.pop(place, None)
            for gradient, place in zip(outgoing, self._input_places, strict=True)
        )
