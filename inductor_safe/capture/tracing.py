"""From Dynamo's graph to graphs of ATen calls: a forward one, and a backward one per request."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from inductor_safe.capture.aliasing import Memory
from inductor_safe.capture.autocast_cache import cached_casts
from inductor_safe.capture.edges import Tape, target_of
from inductor_safe.capture.interception import Interceptor
from inductor_safe.capture.interpreter import GraphRunner, Provenance
from inductor_safe.capture.layouts import SYMBOLIC, Nesting, hints, is_symbolic
from inductor_safe.capture.outputs import OutputPlan
from inductor_safe.capture.passes import partition
from inductor_safe.capture.passes.dropout import save_dropout_as_masks
from inductor_safe.capture.plans import BackwardRequest, ForwardPlan, Incoming, Policy, Request
from inductor_safe.capture.recorder import Recorder
from inductor_safe.capture.refusal import Untraceable, summary
from inductor_safe.capture.refused_fakes import tolerant
from inductor_safe.capture.signature import Guard, Opaque, Signature, Symbols, TensorSpec
from inductor_safe.compat.core import (
    FakeTensorMode,
    are_functorch_transforms_active,
    enable_python_dispatcher,
    set_conj,
    set_neg,
)
from inductor_safe.host import jobs
from inductor_safe.host.ambient import Ambient, in_isolation

log = logging.getLogger("inductor_safe")

T = TypeVar("T")

# Time and memory grow in proportion to the calls, and from here on compiling takes many minutes.
MOST_CALLS = 50_000


@dataclass(frozen=True)
class TracedBackward:
    request: BackwardRequest
    guard: Guard
    graph: GraphModule


@dataclass(frozen=True)
class TracedForward:
    plan: ForwardPlan
    guard: Guard
    graph: GraphModule
    usual_backward: TracedBackward | None  # for a dense gradient of every output
    # Traces another backward pass for the same sizes, without repeating the forward one.
    resume: Callable[[BackwardRequest], TracedBackward]


def trace_forward(graph: GraphModule, signature: Signature, request: Request) -> TracedForward:
    def attempt(policy: Policy) -> tuple[TracedForward, _Trace]:
        trace = _Trace(graph, signature, request, policy)
        return trace.run(trace.forward_graphs), trace

    policy = Policy(frozenset(signature.settled_floats))
    traced, trace = attempt(policy)
    needed, fix_sizes = trace.symbols.floats_to_pin(), frozenset(trace.interceptor.fix_sizes)
    if needed or fix_sizes:
        # Fixing a number costs a compilation per value, so first try to do without its value.
        try:
            general, trace = attempt(Policy(policy.pinned, bool(needed), fix_sizes))
            if not trace.symbols.floats_to_pin():
                return general
        except Untraceable as refusal:
            log.debug("a number that varies has to be fixed: %s", refusal)
    while needed:
        policy = Policy(policy.pinned | needed)
        traced, trace = attempt(policy)
        needed = trace.symbols.floats_to_pin()
    return traced


def trace_backward(
    graph: GraphModule,
    signature: Signature,
    request: Request,
    plan: ForwardPlan,
    wanted: BackwardRequest,
) -> TracedBackward:
    trace = _Trace(graph, signature, request, plan.policy)
    return trace.run(lambda: trace.backward_graph(plan, wanted))


class _NotALeaf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()


class _Trace:
    def __init__(
        self, graph: GraphModule, signature: Signature, request: Request, policy: Policy
    ) -> None:
        self.graph, self.signature, self.request, self.policy = graph, signature, request, policy
        self.symbols = Symbols(signature, request.values, policy.pinned)
        self.fake_mode = tolerant(
            FakeTensorMode(shape_env=self.symbols.env, allow_non_fake_inputs=True)
        )
        self.recorder = Recorder(self.fake_mode)
        self.interceptor = Interceptor(self.recorder, self.symbols, policy)
        self.provenance = Provenance()

    def run(self, then: Callable[[], T]) -> T:
        def work() -> T:
            with self.request.ambient.applied():
                self._make_inputs()
                try:
                    self._record_forward()
                finally:
                    if self.recorder.settings_before:
                        self.recorder.settings_before.set()
            return then()

        return self._on_fakes(work)

    def _on_fakes(self, work: Callable[[], T]) -> T:
        def in_fake_mode() -> T:
            with self.fake_mode:
                return work()

        with jobs.stage("recording"):
            return in_isolation(in_fake_mode)

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        # A few of ATen's composite ops take symbolic sizes only in their Python form.
        has_symbols = any(isinstance(number, SYMBOLIC) for number in self.symbols.numbers)
        needs_python = has_symbols or self.signature.has_data_dependent_sizes
        with (
            self.recorder,
            enable_python_dispatcher() if needs_python else contextlib.nullcontext(),
        ):
            yield

    def _make_inputs(self) -> None:
        numbers, weights = self.symbols.numbers, self.request.weights
        self.args: list[Any] = [
            self._fake(spec, is_leaf=index in weights)
            if isinstance(spec, TensorSpec)
            else spec.evaluate(numbers)
            for index, spec in enumerate(self.signature.inputs)
        ]
        self.inputs = list(self.args)
        if self.request.ambient.autocast.enabled:
            self.inputs += cached_casts([self.args[index] for index in weights])
        self.number_nodes = {
            index: self.recorder.placeholder(f"number_{index}", number)
            for index, number in enumerate(numbers)
            if isinstance(number, SYMBOLIC)
        }
        tensors = {i: value for i, value in enumerate(self.inputs) if isinstance(value, Tensor)}
        self.input_nodes = {
            i: self.recorder.placeholder(f"input_{i}", t) for i, t in tensors.items()
        }
        self.input_nodes |= {
            i: self.recorder.placeholder(f"input_{i}", value)
            for i, value in enumerate(self.inputs)
            if isinstance(value, Opaque)
        }
        self.versions = {index: tensor._version for index, tensor in tensors.items()}
        self.histories = {i: (t.requires_grad, t.grad_fn) for i, t in tensors.items()}
        self.owners = {target_of(t): index for index, t in tensors.items() if t.requires_grad}

    def _fake(self, spec: TensorSpec, *, is_leaf: bool) -> Tensor:
        sizes = [size.evaluate(self.symbols.numbers) for size in spec.sizes]
        strides = [stride.evaluate(self.symbols.numbers) for stride in spec.strides]
        tensor = torch.empty_strided(sizes, strides, dtype=spec.dtype)
        set_conj(tensor, spec.is_conj)
        set_neg(tensor, spec.is_neg)
        if not spec.requires_grad:
            return tensor
        tensor.requires_grad_()
        with torch.enable_grad():
            return tensor if is_leaf else _NotALeaf.apply(tensor)

    def _record_forward(self) -> None:
        floats = {
            id(self.args[position]): self.symbols.numbers[index]
            for position, index in self.signature.floats.items()
        }
        runner = GraphRunner(self.graph, self.recorder, self.provenance, floats)
        with self._recording(), self.interceptor:
            outputs = runner.run(*self.args)
        if len(self.recorder.graph.nodes) > MOST_CALLS:
            raise Untraceable(f"it makes more than {MOST_CALLS} ATen calls")
        self.grad_enabled_after = torch.is_grad_enabled()
        if Ambient.current() != replace(self.request.ambient, grad_enabled=self.grad_enabled_after):
            raise Untraceable("it leaves a global setting changed")
        if are_functorch_transforms_active():
            raise Untraceable("it ends inside a function transform")
        if not isinstance(outputs, tuple | list):
            raise Untraceable("it does not return a tuple")
        for index, history in self.histories.items():
            if (self.inputs[index].requires_grad, self.inputs[index].grad_fn) != history:
                raise Untraceable("it changes the autograd history of an input")
        self.outputs = OutputPlan(self.recorder, self.args, outputs)
        self.tape = Tape(self.outputs.root_tensors, self.owners)
        if self.tape.roots and not self.tape.edges:
            raise Untraceable("its only gradients are those of leaves that it makes")
        self.outputs.require_eager_order(self.tape)
        self.outputs.note_paths(self.tape)
        if self.tape.roots:
            save_dropout_as_masks(self.recorder)
        meta = self.recorder.meta
        for node in self.tape.nodes:
            stack_trace = self.provenance.stack_trace(node)
            node.register_prehook(lambda _, s=stack_trace: meta.update(stack_trace=s))
        self.forward_nodes = list(self.recorder.graph.nodes)
        self.draws = self.recorder.random_calls > 0
        text = "\n".join(f"{n.name} {n.args} {n.kwargs}" for n in self.forward_nodes)
        self.digest = hashlib.sha256(text.encode()).hexdigest()

    def _record_backward(self, wanted: BackwardRequest) -> tuple[list[Node], list[Node], list[Any]]:
        """The nodes of the incoming gradients, of the calls, and of the addends."""
        recorder = self.recorder
        recorder.meta.clear()
        recorder.forget_after(self.forward_nodes[-1])
        gradients = [
            None if incoming is None else incoming.fake(root)
            for incoming, root in zip(wanted.incoming, self.tape.roots, strict=True)
        ]
        arrivals = [
            recorder.placeholder(f"gradient_{index}", gradient)
            for index, gradient in enumerate(gradients)
            if gradient is not None
        ]
        try:
            with (
                self.request.ambient.process.applied(),
                wanted.autocast.applied(),
                self._recording(),
            ):
                addends = self.tape.addends(self.inputs, gradients)
        except RuntimeError as error:
            # A formula that reads data, or an error that eager raises only if it gets this far.
            raise Untraceable(f"its backward pass cannot be traced: {summary(error)}") from error
        results = [None if addend is None else recorder.node_of(addend) for addend in addends]
        later = list(recorder.graph.nodes)[len(self.forward_nodes) :]
        calls = [node for node in later if node.op != "placeholder"]
        return arrivals, partition.live_backward_nodes(calls, results), results

    def forward_graphs(self) -> TracedForward:
        saved: list[Node] = []
        backward = None
        if self.outputs.roots:
            autocast_off = replace(self.request.ambient.autocast, enabled=False)
            usual = BackwardRequest.of(map(_usual_gradient, self.tape.roots), autocast_off)
            arrivals, calls, addends = self._record_backward(usual)
            chosen = partition.choose_saved(
                self.forward_nodes, calls, addends, self.outputs.results
            )
            symbol_nodes = set(self.recorder.symbol_nodes.values())
            symbols = [n for n in self.forward_nodes if n in symbol_nodes]
            others = [n for n in [*symbols, *chosen] if not isinstance(n.meta["val"], Tensor)]
            others = list(dict.fromkeys(others))
            saved = others + [node for node in chosen if isinstance(node.meta["val"], Tensor)]
            backward = partition.backward_graph(
                self.recorder, saved + arrivals, self.forward_nodes, calls, addends
            )
        results = self.outputs.results + saved
        used = {i: node for i, node in self.input_nodes.items() if node.users or node in results}
        inputs = [*self.number_nodes.values(), *used.values()]
        forward = partition.forward_graph(self.recorder, inputs, self.forward_nodes, results)
        guard = self.symbols.guard()
        plan = self._plan(list(used), saved)
        usual_backward = None if backward is None else TracedBackward(usual, guard, backward)
        resume = functools.partial(self._resume, plan)
        return TracedForward(plan, guard, forward, usual_backward, resume)

    def _resume(self, plan: ForwardPlan, wanted: BackwardRequest) -> TracedBackward:
        return self._on_fakes(lambda: self.backward_graph(plan, wanted))

    def _plan(self, used: list[int], saved: Sequence[Node]) -> ForwardPlan:
        memory = Memory(self.forward_nodes)
        written = [
            index
            for index, node in self.input_nodes.items()
            if index in self.versions and memory.is_written(node)
        ]
        if any(index in self.signature.only_read for index in written):
            raise Untraceable("it writes to a tensor inside a subclass")
        made = [n for n in self.outputs.results if isinstance(n.meta["val"], Tensor)]
        in_inference_mode = {bool(memory.owner[node].meta.get("inference")) for node in made}
        if True in in_inference_mode and (len(in_inference_mode) > 1 or self.outputs.roots):
            raise Untraceable("it makes only some of its outputs in inference mode")
        return ForwardPlan(
            digest=self.digest,
            policy=self.policy,
            numbers=tuple(self.number_nodes),
            inputs=tuple(used),
            written=tuple(written),
            written_quietly=tuple(
                i for i in written if self.inputs[i]._version == self.versions[i]
            ),
            assembly=self.outputs.assembly,
            result_count=len(self.outputs.results),
            roots=tuple(self.outputs.roots),
            symbolic_roots=tuple(map(is_symbolic, self.outputs.root_tensors)),
            saved=tuple(node.name for node in saved),
            saved_tensor_count=sum(isinstance(node.meta["val"], Tensor) for node in saved),
            edges=tuple(edge.owner for edge in self.tape.edges),
            draws=self.draws,
            in_inference_mode=True in in_inference_mode,
            suspends_grad=self.outputs.suspends_grad,
            grad_enabled_after=self.grad_enabled_after,
        )

    def backward_graph(self, plan: ForwardPlan, wanted: BackwardRequest) -> TracedBackward:
        if self.digest != plan.digest:
            raise Untraceable("its forward pass does not trace the same way twice")
        arrivals, calls, addends = self._record_backward(wanted)
        if self.symbols.floats_to_pin():
            raise Untraceable("its backward pass depends on the value of a Python float")
        named = {node.name: node for node in self.forward_nodes}
        inputs = [named[name] for name in plan.saved] + arrivals
        graph = partition.backward_graph(self.recorder, inputs, self.forward_nodes, calls, addends)
        return TracedBackward(wanted, self.symbols.guard(), graph)


def _usual_gradient(root: Tensor) -> Incoming:
    dense = torch.empty_like(root)
    if not is_symbolic(root):
        return Incoming(tuple(dense.stride()))
    sizes, strides = hints(dense.shape), hints(dense.stride())
    if None in sizes + strides:
        return Incoming(Nesting(tuple((dim, False) for dim in reversed(range(root.dim())))))
    return Incoming(Nesting.of(sizes, strides))
