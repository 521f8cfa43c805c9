"""`inductor_safe.explain`: what was fused, what was not and why, and where the time goes."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from inductor_safe import decisions, settings
from inductor_safe.decisions import (
    SLOWER,
    CompiledGraph,
    Decision,
    EagerGraph,
    GraphBreak,
    Op,
    ProductChoice,
    SourceLine,
)
from inductor_safe.errors import InductorSafeError, SettingError
from inductor_safe.explanation.timing import Timing, measure
from inductor_safe.host.interruptions import comes_from_a_handler
from inductor_safe.verification.audit import OURS, find_backend
from inductor_safe.verification.per_function import raise_own_error
from inductor_safe.verification.replay.observation import describe_error
from inductor_safe.verification.replay.subject import Subject

_REASONS_IN_SUMMARY, _OPS_FOR_A_REASON = 3, 4


@dataclass(frozen=True, repr=False)
class Explanation:
    decisions: tuple[Decision, ...]
    graph_breaks: tuple[GraphBreak, ...] = ()
    timing: Timing | None = None
    may_run_uncompiled: bool = False
    why_untimed: str | None = None

    def __str__(self) -> str:
        if not self.decisions:
            opening = "No graph was captured, so nothing was compiled."
            return "\n".join([opening, *_breaks(self.graph_breaks)])
        choices = [one for one in self.decisions if isinstance(one, ProductChoice)]
        others = (one for one in self.decisions if not isinstance(one, ProductChoice))
        details = (line for decision in others for line in _lines(decision))
        summary = [*_summary(self.decisions, choices), *self._times(), *_breaks(self.graph_breaks)]
        return "\n".join([*summary, "", *details, *_products(choices)])

    def _times(self) -> list[str]:
        if (timing := self.timing) is None:
            return [f"It was not timed, since {self.why_untimed}"] if self.why_untimed else []
        parts = {
            "our kernels": timing.in_kernels,
            "ATen": timing.in_aten,
            "Python": timing.in_python,
        }
        shares = ", ".join(
            f"{part / timing.compiled:.0%} in {name}" for name, part in parts.items()
        )
        ours, eagers = (f"{seconds * 1000:.3g} ms" for seconds in (timing.compiled, timing.eager))
        kind = "The forward pass of a call" if timing.is_differentiated else "A call"
        lines = [f"{kind} takes {ours}, against {eagers} in eager: {shares}"]
        is_slower = timing.compiled > SLOWER * timing.eager and not timing.is_differentiated
        if is_slower and self.may_run_uncompiled:
            lines.append(
                "Compiling does not make it faster, so such calls will soon run uncompiled."
            )
        return lines

    __repr__ = __str__


def explain(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic: bool | None = None,
    options: Mapping[str, Any] | None = None,
) -> Explanation:
    """Compile and run `fn(*args, **kwargs)`, its backward too, and return what was decided.

    It then times some more calls. Like `verify`, it leaves the caller's state as it was.
    """
    if settings.switch() is False:
        raise SettingError(f"there is nothing to explain: {settings.SWITCH} turns the backend off")
    subject = Subject(fn, args, kwargs)
    backend: Any = find_backend(OURS)
    with subject.compiled(backend, dynamic=dynamic, options=options) as run:
        with decisions.listening() as heard, _collecting_breaks(backend) as found:
            seen = subject.observe(run, gradients=True)
        if seen.error:
            raise_own_error(seen.error)
            raise seen.error
        del seen
        runners = (functools.partial(subject.run_inside, way) for way in (run, subject.fn))
        timing, why_untimed = None, None
        try:
            timing = measure(*runners) if heard else None
        except Exception as error:  # as when the first call has used up an iterator
            if isinstance(error, InductorSafeError) or comes_from_a_handler(error):
                raise
            why_untimed = f"a further call raised {describe_error(error)}"
    may_run_uncompiled = backend.may_run_uncompiled(None, options)
    return Explanation(tuple(heard), tuple(found), timing, may_run_uncompiled, why_untimed)


def _collecting_breaks(backend: Any) -> contextlib.AbstractContextManager[Iterable[GraphBreak]]:
    if not backend.keeps_eager_bits:  # then our patches cannot even be imported
        return contextlib.nullcontext(())
    from inductor_safe.dynamo import breaks

    return breaks.collecting()


def _breaks(found: Sequence[GraphBreak]) -> list[str]:
    lines = [f"{_counted(len(found), 'graph break')}:"] if found else []
    for one in sorted(found, key=lambda one: not one.is_ours):
        whose = (
            f"inductor_safe leaves {one.what} to Python" if one.is_ours else f"Dynamo: {one.what}"
        )
        lines += [
            f"  {whose}",
            *([f"    at {one.source}"] if one.source else []),
            f"    {one.way_round}",
        ]
    return lines


def _summary(heard: Sequence[Decision], choices: Sequence[ProductChoice]) -> list[str]:
    graphs = [one for one in heard if isinstance(one, CompiledGraph)]
    eager = [one for one in heard if isinstance(one, EagerGraph)]
    kernels = [kernel for graph in graphs for kernel in graph.kernels]
    calls = [call for graph in graphs for call in graph.aten_calls]
    fused = _counted(sum(len(kernel.ops) for kernel in kernels), "op")
    lines = [
        f"{_counted(len(graphs), 'graph')} compiled, {len(eager)} left to eager",
        f"{_counted(len(kernels), 'kernel')} for {fused}, {_counted(len(calls), 'ATen call')}",
    ]
    if choices:
        faster = sum(choice.method is not None for choice in choices)
        lines.append(f"{_counted(len(choices), 'tuned product')}, {faster} on a faster kernel")
    names: dict[str, Counter[str]] = defaultdict(Counter)
    for call in calls:
        names[str(call.reason)][call.op.name] += 1
    for graph in eager:
        names[str(graph.reason)]["a whole graph"] += 1
    commonest = sorted(names.items(), key=lambda item: -item[1].total())[:_REASONS_IN_SUMMARY]
    lines += ["The commonest reasons not to fuse:"] if commonest else []
    for reason, counts in commonest:
        examples = ", ".join(name for name, _ in counts.most_common(_OPS_FOR_A_REASON))
        more = " and others" if len(counts) > _OPS_FOR_A_REASON else ""
        lines.append(f"  {counts.total()} because {reason}: {examples}{more}")
    return lines


def _products(choices: Sequence[ProductChoice]) -> list[str]:
    lines = ["products"] if choices else []
    for text in dict.fromkeys(map(str, choices)):
        lines += [f"  {text}", *_by_line(one.op for one in choices if str(one) == text)]
    return lines


def _lines(decision: Decision) -> list[str]:
    if not isinstance(decision, CompiledGraph):
        return [str(decision)]
    kernels, calls = decision.kernels, decision.aten_calls
    tally = f"{_counted(len(kernels), 'kernel')}, {_counted(len(calls), 'ATen call')}"
    tally += f", {_counted(len(decision.products), 'tuned product')}" if decision.products else ""
    lines = [f"{decision.role} graph: {tally}"]
    for kernel in kernels:
        lines += [f"  {kernel.name} fuses", *_by_line(kernel.ops)]
    for reason in dict.fromkeys(call.reason for call in calls):
        lines.append(f"  left to ATen because {reason}")
        lines += _by_line(call.op for call in calls if call.reason == reason)
    return lines


def _by_line(ops: Iterable[Op]) -> list[str]:
    names: dict[SourceLine | None, Counter[str]] = defaultdict(Counter)
    for op in ops:
        names[op.source][op.name] += 1
    lines = []
    for source, counts in names.items():
        listed = ", ".join(name if n == 1 else f"{name} x{n}" for name, n in counts.items())
        lines.append(f"    {listed}" + (f"  at {source}" if source else ""))
    return lines


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
