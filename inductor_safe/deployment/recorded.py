"""Records the ATen calls of a flat program, as the backend does for one of Dynamo's graphs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

import inductor_safe.pipeline  # noqa: F401 (keeps composite ops in their C++ form)
from inductor_safe.capture import tracing
from inductor_safe.capture.outputs import Input, Result, ViewResult
from inductor_safe.capture.plans import Request
from inductor_safe.capture.signature import Signature, TensorSpec
from inductor_safe.compat.core import FakeTensor, FakeTensorMode, tree_leaves
from inductor_safe.deployment.flat_program import FlatProgram
from inductor_safe.host.ambient import Ambient

aten = torch.ops.aten


@dataclass(frozen=True)
class Recording:
    """The graph takes and returns what the flat program does."""

    module: GraphModule
    guards: list[Any]  # what the trace has assumed of the sizes


def record(program: FlatProgram) -> Recording:
    examples = [*program.inputs, *program.state.values()]
    signature = Signature(program.module, examples)
    values = signature.read(examples)
    request = Request(values, replace(Ambient.current(), grad_enabled=False, inference=False), ())
    traced = tracing.trace_forward(program.module, signature, request)
    plan, source = traced.plan, traced.graph.graph
    taken = source.find_nodes(op="placeholder")
    number_nodes = dict(zip(plan.numbers, taken, strict=False))
    input_nodes = dict(zip(plan.inputs, taken[len(plan.numbers) :], strict=True))
    numbers = [
        number_nodes[k].meta["val"] if k in number_nodes else n for k, n in enumerate(values)
    ]
    fakes = tree_leaves([node.meta.get("val") for node in source.nodes])
    fake_mode = (
        next((x.fake_mode for x in fakes if isinstance(x, FakeTensor)), None) or FakeTensorMode()
    )

    graph, copies, inputs = Graph(), {}, []
    with fake_mode:
        for k, spec in enumerate(signature.inputs):
            assert isinstance(spec, TensorSpec)
            inputs.append(graph.placeholder(f"input_{k}"))
            if k in input_nodes:
                copies[input_nodes[k]] = inputs[k]
            inputs[k].meta["val"] = (
                input_nodes[k].meta["val"] if k in input_nodes else _unused(spec, numbers)
            )
        for k, node in number_nodes.items():
            variable = signature.variables[k]
            query = aten.sym_size.int if variable.kind == "size" else aten.sym_stride.int
            copies[node] = graph.call_function(query, (inputs[variable.argument], variable.dim))
            copies[node].meta["val"] = node.meta["val"]
        results = graph.graph_copy(source, copies)
        graph.output(_assembled(graph, plan.assembly, inputs, results))
    env = fake_mode.shape_env
    guards = [env.replace(guard.expr) for guard in env.guards] if env else []
    return Recording(GraphModule(traced.graph, graph), guards)


def _unused(spec: TensorSpec, numbers: list[Any]) -> torch.Tensor:
    sizes, strides = ([n.evaluate(numbers) for n in part] for part in (spec.sizes, spec.strides))
    return torch.empty_strided(sizes, strides, dtype=spec.dtype)


def _assembled(graph: Graph, assembly: Any, inputs: list[Node], results: Any) -> tuple[Any, ...]:
    """Under `torch.compile`, outputs that are inputs or views are made outside the graph."""
    views: list[Node] = []
    sources = {Input: inputs, Result: results, ViewResult: views}

    def fetch(value: Any) -> Any:
        return sources[type(value)][value.index] if type(value) in sources else value

    for view in assembly.views:
        args, kwargs = map_aggregate((view.args, view.kwargs), fetch)
        views.append(graph.call_function(view.op, tuple(args), dict(kwargs)))
        operands, options = map_arg((args, kwargs), lambda node: node.meta["val"])
        views[-1].meta["val"] = view.op(*operands, **options)
    return tuple(map(fetch, assembly.outputs))
