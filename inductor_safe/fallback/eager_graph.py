"""Copies of Dynamo's graphs, and how to run one as the program behind it runs."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint
from torch.fx import Graph, GraphModule, Node

# The rest of a node's meta belongs to the compilation that made it.
_LASTING_META = ("stack_trace", "nn_module_stack", "source_fn_stack", "written", "input_name")


def copy_node(graph: Graph, node: Node, operand: Callable[[Node], Any]) -> Node:
    copy = graph.node_copy(node, operand)
    copy.type = None
    copy.meta = {key: node.meta[key] for key in _LASTING_META if key in node.meta}
    return copy


def copy_graph(source: GraphModule) -> GraphModule:
    graph, copies, held = Graph(), dict[Node, Node](), {}
    for node in source.graph.nodes:
        copies[node] = copy_node(graph, node, copies.__getitem__)
        if node.op in ("get_attr", "call_module"):
            value = operator.attrgetter(node.target)(source)
            held[node.target] = copy_graph(value) if isinstance(value, GraphModule) else value
    copy = GraphModule(held, graph)
    copy.meta.update({k: v for k, v in source.meta.items() if k == "_checkpoint_context_fn"})
    return copy


def as_reentrant_operands(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A reentrant checkpoint runs a backward pass of its own, which sums each operand's addends."""
    return tuple(a.view_as(a) if getattr(a, "requires_grad", False) else a for a in args)


class _Anew(contextlib.ExitStack):
    """A context that can be entered again and again."""

    def __init__(self, make: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        super().__init__()
        self._make = make

    def __enter__(self) -> Any:
        return self.enter_context(self._make())


def _checkpoint(
    body: GraphModule,
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **_: Any,
) -> Any:
    from inductor_safe.host import generator  # The backend loads without it on any torch.

    run = run_eagerly(body)
    contexts: Callable[[], Any] = torch.utils.checkpoint.noop_context_fn
    if preserve_rng_state and generator.is_private():  # torch would preserve the global one
        again = functools.partial(generator.drawing_from, generator.in_use().get_state())
        contexts, preserve_rng_state = lambda: (contextlib.nullcontext(), _Anew(again)), False
    # In one tuple, because a tensor argument is saved, and Dynamo passes written buffers too.
    return torch.utils.checkpoint.checkpoint(
        lambda operands: run(*operands),
        as_reentrant_operands(args) if use_reentrant else args,
        use_reentrant=False,
        preserve_rng_state=preserve_rng_state,
        context_fn=contexts,
    )


def whole_function(cls: type[torch.autograd.Function]) -> Callable[..., Any]:
    """A target that applies an `autograd.Function` which depends on its arguments alone."""

    def apply(*args: Any) -> Any:
        return cls.apply(*args)

    apply.__name__ = f"apply_{cls.__name__}"
    return apply


def eager_target(node: Node) -> Any:
    # Dynamo's own checkpoint is meant to be traced: when run, it redraws random numbers.
    is_checkpoint = getattr(node.target, "__name__", None) == "tag_activation_checkpoint"
    return _checkpoint if is_checkpoint else node.target


def _modules(graph: GraphModule) -> list[GraphModule]:
    return [module for module in graph.modules() if isinstance(module, GraphModule)]


def run_eagerly(graph: GraphModule) -> Callable[..., Any]:
    """A callable that does what the code behind `graph` does without `torch.compile`."""
    graph.code  # noqa: B018 (until this is read, `forward` prints a traceback for any error)
    nodes = (node for module in _modules(graph) for node in module.graph.nodes)
    if all(eager_target(node) is node.target for node in nodes):
        return graph.forward
    graph = copy_graph(graph)
    for module in _modules(graph):
        for node in module.graph.nodes:
            node.target = eager_target(node)
        module.recompile()
    return graph.forward
