"""Copies of Dynamo's graphs that are made for checking, and how to compile one alone."""

from __future__ import annotations

import builtins
import types
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from inductor_safe.compat.core import FakeTensorMode, ShapeEnv, TracingContext, tracing
from inductor_safe.fallback.eager_graph import copy_graph
from inductor_safe.verification.replay.effects import (
    bytes_of,
    is_uninitialised,
    mark_written,
)
from inductor_safe.verification.replay.graph_call import GraphCall
from inductor_safe.verification.replay.places import input_name

Compiled = Callable[..., Any]
Compiler = Callable[[GraphModule, Sequence[Any]], Compiled]


def private_copy(graph: GraphModule) -> GraphModule:
    """A copy that no backend can change, and that knows which of its nodes are written."""
    mark_written(graph)
    names: set[str] = set()
    for node in graph.graph.find_nodes(op="placeholder"):
        node.meta["input_name"] = name if (name := input_name(node)) not in names else node.name
        names.add(name)
    return copy_graph(graph)


def _fill(tensor: Tensor, byte: int) -> Tensor:
    bytes_of(tensor.untyped_storage()).fill_(byte)
    return tensor


def with_filled_memory(source: GraphModule, byte: int) -> GraphModule:
    """`source`, with memory that it leaves uninitialised set to `byte`."""
    copy = copy_graph(source)
    for module in copy.modules():
        if isinstance(module, GraphModule):
            for node in [node for node in module.graph.nodes if is_uninitialised(node)]:
                with module.graph.inserting_after(node):
                    module.graph.call_function(_fill, (node, byte))
            module.recompile()
    return copy


def outputs_of(graph: GraphModule) -> list[Any]:
    return list(graph.graph.output_node().args[0])  # type: ignore[arg-type]


class _Annotator(Interpreter):
    """Gives each node the fake value that backends expect of a graph from Dynamo."""

    def run_node(self, n: Node) -> Any:
        value = n.meta["example_value"] = super().run_node(n)
        return value


def compile_alone(compiler: Compiler, source: GraphModule, call: GraphCall) -> Compiled:
    """Compile a graph of our own making, with no Dynamo and so with no trace in its caches."""
    graph = copy_graph(source)
    inputs = call.stand_ins().values
    with call.rehearsal():
        with _fake_mode() as mode:
            _Annotator(graph).run(*(mode.from_tensor(t, static_shapes=True) for t in inputs))
        with tracing(TracingContext(_fake_mode())):
            return compiler(graph, inputs)


def _fake_mode() -> FakeTensorMode:
    sizes = ShapeEnv(assume_static_by_default=True)
    return FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True)


def is_forward_of(graph: GraphModule, compiled: Compiled) -> bool:
    """Whether a backend has handed the graph back to be run as it is."""
    return getattr(compiled, "__self__", None) is graph


def new_caller(subject: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `subject` from a code object of its own, which is where Dynamo keeps its cache."""

    def caller(*args: Any, **kwargs: Any) -> Any:
        return subject(*args, **kwargs)

    # Dynamo also stores each compiled graph among the function's globals.
    space = {"__name__": __name__, "__builtins__": builtins}
    return types.FunctionType(caller.__code__.replace(), space, closure=caller.__closure__)
