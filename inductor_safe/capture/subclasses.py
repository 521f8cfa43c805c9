"""Inputs that wrap plain tensors, such as torchao's quantised weights.

The tensors inside become further inputs, and the graph starts by wrapping them again. So the
subclass's own code runs while the graph is recorded, and only its ATen calls remain.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from inductor_safe.capture.layouts import is_symbolic
from inductor_safe.capture.refusal import Untraceable
from inductor_safe.fallback.eager_graph import copy_graph
from inductor_safe.host.environment import is_installed
from inductor_safe.tensors.bits import inner_tensors


@dataclass(frozen=True)
class Unwrapped:
    """`graph` takes the original arguments, and then what `inner_of` finds in them."""

    graph: GraphModule
    examples: Sequence[Any]
    inner_of: Callable[[Sequence[Any]], tuple[Tensor, ...]]


def is_wrapper(value: Any) -> bool:
    return isinstance(value, Tensor) and bool(inner_tensors(value))


def unwrapped(source: GraphModule, example_inputs: Sequence[Any]) -> Unwrapped:
    module, examples = copy_graph(source), list(example_inputs)
    graph, getters = module.graph, list[tuple[int, Any]]()
    for copy, node in zip(graph.nodes, source.graph.nodes, strict=True):
        copy.meta = dict(node.meta)
    holders = graph.find_nodes(op="placeholder")
    first_call = next(node for node in graph.nodes if node.op != "placeholder")

    def take(position: int, path: str, real: Tensor, fake: Tensor) -> Node:
        if not is_wrapper(real):
            with graph.inserting_after(holders[-1]):
                holders.append(graph.placeholder(f"inner_{len(getters)}"))
            holders[-1].meta["example_value"] = fake
            examples.append(real)
            getters.append((position, operator.attrgetter(path.removeprefix("."))))
            return holders[-1]
        _require_traceable(real, fake)
        parts = [
            take(position, f"{path}.{name}", part, getattr(fake, name))
            for name, part in inner_tensors(real).items()
        ]
        with graph.inserting_before(first_call):
            return graph.call_function(_wrapping(real), tuple(parts))

    for position, real in enumerate(example_inputs):
        if is_wrapper(real):
            holder = holders[position]
            holder.replace_all_uses_with(take(position, "", real, holder.meta["example_value"]))
            holder.meta["example_value"] = examples[position] = None
    module.recompile()
    return Unwrapped(module, examples, lambda args: tuple([get(args[k]) for k, get in getters]))


def _require_traceable(real: Any, fake: Tensor) -> None:
    """The program's own subclass may read state or have effects, which a recording would freeze."""
    kind = type(real)
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    if not is_installed(file) or kind.__module__.startswith("torch.distributed"):
        raise Untraceable(f"an input is a {kind.__name__}")
    if real.requires_grad or is_symbolic(fake):
        raise Untraceable(f"an input is a {kind.__name__} that needs a gradient or changes size")
    if len(inner_tensors(real)) < len(real.__tensor_flatten__()[0]):
        raise Untraceable(f"an input is a {kind.__name__} that holds more than tensors")


def _wrapping(real: Any) -> Callable[..., Tensor]:
    """Dynamo guards all that this remembers."""
    kind, (names, context) = type(real), real.__tensor_flatten__()
    layout = real.shape, real.stride()

    def wrap(*parts: Tensor) -> Tensor:
        return kind.__tensor_unflatten__(dict(zip(names, parts, strict=True)), context, *layout)

    return wrap
