"""`inductor_safe.verify`: one call of a function, compiled against eager."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException

from inductor_safe.errors import InductorSafeError
from inductor_safe.verification.audit import OURS, Auditor, print_progress
from inductor_safe.verification.difference import Difference
from inductor_safe.verification.judge import log_progress
from inductor_safe.verification.observation import Observation, compare, describe_error
from inductor_safe.verification.report import GraphReport, Report
from inductor_safe.verification.subject import Subject

_BETWEEN_GRAPHS = (
    "Each graph agrees with eager on its own. Look for code that asks "
    "torch.compiler.is_compiling(), for ops that Dynamo rewrites as it traces (addcmul_, "
    "optimiser steps), and for gradients that are summed across a graph break."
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
    verdicts: list[GraphReport] = []
    auditor = Auditor(
        backend,
        verdicts,
        every_call=True,
        other_orders=order,
        gradients=gradients,
        trust_custom_code=True,
        progress=print_progress if progress else log_progress,
    )
    subject = Subject(fn, args, kwargs)
    expected = subject.observe_eager(gradients=gradients)
    actual = subject.observe_compiled(
        auditor,
        gradients=gradients,
        dynamic=dynamic,
        fullgraph=fullgraph,
        mode=mode,
        options=None if options is None else dict(options),
    )
    raise_own_error(actual.error)
    name, graphs = auditor.__name__, tuple(verdicts)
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
    if steady and graphs and all(graph.status == "agrees" for graph in graphs):
        notes.append(_BETWEEN_GRAPHS)
    no_graph = None if graphs or steady else "No graph was captured, so nothing was compiled."
    return Report(name, graphs, steady, no_graph, tuple(notes))


def raise_own_error(error: Exception | None) -> None:
    """A bad setting or a failed build is an error of the call, not a finding."""
    if isinstance(error, BackendCompilerFailed) and isinstance(
        error.inner_exception, InductorSafeError
    ):
        raise error.inner_exception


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
