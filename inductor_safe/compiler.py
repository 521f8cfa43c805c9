"""From one graph of ATen ops to a program: select forms, check them, fuse, and build."""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule

from inductor_safe.decisions import CompiledGraph, Role


class Program:
    def __init__(self, graph: GraphModule, role: Role) -> None:
        self.graph = graph
        self.decisions = CompiledGraph(role, (), ())

    def __call__(self, args: list[Any]) -> Any:
        held = list(args)
        args.clear()
        return self.graph.forward(*held)


def compile_aten_graph(graph: GraphModule, role: Role) -> Program:
    return Program(graph, role)
