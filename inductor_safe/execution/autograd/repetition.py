"""A compiled forward pass, made again by eager, for the backward passes that need its nodes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from inductor_safe.capture.autocast_cache import cached_casts
from inductor_safe.capture.edges import Tape, Target, target_of
from inductor_safe.capture.plans import ForwardPlan, Request
from inductor_safe.compat.core import disable_current_modes, get_sequence_nr
from inductor_safe.host.generator import drawing_from, in_use
from inductor_safe.host.interruptions import comes_from_a_handler

Gradients = Sequence[Tensor | None]

# A step must not pay much for a repetition that hardly ever comes.
_MOST_BYTES_OF_WRITTEN = 1 << 18
_MOST_BYTES_OF_READ = 1 << 12


@dataclass
class ForwardPass:
    """What is the same for every call of one compiled forward pass. Numbers are input indices."""

    plan: ForwardPlan
    request: Request
    argument_count: int
    eager: Callable[..., Any]
    edges: tuple[int, ...]
    only_read: Sequence[int]
    likely_overwritten: Sequence[int]
    saved_inputs: set[int] | None = None  # their places among the saved tensors


class Start:
    """The state before a forward pass, from which eager can repeat it."""

    __slots__ = ("_copies", "_held", "_versions", "generator", "inputs", "lacks_old_values")

    def __init__(self, forward: ForwardPass, inputs: Sequence[Any]) -> None:
        self.inputs = list(inputs)
        self.lacks_old_values = False
        for index in forward.plan.written:
            if inputs[index].nbytes <= _MOST_BYTES_OF_WRITTEN:
                self.inputs[index] = inputs[index].detach().clone()
            else:
                self.lacks_old_values = True
        self._held = forward.only_read
        self._versions = self._versions_now()
        # Eager lets the caller overwrite an input that it has not saved.
        self._copies = {
            index: inputs[index].clone()
            for index in forward.likely_overwritten
            if inputs[index].nbytes <= _MOST_BYTES_OF_READ and inputs[index].is_contiguous()
        }
        self.generator = in_use().get_state() if forward.plan.draws else None

    def _versions_now(self) -> list[int]:
        tensors = [self.inputs[index] for index in self._held]
        try:
            return [tensor._version for tensor in tensors]
        except RuntimeError as error:
            if comes_from_a_handler(error):
                raise
            return [0 if tensor.is_inference() else tensor._version for tensor in tensors]

    def arguments(self) -> list[Any] | None:
        """The inputs as they were, or None if one has been overwritten."""
        inputs = list(self.inputs)
        for index, then, now in zip(self._held, self._versions, self._versions_now(), strict=True):
            if then != now:
                if index not in self._copies:
                    return None
                inputs[index] = self._copies[index]
        return inputs

    def adopt(self, originals: Mapping[int, Tensor]) -> None:
        """Replace inputs by tensors that have the same values and another history."""
        for index, original in originals.items():
            self.inputs[index] = original
        self._versions = self._versions_now()


class Repetition:
    """With `attached`, its nodes lead to the real inputs, so it can be differentiated twice."""

    def __init__(
        self,
        forward: ForwardPass,
        inputs: Sequence[Any],
        generator: Tensor | None,
        *,
        attached: bool,
    ) -> None:
        self._edges, self.first_node = forward.edges, get_sequence_nr()
        plan, request = forward.plan, forward.request
        args = list(inputs[: forward.argument_count])
        differentiable = sorted(set(self._edges).intersection(range(len(args))))
        # A forward pass that ran compiled was under no dispatch mode.
        with disable_current_modes(), torch.enable_grad():
            for index in plan.written:
                args[index] = args[index].detach().clone().requires_grad_(index in self._edges)
            # An alias sums an input's addends too early, but keeps the walk from going further.
            self.has_aliases = attached and not are_separate([args[i] for i in differentiable])
            for index in differentiable:
                arg = args[index] if attached else args[index].detach().requires_grad_()
                # Autocast casts a leaf only once.
                needs_alias = self.has_aliases if attached else index not in request.weights
                args[index] = arg.view_as(arg) if needs_alias else arg
            owners = {target_of(args[i]): i for i in differentiable}
            with request.ambient.applied(), _drawing_again(generator):
                # Other calls may share a weight's cast, and their addends must meet there.
                slots = [] if attached else sorted({i for i in self._edges if i >= len(args)})
                casts = cached_casts([args[request.weights[i - len(args)]] for i in slots])
                owners.update(zip(map(target_of, casts), slots, strict=True))
                outputs = forward.eager(*args)
            by_slot = dict(zip(slots, casts, strict=True))
            self._args: list[Any] = [
                *args,
                *map(by_slot.get, range(len(args), max(slots, default=0) + 1)),
            ]
            self.roots: list[Tensor] = [
                outputs[root.output]._base if root.is_base else outputs[root.output]
                for root in plan.roots
            ]
            self._tape = Tape(self.roots, owners)

    def addends(self, gradients: Gradients, *, are_whole: bool = False) -> list[Tensor | None]:
        """One for each edge of the compiled node.

        With `are_whole`, a root's gradient already holds what the later roots pass on to it.
        """
        with self._replacing(gradients if are_whole else ()):
            found = self._tape.addends(self._args, gradients, create_graph=torch.is_grad_enabled())
        free: dict[int, list[int]] = {}
        for position, owner in enumerate(self._edges):
            free.setdefault(owner, []).append(position)
        placed: list[Tensor | None] = [None] * len(self._edges)
        for addend, edge in zip(found, self._tape.edges, strict=True):
            positions = free[edge.owner]
            position = positions.pop(0) if len(positions) > 1 else positions[0]
            earlier = placed[position]
            if addend is not None:
                placed[position] = addend if earlier is None else earlier + addend
        return placed

    def addends_of_root(self, root: int, whole_gradients: Gradients) -> list[Tensor | None]:
        """What later roots pass on to this one."""
        edges = Tape(self.roots, {**self._tape.owners, target_of(self.roots[root]): -1})
        with self._replacing(whole_gradients):
            return edges.only_to(-1).addends(
                [self.roots[root]], whole_gradients, create_graph=torch.is_grad_enabled()
            )

    @contextlib.contextmanager
    def _replacing(self, gradients: Gradients) -> Iterator[None]:
        hooks = [
            root.register_hook(lambda _, whole=gradient: whole)
            for root, gradient in zip(self.roots, gradients, strict=False)
            if gradient is not None
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()


def _drawing_again(state: Tensor | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if state is None else drawing_from(state)


def targets_before(nodes: Sequence[Any], *, since: int = 0) -> set[Target]:
    """Where the edges of `nodes` and of all that they lead to end. Older nodes end the walk."""
    targets: set[Target] = set()
    seen = {node for node in nodes if node is not None}
    pending = list(seen)
    while pending:
        for target in pending.pop().next_functions:
            targets.add(target)
            if target[0] is not None and target[0] not in seen:
                seen.add(target[0])
                pending += [target[0]] * (target[0]._sequence_nr() >= since)
    return targets


def are_separate(inputs: Sequence[Tensor]) -> bool:
    """Whether autograd can be asked for their gradients without anyone's noticing."""
    if any(tensor._backward_hooks or tensor.retains_grad for tensor in inputs):
        return False
    # A view that was taken with gradients off has no node of its own.
    if any(t.is_leaf and t._base is not None and t._base.requires_grad for t in inputs):
        return False
    return targets_before([t.grad_fn for t in inputs]).isdisjoint(map(target_of, inputs))
