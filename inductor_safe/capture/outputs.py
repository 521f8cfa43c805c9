"""How a graph's outputs are put together from what its forward program returns.

Autograd must know when two outputs, or an output and an input, share memory, or a later write to
one would miss the gradient of the other. The same holds for two elements of one output. Such views
are taken outside the compiled node.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from inductor_safe.capture.aliasing import Memory, is_view, source_of
from inductor_safe.capture.edges import Tape, target_of
from inductor_safe.capture.layouts import SYMBOLIC, hints
from inductor_safe.capture.recorder import Recorder
from inductor_safe.capture.refusal import Untraceable
from inductor_safe.compat.core import (
    CreationMeta,
    OpOverload,
    get_creation_meta,
    is_alias_of,
    tree_leaves,
)
from inductor_safe.tensors.overlap import may_overlap

aten = torch.ops.aten


@dataclass(frozen=True)
class Input:
    index: int


@dataclass(frozen=True)
class Result:
    index: int


@dataclass(frozen=True)
class View:
    """Its arguments may be inputs, results and earlier views."""

    op: OpOverload
    args: Any
    kwargs: Any


@dataclass(frozen=True)
class ViewResult:
    index: int


@dataclass(frozen=True)
class Root:
    """A result that has a gradient: an output of Dynamo's graph, or the base of one."""

    result: int
    output: int
    is_base: bool
    stays_a_view: bool
    rank: int = 0  # its place in the order in which eager makes the roots
    follows: tuple[int, ...] = ()  # the roots that it is made from, with no other in between
    uses: int = 0  # how many addends of its gradient come from inside the graph
    frees: int = 0  # a bit for each node with saved tensors that its backward pass runs
    may_be_saved: bool = False  # by its own node or a later one


@dataclass(frozen=True)
class Assembly:
    outputs: tuple[Any, ...]
    views: tuple[View, ...]

    def __call__(self, args: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        made: list[Tensor] = []
        sources = {Input: args, Result: results, ViewResult: made}

        def fetch(value: Any) -> Any:
            source = sources.get(type(value))
            return value if source is None else source[value.index]

        if self.views:
            with torch.enable_grad():
                for view in self.views:
                    operands, options = map_aggregate((view.args, view.kwargs), fetch)
                    made.append(view.op(*operands, **options))
        return tuple(map(fetch, self.outputs))


def _is_sealed(tensor: Tensor) -> bool:
    return tensor._is_view() and get_creation_meta(tensor) != CreationMeta.DEFAULT


def _overlaps_itself(tensor: Tensor) -> bool:
    # A size that depends on data may be above one, and a stride that does spans such a size.
    sizes = (2 if size is None else size for size in hints(tensor.shape))
    steps = (sys.maxsize if step is None else step for step in hints(tensor.stride()))
    return may_overlap(zip(steps, sizes, strict=True))


def _may_save_itself(result: Tensor) -> bool:
    node: Any = result.grad_fn
    if node.name().endswith("CopySlices"):  # It hides the node of a write to a view.
        return True
    saved = tree_leaves(
        [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    )
    return any(isinstance(raw.data, Tensor) and is_alias_of(raw.data, result) for raw in saved)


@functools.cache
def _saves_tensors(kind: Any) -> bool:
    return any(name.startswith("_raw_saved_") for name in dir(kind))


class OutputPlan:
    def __init__(self, recorder: Recorder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._recorder = recorder
        self._memory = Memory(recorder.graph.nodes)
        self._placed: dict[int, Any] = {
            id(value): Input(index)
            for index, value in enumerate(inputs)
            if isinstance(value, Tensor)
        }
        # The program then runs with gradients off, which seals the views that it takes.
        self.suspends_grad = any(getattr(value, "requires_grad", False) for value in inputs) or any(
            _is_sealed(v) and get_creation_meta(v) == CreationMeta.NO_GRAD_MODE
            for v in outputs
            if isinstance(v, Tensor)
        )
        self._views: dict[Node, View] = {}
        self._retaken: list[Tensor] = []
        self.results: list[Node] = []
        self.roots: list[Root] = []
        self.root_tensors: list[Tensor] = []
        differentiable = {id(v): v for v in outputs if getattr(v, "grad_fn", None) is not None}
        self._sharers = Counter(self._owner(tensor) for tensor in differentiable.values())
        tensors = {id(v): v for v in outputs if isinstance(v, Tensor)}
        self._holders = Counter(self._owner(tensor) for tensor in tensors.values())
        placed = tuple(self._place(value, index) for index, value in enumerate(outputs))
        # Views are taken in eager's order, which is the order of their addends.
        order = sorted(self._views, key=self._memory.position.__getitem__)
        slots: dict[Node, Any] = {node: ViewResult(index) for index, node in enumerate(order)}

        def resolved(value: Any) -> Any:
            return map_arg(value, slots.__getitem__)

        views = [self._views[node] for node in order]
        self.assembly = Assembly(
            resolved(placed), tuple(View(v.op, resolved(v.args), resolved(v.kwargs)) for v in views)
        )

    def _owner(self, tensor: Tensor) -> Node:
        return self._memory.owner[self._recorder.node_of(tensor)]

    def _result(self, node: Any) -> Any:
        if not isinstance(node, Node):
            return node
        self.results.append(node)
        return Result(len(self.results) - 1)

    def _place(self, value: Any, output: int, *, is_base: bool = False) -> Any:
        if isinstance(value, SYMBOLIC):
            return self._result(self._recorder.argument(value))
        if not isinstance(value, Tensor):
            if value is not None and not isinstance(value, int | float | str):
                raise Untraceable(f"it returns a {type(value).__name__}")
            return value
        if id(value) not in self._placed:
            self._placed[id(value)] = self._place_tensor(value, output, is_base)
        return self._placed[id(value)]

    def _place_tensor(self, tensor: Tensor, output: int, is_base: bool) -> Any:
        node = self._recorder.node_of(tensor)
        if tensor.grad_fn is None:
            if tensor.requires_grad and not tensor._is_view():
                raise Untraceable("it returns a new leaf that requires a gradient")
            # It claims a gradient for as long as its base does, which no result of a node can.
            if tensor.requires_grad and (self._owner(tensor).op != "placeholder" or self._sharers):
                raise Untraceable("it returns a view that was taken with gradients off")
            # The recorder leaves out `detach`, which shows only here.
            home = self._recorder.tensor_of.get(self._owner(tensor), tensor)
            was_detached = home.requires_grad and not tensor.requires_grad
            # The caller may write a differentiable value to it, which autograd forbids for a
            # view that is made in a custom node, or with gradients off.
            is_open_view = self.suspends_grad and tensor._is_view() and not _is_sealed(tensor)
            if is_open_view and not was_detached and self._can_retake(node, tensor._base):
                owner = self._owner(tensor)
                is_held = owner.op == "placeholder" or self._holders[owner] > 1
                if is_held or _overlaps_itself(tensor):
                    return self._retake(node, tensor._base, output)
            if is_open_view or was_detached or self._recorder.tensor_of[node] is not tensor:
                node = self._recorder.emit(aten.detach.default, (tensor,), {}, tensor)
            return self._result(node)
        owner = self._owner(tensor)
        is_shared = owner.op != "call_function" or self._sharers[owner] > 1
        # Eager forbids writes to the views that `split` and its kin make. So does a custom node.
        is_sealed = _is_sealed(tensor)
        if tensor._is_view() and not is_sealed and (is_shared or _overlaps_itself(tensor)):
            if not self._can_retake(node, tensor._base):
                raise Untraceable("it returns a view that it wrote to, and that needs a gradient")
            self._retaken.append(tensor)
            return self._retake(node, tensor._base, output)
        self.roots.append(Root(len(self.results), output, is_base, is_sealed))
        self.root_tensors.append(tensor)
        return self._result(node)

    def _stands_for(self, node: Node, base: Tensor) -> bool:
        # A factory function returns a detached alias of the tensor that was recorded.
        version: Node | None = self._recorder.node_of(base)
        while version is not None and version is not node:
            is_same = version.target is aten.detach.default or not is_view(version)
            version = source_of(version) if is_same else None
        return version is node or self._recorder.tensor_of[node] is base

    def _can_retake(self, node: Node, base: Any) -> bool:
        while not self._stands_for(node, base):
            if not is_view(node) or not isinstance(node.target, OpOverload):
                return False
            node = node.all_input_nodes[0]
        # The base may have changed its shape in place since the view was taken.
        then = node.meta["val"]
        return hints((*then.shape, *then.stride())) == hints((*base.shape, *base.stride()))

    def _retake(self, node: Node, base: Any, output: int) -> Any:
        if self._stands_for(node, base):
            return self._place(base, output, is_base=True)
        assert isinstance(node.target, OpOverload)
        if node not in self._views:
            source = self._retake(node.all_input_nodes[0], base, output)
            args, kwargs = map_arg((node.args[1:], node.kwargs), self._result)
            self._views[node] = View(node.target, (source, *args), kwargs)
        return node

    def note_paths(self, tape: Tape) -> None:
        """Tell each root how it is connected to the others by eager's nodes."""
        places = {target_of(tensor): k for k, tensor in enumerate(self.root_tensors)}
        uses: Counter[int] = Counter()
        follows: dict[Any, frozenset[int]] = {}
        frees: dict[Any, int] = {}
        for bit, node in enumerate(reversed(tape.nodes)):
            inner = [target for target in node.next_functions if target[0] in frees]
            uses.update(places[target] for target in inner if target in places)
            reached = ({places[t]} if t in places else follows[t[0]] for t in inner)
            follows[node] = frozenset().union(*reached)
            own = _saves_tensors(node.__class__) << bit
            frees[node] = functools.reduce(operator.or_, (frees[t[0]] for t in inner), own)
        ranks = {node: rank for rank, node in enumerate(frees)}
        for k, tensor in enumerate(self.root_tensors):
            node = tensor.grad_fn
            self.roots[k] = replace(
                self.roots[k],
                rank=ranks[node],
                follows=tuple(sorted(follows[node])),
                uses=uses[k],
                frees=frees[node],
                may_be_saved=bool(uses[k]) or _may_save_itself(tensor),
            )

    def require_eager_order(self, tape: Tape) -> None:
        """Views taken afterwards give their addends first. In eager they must have, too."""
        inside = set(tape.nodes)
        for view in self._retaken:
            assert view._base is not None
            with torch.enable_grad():
                base = target_of(view._base)
            chain = Tape([view], {base: 0}).nodes
            oldest = chain[-1]._sequence_nr()
            later_use = any(n._sequence_nr() > oldest and base in n.next_functions for n in inside)
            was_written = self._memory.is_written(self._recorder.node_of(view)) and any(
                type(node).__name__ == "AsStridedBackward0" for node in chain
            )
            if later_use or was_written or inside.intersection(chain):
                raise Untraceable(
                    "it returns a view that needs a gradient, and uses that view or its base later"
                )
