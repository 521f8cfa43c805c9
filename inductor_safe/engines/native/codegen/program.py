"""A compiled graph, ready to call and to pickle."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch.fx import GraphModule, Node

from inductor_safe.build.library import load_kernels
from inductor_safe.compat.kernels import profiler_enabled
from inductor_safe.decisions import AtenCall, CompiledGraph, FusedKernel, Op, Role
from inductor_safe.engines.native.codegen.comparison import compare_kernels
from inductor_safe.engines.native.codegen.wrapper import Wrapper, write_wrapper
from inductor_safe.engines.native.lowering.plan import KernelStep, Plan
from inductor_safe.engines.running import as_event
from inductor_safe.errors import BuildError
from inductor_safe.fallback.inspection import KernelComparison
from inductor_safe.host import determinants
from inductor_safe.kernels.sites import sources_for


class NativeProgram:
    """Called with a list of the graph's inputs, which it empties so that they can be freed."""

    def __init__(self, wrapper: Wrapper, decisions: CompiledGraph, machine: str | None = None):
        if machine not in (None, determinants.fingerprint()):
            raise BuildError("this program was compiled for another torch, CPU or compiler")
        self.wrapper, self.decisions, self._machine = wrapper, decisions, determinants.fingerprint()
        loaded = load_kernels([*sources_for(wrapper.script.sites), *wrapper.kernels])
        self._kernels = {source.name: loaded[source.name] for source in wrapper.kernels}
        self._run = self._bound_to(self._kernels)["run"]

    def _bound_to(self, kernels: Mapping[str, Any], *, as_events: bool = False) -> dict[str, Any]:
        names = {f"_{name}": kernel for name, kernel in kernels.items()}
        return self.wrapper.script.bind(self._machine, names, as_events=as_events)

    @functools.cached_property
    def _run_with_events(self) -> Callable[[list[Any]], Any]:
        events = {name: functools.partial(as_event, name, x) for name, x in self._kernels.items()}
        return self._bound_to(events, as_events=True)["run"]

    def __call__(self, arguments: list[Any], /) -> Any:
        return (self._run_with_events if profiler_enabled() else self._run)(arguments)

    def run_comparing(self, arguments: list[Any], comparison: KernelComparison) -> Any:
        names = self._bound_to(self._kernels, as_events=True)  # so that no kernel is an epilogue
        compare_kernels(names, self.wrapper.launches, comparison)
        return names["run"](arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return NativeProgram, (self.wrapper, self.decisions, self._machine)


def build_program(
    plan: Plan, module: GraphModule, role: Role, freezing: bool = False
) -> NativeProgram:
    wrapper = write_wrapper(plan, module, freezing)
    launches = (step for step in plan.steps if isinstance(step, KernelStep))
    kernels = tuple(
        FusedKernel(source.name, tuple(map(Op.of, step.ops)))
        for step, source in zip(launches, wrapper.kernels, strict=True)
    )
    calls = (step for step in plan.steps if isinstance(step, Node) and step in plan.reasons)
    aten_calls = tuple(
        AtenCall(Op.of(node), plan.reasons[node]) for node in calls if node not in plan.tuned
    )
    products = tuple(map(Op.of, sorted(plan.tuned)))
    return NativeProgram(wrapper, CompiledGraph(role, kernels, aten_calls, products))
