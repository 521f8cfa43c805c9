"""A compiled graph, ready to call and to pickle."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch.fx import GraphModule, Node

from inductor_safe.build.library import load_kernels
from inductor_safe.compat.kernels import profiler_enabled
from inductor_safe.decisions import AtenCall, CompiledGraph, FusedKernel, Op, Role
from inductor_safe.engines.native.codegen import wrapper_names
from inductor_safe.engines.native.codegen.comparison import compare_kernels
from inductor_safe.engines.native.codegen.wrapper import Wrapper, write_wrapper
from inductor_safe.engines.native.lowering.plan import KernelStep, Plan
from inductor_safe.engines.native.products.findings import Findings
from inductor_safe.engines.native.products.launch import kernel_sources
from inductor_safe.engines.running import as_event, compiled_source
from inductor_safe.errors import BuildError
from inductor_safe.fallback.inspection import KernelComparison
from inductor_safe.host import environment


class NativeProgram:
    """Called with a list of the graph's inputs, which it empties so that they can be freed."""

    def __init__(self, wrapper: Wrapper, decisions: CompiledGraph, machine: str | None = None):
        if machine not in (None, environment.fingerprint()):
            raise BuildError("this program was compiled for another torch, CPU or compiler")
        self.wrapper, self.decisions, self._machine = wrapper, decisions, environment.fingerprint()
        self._code = compiled_source(wrapper.source)
        # The product kernels are built now, so that no call waits for the compiler.
        dtypes = dict.fromkeys(site.dtype for site in wrapper.sites.values())
        products = (source for dtype in dtypes for source in kernel_sources(dtype))
        self._kernels = load_kernels([*wrapper.kernels, *products])
        findings = Findings(self._machine)
        for site in wrapper.sites.values():
            site.findings = findings
        self._run = self._bound_to(self._kernels)

    def _bound_to(
        self, kernels: Mapping[str, Callable[..., bool]], comparison: KernelComparison | None = None
    ) -> Callable[[list[Any]], Any]:
        names: dict[str, Any] = wrapper_names.namespace()
        names |= {"_constants": self.wrapper.constants, "_products": self.wrapper.sites}
        names |= {f"_{name}": kernel for name, kernel in kernels.items()}
        exec(self._code, names)
        if comparison:
            compare_kernels(names, self.wrapper.launches, comparison)
        return names["run"]

    @functools.cached_property
    def _run_with_events(self) -> Callable[[list[Any]], Any]:
        return self._bound_to(
            {name: functools.partial(as_event, name, run) for name, run in self._kernels.items()}
        )

    def __call__(self, arguments: list[Any], /) -> Any:
        return (self._run_with_events if profiler_enabled() else self._run)(arguments)

    def run_comparing(self, arguments: list[Any], comparison: KernelComparison) -> Any:
        return self._bound_to(self._kernels, comparison)(arguments)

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
        AtenCall(Op.of(node), plan.reasons[node])
        for node in calls
        if node.name not in wrapper.sites
    )
    products = tuple(site.op for site in wrapper.sites.values())
    return NativeProgram(wrapper, CompiledGraph(role, kernels, aten_calls, products))
