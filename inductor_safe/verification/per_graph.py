"""The run-time check: rehearse a call on stand-ins, then make it once for real."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from inductor_safe.decisions import Cause, Unchecked, log, record
from inductor_safe.errors import MismatchError, MismatchWarning
from inductor_safe.fallback.eager_graph import run_eagerly
from inductor_safe.fallback.fallback import Fallback, because
from inductor_safe.fallback.inspection import BackwardCall, Inspectable, Outcome
from inductor_safe.host import collector, forking, interruptions
from inductor_safe.verification.judge import Judge
from inductor_safe.verification.per_kernel import KernelByKernel
from inductor_safe.verification.replay.effects import (
    differentiates,
    tensors_in,
    why_inputs_are_unfit,
    why_not_repeatable,
    why_too_large,
)
from inductor_safe.verification.replay.graph_call import GraphCall
from inductor_safe.verification.replay.graphs import Compiled, outputs_of
from inductor_safe.verification.replay.observation import (
    Observation,
    digested,
    gradient_label,
    observe,
)
from inductor_safe.verification.replay.places import first_source_line
from inductor_safe.verification.replay.watch import watch_backward
from inductor_safe.verification.reports.report import GraphReport, Report
from inductor_safe.verification.values.difference import compare_values

# Hears each verdict. After a difference, True means that the graph runs eagerly from now on.
Listener = Callable[[GraphReport], bool]


class CheckedGraph:
    """Stands between Dynamo and a compiled graph. `graph` comes from `private_copy`."""

    def __init__(
        self,
        graph: GraphModule,
        compiled: Compiled,
        judge: Judge,
        listener: Listener,
        *,
        every_call: bool,
        other_orders: bool,
        gradients: bool = True,
        from_loss: bool = False,
    ) -> None:
        self._graph, self._compiled, self._judge, self._listener = graph, compiled, judge, listener
        self._every_call, self._other_orders = every_call, other_orders
        self._rehearsal: dict[str, Any] = {"backward": gradients, "from_loss": from_loss}
        self._hazard = why_not_repeatable(graph, trust_custom_code=judge.trust_custom_code)
        self._lock = forking.lock()
        # What to run once no more checks are due.
        self._settled: Compiled | None = None
        self._differs = False

    def run(self, *inputs: Any) -> Any:
        if self._settled is not None:
            return self._settled(*inputs)
        with interruptions.delivered(), self._lock:
            agreed = None if self._settled is not None else self._check(inputs)
        if agreed is None:
            return (self._settled or self._compiled)(*inputs)
        agreed = agreed.kept()
        outputs = self._compiled(*inputs)
        versions = _versions(agreed.inputs)
        review = functools.partial(self._review_backward, agreed, len(outputs), versions)
        watch_backward(inputs, outputs, review)
        return outputs

    def _check(self, inputs: Sequence[Any], **changes: Any) -> GraphCall | None:
        """Judge this call. Returns it where its real backward pass is worth checking too."""
        call = GraphCall.now(self._graph, inputs)
        if why := self._why_unfit(call):
            note = f"It cannot safely run twice: {why}."
            self._settle(GraphReport("unverified", first_source_line(self._graph), notes=(note,)))
            return None
        call = dataclasses.replace(call, **self._rehearsal | changes)
        report, expected = self._judge.against_eager(self._graph, self._compiled, call)
        if report.status == "agrees" and expected.error:
            # Both raised, which says nothing about values: the next call is checked again.
            self._listener(report)
            return None
        if report.status == "agrees" and self._other_orders:
            in_order = self._judge.in_other_orders(self._graph, call)
            report = dataclasses.replace(in_order, notes=report.notes + in_order.notes)
            self._other_orders = report.status != "agrees"
        self._settle(report)
        rewrites_history = any(getattr(inputs[i], "grad_fn", None) for i in call.written)
        worth_it = report.status == "agrees" and expected.gradients and not rewrites_history
        return call if worth_it else None

    def _why_inputs_are_unfit(self, inputs: Sequence[Any]) -> str | None:
        return why_inputs_are_unfit(inputs)

    def _why_unfit(self, call: GraphCall) -> str | None:
        if why := self._hazard or self._why_inputs_are_unfit(call.inputs):
            return why
        return None if self._judge.trust_custom_code else why_too_large(call.inputs, call.written)

    def _settle(self, report: GraphReport) -> None:
        if report.status == "differs":
            # A listener that raises leaves the check in place, so no later call slips through.
            self._settled = None
            eagerly = self._listener(report)
            self._settled = run_eagerly(self._graph) if eagerly else self._compiled
            self._differs = True
            return
        self._listener(report)
        if not self._every_call or self._hazard:
            self._settled = self._compiled

    def _review_backward(
        self, call: GraphCall, count: int, versions: list[int], arrived: Mapping[int, Tensor | None]
    ) -> dict[int, Tensor | None] | None:
        """Judge the backward graph again, now with the gradients that really arrived."""
        if _versions(call.inputs) != versions:
            return None
        call = dataclasses.replace(call, seeds=dict.fromkeys(range(count)) | dict(arrived))
        return self._judge_backward(call)

    def _judge_backward(self, call: GraphCall) -> dict[int, Tensor | None] | None:
        with interruptions.delivered(), self._lock:
            if not self._differs:
                report, expected = self._judge.against_eager(self._graph, self._compiled, call)
                if report.status != "differs":
                    return None
                self._settle(report)
            else:
                expected = observe(run_eagerly(self._graph), call)
        if self._settled is self._compiled:
            return None
        return {i: expected.gradients.get(gradient_label(n)) for i, n in enumerate(call.names)}


class InspectedGraph(CheckedGraph):
    """For a compiled graph that says when each of its programs is about to run for the first time.

    A call that runs eagerly uses up no check, and is not counted as one that agrees.
    """

    def __init__(self, graph: GraphModule, compiled: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(graph, compiled, *args, **kwargs)
        self._thread = threading.local()
        self._has_verdict = False
        # A backward program is checked when it first runs, so a guess beforehand may be spared.
        is_thorough = self._every_call or self._other_orders or not self._rehearsal["from_loss"]
        self._in_advance = self._rehearsal["backward"] and is_thorough
        self._may_lend = not differentiates(graph)
        self._eager_runs = compiled.eager_runs
        compiled.report_to(self)

    def run(self, *inputs: Any) -> Any:
        if self._has_verdict:
            return (self._settled or self._compiled)(*inputs)
        outputs = self._compiled(*inputs)
        if not self._has_verdict and (runs := self._eager_runs()):
            self._has_verdict, why = True, str(runs[0].reason)
            source = first_source_line(self._graph)
            self._listener(GraphReport("unverified", source, ran_eagerly=why))
        return outputs

    def _why_inputs_are_unfit(self, inputs: Sequence[Any]) -> str | None:
        """Such a graph has a program only if it leaves its subclasses and objects as they are."""
        return None

    @contextlib.contextmanager
    def _rehearsing(self) -> Iterator[None]:
        with interruptions.delivered(), self._lock:
            self._thread.is_rehearsing = True
            try:
                yield
            finally:
                self._thread.is_rehearsing = False
                if not self._every_call:
                    collector.release_freed_memory()

    def before_forward(self, inputs: Sequence[Any]) -> Outcome:
        if getattr(self._thread, "is_rehearsing", False):
            return Outcome(is_settled=False)
        with self._rehearsing():
            if not (self._differs and self._settled):
                self._has_verdict, self._settled = True, None
                if why := self._why_unfit(GraphCall.now(self._graph, inputs)):
                    return self._by_kernel(why)
                self._check(inputs, backward=self._in_advance)
            if self._settled in (None, self._compiled):
                return Outcome(is_settled=self._settled is not None)
            return Outcome(is_settled=False, instead=self._settled)

    def _by_kernel(self, why: str) -> Outcome:
        def settle(report: GraphReport) -> bool:
            with self._lock:
                if not self._differs:
                    self._settle(report)
            return report.status != "differs" and not self._every_call

        comparison = KernelByKernel(why, first_source_line(self._graph), settle)
        return Outcome(is_settled=False, comparison=comparison)

    def before_backward(self, find_call: Callable[[], BackwardCall | None]) -> Outcome:
        if getattr(self._thread, "is_rehearsing", False):
            return Outcome(is_settled=False)
        if not self._rehearsal["backward"]:
            return Outcome(is_settled=True)
        if (made := find_call()) is None:
            return self._by_kernel("an input has been written to since the forward pass")
        call = GraphCall.now(self._graph, made.inputs)
        if why := self._why_unfit(call):
            return self._by_kernel(why)
        call = dataclasses.replace(
            call,
            ambient=made.ambient,
            generator=call.generator if made.generator is None else made.generator,
            seeds=dict.fromkeys(range(len(outputs_of(self._graph)))) | dict(made.seeds),
            bases=made.bases,
        )
        # The real pass is the compiled side, so that no second set of gradients is ever held.
        with self._rehearsing():
            lending = dataclasses.replace(
                call, held=[*made.saved, *made.inputs] if self._may_lend else ()
            )
            expected = observe(run_eagerly(self._graph), lending, as_digests=True)
        return Outcome(is_settled=False, review=functools.partial(self._review, call, expected))

    def _review(
        self, call: GraphCall, expected: Observation, found: Mapping[int, Tensor]
    ) -> Outcome:
        labels = map(gradient_label, call.names)
        is_right = not (expected.error or expected.backward_error) and not any(
            compare_values(label, digested(found.get(k)), expected.gradients.get(label))
            for k, label in enumerate(labels)
        )
        with self._rehearsing():
            right = None if is_right else self._judge_backward(call)
        return Outcome(is_settled=right is None and not self._every_call, instead=right)


def checked(graph: GraphModule, compiled: Compiled, *args: Any, **kwargs: Any) -> CheckedGraph:
    kind = InspectedGraph if isinstance(compiled, Inspectable) else CheckedGraph
    return kind(graph, compiled, *args, **kwargs)


def _versions(inputs: Sequence[Any]) -> list[int]:
    return [tensor._version for tensor in tensors_in(inputs) if not tensor.is_inference()]


def fall_back_or_raise(on_mismatch: str, fallback: Fallback, verdict: GraphReport) -> bool:
    """The listener behind the `on_mismatch` setting."""
    if verdict.status != "differs":
        log.debug("%s", "\n".join(verdict.lines()))
        if verdict.status == "unverified" and not verdict.ran_eagerly:
            record(Unchecked(" ".join(verdict.notes), verdict.source))
        return False
    report = Report("inductor_safe", (verdict,))
    if on_mismatch == "raise":
        raise MismatchError(report)
    blamed = (source for culprit in verdict.culprits for source in culprit.sources)
    source = next(blamed, verdict.source)
    message = f"{report}\nThis graph runs eagerly from now on, so its results are eager's."
    why = because(Cause.MISMATCH, str(verdict.differences[0]), source)
    fallback.announce(why, MismatchWarning(message))
    return True
