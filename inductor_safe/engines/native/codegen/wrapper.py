"""The Python function that runs a plan: kernel launches, ATen calls, and views when needed."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from inductor_safe.build import pages
from inductor_safe.compat.core import HigherOrderOperator, OpOverload, PythonPrinter
from inductor_safe.engines.native.codegen.bindings import function_for
from inductor_safe.engines.native.codegen.comparison import Launch
from inductor_safe.engines.native.codegen.grains import most_on_one_thread
from inductor_safe.engines.native.codegen.kernel import KernelSource, generate
from inductor_safe.engines.native.lowering.plan import KernelStep, Plan
from inductor_safe.engines.native.lowering.reuse import IN_PLACE_OPS
from inductor_safe.engines.native.products.joining import Joined, joined_steps
from inductor_safe.engines.native.products.passes import Pass
from inductor_safe.engines.native.products.sites import Site
from inductor_safe.forms.table import aten
from inductor_safe.ir.layout import Layout
from inductor_safe.ir.sizes import hint
from inductor_safe.selection.tensors import is_aten, schema_of

_RESHAPES = (aten.view.default, aten._unsafe_view.default)
# Given a contiguous `out`, these run the very code that they run on a result of their own.
_TAKE_OUT = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
# The address of the products that a kernel is to run first, or 0.
_PASS = sympy.Symbol("_pass", integer=True)


@dataclass
class Wrapper:
    """`source` defines `run`, given the names in wrapper_names.py, the kernels and `_constants`."""

    source: str
    constants: list[Any]
    kernels: list[KernelSource]  # one for each kernel step
    sites: dict[str, Site]  # `_products` in the source, by the names of their nodes
    launches: list[Launch]


@dataclass
class _Statement:
    lines: list[str]
    touches: list[Node]  # each is deleted after the last statement that touches it


@dataclass
class _Function:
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


def write_wrapper(plan: Plan, module: GraphModule, freezing: bool = False) -> Wrapper:
    return _WrapperWriter(plan, module, freezing).write()


class _WrapperWriter:
    def __init__(self, plan: Plan, module: GraphModule, freezing: bool) -> None:
        self.plan, self.module, self.tensors = plan, module, plan.tensors
        self.symbols = {symbol: f"_{symbol}" for symbol in self.tensors.sources}
        self.printer = _SizePrinter(self.symbols)
        self.constants: list[Any] = []
        self.kernels: list[KernelSource] = []
        self.functions: dict[str, str] = {}
        self.fallbacks: list[str] = []
        self.launches: list[Launch] = []
        self.freezing, self.knows_settings = freezing, False
        self.sites: dict[str, Site] = {}
        self.run = _Function()

    def write(self) -> Wrapper:
        graph, run = self.plan.graph, self.run
        inputs = graph.find_nodes(op="placeholder")
        entry = [f"[{', '.join(node.name for node in inputs)}] = _arguments", "_arguments.clear()"]
        for symbol, (node, access) in self.tensors.sources.items():
            entry.append(f"{self.symbols[symbol]} = {node.name}{access}")
        run.add(entry, [], inputs)
        for step in joined_steps(self.plan, self.freezing):
            if isinstance(step, KernelStep):
                self._launch(step)
            elif isinstance(step, Joined):
                self._multiply(step)
            else:
                self._call(run, step)
                # Any other function could change torch's settings.
                self.knows_settings &= is_aten(step) or step.target is operator.getitem
        output = graph.output_node()
        for node in output.all_input_nodes:
            self._need(run, node, by_op=True)
        run.add([f"return {self._text(output.args[0])}"], output.all_input_nodes, [])
        header = [f"{name} = {function}" for function, name in self.functions.items()]
        lines = [*header, *self.fallbacks, "", "def run(_arguments):", *run.lines()]
        return Wrapper(
            "\n".join(lines) + "\n", self.constants, self.kernels, self.sites, self.launches
        )

    def _size(self, size: Any) -> str:
        return str(size) if isinstance(size, int) else self.printer.doprint(size)

    def _sizes(self, sizes: tuple[Any, ...]) -> str:
        return f"({''.join(f'{self._size(size)}, ' for size in sizes).rstrip()})"

    def _constant(self, value: Any) -> str:
        self.constants.append(value)
        return f"_constants[{len(self.constants) - 1}]"

    def _text(self, value: Any) -> str:
        if isinstance(value, Node):
            return value.name
        if isinstance(value, list):
            return f"[{', '.join(map(self._text, value))}]"
        if isinstance(value, tuple):
            return f"({''.join(f'{self._text(item)}, ' for item in value).rstrip()})"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key!r}: {self._text(v)}" for key, v in value.items()) + "}"
        if isinstance(value, slice):
            return f"slice{self._text((value.start, value.stop, value.step))}"
        is_literal = type(value) in (int, bool, str, type(None))
        if is_literal or (type(value) is float and math.isfinite(value)):
            return repr(value)
        if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
            return str(value)
        return self._constant(value)

    def _callee(self, node: Node) -> str:
        if node.op == "call_module":
            return self._constant(self.module.get_submodule(str(node.target)))
        if isinstance(node.target, HigherOrderOperator):
            return f"torch.ops.higher_order.{node.target.name()}"
        if not isinstance(node.target, OpOverload):
            return self._constant(node.target)
        return self._op(node, node.target)

    def _op(self, node: Node, op: Any) -> str:
        function = function_for(op, node) if is_aten(node) else f"torch.ops.{op}"
        short = op.overloadpacket.__name__.strip("_")
        # The number comes first: `_softmax_1` could be the name of a node.
        return self.functions.setdefault(function, f"_op{len(self.functions)}_{short}")

    def _expression(self, node: Node, first: str | None = None) -> str:
        if node.op == "get_attr":
            return self._constant(operator.attrgetter(str(node.target))(self.module))
        args = [*map(self._text, node.args)]
        args[:1] = [first] if first else args[:1]
        if node.target is operator.getitem:
            return "{}[{}]".format(*args)
        args += [f"{key}={self._text(value)}" for key, value in node.kwargs.items()]
        if node.op == "call_method":
            return f"{args[0]}.{node.target}({', '.join(args[1:])})"
        result = self.tensors.layout(node) if is_aten(node) else None
        is_large = result is not None and self._is_large(result)
        if is_large and node.target is aten.embedding_dense_backward.default:
            return f"_embedding_gradient({', '.join(args)})"
        if result and is_large and node.target in _TAKE_OUT:
            name = schema_of(node).name.removeprefix("aten::")
            fresh = f"torch.empty({self._sizes(result.sizes)}, dtype={result.dtype}, device='cpu')"
            return f"torch.{name}({', '.join(args)}, out=_huge({fresh}))"
        if node.target in _RESHAPES:
            return f"_view_or_copy({self._callee(node)}, {', '.join(args)})"
        call = f"{self._callee(node)}({', '.join(args)})"
        if result and node in self.plan.in_place:
            # The operand may be a view, and the result must not be one.
            memory = ", ".join([f"_restride({args[0]}, {self._place(result)}, 0)", *args[1:]])
            twin = f"{self._op(node, IN_PLACE_OPS[node.target])}({memory})"
            return f"{twin} if {args[0]}.stride() == {self._sizes(result.strides)} else {call}"
        return call

    def _call(self, function: _Function, node: Node) -> None:
        if is_aten(node) and self.tensors.is_number(node):
            size = self._size(self.tensors.size(node.meta["val"]))
            function.add([f"{node.name} = {size}"], [], [node])
            return
        # Others may keep what they are given or write to it, so they get true views.
        only_reads = is_aten(node) and not self.tensors.storages(node) & {
            storage
            for operand in node.all_input_nodes
            for storage in self.tensors.storages(operand)
        }
        for operand in node.all_input_nodes:
            self._need(function, operand, by_op=not only_reads)
        function.add([f"{node.name} = {self._expression(node)}"], node.all_input_nodes, [node])

    def _multiply(self, joined: Joined) -> None:
        operands = [(*product.operands, product.owner) for product in joined.products.values()]
        reads = [operand for each in operands for operand in each if operand is not None]
        for operand in reads:
            self._need(self.run, operand, by_op=False)
        lines = [] if self.knows_settings else ["_settings = _product_settings()"]
        self.knows_settings = True
        nodes, sites = list(joined.products), [each.site for each in joined.products.values()]
        self.sites.update({node.name: site for node, site in zip(nodes, sites, strict=True)})
        if len(nodes) == 1 and not joined.follower:
            arguments = ", ".join(map(self._text, operands[0]))
            lines.append(f"{nodes[0].name} = _products[{nodes[0].name!r}](_settings, {arguments})")
        else:
            results = self._text(nodes) + (", _pass, _begun" if joined.follower else "")
            function = self._constant(Pass(sites)) + (".begin" if joined.follower else "")
            lines.append(f"{results} = {function}(_settings, {self._text(operands)})")
        self.run.add(lines, reads, nodes)
        if joined.follower:
            self._launch(joined.follower, follows=True)

    def _need(self, function: _Function, node: Node, *, by_op: bool) -> None:
        """Make a constant or a view, unless it is there already."""
        if node in function.defined:
            return
        root, layout = self.tensors.root(node), self.tensors.layout(node)
        must_be_true_view = by_op or not all(is_aten(user) for user, _ in self.tensors.uses(node))
        if root is node or layout is None or must_be_true_view or function is not self.run:
            self._call(function, node)
            return
        # One step from the root, in place of a chain of views, if the root is as it was traced.
        self._need(function, root, by_op=False)
        traced = self._sizes(self.tensors.known_layout(root).strides)
        direct = f"_restride({root.name}, {self._place(layout)}, {self._size(layout.offset)})"
        chain, numbers = self._chain(node, root)
        line = f"{node.name} = {direct} if {root.name}.stride() == {traced} else {chain}"
        function.add([line], [root, *numbers], [node])

    def _chain(self, node: Node, root: Node) -> tuple[str, list[Node]]:
        """The views from `root` to `node` as one expression, and the numbers that it names."""
        if node is root:
            return root.name, []
        base, *numbers = node.all_input_nodes
        inner, more = self._chain(base, root)
        return self._expression(node, first=inner), numbers + more

    def _place(self, layout: Layout) -> str:
        return f"{self._sizes(layout.sizes)}, {self._sizes(layout.strides)}"

    def _is_large(self, layout: Layout) -> bool:
        return hint(layout.numel, self.tensors.hints) * layout.dtype.itemsize >= pages.FEWEST_BYTES

    def _launch(self, step: KernelStep, *, follows: bool = False) -> None:
        producer = _PASS if follows else None
        source = generate(step.kernel, self.tensors.hints, most_on_one_thread(step.ops), producer)
        self.kernels.append(source)
        for leaf in step.leaves:
            self._need(self.run, leaf, by_op=False)
        # The sizes make sense only if the assumptions hold, so the allocations come after them.
        tests = [f"({self._size(condition)})" for condition in step.assumptions]
        arguments = list(step.kernel.inputs)
        for name, layout in step.kernel.outputs.items():
            fresh = f"_empty({self._place(layout)}, {layout.dtype})"
            arguments.append(f"{name} := {f'_huge({fresh})' if self._is_large(layout) else fresh}")
        arguments += map(self._size, source.numbers)
        tests.append(f"_{source.name}({', '.join(arguments)})")
        taken_over = []
        for result, spare in step.reuses.items():
            wanted, given = map(self.tensors.known_layout, (result, spare))
            memory = (
                spare.name
                if wanted == given
                else f"_restride({spare.name}, {self._place(wanted)}, 0)"
            )
            taken_over.append(f"    {result.name} = {memory}")
        results = f"[{', '.join(node.name for node in step.results)}]"
        has_run, lines = " and ".join(tests), []
        if follows:  # if either declines, the products run alone, and then the kernel
            lines = [
                f"if not (_has_run := {has_run}) and _pass:",
                "    _begun.finish()",
                "    _pass = 0",
                f"    _has_run = {has_run}",
                "del _begun",
            ]
            has_run = "_has_run"
        lines += [
            f"if not ({has_run}):",
            f"    {results} = {self._fallback(step, source, results)}",
            *(["else:", *taken_over] if taken_over else []),
        ]
        self.run.add(lines, step.leaves, step.results)

    def _fallback(self, step: KernelStep, source: KernelSource, results: str) -> str:
        """Writes the function that does a kernel's work with ATen calls, and returns its call."""
        call = f"_by_aten_{len(self.kernels)}({', '.join(leaf.name for leaf in step.leaves)})"
        self.launches.append(Launch.of(step, source.name, call.partition("(")[0]))
        function = _Function()
        function.add([f"_declined({source.name!r})"], [], step.leaves)
        for member in step.members:
            self._call(function, member)
        function.add([f"return {results}"], step.results, [])
        self.fallbacks += ["", f"def {call}:", *function.lines()]
        return call
