"""`inductor_safe.verify`: one call of a function, compiled against eager."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from inductor_safe.compat.dynamo import BackendCompilerFailed, TorchDynamoException
from inductor_safe.errors import InductorSafeError
from inductor_safe.verification.audit import (
    OURS,
    Auditor,
    RetracingAuditor,
    backend_name,
    find_backend,
    print_progress,
)
from inductor_safe.verification.judge import log_progress
from inductor_safe.verification.replay.observation import Observation, compare, describe_error
from inductor_safe.verification.replay.subject import Subject
from inductor_safe.verification.reports.report import GraphReport, Report
from inductor_safe.verification.values.difference import Difference

_REWRITTEN = "Dynamo makes this difference while it traces, before the backend sees the graph."
_BETWEEN_GRAPHS = (
    "No graph differs on its own. Look for code that asks torch.compiler.is_compiling(), "
    "for optimiser steps, and for gradients that are summed across a graph break."
)


def verify(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: str | Callable[..., Any] = OURS,
    gradients: bool = True,
    order: bool = True,
    progress: bool = True,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Report:
    """Run `fn(*args, **kwargs)` eagerly and compiled, and report every difference.

    The caller's tensors, module state, gradients, generator and compiled functions stay as they
    were. `order` also compiles each graph with its outputs permuted and its intermediates
    returned. `progress` prints to standard error while a difference is traced to its lines.
    The last four arguments are those of `torch.compile`.
    """
    find_backend(backend)
    subject = Subject(fn, args, kwargs)

    def audit(kind: type[Auditor]) -> tuple[Observation, tuple[GraphReport, ...]]:
        verdicts: list[GraphReport] = []
        auditor = kind(
            backend,
            verdicts,
            every_call=True,
            other_orders=order and kind is Auditor,
            gradients=gradients,
            trust_custom_code=True,
            progress=print_progress if progress else log_progress,
        )
        seen = subject.observe_compiled(
            auditor,
            gradients=gradients,
            dynamic=dynamic,
            fullgraph=fullgraph,
            mode=mode,
            options=None if options is None else dict(options),
        )
        raise_own_error(seen.error)
        return seen, tuple(verdicts)

    name = backend_name(backend)
    expected = subject.observe_eager(gradients=gradients)
    actual, graphs = audit(Auditor)
    if _refused_by_dynamo(actual.error) and expected.error:
        return Report(name, graphs, problem=f"Eager raised {describe_error(expected.error)}")
    differences = compare(actual, expected)
    steady = _steady(differences, subject, expected, gradients)
    if differences and (not steady or any(graph.eager_is_unsteady for graph in graphs)):
        problem = f"Eager disagrees with itself, so {differences[0].where} cannot be compared."
        return Report(name, graphs, problem=problem)
    notes = []
    if expected.error:
        notes.append(f"Eager raised {describe_error(expected.error)}")
    if expected.backward_error:
        why = describe_error(expected.backward_error)
        notes.append(f"Gradients were not compared: eager raised {why}")
    if steady and graphs and not _any_differs(graphs):
        rewritten = audit(RetracingAuditor)[1] if name != OURS else ()
        graphs = rewritten if _any_differs(rewritten) else graphs
        notes.append(_REWRITTEN if _any_differs(rewritten) else _BETWEEN_GRAPHS)
    return Report(name, graphs, steady, None if steady else _why_uncompiled(graphs), tuple(notes))


def _why_uncompiled(graphs: Sequence[GraphReport]) -> str | None:
    if not graphs:
        return "No graph was captured, so nothing was compiled."
    if all(graph.ran_eagerly for graph in graphs):
        return "Every graph ran eagerly, so nothing was compiled."
    return None


def raise_own_error(error: Exception | None) -> None:
    """A bad setting or a failed build is an error of the call, not a finding."""
    if isinstance(error, BackendCompilerFailed) and isinstance(
        error.inner_exception, InductorSafeError
    ):
        raise error.inner_exception


def _any_differs(graphs: Sequence[GraphReport]) -> bool:
    return any(graph.status == "differs" for graph in graphs)


def _refused_by_dynamo(error: Exception | None) -> bool:
    return isinstance(error, TorchDynamoException) and not isinstance(error, BackendCompilerFailed)


def _steady(
    differences: list[Difference], subject: Subject, expected: Observation, gradients: bool
) -> tuple[Difference, ...]:
    """Those of `differences` in places where eager agrees with itself."""
    if not differences:
        return ()
    unsteady = {d.where for d in compare(subject.observe_eager(gradients=gradients), expected)}
    return tuple(difference for difference in differences if difference.where not in unsteady)
