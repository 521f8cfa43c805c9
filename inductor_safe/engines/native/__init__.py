"""The default engine: our own loops, in ATen's order."""

from __future__ import annotations

from dataclasses import dataclass

from torch.fx import GraphModule

from inductor_safe import selfcheck
from inductor_safe.decisions import Role, log
from inductor_safe.engines.native.bench import NativeBench
from inductor_safe.engines.native.codegen.program import NativeProgram, build_program
from inductor_safe.engines.native.lowering.plan import plan_graph
from inductor_safe.host.plain_eager import plain_eager

SELF_CHECK = selfcheck.SelfCheck(NativeBench())


@dataclass(frozen=True)
class NativeEngine:
    freezing: bool = False

    @property
    def key(self) -> str:
        return repr(self)

    def compile(self, graph: GraphModule, role: Role) -> NativeProgram:
        with plain_eager():
            plan = plan_graph(graph.graph, SELF_CHECK.variants)
            # Weights that get gradients are about to change.
            program = build_program(plan, graph, role, self.freezing and role == "inference")
        log.debug("the %s graph's wrapper:\n%s", role, program.wrapper.source)
        return program
