"""The run-time check: rehearse a call on stand-ins, then make it once for real."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from inductor_safe.common.eager_graph import run_eagerly
from inductor_safe.common.fallback import Fallback, because
from inductor_safe.decisions import Cause, log
from inductor_safe.errors import MismatchError, MismatchWarning
from inductor_safe.verification.judge import Judge
from inductor_safe.verification.replay.effects import (
    tensors_in,
    why_inputs_are_unfit,
    why_not_repeatable,
)
from inductor_safe.verification.replay.graph_call import GraphCall
from inductor_safe.verification.replay.graphs import Compiled
from inductor_safe.verification.replay.observation import gradient_label, observe
from inductor_safe.verification.replay.places import first_source_line
from inductor_safe.verification.replay.watch import watch_backward
from inductor_safe.verification.reports.report import GraphReport, Report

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
        self._lock = threading.RLock()
        # What to run once no more checks are due.
        self._settled: Compiled | None = None
        self._differs = False

    def run(self, *inputs: Any) -> Any:
        if self._settled is not None:
            return self._settled(*inputs)
        with self._lock:
            agreed = None if self._settled is not None else self._check(inputs)
        if agreed is None:
            return (self._settled or self._compiled)(*inputs)
        outputs = self._compiled(*inputs)
        versions = _versions(agreed.inputs)
        review = functools.partial(self._review_backward, agreed, len(outputs), versions)
        watch_backward(inputs, outputs, review)
        return outputs

    def _check(self, inputs: Sequence[Any]) -> GraphCall | None:
        """Judge this call. Returns it where its real backward pass is worth checking too."""
        if why := self._hazard or why_inputs_are_unfit(inputs):
            note = f"It cannot safely run twice: {why}."
            self._settle(GraphReport("unverified", first_source_line(self._graph), notes=(note,)))
            return None
        call = dataclasses.replace(GraphCall.now(self._graph, inputs), **self._rehearsal)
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
        return call.kept() if worth_it else None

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
        with self._lock:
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


def _versions(inputs: Sequence[Any]) -> list[int]:
    return [tensor._version for tensor in tensors_in(inputs) if not tensor.is_inference()]


def fall_back_or_raise(on_mismatch: str, fallback: Fallback, verdict: GraphReport) -> bool:
    """The listener behind the `on_mismatch` setting."""
    if verdict.status != "differs":
        log.debug("%s", "\n".join(verdict.lines()))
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
