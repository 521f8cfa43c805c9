"""Records the elementwise calls that an update makes on stand-ins, and builds a graph of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from inductor_safe.capture.passes.mutation import remove_in_place_calls
from inductor_safe.compat.core import (
    DispatchKey,
    FakeTensorMode,
    ShapeEnv,
    TorchDispatchMode,
    enable_python_dispatcher,
    has_kernel_for,
)

aten = torch.ops.aten

_TYPICAL_LENGTH = 2**20 + 1


class NotElementwise(Exception):
    """The update does something that would not be the same on tensors of another shape."""


class Vector(NamedTuple):
    """Counts the stand-ins, and then the results of the calls."""

    number: int


class Given(NamedTuple):
    """A float or a tensor of no dimensions, which may be another at the next step."""

    number: int
    dtype: torch.dtype | None


Recorded = tuple[Any, tuple[Any, ...], tuple[tuple[str, Any], ...]]


class UpdateRecorder(TorchDispatchMode):
    def __init__(self, stand_ins: Sequence[Tensor]) -> None:
        super().__init__()
        self.calls: list[Recorded] = []
        self.given: list[Any] = []
        self._values = list(stand_ins)
        self._numbers = {id(tensor): k for k, tensor in enumerate(stand_ins)}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op._opname.startswith("_foreach_"):
            if has_kernel_for(op.name(), "CPU"):
                raise NotElementwise(f"{op} has a kernel of its own")
            with self:  # ATen's loop over the lists comes back here with each ordinary call
                return op._op_dk(DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if not any(id(argument) in self._numbers for argument in args):
            if any(isinstance(argument, list) for argument in args):
                raise NotElementwise(f"it calls {op}")
            return op(*args, **kwargs)
        if "out" in kwargs and len(kwargs) == 1:
            with self:
                return kwargs["out"].copy_(op.overloadpacket(*args))
        if torch.Tag.pointwise not in op.tags and op is not aten.copy_.default:
            raise NotElementwise(f"it calls {op}")
        named = tuple((name, self._described(value)) for name, value in kwargs.items())
        self.calls.append((op, tuple(map(self._described, args)), named))
        result = op(*args, **kwargs)
        self._numbers.setdefault(id(result), len(self._values))
        self._values.append(result)
        return result

    def _described(self, argument: Any) -> Any:
        if id(argument) in self._numbers:
            return Vector(self._numbers[id(argument)])
        if isinstance(argument, Tensor):
            if argument.dim():
                raise NotElementwise("it reads another tensor")
            self.given.append(argument.clone())
            return Given(len(self.given) - 1, argument.dtype)
        if isinstance(argument, float):
            self.given.append(argument)
            return Given(len(self.given) - 1, None)
        return argument


def graph_of(recorder: UpdateRecorder, dtype: torch.dtype, count: int) -> GraphModule:
    """It takes what was given, and then `count` vectors of any one length."""
    graph, mode = Graph(), FakeTensorMode(shape_env=ShapeEnv())

    def placeholder(name: str, value: Any) -> Node:
        node = graph.placeholder(name)
        node.meta["val"] = value
        return node

    def evaluate(op: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_arg((args, kwargs), lambda node: node.meta["val"])
        with mode, enable_python_dispatcher():  # as a trace does, for the symbolic length
            return op(*args, **kwargs)

    given = [
        placeholder(f"given{k}", mode.from_tensor(value) if torch.is_tensor(value) else value)
        for k, value in enumerate(recorder.given)
    ]
    typical = torch.empty(_TYPICAL_LENGTH, dtype=dtype, device="cpu")
    vector = mode.from_tensor(typical, static_shapes=False)
    values = [placeholder(f"vector{k}", vector.new_empty(vector.shape)) for k in range(count)]

    def argument(described: Any) -> Any:
        if isinstance(described, Vector):
            return values[described.number]
        return given[described.number] if isinstance(described, Given) else described

    for op, args, named in recorder.calls:
        kwargs = {name: argument(value) for name, value in named}
        node = graph.call_function(op, tuple(map(argument, args)), kwargs)
        node.meta["val"] = evaluate(op, node.args, node.kwargs)
        values.append(node)
    graph.output(())
    remove_in_place_calls(graph, evaluate)
    return GraphModule({}, graph)
