"""A graph as Inductor's wrappers for its segments, and a script that runs them in order."""

from __future__ import annotations

import copy
import functools
import re
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from inductor_safe.build.library import load_kernels
from inductor_safe.compat.core import storage_address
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
from inductor_safe.engines.inductor.segment_lowering import SegmentLowering
from inductor_safe.engines.inductor.segments import NOTHING_WRITTEN, GraphSegment, cut
from inductor_safe.engines.python_wrapper import WrapperWriter
from inductor_safe.engines.running import Script, as_event, run_source
from inductor_safe.fallback.inspection import MOST_COPIED_BYTES, KernelComparison
from inductor_safe.host import determinants
from inductor_safe.host.interruptions import comes_from_a_handler
from inductor_safe.host.plain_eager import flushes_denormals
from inductor_safe.kernels.sites import sources_for
from inductor_safe.selection.choices import Selection

_OF_KERNELS_AND_ATEN = (RuntimeError, AssertionError, IndexError, ValueError)
# A kernel's own word, and Inductor's when a tensor is not laid out as it was traced.
_IS_A_DECLINE = re.compile(r"kernel declined the call|expected size|stride|out of bounds")

_comparison: ContextVar[KernelComparison | None] = ContextVar("comparison", default=None)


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
        self._by_aten = code.by_aten.bind("", {}, as_events=False)["run"]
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
        failure = None
        if fits and not flushes_denormals():
            if comparison := _comparison.get():
                return self._compare(arguments, comparison)
            try:
                return self._run_kernels(arguments)
            except _OF_KERNELS_AND_ATEN as error:
                has_written = self.code.writes_to_inputs and NOTHING_WRITTEN not in str(error)
                if has_written or comes_from_a_handler(error):
                    raise
                log.debug("%s gave up: %r", self.code.name, error)
                failure = None if _IS_A_DECLINE.search(str(error)) else repr(error)
        record(KernelDeclined(self.code.name))
        # If the program is to blame, ATen raises again, and at the op where eager does.
        results = self._by_aten(arguments)
        if failure:
            message = f"inductor_safe's {self.code.name} failed where ATen does not: {failure}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return results

    def _run_kernels(self, arguments: list[Any]) -> Any:
        given = arguments.copy()
        for k in self.code.numbers:
            dtype = torch.float64 if isinstance(given[k], float) else torch.int64
            given[k] = torch.tensor(given[k], dtype=dtype, device="cpu")
        if profiler_enabled():
            return as_event(self.code.name, self._call, given)
        return self._call(given)

    def _compare(self, arguments: list[Any], comparison: KernelComparison) -> Any:
        """A segment that writes to its inputs gets copies of all of them."""
        places = [k for k, x in enumerate(arguments) if torch.is_tensor(x)]
        written = {k: arguments[k] for k in places if self.code.writes_to_inputs}
        homes = {storage_address(tensor) for tensor in written.values()}
        storages = (tensor.untyped_storage() for tensor in written.values())
        if len(homes) < len(written) or sum(x.nbytes() for x in storages) > MOST_COPIED_BYTES:
            comparison.skip(self.code.name)
            return self._by_aten(arguments)
        own = [copy.deepcopy(x.detach()) if k in written else x for k, x in enumerate(arguments)]
        try:
            ours = [*self._run_kernels(own), *(own[k] for k in written)]
        except _OF_KERNELS_AND_ATEN:  # a later call will decline too, or raise ATen's error
            return self._by_aten(arguments)
        results = self._by_aten(arguments)
        for actual, expected in zip(ours, [*results, *written.values()], strict=True):
            if torch.is_tensor(expected):
                comparison.compare(self.code.name, actual, expected)
        return results


def _is_laid_out(tensor: torch.Tensor, sizes: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    try:
        assert_size_stride(tensor, sizes, strides)
    except AssertionError:
        return False
    return True


class InductorProgram:
    def __init__(self, script: Script, decisions: CompiledGraph) -> None:
        self.script, self.decisions, self._machine = script, decisions, determinants.fingerprint()
        load_kernels(sources_for(script.sites))
        self._run = script.bind(self._machine, {}, as_events=False)["run"]

    def __reduce__(self) -> tuple[Any, ...]:
        return InductorProgram, (self.script, self.decisions)

    @functools.cached_property
    def _run_with_events(self) -> Any:
        return self.script.bind(self._machine, {}, as_events=True)["run"]

    def __call__(self, arguments: list[Any], /) -> Any:
        return (self._run_with_events if profiler_enabled() else self._run)(arguments)

    def run_comparing(self, arguments: list[Any], comparison: KernelComparison) -> Any:
        token = _comparison.set(comparison)
        try:
            return self._run(arguments)
        finally:
            _comparison.reset(token)


class ProgramDraft:
    """The code of a program, before any of it is built."""

    def __init__(
        self, graph: Graph, selection: Selection, module: GraphModule | None, freezing: bool = False
    ) -> None:
        self.selection, self.tensors = selection, selection.tensors
        self.segments: list[CompiledSegment] = []
        self.kernels: list[FusedKernel] = []
        self._writer = WrapperWriter(self.tensors, module, graph.find_nodes(op="placeholder"))
        # A C++ wrapper is asked for to have no Python between kernels, so its calls stay ATen's.
        self.tuned = {} if inductor_config.cpp_wrapper else selection.tuned
        with build.reporting_failures():
            for step in cut(graph, selection, apart=self.tuned):
                if isinstance(step, GraphSegment):
                    self._add(step)
                elif step in self.tuned:
                    self._writer.call_tuned(step, self.tuned[step], freezing)
                else:
                    self._writer.call(self._writer.run, step)
        self.script = self._writer.finish(graph.output_node().args[0])

    def program(self, role: Role) -> InductorProgram:
        for segment in self.segments:
            segment.load()
        reasons = sorted(self.selection.reasons.items(), key=lambda pair: pair[0])
        calls = tuple(
            AtenCall(Op.of(node), reason) for node, reason in reasons if node not in self.tuned
        )
        products = tuple(map(Op.of, sorted(self.tuned)))
        return InductorProgram(
            self.script, CompiledGraph(role, tuple(self.kernels), calls, products)
        )

    def _add(self, segment: GraphSegment) -> None:
        counter = metrics.CachedMetricsHelper()
        lowering = SegmentLowering(segment, cpp_wrapper=inductor_config.cpp_wrapper)
        with lowering.as_current():
            lowering.lower()
            wrapper = lowering.codegen()[0].value
        self.kernels += [FusedKernel(k, tuple(map(Op.of, ops))) for k, ops in lowering.kernels]
        symbols, inputs = list(self.tensors.sources), segment.inputs
        by_aten = WrapperWriter(self.tensors, None, inputs, symbols)
        for node in segment.nodes:
            by_aten.call(by_aten.run, node)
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
        for node in inputs:
            writer.need(writer.run, node, by_op=True)
        writer.run.add([f"{results} = {call}"], inputs, segment.outputs)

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
