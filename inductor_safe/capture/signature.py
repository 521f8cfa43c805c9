"""What a graph's inputs look like, and which of their numbers change from call to call.

Dynamo says which sizes and scalars vary. Each trace gives those its own symbols in its own shape
environment, so a graph can be traced again (for other gradients, say) after Dynamo's guards have
been fixed.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import sympy
import torch
from torch import SymFloat, SymInt, Tensor
from torch.fx import GraphModule

from inductor_safe.capture.refusal import Untraceable
from inductor_safe.compat.core import SYMPY_INTERP, DimDynamic, FakeTensor, PythonPrinter, ShapeEnv
from inductor_safe.compat.dynamo import ConstantSource

Values = tuple[Any, ...]


@dataclass(frozen=True)
class Variable:
    """A number that varies, and where in the arguments to read it."""

    kind: Literal["int", "float", "size", "stride"]
    argument: int
    dim: int = 0

    def code(self) -> str:
        read = {"int": "", "float": ".item()"}.get(self.kind, f".{self.kind}({self.dim})")
        return f"args[{self.argument}]{read}"


@dataclass(frozen=True)
class Product:
    coefficient: int
    variables: tuple[int, ...] = ()

    def evaluate(self, values: Sequence[Any]) -> Any:
        return math.prod((values[index] for index in self.variables), start=self.coefficient)


@dataclass(frozen=True)
class TensorSpec:
    sizes: tuple[Product, ...]
    strides: tuple[Product, ...]
    dtype: torch.dtype
    requires_grad: bool
    is_conj: bool
    is_neg: bool


@dataclass(frozen=True)
class Opaque:
    """An object that the graph only hands on, such as packed weights. Its example is None."""

    def evaluate(self, values: Sequence[Any]) -> Opaque:
        return Opaque()


class Signature:
    def __init__(
        self, graph: GraphModule, example_inputs: Sequence[Any], only_read: Collection[int] = ()
    ) -> None:
        self.only_read = only_read  # the inputs that lie inside a subclass
        self.variables: list[Variable] = []
        self._index_of: dict[sympy.Expr, int] = {}
        nodes = graph.graph.find_nodes(op="placeholder")
        examples = [
            real if isinstance(real, FakeTensor) else node.meta.get("example_value", real)
            for node, real in zip(nodes, example_inputs, strict=True)
        ]
        # Lone symbols first, so that `2 * n` is described in terms of `n` wherever it stands.
        for position, example in enumerate(examples):
            for number, variable in _numbers(example, position):
                if isinstance(number, SymInt) and number.node.expr.is_Symbol:
                    self._describe(number, variable)
        self.inputs = [
            self._describe_input(position, real, example)
            for position, (real, example) in enumerate(zip(example_inputs, examples, strict=True))
        ]
        # Dynamo passes a Python float that varies as a tensor, and calls `item` on it.
        self.floats: dict[int, int] = {}
        self.settled_floats: set[int] = set()
        for position, example in enumerate(examples):
            number = getattr(example, "item_memo", None)
            is_only_read = {user.target for user in nodes[position].users} == {"item"}
            if is_only_read and isinstance(number, SymFloat) and number.node.hint is not None:
                self.floats[position] = len(self.variables)
                if number.node.expr.is_number:
                    self.settled_floats.add(len(self.variables))
                self.variables.append(Variable("float", position))
        self._index_of.clear()
        modules = [module for module in graph.modules() if isinstance(module, GraphModule)]
        calls = [node for module in modules for node in module.graph.nodes]
        self.has_data_dependent_sizes = any(node.meta.get("unbacked_bindings") for node in calls)
        self.enters_autocast = any("autocast" in str(node.target) for node in calls)
        reads = "".join(f"{variable.code()}, " for variable in self.variables)
        self.read = eval(f"lambda args: ({reads})")

    def _describe_input(
        self, position: int, real: Any, example: Any
    ) -> TensorSpec | Product | Opaque:
        if real is None:
            return Opaque()
        if isinstance(real, Tensor):
            if type(real) not in (Tensor, torch.nn.Parameter, FakeTensor):
                raise Untraceable(f"an input is a {type(real).__name__}")
            if real.layout != torch.strided or real.is_nested or real.is_quantized:
                raise Untraceable("an input is not a dense tensor")
        elif not isinstance(real, int | SymInt) or isinstance(real, bool):
            raise Untraceable(f"an input is a {type(real).__name__}")
        products = tuple(self._describe(*pair) for pair in _numbers(example, position))
        if not isinstance(real, Tensor):
            return products[0]
        sizes, strides = products[: example.dim()], products[example.dim() :]
        return TensorSpec(
            sizes, strides, real.dtype, real.requires_grad, real.is_conj(), real.is_neg()
        )

    def _describe(self, number: int | SymInt, variable: Variable) -> Product:
        expr = number.node.expr if isinstance(number, SymInt) else sympy.Integer(number)
        if expr.is_number:
            return Product(int(expr))
        coefficient, rest = expr.as_coeff_Mul()
        powers = rest.as_powers_dict()
        if coefficient.is_Integer and all(base in self._index_of for base in powers):
            indices = [self._index_of[base] for base, n in powers.items() for _ in range(n)]
            return Product(int(coefficient), tuple(sorted(indices)))
        if expr not in self._index_of:
            self._index_of[expr] = len(self.variables)
            self.variables.append(variable)
        return Product(1, (self._index_of[expr],))

    def require_match(self, args: Sequence[Any], values: Values) -> None:
        """Dynamo's examples show an input as the graph leaves it, not as it arrives."""
        for spec, arg in zip(self.inputs, args, strict=True):
            if isinstance(spec, TensorSpec):
                sizes = tuple(size.evaluate(values) for size in spec.sizes)
                if sizes != arg.shape:
                    raise Untraceable("it changes the shape of an input")

    def __repr__(self) -> str:
        return repr((self.variables, self.inputs, sorted(self.settled_floats)))


def _numbers(example: Any, position: int) -> list[tuple[Any, Variable]]:
    if not isinstance(example, Tensor):
        return [(example, Variable("int", position))]
    if example.layout != torch.strided or example.is_nested:
        return []
    sizes = [(n, Variable("size", position, dim)) for dim, n in enumerate(example.shape)]
    return sizes + [(n, Variable("stride", position, d)) for d, n in enumerate(example.stride())]


@dataclass(frozen=True)
class Guard:
    """The values for which a trace holds, as Python source over the tuple `v`."""

    code: str

    @cached_property
    def holds(self) -> Any:
        return eval(f"lambda v: {self.code}", dict(SYMPY_INTERP))

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, (self.code,)


class Symbols:
    """The symbols of one trace. `numbers` has a symbol or a constant for each variable."""

    def __init__(self, signature: Signature, values: Values, pinned: frozenset[int]) -> None:
        self.env = ShapeEnv(duck_shape=False)
        self._conditions: list[str] = []
        self._index_of: dict[sympy.Symbol, int] = {}
        self._floats = set(signature.floats.values())
        extents = {
            index
            for spec in signature.inputs
            if isinstance(spec, TensorSpec)
            for product in spec.sizes + spec.strides
            for index in product.variables
        }
        self.numbers = [
            self._number(index, value, index in extents, index in pinned)
            for index, value in enumerate(values)
        ]

    def _number(self, index: int, value: Any, is_extent: bool, is_pinned: bool) -> Any:
        if isinstance(value, float) and (is_pinned or not math.isfinite(value)):
            self._conditions.append(f"v[{index}].hex() == {value.hex()!r}")
            return value
        if is_extent and value < 2:
            self._conditions.append(f"v[{index}] == {value}")
            return value
        source = ConstantSource(f"v{index}")
        if is_extent:
            self._conditions.append(f"v[{index}] >= 2")
            symbol = self.env.create_symbol(value, source, DimDynamic.DYNAMIC)
        else:
            symbol = self.env.create_unspecified_symbol(value, source, DimDynamic.DYNAMIC)
        self._index_of[symbol] = index
        if isinstance(value, float):
            return self.env.create_symfloatnode(symbol, hint=value)
        return self.env.create_symintnode(symbol, hint=value)

    def floats_to_pin(self) -> frozenset[int]:
        """Floats that the trace needed to know. Sympy's arithmetic on them is not Python's."""
        return frozenset(
            self._index_of[symbol]
            for guard in self.env.guards
            if not isinstance(guard.expr, sympy.Rel) or isinstance(guard.expr, sympy.Eq)
            for symbol in guard.expr.free_symbols
            if self._index_of[symbol] in self._floats
        )

    def count_fixed_sizes(self) -> int:
        replacements = self.env.replacements.items()
        return sum(symbol in self._index_of and value.is_Integer for symbol, value in replacements)

    def guard(self) -> Guard:
        names = {
            symbol: sympy.Symbol(f"v[{index}]", **symbol.assumptions0)
            for symbol, index in self._index_of.items()
        }
        printer = PythonPrinter()
        learned = [printer.doprint(guard.expr.xreplace(names)) for guard in self.env.guards]
        conditions = dict.fromkeys(f"({code})" for code in self._conditions + learned)
        return Guard(" and ".join(conditions) or "True")
