"""From one graph of ATen ops to a program: select forms, check them, fuse, and build."""

from __future__ import annotations

from torch.fx import GraphModule

from inductor_safe import selfcheck
from inductor_safe.codegen.program import Program, build_program
from inductor_safe.decisions import Role, log
from inductor_safe.lowering.plan import plan_graph
from inductor_safe.plain_eager import plain_eager

__all__ = ["Program", "compile_aten_graph"]


def compile_aten_graph(module: GraphModule, role: Role) -> Program:
    """A program that gives what running the graph op by op gives. The graph is left as it was."""
    with plain_eager():
        program = build_program(plan_graph(module.graph, selfcheck.judge), module, role)
    log.debug("the %s graph's wrapper:\n%s", role, program.wrapper.source)
    return program
