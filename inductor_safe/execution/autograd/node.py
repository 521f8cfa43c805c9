"""A compiled graph as one autograd node that gives the gradients of eager's many.

Which gradients arrive, and with which strides, is known only when the backward pass starts. Both
change the result, so each combination gets a backward program of its own. A backward pass that
needs eager's own nodes gets them from a `repetition`, and the graph runs eagerly from then on.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from inductor_safe.capture.plans import BackwardRequest, Incoming, Request
from inductor_safe.capture.refusal import Untraceable
from inductor_safe.capture.signature import Guard, TensorSpec, Values
from inductor_safe.compat.core import (
    DisableAutocast,
    count_dispatch_modes,
    disable_current_modes,
    get_current_graph_task_keep_graph,
    has_leaf_hooks,
    has_storage,
    top_saved_tensors_default_hooks,
)
from inductor_safe.decisions import EagerGraph
from inductor_safe.execution.autograd import idle_inputs
from inductor_safe.execution.autograd.first_pass import FirstPass
from inductor_safe.execution.autograd.limits import AutogradLimits
from inductor_safe.execution.autograd.output_hooks import OutputHooks
from inductor_safe.execution.autograd.repetition import (
    ForwardPass,
    Gradients,
    Repetition,
    Start,
    are_separate,
)
from inductor_safe.execution.autograd.saving import Saved, SavedByNode
from inductor_safe.execution.autograd.second_order import Differentiated
from inductor_safe.execution.building import Builder, BuiltBackward, BuiltForward
from inductor_safe.execution.inspected import run_inspected
from inductor_safe.execution.specialization import Specialization
from inductor_safe.fallback.inspection import BackwardCall, Outcome
from inductor_safe.host import forking, interruptions
from inductor_safe.host.ambient import Autocast, is_in_checkpoint

MOST_BACKWARD_PROGRAMS = 32
_MOST_COPIED_INPUTS = 2

_NOT_PLAIN = "its backward pass is batched, given a subclass, or run under a mode"
_DIFFERENTIATED = "its backward pass is differentiated"
_WATCHED = "the gradient of an output that feeds another is watched"
_MIXED = "autocast casts a weight that it also uses twice as it is"
_SEPARATE = "its outputs have separate backward passes"


class TrainingSpecialization(Specialization):
    def __init__(self, builder: Builder, request: Request, built: BuiltForward) -> None:
        super().__init__(builder, request, built)
        plan, specs = self.plan, builder.signature.inputs
        # A repeated forward pass casts weights itself, and needs edges to them.
        self.edges = plan.edges + tuple(self.cast_weights)
        only_read = [i for i in self._tensors if i not in plan.written]
        constant = [i for i in only_read if not getattr(specs[i], "requires_grad", False)]
        copied, eager = constant[:_MOST_COPIED_INPUTS], builder.fallback.eager
        self.forward = ForwardPass(plan, request, len(specs), eager, self.edges, only_read, copied)
        self._differentiable = {index for index in self.edges if index < len(specs)}
        self.limits = AutogradLimits(builder.graph)
        self._has_output_hooks = len({root.rank for root in plan.roots}) > 1
        self._programs: dict[BackwardRequest, list[tuple[Guard, BuiltBackward]]] = {}
        self._settled_programs: set[int] = set()
        self._lock = forking.lock()
        self._refusal: EagerGraph | None = None  # once set, nothing more is compiled
        # The addend from a cast would come last, whatever its place in eager.
        is_mixed = any(plan.edges.count(weight) > 1 for weight in self.cast_weights)
        self._needs_eagers_nodes = _MIXED if is_mixed else None

    def why_eager(self, args: Sequence[Any]) -> str | None:
        # A hook may compress what it is given, and eager saves other tensors than a graph does.
        hooks = top_saved_tensors_default_hooks(False)
        if hooks is not None and not _keeps_values(hooks[0]):
            return "in some calls a saved-tensor hook may change what it saves"
        # A recomputation stops at eager's last saved tensor, so a graph may add none after it.
        if hooks is not None and not self.plan.saved_tensor_count and is_in_checkpoint():
            return "under a checkpoint it has nothing to save"
        if self.builder.first_backward.is_differentiated:
            self._needs_eagers_nodes = self._needs_eagers_nodes or _DIFFERENTIATED
        # A checkpoint must save the same things when it repeats the call.
        if self._needs_eagers_nodes and (hooks is None or self._needs_eagers_nodes is _MIXED):
            return self._needs_eagers_nodes
        if hooks is None and torch.is_anomaly_enabled():
            return "in some calls anomaly detection is on"
        # One node hands over all gradients at once, and autograd would pick another order.
        if sum(1 for index in self._differentiable if has_leaf_hooks(args[index])) > 1:
            return "in some calls several of its leaves have hooks, which must run in eager's order"
        return super().why_eager(args)

    def __call__(self, args: Sequence[Any], values: Values) -> Any:
        first = self.builder.first_backward
        if first.count_call() and self._repetition_may_differ(args) and not self.why_eager(args):
            return first.watch(self.builder.fallback.eager, args)
        return super().__call__(args, values)

    def _repetition_may_differ(self, args: Sequence[Any]) -> bool:
        if top_saved_tensors_default_hooks(False) is not None or not torch.is_grad_enabled():
            return False
        is_output_read = any(root.may_be_saved for root in self.plan.roots)
        return is_output_read or not are_separate([args[i] for i in self._differentiable])

    def results(self, inputs: Sequence[Any], values: Values) -> Sequence[Any]:
        if not torch.is_grad_enabled():  # The graph itself turns gradients on.
            with torch.enable_grad():
                return self.results(inputs, values)
        output_hooks = (
            OutputHooks(self.plan.roots, _repeat_for_watcher) if self._has_output_hooks else None
        )
        results = CompiledRegion.apply(
            (self, inputs, values, output_hooks), *[inputs[i] for i in self.edges]
        )
        if output_hooks:
            output_hooks.put_on(results := list(results))
        return results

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
            with interruptions.delivered():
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

    def repeat(self, start: Start, why: str) -> Repetition | None:
        """None if an input has been overwritten."""
        self.builder.fallback.announce(self._refusal or Untraceable(why).decision)
        if why in (_DIFFERENTIATED, _WATCHED):
            self._needs_eagers_nodes = why
        inputs = start.arguments()
        if inputs is None or start.lacks_old_values:
            self.limits.tell_of_overwritten_input(why)
        if inputs is None:
            return None
        return Repetition(self.forward, inputs, start.generator, attached=torch.is_grad_enabled())

    def run_backward(self, built: BuiltBackward, saved: Saved, gradients: list[Any]) -> Gradients:
        """It empties `saved` and `gradients`, so that each tensor is freed after its last use."""
        is_new = id(built) not in self._settled_programs
        outcome = self._inspect(saved, gradients) if is_new else None
        operands = [*saved.others, *saved.tensors, *[g for g in gradients if g is not None]]
        saved.clear()
        gradients.clear()
        with DisableAutocast():
            if outcome is None:
                addends = built.program(operands)
            else:
                addends, outcome = run_inspected(built.program, operands, outcome, self._owners())
                self._settled_programs.update([id(built)] * outcome.is_settled)
                if outcome.instead is not None:  # An input's first edge carries all of it.
                    right = dict(outcome.instead)
                    return [right.pop(owner, None) for owner in self.edges]
        return [*addends, *[None] * len(self.cast_weights)]

    def _owners(self) -> list[tuple[int, torch.dtype]]:
        """The argument that each addend belongs to in the end, and its dtype."""
        specs: Any = self.builder.signature.inputs
        weights = dict(enumerate(self.request.weights, len(specs)))
        return [(i, specs[i].dtype) for i in (weights.get(k, k) for k in self.plan.edges)]

    def _inspect(self, saved: Saved, gradients: Gradients) -> Outcome:
        def call() -> BackwardCall | None:
            start = saved.start
            inputs = None if start is None or start.lacks_old_values else start.arguments()
            if start is None or inputs is None:
                return None
            pairs = zip(self.plan.roots, gradients, strict=True)
            return BackwardCall(
                list(map(_as_in_forward, inputs, self.builder.signature.inputs)),
                self.request.ambient,
                start.generator,
                {root.output: gradient for root, gradient in pairs if gradient is not None},
                frozenset(root.output for root in self.plan.roots if root.is_base),
                saved.tensors,
            )

        inspector = self.builder.inspector
        return inspector.before_backward(call) if inspector else Outcome(is_settled=True)


class CompiledRegion(torch.autograd.Function):
    # The gradients arrive in a list, so that each can be freed after its last use, as in eager.
    boxed_grads_call = True

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *edges: Tensor) -> Any:
        specialization, inputs, values, ctx.output_hooks = call
        plan = specialization.plan
        start = Start(specialization.forward, inputs)
        ctx.first_pass = None
        if is_in_checkpoint():  # It must not see what the program's eager calls save.
            ctx.first_pass = FirstPass(specialization, inputs)
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                produced = specialization.run_program(inputs, values)
        else:
            produced = specialization.run_program(inputs, values)
        results = list(produced[: plan.result_count])
        first_tensor = len(produced) - plan.saved_tensor_count
        others, tensors = produced[plan.result_count : first_tensor], produced[first_tensor:]
        ctx.roots, ctx.differentiated = plan.roots, None
        saved = Saved(specialization, specialization.forward, values, start, others, tensors)
        ctx.saving = SavedByNode(ctx, saved)
        constant = dict(enumerate(results))
        for root in plan.roots:
            result = constant.pop(root.result)
            results[root.result] = result if root.stays_a_view else result.detach()
        ctx.mark_non_differentiable(*[v for v in constant.values() if isinstance(v, Tensor)])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, arrived: list[Tensor | None]) -> Any:
        gradients = [arrived[root.result] for root in ctx.roots]
        arrived.clear()
        arrivals = [gradient is not None for gradient in gradients]
        hooked = [] if all(arrivals) else ctx.saving.hooked_inputs()
        addends = _backward(ctx, gradients) if any(arrivals) else [None] * len(ctx.next_functions)
        if not all(arrivals):
            idle_inputs.excuse(ctx.next_functions, addends, hooked)
        return None, *addends


def _backward(ctx: Any, gradients: list[Tensor | None]) -> Gradients:
    saving: SavedByNode = ctx.saving
    saved = saving.load(ctx, gradients)
    specialization = saved.specialization
    specialization.builder.first_backward.stop_waiting()
    watched = ctx.output_hooks and ctx.output_hooks.repetition()
    if ctx.output_hooks:
        ctx.output_hooks.finish()
    is_handed_over = not watched and ctx.differentiated and ctx.differentiated.takes_over(gradients)
    if ctx.differentiated and not ctx.differentiated.is_in_order:
        specialization.limits.tell_of_second_derivatives(is_in_order=False)
    has_changed = ctx.first_pass and ctx.first_pass.differs_from(saved)
    is_plain = not (watched or is_handed_over or has_changed or torch.is_grad_enabled()) and all(
        gradient is None or _is_plain(gradient) for gradient in gradients
    )
    if is_plain and (torch.is_anomaly_enabled() or count_dispatch_modes()):
        is_plain = not (
            saved.start and not saved.start.lacks_old_values and saved.start.arguments()
        )
    if is_plain and count_dispatch_modes():  # The program's ops are not eager's, so it sees none.
        specialization.limits.tell_of_overwritten_input(_NOT_PLAIN)
        with disable_current_modes():
            return _backward(ctx, gradients)
    built = specialization.program_for(gradients, saved.values) if is_plain else None
    is_complete = saving.unpack(ctx, saved, built)
    if not get_current_graph_task_keep_graph():
        saving.release(ctx, saved, gradients, built)
        ctx.differentiated = ctx.differentiated if torch.is_grad_enabled() else None
    else:
        saving.forget_recomputed()
    if built and is_complete:
        return specialization.run_backward(built, saved, gradients)
    if is_handed_over:
        return [None] * len(specialization.edges)
    if watched:
        return watched.addends(gradients, are_whole=True)
    if has_changed and not torch.is_grad_enabled():
        return ctx.first_pass.with_tensors_of(saved).addends(gradients)
    if not torch.is_grad_enabled():
        return _repeated(saved, _SEPARATE if built else _NOT_PLAIN).addends(gradients)
    ctx.differentiated = ctx.differentiated or Differentiated(
        ctx, _repeated(saved, _DIFFERENTIATED)
    )
    addends = ctx.differentiated.addends(gradients)
    specialization.limits.tell_of_second_derivatives(is_in_order=ctx.differentiated.is_in_order)
    return addends


def _repeated(saved: Saved, why: str) -> Repetition:
    if saved.start is None or not (repetition := saved.specialization.repeat(saved.start, why)):
        raise RuntimeError(
            "this backward pass has to repeat a compiled forward pass eagerly, and one of "
            "its inputs has since been modified by an inplace operation"
        )
    return repetition


def _repeat_for_watcher(ctx: Any) -> Repetition | None:
    saved = ctx.saving.load(ctx, ())
    if torch.is_grad_enabled():
        saved.specialization.limits.tell_of_second_derivatives(is_in_order=False)
    return saved.start and saved.specialization.repeat(saved.start, _WATCHED)


def _as_in_forward(value: Any, spec: Any) -> Any:
    """A weight may be frozen or thawed between the two passes."""
    has_changed = isinstance(spec, TensorSpec) and value.requires_grad != spec.requires_grad
    return value.detach().requires_grad_(spec.requires_grad) if has_changed else value


def _keeps_values(pack: Any) -> bool:
    home = getattr(pack, "__module__", None)
    return pack is Tensor.detach or home in ("torch.utils.checkpoint", "torch.autograd.graph")


def _is_plain(gradient: Tensor) -> bool:
    return type(gradient) is Tensor and gradient.layout == torch.strided and has_storage(gradient)
