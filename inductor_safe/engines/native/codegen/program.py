"""A compiled graph, ready to call and to pickle."""

from __future__ import annotations

import hashlib
import linecache
from typing import Any

from torch.fx import GraphModule, Node

from inductor_safe import environment
from inductor_safe.decisions import AtenCall, CompiledGraph, FusedKernel, Op, Role, SourceLine
from inductor_safe.engines.native.codegen import wrapper_names
from inductor_safe.engines.native.codegen.library import load_kernels
from inductor_safe.engines.native.codegen.wrapper import Wrapper, write_wrapper
from inductor_safe.engines.native.lowering.plan import KernelStep, Plan
from inductor_safe.errors import BuildError


class NativeProgram:
    """Called with a list of the graph's inputs, which it empties so that they can be freed."""

    def __init__(self, wrapper: Wrapper, decisions: CompiledGraph, machine: str | None = None):
        if machine not in (None, environment.fingerprint()):
            raise BuildError("this program was compiled for another torch, CPU or compiler")
        self.wrapper, self.decisions, self._machine = wrapper, decisions, environment.fingerprint()
        names: dict[str, Any] = wrapper_names.namespace() | {"_constants": wrapper.constants}
        names |= {f"_{name}": kernel for name, kernel in load_kernels(wrapper.kernels).items()}
        file = f"<inductor_safe {hashlib.sha256(wrapper.source.encode()).hexdigest()[:10]}>"
        linecache.cache[file] = (0, None, wrapper.source.splitlines(keepends=True), file)
        exec(compile(wrapper.source, file, "exec"), names)
        self.run = names["run"]

    def __call__(self, arguments: list[Any], /) -> Any:
        return self.run(arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return NativeProgram, (self.wrapper, self.decisions, self._machine)


def build_program(plan: Plan, module: GraphModule, role: Role) -> NativeProgram:
    wrapper = write_wrapper(plan, module)
    launches = (step for step in plan.steps if isinstance(step, KernelStep))
    kernels = tuple(
        FusedKernel(source.name, tuple(map(_op, step.ops)))
        for step, source in zip(launches, wrapper.kernels, strict=True)
    )
    calls = (step for step in plan.steps if isinstance(step, Node) and step in plan.reasons)
    aten_calls = tuple(AtenCall(_op(node), plan.reasons[node]) for node in calls)
    return NativeProgram(wrapper, CompiledGraph(role, kernels, aten_calls))


def _op(node: Node) -> Op:
    is_op = hasattr(node.target, "overloadpacket")
    name = str(node.target) if is_op else getattr(node.target, "__name__", str(node.target))
    return Op(name, SourceLine.of(node))
