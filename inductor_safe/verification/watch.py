"""Catches the gradients that really arrive at a compiled graph, and can replace its answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from inductor_safe.verification.effects import is_plain

# Takes the outputs' incoming gradients. Returns the inputs' right ones, or None to accept.
Review = Callable[[Mapping[int, Tensor | None]], Mapping[int, Tensor | None] | None]


def watch_backward(inputs: Sequence[Any], outputs: Sequence[Any], review: Review) -> None:
    """Call `review` in the first backward pass through `outputs`.

    Does nothing unless one autograd node joins the inputs to the outputs, because only then
    can the graph's gradients be told from those of the code around it.
    """
    nodes = {output.grad_fn for output in _differentiable(outputs).values()}
    if len(nodes) != 1 or (node := nodes.pop()) is None:
        return
    edges = {get_gradient_edge(t)[:2]: i for i, t in _differentiable(inputs).items()}
    targets = [edge for edge in node.next_functions if edge[0] is not None]
    if len(set(targets)) != len(targets) or not all(edge in edges for edge in targets):
        return
    first_places = {t.output_nr: i for i, t in reversed(_differentiable(outputs).items())}
    watch = _Watch([edges.get(edge) for edge in node.next_functions], first_places, review)
    node.register_prehook(watch.before)
    node.register_hook(watch.after)


def _differentiable(values: Sequence[Any]) -> dict[int, Tensor]:
    return {i: t for i, t in enumerate(values) if isinstance(t, Tensor) and t.requires_grad}


class _Watch:
    def __init__(
        self, input_places: list[int | None], output_places: dict[int, int], review: Review
    ) -> None:
        self._input_places, self._output_places = input_places, output_places
        self._review: Review | None = review
        self._replacements: Mapping[int, Tensor | None] | None = None

    def before(self, incoming: Sequence[Tensor | None]) -> None:
        review, self._review = self._review, None
        # Under create_graph a replacement would have to be differentiable too.
        if review and not torch.is_grad_enabled() and all(map(is_plain, incoming)):
            arrived = {place: incoming[number] for number, place in self._output_places.items()}
            self._replacements = review(arrived)

    def after(self, outgoing: Sequence[Tensor | None], _: Any) -> tuple[Any, ...] | None:
        replacements, self._replacements = self._replacements, None
        if replacements is None:
            return None
        return tuple(
            gradient if gradient is None or place is None else replacements.get(place)
            for gradient, place in zip(outgoing, self._input_places, strict=True)
        )
