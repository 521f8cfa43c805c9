"""Writes the Python function that runs a graph: ATen calls, tuned calls, and views when needed.

An engine adds the statements that launch its own kernels.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from inductor_safe.build import pages
from inductor_safe.compat.core import HigherOrderOperator, OpOverload, PythonPrinter
from inductor_safe.decisions import Op
from inductor_safe.engines.bindings import function_for
from inductor_safe.engines.running import Script
from inductor_safe.forms.table import aten
from inductor_safe.ir.layout import Layout
from inductor_safe.ir.sizes import hint
from inductor_safe.kernels.sites import Site
from inductor_safe.selection.tensors import Tensors, is_aten, schema_of
from inductor_safe.selection.tuned_calls import TunedCall

_RESHAPES = (aten.view.default, aten._unsafe_view.default)
# Given a contiguous `out`, these run the very code that they run on a result of their own.
TAKE_OUT = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)


@dataclass
class _Statement:
    lines: list[str]
    touches: list[Node]  # each is deleted after the last statement that touches it


@dataclass
class Function:
    statements: list[_Statement] = field(default_factory=list)
    defined: set[Node] = field(default_factory=set)

    def add(self, lines: list[str], reads: list[Node], defines: list[Node]) -> None:
        self.statements.append(_Statement(lines, reads + defines))
        self.defined.update(defines)

    def lines(self) -> list[str]:
        seen: set[Node] = set()
        lines: list[str] = []
        for statement in reversed(self.statements):
            dying = [node for node in dict.fromkeys(statement.touches) if node not in seen]
            seen.update(dying)
            numbers = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
            names = [node.name for node in dying if not isinstance(node.meta.get("val"), numbers)]
            lines += [f"del {', '.join(names)}"] if names and lines else []
            lines += reversed(statement.lines)
        return [f"    {line}" for line in reversed(lines)]


class _SizePrinter(PythonPrinter):
    def __init__(self, names: dict[sympy.Symbol, str]) -> None:
        super().__init__()
        self.names = names

    def _print_Symbol(self, symbol: sympy.Symbol) -> str:
        return self.names.get(symbol, symbol.name)


class WrapperWriter:
    def __init__(
        self,
        tensors: Tensors,
        module: GraphModule | None,
        inputs: Sequence[Node],
        symbols: Sequence[sympy.Symbol] | None = None,
    ) -> None:
        """`symbols` are passed before the inputs. If None, they are read from the inputs."""
        self.tensors, self.module = tensors, module
        self._printer = _SizePrinter({symbol: f"_{symbol}" for symbol in tensors.sources})
        self._constants: list[Any] = []
        self._functions: dict[str, str] = {}
        self._sites: dict[Hashable, tuple[int, Site]] = {}
        self._knows_settings = False
        self.helpers: list[str] = []  # the lines of other functions
        self.run = Function()
        names = [*map(self.size, symbols or ()), *(node.name for node in inputs)]
        entry = [f"[{', '.join(names)}] = _arguments", "_arguments.clear()"]
        for symbol, (node, access) in tensors.sources.items() if symbols is None else ():
            entry.append(f"{self.size(symbol)} = {node.name}{access}")
        self.run.add(entry, [], list(inputs))

    def finish(self, results: Any) -> Script:
        returned: list[Node] = []
        torch.fx.map_arg(results, returned.append)
        for node in returned:
            self.need(self.run, node, by_op=True)
        self.run.add([f"return {self.text(results)}"], returned, [])
        header = [f"{name} = {function}" for function, name in self._functions.items()]
        lines = [*header, *self.helpers, "", "def run(_arguments):", *self.run.lines()]
        sites = [site for _, site in self._sites.values()]
        return Script("\n".join(lines) + "\n", self._constants, sites)

    def size(self, size: Any) -> str:
        return str(size) if isinstance(size, int) else self._printer.doprint(size)

    def sizes(self, sizes: tuple[Any, ...]) -> str:
        return f"({''.join(f'{self.size(size)}, ' for size in sizes).rstrip()})"

    def constant(self, value: Any) -> str:
        self._constants.append(value)
        return f"_constants[{len(self._constants) - 1}]"

    def text(self, value: Any) -> str:
        if isinstance(value, Node):
            return value.name
        if isinstance(value, list):
            return f"[{', '.join(map(self.text, value))}]"
        if isinstance(value, tuple):
            return f"({''.join(f'{self.text(item)}, ' for item in value).rstrip()})"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key!r}: {self.text(v)}" for key, v in value.items()) + "}"
        if isinstance(value, slice):
            return f"slice{self.text((value.start, value.stop, value.step))}"
        is_literal = type(value) in (int, bool, str, type(None))
        if is_literal or (type(value) is float and math.isfinite(value)):
            return repr(value)
        if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
            return str(value)
        return self.constant(value)

    def _callee(self, node: Node) -> str:
        if node.op == "call_module":
            return self.constant(operator.attrgetter(str(node.target))(self.module))
        if isinstance(node.target, HigherOrderOperator):
            return f"torch.ops.higher_order.{node.target.name()}"
        if not isinstance(node.target, OpOverload):
            return self.constant(node.target)
        return self.function_of(node, node.target)

    def function_of(self, node: Node, op: Any) -> str:
        function = function_for(op, node) if is_aten(node) else f"torch.ops.{op}"
        short = op.overloadpacket.__name__.strip("_")
        # The number comes first: `_softmax_1` could be the name of a node.
        return self._functions.setdefault(function, f"_op{len(self._functions)}_{short}")

    def _expression(self, node: Node, first: str | None = None) -> str:
        if node.op == "get_attr":
            return self.constant(operator.attrgetter(str(node.target))(self.module))
        args = [*map(self.text, node.args)]
        args[:1] = [first] if first else args[:1]
        if node.target is operator.getitem:
            return "{}[{}]".format(*args)
        args += [f"{key}={self.text(value)}" for key, value in node.kwargs.items()]
        if node.op == "call_method":
            return f"{args[0]}.{node.target}({', '.join(args[1:])})"
        result = self.tensors.layout(node) if is_aten(node) else None
        is_large = result is not None and self.is_large(result)
        if is_large and node.target is aten.embedding_dense_backward.default:
            return f"_embedding_gradient({', '.join(args)})"
        if result and is_large and node.target in TAKE_OUT:
            name = schema_of(node).name.removeprefix("aten::")
            fresh = f"torch.empty({self.sizes(result.sizes)}, dtype={result.dtype}, device='cpu')"
            return f"torch.{name}({', '.join(args)}, out=_huge({fresh}))"
        if node.target in _RESHAPES:
            return f"_view_or_copy({self._callee(node)}, {', '.join(args)})"
        return self.op_call(node, args)

    def op_call(self, node: Node, args: list[str]) -> str:
        return f"{self._callee(node)}({', '.join(args)})"

    def call(self, function: Function, node: Node) -> None:
        if is_aten(node) and self.tensors.is_number(node):
            size = self.size(self.tensors.size(node.meta["val"]))
            function.add([f"{node.name} = {size}"], [], [node])
            return
        # Others may keep what they are given or write to it, so they get true views.
        only_reads = is_aten(node) and not self.tensors.storages(node) & {
            storage
            for operand in node.all_input_nodes
            for storage in self.tensors.storages(operand)
        }
        for operand in node.all_input_nodes:
            self.need(function, operand, by_op=not only_reads)
        function.add([f"{node.name} = {self._expression(node)}"], node.all_input_nodes, [node])
        # Any other function could change torch's settings.
        self._knows_settings &= (
            is_aten(node) or node.target is operator.getitem or node.op == "get_attr"
        )

    def call_tuned(
        self,
        node: Node,
        call: TunedCall,
        freezing: bool,
        epilogue: Callable[[list[str]], list[str]] | None = None,
        others: Collection[Node] = (),
    ) -> None:
        """The lines of an `epilogue` are given those that make the call without it.

        They run while `_pending` holds the address of the call, or 0 if its result is there.
        """
        frozen = freezing and call.may_freeze
        made_of = (call.family, call.options, call.dtype, call.is_fixed, frozen)
        layouts = tuple(map(self.tensors.layout, call.roots))
        fresh = (len(self._sites), Site(*made_of))
        number, site = self._sites.setdefault((made_of, call.views, layouts), fresh)
        site.ops.append(Op.of(node))
        for root in call.roots:
            self.need(self.run, root, by_op=False)
        roots = ", ".join(root.name for root in call.roots)
        given = ", ".join([f"_launches{number}", roots, *map(self.size, call.symbols), "_settings"])
        chains = [x and self._chain(x, self.tensors.root(x)) for x in call.operands]
        numbers = [number for chain in chains if chain for number in chain[1]]
        for size in numbers:
            self.need(self.run, size, by_op=False)
        views = ", ".join(chain[0] if chain else "None" for chain in chains)
        name = node.name
        otherwise = f"if type({name}) is bytes: {name} = _site{number}({name}, ({roots},), {views})"
        alone = [f"{name} = _tuned({given})", otherwise]
        lines = [] if self._knows_settings else ["_settings = _settings_number()"]
        self._knows_settings = True
        if epilogue:
            lines += [f"{name}, _pending, _kept = _tuned_later({given})", otherwise]
            lines += [*epilogue(alone), "del _kept"]
        self.run.add(lines if epilogue else lines + alone, [*call.roots, *numbers, *others], [node])

    def need(self, function: Function, node: Node, *, by_op: bool) -> None:
        """Make a constant, a size or a view, unless it is there already."""
        if node in function.defined:
            return
        is_free = node.op == "placeholder" or self.tensors.is_number(node)
        if is_free and (size := self.tensors.size(node.meta["val"])) is not None:
            function.add([f"{node.name} = {self.size(size)}"], [], [node])
            return
        root, layout = self.tensors.root(node), self.tensors.layout(node)
        must_be_true_view = by_op or not all(is_aten(user) for user, _ in self.tensors.uses(node))
        if root is node or layout is None or must_be_true_view or function is not self.run:
            self.call(function, node)
            return
        # One step from the root, in place of a chain of views, if the root is as it was traced.
        self.need(function, root, by_op=False)
        traced = self.sizes(self.tensors.known_layout(root).strides)
        direct = f"_restride({root.name}, {self.place(layout)}, {self.size(layout.offset)})"
        chain, numbers = self._chain(node, root)
        for number in numbers:
            self.need(function, number, by_op=False)
        line = f"{node.name} = {direct} if {root.name}.stride() == {traced} else {chain}"
        function.add([line], [root, *numbers], [node])

    def _chain(self, node: Node, root: Node) -> tuple[str, list[Node]]:
        """The views from `root` to `node` as one expression, and the numbers that it names."""
        if node is root:
            return root.name, []
        base, *numbers = node.all_input_nodes
        inner, more = self._chain(base, root)
        return self._expression(node, first=inner), numbers + more

    def place(self, layout: Layout) -> str:
        return f"{self.sizes(layout.sizes)}, {self.sizes(layout.strides)}"

    def is_large(self, layout: Layout) -> bool:
        return hint(layout.numel, self.tensors.hints) * layout.dtype.itemsize >= pages.FEWEST_BYTES
