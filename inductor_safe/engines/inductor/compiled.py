"""A graph as Inductor's wrappers for its segments, and a script that runs them in order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from inductor_safe.compat.inductor import (
    assert_size_stride,
    metrics,
)
from inductor_safe.compat.kernels import profiler_enabled
from inductor_safe.compat.stock import inductor_config
from inductor_safe.decisions import (
    AtenCall,
    CompiledGraph,
    FusedKernel,
    KernelDeclined,
    Op,
    Role,
    log,
    record,
)
from inductor_safe.engines.inductor import build
from inductor_safe.engines.inductor.scripts import Script, ScriptWriter
from inductor_safe.engines.inductor.segment_lowering import SegmentLowering
from inductor_safe.engines.inductor.segments import NOTHING_WRITTEN, GraphSegment, cut
from inductor_safe.engines.running import as_event, run_source
from inductor_safe.host.plain_eager import flushes_denormals
from inductor_safe.selection.choices import Selection


@dataclass(frozen=True)
class SegmentCode:
    wrapper: str  # Inductor's output code, kernels included
    name: str
    numbers: tuple[int, ...]  # the arguments that the wrapper takes as tensors
    writes_to_inputs: bool
    by_aten: Script
    counted: Any  # what generating it added to Inductor's metrics


class CompiledSegment:
    def __init__(self, code: SegmentCode, was_cached: bool = False) -> None:
        self.code = code
        if was_cached:
            metrics.CachedMetricsHelper.apply_deltas(code.counted)
            build.announce(code.wrapper)
            self.load()

    def load(self) -> None:
        with build.reporting_failures():
            self._call = run_source(self.code.wrapper, {"__name__": "wrapper"})["call"]

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledSegment, (self.code, True)

    def __call__(self, fits: bool, arguments: list[Any]) -> Any:
        if fits and not flushes_denormals():
            given = arguments.copy()
            for k in self.code.numbers:
                dtype = torch.float64 if isinstance(given[k], float) else torch.int64
                given[k] = torch.tensor(given[k], dtype=dtype, device="cpu")
            try:
                if profiler_enabled():
                    return as_event(self.code.name, self._call, given)
                return self._call(given)
            except Exception as error:
                if self.code.writes_to_inputs and NOTHING_WRITTEN not in str(error):
                    raise
                # If the program is to blame, ATen raises again, and at the op where eager does.
                log.debug("%s gave up: %r", self.code.name, error)
        record(KernelDeclined(self.code.name))
        return self.code.by_aten.run(arguments)


def _is_laid_out(tensor: torch.Tensor, sizes: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    try:
        assert_size_stride(tensor, sizes, strides)
    except AssertionError:
        return False
    return True


@dataclass
class InductorProgram:
    script: Script
    decisions: CompiledGraph

    def __call__(self, arguments: list[Any], /) -> Any:
        return self.script.run(arguments)


class ProgramDraft:
    """The code of a program, before any of it is built."""

    def __init__(self, graph: Graph, selection: Selection, module: GraphModule | None) -> None:
        self.selection, self.tensors = selection, selection.tensors
        self.segments: list[CompiledSegment] = []
        self.kernels: list[FusedKernel] = []
        self._writer = ScriptWriter(self.tensors, module, graph.find_nodes(op="placeholder"))
        with build.reporting_failures():
            for step in cut(graph, selection):
                if isinstance(step, GraphSegment):
                    self._add(step)
                else:
                    self._writer.call(step)
        self.script = self._writer.finish(graph.output_node().args[0])

    def program(self, role: Role) -> InductorProgram:
        for segment in self.segments:
            segment.load()
        reasons = sorted(self.selection.reasons.items(), key=lambda pair: pair[0])
        calls = tuple(AtenCall(Op.of(node), reason) for node, reason in reasons)
        return InductorProgram(self.script, CompiledGraph(role, tuple(self.kernels), calls))

    def _add(self, segment: GraphSegment) -> None:
        counter = metrics.CachedMetricsHelper()
        lowering = SegmentLowering(segment, cpp_wrapper=inductor_config.cpp_wrapper)
        with lowering.as_current():
            lowering.lower()
            wrapper = lowering.codegen()[0].value
        self.kernels += [FusedKernel(k, tuple(map(Op.of, ops))) for k, ops in lowering.kernels]
        symbols, inputs = list(self.tensors.sources), segment.inputs
        by_aten = ScriptWriter(self.tensors, None, inputs, symbols)
        for node in segment.nodes:
            by_aten.call(node)
        is_number = [not torch.is_tensor(node.meta["val"]) for node in inputs]
        code = SegmentCode(
            wrapper,
            name=", ".join(name for name, _ in lowering.kernels) or "a segment",
            numbers=tuple(k for k, yes in enumerate(is_number, len(symbols)) if yes),
            writes_to_inputs=segment.writes_to_inputs,
            by_aten=by_aten.finish(segment.outputs),
            counted=counter.get_deltas(),
        )
        self.segments.append(CompiledSegment(code))
        writer = self._writer
        tests = [f"({writer.size(condition)})" for condition in lowering.conditions()]
        tests += [test for node in inputs for test in self._tests(node, code.writes_to_inputs)]
        arguments = ", ".join([*map(writer.size, symbols), *(node.name for node in inputs)])
        call = f"{writer.constant(self.segments[-1])}({' and '.join(tests) or True}, [{arguments}])"
        results = f"[{', '.join(node.name for node in segment.outputs)}]"
        writer.assign(results, call, inputs, segment.outputs)

    def _tests(self, node: Node, before_any_write: bool) -> Iterator[str]:
        """Inductor checks an input's strides at its first use, which may come after a write."""
        value, writer = node.meta["val"], self._writer
        if isinstance(value, (int, torch.SymInt)):
            yield f"-2**63 <= {node.name} < 2**63"
        elif torch.is_tensor(value) and before_any_write:
            layout = self.tensors.known_layout(node)
            sizes, strides = (
                "".join(f"{writer.size(n)}, " for n in part)
                for part in (layout.sizes, layout.strides)
            )
            yield f"{writer.constant(_is_laid_out)}({node.name}, ({sizes}), ({strides}))"
