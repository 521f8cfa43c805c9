"""Gets the programs of one Dynamo graph: from the cache, or by tracing and compiling."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.fx import GraphModule

from inductor_safe.capture import tracing
from inductor_safe.capture.plans import BackwardRequest, ForwardPlan, Request
from inductor_safe.capture.refusal import Untraceable, summary
from inductor_safe.capture.signature import Guard, Signature, Values
from inductor_safe.compat.core import DisableAutocast
from inductor_safe.compat.stock import inductor_config
from inductor_safe.decisions import Cause, EagerGraph, Role, SourceLine, record
from inductor_safe.engines.interface import Engine, Program
from inductor_safe.execution import cache
from inductor_safe.execution.autograd.first_backward import FirstBackward
from inductor_safe.fallback.fallback import Fallback, because
from inductor_safe.fallback.inspection import Inspector
from inductor_safe.host import jobs

T = TypeVar("T")


class TraceFailed(Exception):
    """Tracing raised `__cause__`, which may be the program's own error."""


@dataclass
class BuiltForward:
    guard: Guard
    plan: ForwardPlan
    program: Program
    # Kept, with the values that it was made for, until the first backward pass.
    trace: tuple[Values, tracing.TracedForward] | None = None


@dataclass
class BuiltBackward:
    program: Program
    unread: frozenset[int]  # the operands that only other gradients need


class Builder:
    inspector: Inspector | None = None  # the run-time check, if it is on

    def __init__(
        self,
        graph: GraphModule,
        signature: Signature,
        engine: Engine,
        inductor_options: Mapping[str, Any],
        raise_on_failure: bool,
        fallback: Fallback,
        first_backward: FirstBackward,
    ) -> None:
        self.graph, self.signature, self.fallback = graph, signature, fallback
        self.first_backward = first_backward
        self._raise_on_failure = raise_on_failure
        self._engine, self._options = engine, dict(inductor_options)
        self._jobs: dict[Any, jobs.Job[Any]] = {}
        text = engine.key and cache.graph_key(graph)
        self._key = text and f"{text} {signature} {engine.key} {sorted(self._options.items())}"

    def why_eager(self, error: BaseException) -> EagerGraph:
        """The reason to give for `error`, unless the user wants failures raised."""
        if isinstance(error, Untraceable):
            return error.decision
        if self._raise_on_failure:
            raise error
        return because(Cause.COMPILE_FAILED, summary(error))

    def _shelf(self, request: Request, *more: Any) -> cache.Shelf:
        # The thread count chooses a convolution's kernel, and so the strides of its result.
        state = f"{request.ambient} {request.weights} {torch.get_num_threads()}"
        paths = torch.backends.opt_einsum
        state += f" {paths.enabled and paths.strategy}" if "einsum" in (self._key or "") else ""
        return cache.Shelf(self._key and f"{self._key} {state} {more}")

    def _compile(self, graph: GraphModule, role: Role) -> Program:
        jobs.allow_running_alone()
        with jobs.stage("generating code"), torch.no_grad(), DisableAutocast():
            return self._engine.compile(graph, role)

    def _by_job(
        self, request: Request, kind: Any, work: Callable[[], tuple[Guard, T]]
    ) -> tuple[Guard, T]:
        """A job that a timeout has left running is taken up again by the next call."""
        key = request.ambient, request.weights, torch.get_num_threads(), kind
        if (earlier := self._jobs.get(key)) and earlier.process == os.getpid():
            earlier.wait()
            del self._jobs[key]
            if not earlier.outcome.exception() and earlier.outcome.result()[0].holds(
                request.values
            ):
                return earlier.outcome.result()
        title = "compiling a backward pass" if kind else "compiling a graph"
        if source := next(filter(None, map(SourceLine.of, self.graph.graph.nodes)), None):
            title += f" at {os.path.basename(source.file)}:{source.line}"
        job = self._jobs[key] = jobs.Job(work, title)
        job.wait()
        return self._jobs.pop(key).outcome.result()

    def forward(self, request: Request) -> BuiltForward:
        _, built = self._by_job(request, None, lambda: self._forward(request))
        record(built.program.decisions)
        return built

    def _forward(self, request: Request) -> tuple[Guard, BuiltForward]:
        with inductor_config.patch(self._options):
            shelf = self._shelf(request)
            if found := shelf.find(request.values):
                return found[0], BuiltForward(found[0], *found[1])
            try:
                traced = tracing.trace_forward(self.graph, self.signature, request)
            except Untraceable:
                raise
            except Exception as error:
                raise TraceFailed from error
            program = self._compile(traced.graph, "forward" if traced.plan.roots else "inference")
            shelf.store(traced.guard, (traced.plan, program))
        kept = (request.values, traced) if traced.plan.roots else None
        return traced.guard, BuiltForward(traced.guard, traced.plan, program, kept)

    def backward(
        self, request: Request, forward: BuiltForward, wanted: BackwardRequest
    ) -> tuple[Guard, BuiltBackward]:
        work = functools.partial(self._backward, request, forward, wanted)
        found = self._by_job(request, (id(forward), wanted), work)
        forward.trace = None
        record(found[1].program.decisions)
        return found

    def _backward(
        self, request: Request, forward: BuiltForward, wanted: BackwardRequest
    ) -> tuple[Guard, BuiltBackward]:
        with inductor_config.patch(self._options):
            shelf = self._shelf(request, forward.plan.digest, forward.plan.saved, wanted)
            if found := shelf.find(request.values):
                return found
            traced = self._trace_backward(request, forward, wanted)
            operands = traced.graph.graph.find_nodes(op="placeholder")
            unread = frozenset(k for k, operand in enumerate(operands) if not operand.users)
            built = BuiltBackward(self._compile(traced.graph, "backward"), unread)
            shelf.store(traced.guard, built)
        return traced.guard, built

    def _trace_backward(
        self, request: Request, forward: BuiltForward, wanted: BackwardRequest
    ) -> tracing.TracedBackward:
        if forward.trace is not None:
            values, traced = forward.trace
            if traced.usual_backward is not None and traced.usual_backward.request == wanted:
                return traced.usual_backward
            if values == request.values:
                return traced.resume(wanted)
        return tracing.trace_backward(self.graph, self.signature, request, forward.plan, wanted)
