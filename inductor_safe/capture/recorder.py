"""Writes down, as an FX graph, the ATen calls that eager makes on fake tensors.

The recorder sits below autograd, autocast and ATen's composite ops, so all of those are eager's
own C++. Nothing is decomposed or functionalized on the way.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from inductor_safe.capture import draws, layouts
from inductor_safe.capture.layouts import SYMBOLIC, hint
from inductor_safe.capture.refusal import Untraceable
from inductor_safe.capture.signature import Opaque
from inductor_safe.compat.core import (
    DisableFuncTorch,
    DisableTorchFunction,
    FakeTensor,
    FakeTensorMode,
    HigherOrderOperator,
    OpOverload,
    TorchDispatchMode,
    enable_python_dispatcher,
    fast_detach,
    get_current_dispatch_mode,
    tree_leaves,
)
from inductor_safe.host import overrides
from inductor_safe.host.ambient import ProcessState
from inductor_safe.tensors.bits import inner_tensors

aten = torch.ops.aten

_QUERIES = frozenset(
    {"sym_size", "sym_stride", "sym_numel", "sym_storage_offset", "sym_is_contiguous"}
    | {"size", "stride", "numel", "dim", "storage_offset", "is_contiguous", "is_same_size"}
    | {"is_strides_like_format", "is_non_overlapping_and_dense"}
)
_ALWAYS_CONTIGUOUS = frozenset({"mm", "addmm", "bmm", "baddbmm", "embedding"})
_VIEW_FOR_IN_PLACE_VIEW = {
    aten.squeeze_.default: aten.squeeze.default,
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.squeeze_.dims: aten.squeeze.dims,
    aten.unsqueeze_.default: aten.unsqueeze.default,
    aten.t_.default: aten.t.default,
    aten.transpose_.default: aten.transpose.int,
    aten.as_strided_.default: aten.as_strided.default,
}
_INTEGER_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


def is_recording() -> bool:
    """Whether this thread's next ATen call will be written down."""
    mode = get_current_dispatch_mode()
    return isinstance(mode, Recorder) and not mode.is_paused


def is_random(op: Any) -> bool:
    return isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags


class Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, fake_mode: FakeTensorMode) -> None:
        super().__init__()
        self.fake_mode = fake_mode
        self.graph = Graph()
        self.constants: dict[str, Tensor] = {}
        self.symbol_nodes: dict[sympy.Expr, Node] = {}
        self.tensor_of: dict[Node, Tensor] = {}
        self.meta: dict[str, Any] = {}  # given to each new node
        self.is_paused = False
        self.random_calls = 0
        self.settings_before: ProcessState | None = None  # if the graph has changed any
        # No form, and no pass over the graph, knows what such an op does.
        self._overridden = {name.rstrip("_") for name in overrides.kernels()}
        self._known: dict[int, tuple[Any, Node]] = {}  # the value is held so its id stays its own
        self._expressions: dict[sympy.Expr, Any] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_higher_order = isinstance(func, HigherOrderOperator)
        self.random_calls += is_higher_order or is_random(func)  # A body may draw, unseen.
        if is_higher_order and not self.is_paused:
            raise Untraceable(f"{func} is called from inside another function")
        if not is_higher_order and any(kind not in (FakeTensor, Tensor) for kind in types):
            if any(map(inner_tensors, written_arguments(func, args, kwargs))):
                raise Untraceable(f"{func} writes to a subclass")
            return NotImplemented  # The subclass comes back here with calls of its own.
        if self.is_paused or func.namespace == "prim":
            return func(*args, **kwargs)
        name = func._opname if func.namespace == "aten" else ""
        if name.rstrip("_") in self._overridden:
            raise Untraceable(f"{func} has a kernel that is not ATen's own")
        if name in _QUERIES:
            return func(*args, **kwargs)
        if name in ("detach", "detach_"):
            result = func(*args)
            self._known[id(result)] = (result, self.node_of(args[0]))
            return result
        if name == "lift_fresh":
            result = func(*args)
            self.emit(aten.clone.default, args, {}, result)
            return result
        if torch.Tag.inplace_view in func.tags:
            return self._record_in_place_view(func, args, kwargs)
        if name == "batch_norm_update_stats":
            raise Untraceable(f"{func} writes to arguments that its schema calls read-only")

        operands = self._as_arguments((args, kwargs))
        shapes = _written_shapes(func, args, kwargs)
        result = self.evaluate(func, args, kwargs)
        if shapes != _written_shapes(func, args, kwargs):
            raise Untraceable(f"{func} resizes a tensor in place")
        if name.startswith("_foreach_"):  # eager's loop counts its writes, and the fake does not
            torch.autograd.graph.increment_version(written_arguments(func, args, kwargs))
        if name == "native_batch_norm" and args[5] and args[3] is not None:
            func = aten._native_batch_norm_legit.default  # the same kernel; admits its writes
        elif name == "_reshape_alias":
            func, operands = aten.view.default, (operands[0][:2], {})
        self.bind(self._node("call_function", func, *operands), result)
        return result

    def evaluate(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """The fake result of one call."""
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        if tensors or op._opname in ("full", "scalar_tensor"):
            # No shape depends on these, and fake kernels would guard on their values.
            args, kwargs = map_aggregate((args, kwargs), _float_as_number)
        with enable_python_dispatcher():
            result = op(*args, **kwargs)
            if op in (aten.view.default, aten._unsafe_view.default):
                return layouts.as_view_gives(result, args[0])
        if not tensors or not _fake_layout_is_in_doubt(op, tensors):
            return result
        if (kernel := draws.unseen_variant(op) if is_random(op) else op) is None:
            return result
        return layouts.as_the_kernel_gives(
            result,
            str(op),
            lambda args, kwargs: kernel(*args, **kwargs),
            (args, kwargs),
            pointwise=torch.Tag.pointwise in op.tags or op._opname == "floor_divide",
        )

    def _record_in_place_view(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Other tensors keep the old shape, so the tensor simply moves on to a view of itself."""
        if op not in _VIEW_FOR_IN_PLACE_VIEW:
            raise Untraceable(f"{op} changes a tensor's memory in place")
        source = self.node_of(args[0])
        if source.op != "call_function" and self.tensor_of[source] is args[0]:
            raise Untraceable(f"{op} changes the shape of an input")
        view = _VIEW_FOR_IN_PLACE_VIEW[op]
        node = self._node("call_function", view, *self._as_arguments((args, kwargs)))
        result = op(*args, **kwargs)
        self.bind(node, result)
        return result

    def emit(self, target: Any, args: Any, kwargs: Any, result: Any) -> Node:
        node = self._node("call_function", target, *self._as_arguments((args, kwargs)))
        self.bind(node, result)
        return node

    def placeholder(self, name: str, value: Any) -> Node:
        node = self._node("placeholder", name, (), {})
        self.bind(node, value)
        return node

    def _node(self, kind: str, target: Any, args: Any, kwargs: Any) -> Node:
        node = self.graph.create_node(kind, target, tuple(args), dict(kwargs))
        node.meta.update(self.meta)
        return node

    def bind(self, node: Node, value: Any) -> None:
        """From now on `value`, and anything nested in it, stands for the result of `node`."""
        if isinstance(value, tuple | list):
            items = [
                self._node("call_function", operator.getitem, (node, i), {})
                for i in range(len(value))
            ]
            for item, part in zip(items, value, strict=True):
                self.bind(item, part)
            node.meta["val"] = tuple(item.meta["val"] for item in items)
        elif isinstance(value, Tensor):
            if value.layout != torch.strided or value.is_quantized or value.is_nested:
                raise Untraceable("it makes a tensor that is not dense")
            self._known[id(value)] = (value, node)
            self.tensor_of[node] = value
            node.meta["val"] = self._snapshot(value)
            for dim, size in enumerate(value.shape):
                if isinstance(size, SymInt) and self._is_new_symbol(size):
                    self.emit(aten.sym_size.int, (value, dim), {}, size)
        else:
            node.meta["val"] = value
            if isinstance(value, Opaque):
                self._known[id(value)] = (value, node)
            elif isinstance(value, SYMBOLIC):
                self._known[id(value.node)] = (value, node)
                if self._is_new_symbol(value):
                    self.symbol_nodes[value.node.expr] = node
                elif isinstance(value, SymInt):
                    self._expressions.setdefault(value.node.expr, node)

    def _snapshot(self, tensor: Any) -> Tensor:
        with DisableFuncTorch(), DisableTorchFunction():
            return fast_detach(self.fake_mode, tensor)

    def _is_new_symbol(self, number: Any) -> bool:
        return number.node.expr.is_Symbol and number.node.expr not in self.symbol_nodes

    def node_of(self, tensor: Tensor) -> Node:
        if id(tensor) in self._known:
            return self._known[id(tensor)][1]
        if inner_tensors(tensor):
            raise Untraceable(f"it returns a {type(tensor).__name__}, or hands one to eager")
        if isinstance(tensor, FakeTensor) or tensor.requires_grad:
            raise Untraceable("it uses a tensor that is neither an input nor made by an ATen call")
        name = f"constant_{len(self.constants)}"
        self.constants[name] = tensor
        node = self._node("get_attr", name, (), {})
        with self.paused():
            node.meta["val"] = self.fake_mode.from_tensor(tensor, static_shapes=True)
        self._known[id(tensor)] = (tensor, node)
        self.tensor_of[node] = tensor
        return node

    def _as_arguments(self, values: Any) -> Any:
        return map_aggregate(values, self.argument)

    def argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.node_of(value)
        if isinstance(value, Opaque):
            return self._known[id(value)][1]
        if not isinstance(value, SYMBOLIC):
            return value
        if isinstance(value, SymInt):
            with contextlib.suppress(KeyError):
                return self._integer(value.node.expr)
        # A float is known by identity: sympy reassociates, so equal expressions may round apart.
        if id(value.node) in self._known:
            return self._known[id(value.node)][1]
        guarded = {SymInt: int, SymFloat: float, SymBool: bool}[type(value)](value)
        return guarded if hint(value) is None else hint(value)

    def _integer(self, expr: sympy.Expr) -> Node | int:
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol:
            return self.symbol_nodes[expr]
        if expr not in self._expressions:
            function = _INTEGER_FUNCTIONS[type(expr).__name__]
            self._expressions[expr] = functools.reduce(
                functools.partial(self._arithmetic, function), map(self._integer, expr.args)
            )
        return self._expressions[expr]

    def _arithmetic(self, function: Callable[..., Any], *operands: Any) -> Any:
        node = self._node("call_function", function, operands, {})
        node.meta["val"] = function(
            *(v.meta["val"] if isinstance(v, Node) else v for v in operands)
        )
        return node

    def redirect(self, old: Node, new: Node) -> None:
        """Calls that are recorded from now on take `new` in the place of `old`."""
        for key, (value, node) in self._known.items():
            if node is old:
                self._known[key] = (value, new)

    def last_node(self) -> Node | None:
        return next(iter(reversed(self.graph.nodes)), None)

    def nodes_after(self, last: Node | None) -> list[Node]:
        return list(itertools.takewhile(lambda node: node is not last, reversed(self.graph.nodes)))

    def forget_after(self, last: Node | None) -> None:
        """Undo what a call recorded before it failed."""
        newest_first = self.nodes_after(last)
        for node in newest_first:
            self.graph.erase_node(node)
        erased = set(newest_first)
        self._known = {key: pair for key, pair in self._known.items() if pair[1] not in erased}
        for table in (self.symbol_nodes, self._expressions):
            for expr in [expr for expr, node in table.items() if node in erased]:
                del table[expr]


def _float_as_number(value: Any) -> Any:
    return hint(value) if isinstance(value, SymFloat) and hint(value) is not None else value


def _fake_layout_is_in_doubt(op: OpOverload, tensors: list[Tensor]) -> bool:
    if op.namespace != "aten" or op.is_view or op._schema.is_mutable:
        return False
    if op._opname in _ALWAYS_CONTIGUOUS or op._opname.startswith(("_unsafe_view", "unsafe_split")):
        return False
    if {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags):
        return False
    if torch.Tag.pointwise in op.tags or is_random(op):
        return not all(looks_contiguous(tensor) for tensor in tensors)
    return bool(op._schema.returns)


def looks_contiguous(tensor: Tensor) -> bool:
    reach = 1
    for size, stride in zip(layouts.hints(tensor.shape)[::-1], tensor.stride()[::-1], strict=True):
        if size is None or hint(stride) != reach:
            return False
        reach *= size
    return True


def _written_shapes(op: OpOverload, args: Any, kwargs: Any) -> list[tuple[Any, ...]]:
    return [layouts.hints(tensor.shape) for tensor in written_arguments(op, args, kwargs)]


def written_arguments(op: OpOverload, args: Any, kwargs: Any) -> list[Any]:
    """The tensors, or the nodes, that a call writes to."""
    if not op._schema.is_mutable:
        return []
    written = [
        args[position] if position < len(args) else kwargs.get(parameter.name)
        for position, parameter in enumerate(op._schema.arguments)
        if parameter.is_write
    ]
    return [value for value in tree_leaves(written) if value is not None]
