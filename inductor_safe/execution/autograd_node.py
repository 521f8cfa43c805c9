"""A compiled graph as one autograd node that gives the gradients of eager's many.

Which gradients arrive, and with which strides, is known only when the backward pass starts. Both
change the result, so each combination gets a backward program of its own.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from inductor_safe.capture.edges import Tape, target_of
from inductor_safe.capture.plans import BackwardRequest, Incoming, Request
from inductor_safe.capture.refusal import Untraceable
from inductor_safe.capture.signature import Guard, Values
from inductor_safe.common.ambient import Autocast, keeping_the_generator, set_generator
from inductor_safe.compat.core import (
    DisableAutocast,
    get_current_graph_task_keep_graph,
    has_storage,
    top_saved_tensors_default_hooks,
)
from inductor_safe.decisions import EagerGraph
from inductor_safe.execution.building import Builder, BuiltBackward, BuiltForward
from inductor_safe.execution.specialization import Specialization

MOST_BACKWARD_PROGRAMS = 32

_NOT_PLAIN = Untraceable("its backward pass is differentiated, batched or given a subclass")

Gradients = Sequence[Tensor | None]


class _Start:
    """The state before a forward pass, from which eager can repeat it."""

    def __init__(self, specialization: TrainingSpecialization, inputs: Sequence[Any]) -> None:
        self.inputs = list(inputs)
        for index in specialization.plan.written:
            self.inputs[index] = inputs[index].detach().clone()
        self.versions = self._versions()
        self.generator = torch.get_rng_state() if specialization.plan.draws else None

    def _versions(self) -> list[int]:
        return [t._version for t in self.inputs if isinstance(t, Tensor) and not t.is_inference()]

    def require_unchanged(self) -> None:
        if self._versions() != self.versions:
            raise RuntimeError(
                "this backward pass has to repeat a compiled forward pass eagerly, and one of "
                "its inputs has since been modified by an inplace operation"
            )


class TrainingSpecialization(Specialization):
    def __init__(self, builder: Builder, request: Request, built: BuiltForward) -> None:
        super().__init__(builder, request, built)
        # A repeated forward pass casts weights itself, and needs edges to them.
        self.edges = self.plan.edges + tuple(self.cast_weights)
        self._programs: dict[BackwardRequest, list[tuple[Guard, BuiltBackward]]] = {}
        self._lock = threading.RLock()
        self._refusal: EagerGraph | None = None  # once set, nothing more is compiled

    def why_eager(self, args: Sequence[Any]) -> str | None:
        # A hook may compress what it is given, and eager saves other tensors than a graph does.
        hooks = top_saved_tensors_default_hooks(False)
        if hooks is not None and not _keeps_values(hooks[0]):
            return "in some calls a saved-tensor hook may change what it saves"
        return super().why_eager(args)

    def results(self, inputs: Sequence[Any], values: Values) -> Sequence[Any]:
        edges = [inputs[index] for index in self.edges]
        if self.request.ambient.grad_enabled:
            return CompiledRegion.apply((self, inputs, values), *edges)
        with torch.enable_grad():  # The graph itself turns gradients on.
            return CompiledRegion.apply((self, inputs, values), *edges)

    def program_for(self, gradients: Gradients, values: Values) -> BuiltBackward | None:
        pairs = zip(gradients, self.plan.symbolic_roots, strict=True)
        incoming = [None if g is None else Incoming.of(g, symbolic) for g, symbolic in pairs]
        wanted = BackwardRequest.of(incoming, Autocast.current())
        with self._lock:
            for guard, program in self._programs.get(wanted, ()):
                if guard.holds(values):
                    return program
            if self._refusal:
                return None
            try:
                if sum(map(len, self._programs.values())) == MOST_BACKWARD_PROGRAMS:
                    raise Untraceable(
                        f"it needed more than {MOST_BACKWARD_PROGRAMS} backward traces"
                    )
                request = replace(self.request, values=values)
                guard, program = self.builder.backward(request, self.built, wanted)
            except Exception as error:
                self._refusal = self.builder.why_eager(error)
                return None
            self._programs.setdefault(wanted, []).append((guard, program))
            return program

    def repeat_eagerly(self, start: _Start, gradients: Gradients) -> list[Tensor | None]:
        """The addends, from eager's autograd on a second forward pass."""
        self.builder.fallback.announce(self._refusal or _NOT_PLAIN.decision)
        start.require_unchanged()
        create_graph = torch.is_grad_enabled()
        args = start.inputs[: len(self.builder.signature.inputs)]
        with torch.enable_grad():
            for index in self.plan.written:
                args[index] = args[index].clone().requires_grad_(index in self.edges)
            # Aliases keep the walk from running on into the history of the inputs.
            for index in set(self.edges).intersection(range(len(args))):
                is_weight = index in self.request.weights and not create_graph
                arg = args[index]
                args[index] = arg.detach().requires_grad_() if is_weight else arg.view_as(arg)
            with self.request.ambient.applied(), keeping_the_generator():
                if start.generator is not None:
                    set_generator(start.generator)
                outputs = self.builder.fallback.eager(*args)
            roots = [
                outputs[r.output]._base if r.is_base else outputs[r.output] for r in self.plan.roots
            ]
            owners = {target_of(args[index]): index for index in self.edges if index < len(args)}
        tape = Tape(roots, owners)
        found = tape.addends(args, gradients, create_graph=create_graph)
        return self._onto_edges(found, [edge.owner for edge in tape.edges])

    def _onto_edges(self, addends: Gradients, owners: Sequence[int]) -> list[Tensor | None]:
        free: dict[int, list[int]] = {}
        for position, owner in enumerate(self.edges):
            free.setdefault(owner, []).append(position)
        placed: list[Tensor | None] = [None] * len(self.edges)
        for addend, owner in zip(addends, owners, strict=True):
            position = free[owner].pop(0) if len(free[owner]) > 1 else free[owner][0]
            earlier = placed[position]
            if addend is not None:
                placed[position] = addend if earlier is None else earlier + addend
        return placed


class CompiledRegion(torch.autograd.Function):
    # The gradients arrive in a list, so that each can be freed after its last use, as in eager.
    boxed_grads_call = True

    @staticmethod
    def forward(ctx: Any, call: tuple[TrainingSpecialization, Any, Values], *edges: Tensor) -> Any:
        specialization, inputs, values = call
        plan = specialization.plan
        ctx.specialization, ctx.values, ctx.start = (
            specialization,
            values,
            _Start(specialization, inputs),
        )
        produced = specialization.run_program(inputs, values)
        results = list(produced[: plan.result_count])
        first_tensor = len(produced) - plan.saved_tensor_count
        ctx.others = produced[plan.result_count : first_tensor]
        # Detached, they can be neither an output of this node nor a view of one.
        ctx.save_for_backward(*[tensor.detach() for tensor in produced[first_tensor:]])
        others = dict(enumerate(results))
        for root in plan.roots:
            result = others.pop(root.result)
            results[root.result] = result if root.stays_a_view else result.detach()
        ctx.mark_non_differentiable(*[v for v in others.values() if isinstance(v, Tensor)])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, arrived: list[Tensor | None]) -> Any:
        specialization: TrainingSpecialization = ctx.specialization
        gradients = [arrived[root.result] for root in specialization.plan.roots]
        arrived.clear()
        present = [gradient for gradient in gradients if gradient is not None]
        if not present:
            return (None,) * (1 + len(specialization.edges))
        is_plain = not torch.is_grad_enabled() and all(map(_is_plain, present))
        try:
            operands = [*ctx.others, *ctx.saved_tensors, *present]
        except RuntimeError:
            if not is_plain or (saved := _saved_for_these(gradients, ctx)) is None:
                raise
            operands = [*ctx.others, *saved, *present]
            del saved
        start = ctx.start
        if start is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True"
            )
        if not get_current_graph_task_keep_graph():
            ctx.maybe_clear_saved_tensors()
            ctx.others, ctx.start = (), None
        built = specialization.program_for(gradients, ctx.values) if is_plain else None
        if built is None:
            return (None, *specialization.repeat_eagerly(start, gradients))
        del start, gradients, present
        with DisableAutocast():
            addends = built.program(operands)
        return (None, *addends, *[None] * len(specialization.cast_weights))


def _saved_for_these(gradients: Gradients, ctx: Any) -> list[Tensor] | None:
    """The saved tensors, checked for writes only if these gradients need them, as in eager."""
    if ctx.start is None or any(saved.unpack_hook for saved in ctx._raw_saved_tensors):
        return None
    built = ctx.specialization.program_for(gradients, ctx.values)
    if built is None:
        return None
    places = enumerate(ctx._raw_saved_tensors, len(ctx.others))
    return [saved.data if k in built.unread else saved.unpack() for k, saved in places]


def _keeps_values(pack: Any) -> bool:
    home = getattr(pack, "__module__", None)
    return pack is Tensor.detach or home in ("torch.utils.checkpoint", "torch.autograd.graph")


def _is_plain(gradient: Tensor) -> bool:
    return type(gradient) is Tensor and gradient.layout == torch.strided and has_storage(gradient)
