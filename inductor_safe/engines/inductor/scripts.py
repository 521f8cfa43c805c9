"""Python functions that run nodes one by one: around the segments, and in place of one."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from inductor_safe.compat.core import HigherOrderOperator, PythonPrinter, get_mkldnn_enabled
from inductor_safe.engines.inductor.segments import is_size, made_on_demand
from inductor_safe.engines.running import run_source, view_or_copy
from inductor_safe.forms.table import aten
from inductor_safe.selection.tensors import Tensors

_RESHAPES = (aten.view.default, aten._unsafe_view.default)


class Script:
    """Called with a list of arguments, which it empties. It can be pickled."""

    def __init__(self, source: str, constants: list[Any]) -> None:
        self.source, self.constants = source, constants
        names = {"torch": torch, "math": math, "_constants": constants}
        names["_onednn_is_on"] = get_mkldnn_enabled
        self.run: Callable[[list[Any]], Any] = run_source(source, names)["run"]

    def __reduce__(self) -> tuple[Any, ...]:
        return Script, (self.source, self.constants)


class _SymbolPrinter(PythonPrinter):
    def __init__(self, symbols: Any) -> None:
        super().__init__()
        self.symbols = symbols

    def _print_Symbol(self, symbol: sympy.Symbol) -> str:
        return f"_{symbol}" if symbol in self.symbols else symbol.name


class ScriptWriter:
    def __init__(
        self,
        tensors: Tensors,
        module: GraphModule | None,
        inputs: Sequence[Node],
        symbols: Sequence[sympy.Symbol] | None = None,
    ) -> None:
        """`symbols` are passed before the inputs. If None, they are read from the inputs."""
        self.tensors, self.module = tensors, module
        self._printer = _SymbolPrinter(tensors.sources)
        self._constants: list[Any] = []
        self._statements: list[tuple[str, list[Node]]] = []
        self._defined = set(inputs)
        names = [*map(self.size, symbols or ()), *(node.name for node in inputs)]
        lines = [f"[{', '.join(names)}] = _arguments", "_arguments.clear()"]
        for symbol, (node, access) in tensors.sources.items() if symbols is None else ():
            lines.append(f"{self.size(symbol)} = {node.name}{access}")
        self._statements.append(("; ".join(lines), list(inputs)))

    def size(self, size: Any) -> str:
        return str(size) if isinstance(size, int) else self._printer.doprint(size)

    def constant(self, value: Any) -> str:
        self._constants.append(value)
        return f"_constants[{len(self._constants) - 1}]"

    def assign(self, target: str, value: str, reads: list[Node], defines: list[Node]) -> None:
        for node in reads:
            self._need(node)
        self._statements.append((f"{target} = {value}", reads + defines))
        self._defined.update(defines)

    def call(self, node: Node) -> None:
        reads = [] if is_size(self.tensors, node) else node.all_input_nodes
        self.assign(node.name, self._expression(node), reads, [node])

    def finish(self, results: Any) -> Script:
        returned: list[Node] = []
        torch.fx.map_arg(results, returned.append)
        self.assign("_results", self._text(results), returned, [])
        seen: set[Node] = set()
        lines = ["return _results"]
        for statement, touched in reversed(self._statements):
            dying = [node.name for node in dict.fromkeys(touched) if node not in seen]
            seen.update(touched)
            lines += [f"del {', '.join(dying)}", statement] if dying else [statement]
        body = "".join(f"    {line}\n" for line in reversed(lines))
        return Script(f"def run(_arguments):\n{body}", self._constants)

    def _need(self, wanted: Node) -> None:
        missing, waiting = set(), [wanted]
        while waiting:
            node = waiting.pop()
            if node not in self._defined and node not in missing:
                assert made_on_demand(self.tensors, node), f"{node} is used before it is made"
                missing.add(node)
                waiting += [] if is_size(self.tensors, node) else node.all_input_nodes
        for node in sorted(missing):
            self.call(node)

    def _text(self, value: Any) -> str:
        if isinstance(value, Node):
            return value.name
        if isinstance(value, (list, tuple)):
            items = "".join(f"{self._text(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key!r}: {self._text(v)}" for key, v in value.items()) + "}"
        if isinstance(value, slice):
            return f"slice{self._text((value.start, value.stop, value.step))}"
        return repr(value) if type(value) in (int, bool, type(None)) else self.constant(value)

    def _expression(self, node: Node) -> str:
        target = node.target
        if is_size(self.tensors, node):
            return self.size(self.tensors.size(node.meta["val"]))
        if node.op in ("get_attr", "call_module"):
            target = operator.attrgetter(str(target))(self.module)
        if node.op == "get_attr":
            return self.constant(target)
        arguments = [*map(self._text, node.args)]
        arguments += [f"{key}={self._text(value)}" for key, value in node.kwargs.items()]
        if node.op == "call_method":
            return f"{arguments[0]}.{target}({', '.join(arguments[1:])})"
        if target in _RESHAPES:
            target, arguments = view_or_copy, [self.constant(target), *arguments]
        is_higher_order = isinstance(target, HigherOrderOperator)
        callee = f"torch.ops.higher_order.{target.name()}" if is_higher_order else None  # type: ignore[union-attr]
        return f"{callee or self.constant(target)}({', '.join(arguments)})"
