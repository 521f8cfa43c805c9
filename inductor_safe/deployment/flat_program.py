"""An exported program as one graph that takes only tensors: the inputs, and then the state."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node, map_arg

from inductor_safe.compat.core import HigherOrderOperator, OpOverload, tree_leaves
from inductor_safe.compat.packages import reorder_kwargs, treespec_dumps
from inductor_safe.decisions import SourceLine
from inductor_safe.errors import PackageError
from inductor_safe.selection.tensors import schema_of

aten = torch.ops.aten


class FlatProgram:
    def __init__(self, exported: ExportedProgram) -> None:
        self.ranges = exported.range_constraints
        in_spec, out_spec = exported.call_spec
        self.specs = treespec_dumps(in_spec), treespec_dumps(out_spec)
        args, kwargs = exported.example_inputs
        kwargs = reorder_kwargs(kwargs, in_spec)
        self.keywords, given = list(kwargs), tree_leaves((args, kwargs))
        self.inputs: list[Tensor] = []
        self.input_nodes: list[Node] = []
        self.state: dict[str, Tensor] = {}
        self._state_nodes: dict[int, Node] = {}
        self._graph = Graph()
        self._first_call = self._graph.output(())
        source = exported.module(check_guards=False)
        self.parameters = {name for name, _ in source.named_parameters()}
        self.buffers = {name for name, _ in source.named_buffers()}
        placeholders = source.graph.find_nodes(op="placeholder")
        taken = [self._take_input(*pair) for pair in zip(placeholders, given, strict=True)]
        self.fixed_inputs = {
            k: (placeholders[k].name, repr(example))
            for k, example in enumerate(given)
            if isinstance(example, int | float | str | None)
        }
        with self._graph.inserting_before(self._first_call):
            results = self._inline(source, taken)
        for result in results:
            if result is not None and not torch.is_tensor(getattr(result, "meta", {}).get("val")):
                raise PackageError(f"a package can return only tensors, and {result} is not one")
        self._first_call.args = (tuple(results),)
        self.module = GraphModule({}, self._graph)
        for what, tensor in [*enumerate(self.inputs), *self.state.items()]:
            if not tensor.is_cpu or tensor.layout != torch.strided:
                label = f"input {what}" if isinstance(what, int) else what
                raise PackageError(f"{label} is not a dense tensor on the CPU")

    def _placeholder(self, name: str, value: Any) -> Node:
        later = (node for node in self._graph.nodes if node.op != "placeholder")
        with self._graph.inserting_before(next(later)):
            node = self._graph.placeholder(name)
        node.meta["val"] = value
        return node

    def _take_input(self, node: Node, example: Any) -> Any:
        value = node.meta.get("val")
        if not isinstance(example, Tensor):
            if isinstance(value, torch.SymInt | torch.SymFloat):
                raise PackageError(f"a package takes only tensors, and {node} is a changing number")
            return example  # export has made it a constant
        self.inputs.append(example.detach())  # a server's inputs require no gradient
        self.input_nodes.append(self._placeholder(node.name, value))
        self.input_nodes[-1].meta["example_value"] = value
        return self.input_nodes[-1]

    def _attribute(self, module: GraphModule, name: str) -> Any:
        value = operator.attrgetter(name)(module)
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._state_nodes:
            self._state_nodes[id(value)] = self._placeholder(f"state_{len(self.state)}", value)
            self.state[name] = value
        return self._state_nodes[id(value)]

    def _inline(self, module: GraphModule, arguments: Sequence[Any]) -> Any:
        placeholders = module.graph.find_nodes(op="placeholder")
        values: dict[Node, Any] = dict(zip(placeholders, arguments, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = self._attribute(module, node.target)
            elif node.op == "call_function":
                values[node] = self._call(node, values)
            elif node.op.startswith("call"):
                raise _unsupported(node)
        return map_arg(module.graph.output_node().args[0], values.__getitem__)

    def _call(self, node: Node, values: Mapping[Node, Any]) -> Any:
        args: Any = map_arg(node.args, values.__getitem__)
        if node.target is aten._assert_tensor_metadata.default:
            return None  # it follows from the inputs, which the package checks
        if node.target is aten.copy_.default and _written_by(args[1]) is args[0]:
            return args[0]  # export's record of `self.buffer += x`, which copies it onto itself
        if node.target is operator.getitem and not isinstance(args[0], Node):
            return args[0][args[1]]
        if not isinstance(node.target, HigherOrderOperator):
            return self._graph.node_copy(node, values.__getitem__)
        # A package has neither gradients nor autocast, so a block that turns one off is plain.
        if node.target.name() == "wrap_with_set_grad_enabled":
            return self._inline(args[1], args[2:])
        if node.target.name() == "wrap_with_autocast" and not (args[0] == "cpu" and args[2]):
            return self._inline(args[4], args[5:])
        raise _unsupported(node)


def _written_by(node: Any) -> Any:
    """The tensor that an op in place writes to, and returns."""
    is_op = isinstance(node, Node) and isinstance(node.target, OpOverload)
    is_in_place = is_op and torch.Tag.pointwise in node.target.tags
    return node.args[0] if is_in_place and schema_of(node).arguments[0].is_write else None


def _unsupported(node: Node) -> PackageError:
    line = SourceLine.of(node)
    return PackageError(f"a package cannot hold {node.target}" + (f", at {line}" if line else ""))
