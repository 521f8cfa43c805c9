"""Decides whether one compiled graph agrees with eager, and explains it where it does not."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import GraphModule

from inductor_safe.decisions import SourceLine, log
from inductor_safe.fallback.eager_graph import run_eagerly
from inductor_safe.verification.locate.locator import Departure, Locator, Progress
from inductor_safe.verification.locate.reorderings import reorderings
from inductor_safe.verification.replay import graphs
from inductor_safe.verification.replay.effects import (
    all_nodes,
    differentiates,
    is_uninitialised,
    op_name,
)
from inductor_safe.verification.replay.graph_call import GraphCall
from inductor_safe.verification.replay.graphs import Compiled, Compiler
from inductor_safe.verification.replay.observation import (
    Observation,
    compare,
    compare_forward,
    describe_error,
    observe,
    output_label,
)
from inductor_safe.verification.replay.places import first_source_line, module_path
from inductor_safe.verification.replay.saved_tensors import saving_nothing
from inductor_safe.verification.reports.report import Culprit, GraphReport
from inductor_safe.verification.reports.repro import Repro

_EAGER_REPEATS = 2


def log_progress(message: str) -> None:
    log.debug("%s", message)


@dataclass(frozen=True)
class Judge:
    """`compiler` builds reorderings and pieces; `compile_arguments` go into repro scripts."""

    compiler: Compiler
    progress: Progress = log_progress
    trust_custom_code: bool = False
    compile_arguments: Mapping[str, Any] = field(default_factory=dict)

    def against_eager(
        self, graph: GraphModule, compiled: Compiled, call: GraphCall
    ) -> tuple[GraphReport, Observation]:
        """The verdict on one call, and what eager made of it: only digests, if they agree."""
        source = first_source_line(graph)
        eager = run_eagerly(graph)
        if call.ambient.grad_enabled and not (call.backward or differentiates(graph)):
            eager = saving_nothing(eager)
        for as_digests in (True, False):  # Only a difference is worth two sets of results.
            expected = observe(eager, call, as_digests=as_digests)
            actual = observe(compiled, call, as_digests=as_digests)
            if not (differences := compare(actual, expected)):
                error = expected.backward_error
                notes = [f"Gradients were not compared: eager raised {describe_error(error)}"]
                return GraphReport("agrees", source, notes=tuple(notes if error else ())), expected
        unsteady = _unsteady_labels(graph, call, expected)
        steady = tuple(d for d in differences if d.where not in unsteady)
        if not steady:
            note = f"Eager disagrees with itself on {differences[0].where}."
            return GraphReport(
                "unverified", source, notes=(note,), eager_is_unsteady=True
            ), expected
        # Compiling the backward of every piece is wasted where no gradient differs.
        only_forward = len(compare_forward(actual, expected)) == len(differences)
        call = dataclasses.replace(call, backward=False) if only_forward else call
        report = GraphReport("differs", source, differences=steady)
        return self._located(report, graph, call), expected

    def in_other_orders(self, graph: GraphModule, call: GraphCall) -> GraphReport:
        """Require eager's bits of the graph with its outputs permuted and with more of them."""
        notes: list[str] = []
        for reordering in reorderings(graph, call):
            self.progress(f"compiling with {reordering.name}")
            try:
                compiled = graphs.compile_alone(self.compiler, reordering.graph, reordering.call)
            except Exception as error:
                why = describe_error(error)
                notes.append(f"It could not be compiled with {reordering.name}: {why}")
                continue
            report, _ = self.against_eager(reordering.graph, compiled, reordering.call)
            if report.status == "differs":
                return dataclasses.replace(report, variant=reordering.name)
        return GraphReport("agrees", first_source_line(graph), notes=tuple(notes))

    def _located(self, report: GraphReport, graph: GraphModule, call: GraphCall) -> GraphReport:
        place = f" at {report.source.file}:{report.source.line}" if report.source else ""
        self.progress(f"the graph{place} differs from eager; looking for the cause")
        locator = Locator(graph, call, self.compiler, self.progress)
        locator.search()
        departures = sorted(locator.departures, key=lambda found: found.gravity)
        notes = [f"The list may be incomplete: {note}" for note in locator.notes]
        if departures:
            graph, call = departures[0].piece.graph, departures[0].piece.call
        else:
            notes.append("No op or group of ops departs when it is cut out of the graph.")
            notes += _lines_of_outputs(report, graph)
        repro = Repro.of(graph, call, self.compile_arguments)
        return dataclasses.replace(
            report, culprits=_culprits(departures), notes=tuple(notes), repro=repro
        )


def _unsteady_labels(graph: GraphModule, call: GraphCall, expected: Observation) -> set[str]:
    """What changes from one eager run to the next."""
    repeats = [graph] * _EAGER_REPEATS
    if any(map(is_uninitialised, all_nodes(graph))):
        # The allocator often hands out the same leftovers twice, so they are made to differ.
        repeats = [graphs.with_filled_memory(graph, byte) for byte in (0x00, 0x41, 0xFF)]
    runs = (observe(run_eagerly(repeat), call) for repeat in repeats)
    return {difference.where for run in runs for difference in compare(run, expected)}


def _lines_of_outputs(report: GraphReport, graph: GraphModule) -> list[str]:
    differing = {difference.where for difference in report.differences}
    return [
        f"{output_label(position)} is made at {line}"
        for position, node in enumerate(graphs.outputs_of(graph))
        if output_label(position) in differing and (line := SourceLine.of(node))
    ][:1]


def _culprits(departures: Sequence[Departure]) -> tuple[Culprit, ...]:
    """Group repeats of the same lines, keeping the order of `departures`."""
    repeats: dict[Any, list[Departure]] = defaultdict(list)
    for departure in departures:
        group = departure.piece.group
        sources = tuple(dict.fromkeys(filter(None, map(SourceLine.of, group))))
        repeats[tuple(map(op_name, group)), sources, departure.direction].append(departure)
    culprits = []
    for (ops, sources, direction), found in repeats.items():
        last_ops = sorted(departure.piece.group[-1] for departure in found)
        modules = tuple(dict.fromkeys(filter(None, map(module_path, last_ops))))
        # Labels inside a batch of pieces mean nothing to the reader.
        where = "its result" if direction == "forward" else "its gradient"
        difference = dataclasses.replace(found[0].difference, where=where)
        culprits.append(Culprit(ops, sources, modules, direction, len(found), difference))
    return tuple(culprits)
