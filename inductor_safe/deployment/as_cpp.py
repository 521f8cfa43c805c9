"""An exported program's own calls as C++, with the checks that its inputs must pass.

Composite ops stay whole, so these calls are eager's for any size, any strides and any values.
"""

from __future__ import annotations

import json
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.fx import Node

from inductor_safe.build.templates import filled
from inductor_safe.compat.core import OpOverload
from inductor_safe.deployment.flat_program import FlatProgram
from inductor_safe.engines.inductor.boxed import all_hold, boxed, boxed_call, condition_text
from inductor_safe.errors import PackageError
from inductor_safe.host.determinants import package_tests

_NUMBER_TYPES: dict[type, str] = {
    **dict.fromkeys((int, torch.SymInt), "int64_t"),
    **dict.fromkeys((float, torch.SymFloat), "double"),
    **dict.fromkeys((bool, torch.SymBool), "bool"),
}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "and_": "&", "or_": "|"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# Python's arithmetic on sizes, by the function's name. The result's type converts it.
_ARITHMETIC = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()},
    **{name: f"std::{name}({{0}})" for name in ("floor", "ceil", "trunc", "abs")},
    **dict.fromkeys(("sym_float", "sym_int", "pos"), "{0}"),
    "neg": "-{0}",
    "sym_not": "!{0}",
    "sym_ite": "{0} ? {1} : {2}",
    "sym_max": "{1} > {0} ? {1} : {0}",
    "sym_min": "{1} < {0} ? {1} : {0}",
    "_sym_sqrt": "std::sqrt(double({0}))",
    "pow": "std::pow(double({0}), double({1}))",
    "truediv": "safe::true_divided({0}, {1})",
    "floordiv": "safe::floor_divided({0}, {1})",
    "mod": "int64_t{{{0}}} - safe::floor_divided({0}, int64_t{{{1}}}) * {1}",
}


def exported_calls(program: FlatProgram, constant_numbers: Mapping[str, int]) -> str:
    """`constant_numbers` gives the place of each tensor of the state among the constants."""
    calls = _Calls(program, constant_numbers)
    lines = filled(
        "inductor/exported_program",
        machine=all_hold(package_tests(of_settings=False)),
        settings=all_hold(package_tests(of_settings=True)),
        checks=list(_checks(program)),
        count=str(len(calls.slots)),
        calls=calls.lines,
    )
    return "\n".join(lines) + "\n"


def _checks(program: FlatProgram) -> Iterator[str]:
    def check(condition: str, otherwise: str) -> str:
        return f"if (!({condition})) return {json.dumps(otherwise)};"

    bound: set[sympy.Symbol] = set()
    equalities = []
    guards: list[Any] = []
    for k, node in enumerate(program.input_nodes):
        value = node.meta["val"]
        dtype = boxed(value.dtype, lambda _: None)
        wanted = f"{node} must be a dense {value.dtype} on the CPU with {value.dim()} dimensions"
        yield check(f"given.is_plain({k}, {dtype}, {value.dim()})", wanted)
        for d, size in enumerate(value.shape):
            actual, place = f"given[{k}].size({d})", f"dimension {d} of {node}"
            expr = size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
            guards = size.node.shape_env.guards if isinstance(size, torch.SymInt) else guards
            if expr.is_Symbol and expr not in bound:
                bound.add(expr)
                yield f"const int64_t {expr} = {actual};"
            else:
                equalities.append((expr, actual, place))
            if limits := program.ranges.get(expr):
                # As in torch, a lower bound of 2 may be only the tracer's, and admits 0 and 1.
                if limits.lower > 2:
                    yield check(f"{actual} >= {limits.lower}", f"{place} is below {limits.lower}")
                if limits.upper.is_Integer and limits.upper < 2**63:
                    yield check(f"{actual} <= {limits.upper}", f"{place} is above {limits.upper}")
    for expr, actual, place in equalities:
        if expr.free_symbols <= bound:
            wanted = str(expr) if expr.is_number else "in step with the other changing sizes"
            yield check(f"{actual} == {condition_text(expr)}", f"{place} must be {wanted}")
    for expr in dict.fromkeys(guard.expr for guard in guards):
        if expr.free_symbols and expr.free_symbols <= bound:
            is_small = " || ".join(f"{symbol} < 2" for symbol in sorted(expr.free_symbols, key=str))
            yield check(f"{is_small} || {condition_text(expr)}", f"export assumed that {expr}")


class _Calls:
    def __init__(self, program: FlatProgram, constant_numbers: Mapping[str, int]) -> None:
        nodes = list(program.module.graph.nodes)
        self.slots = {node: f"v[{k}]" for k, node in enumerate(nodes)}
        count = len(program.inputs)
        self.lines = [f"v[{k}].value = given[{k}];" for k in range(count)]
        for k, (name, tensor) in enumerate(program.state.items(), count):
            given = f"{constant_numbers[name]}, {str(tensor.requires_grad).lower()}"
            self.lines.append(f"safe::take_constant(v[{k}], constants, {given});")
        for node in nodes[count + len(program.state) : -1]:
            self._call(node)
            for used in (*node.all_input_nodes, node):
                if max(used.users, default=node) is node and not _number_type(used):
                    self.lines.append(f"{self.slots[used]}.forget();")
        for k, result in enumerate(nodes[-1].args[0]):
            if result is not None:
                self.lines.append(
                    f"outputs[{k}] = safe::output_of({self.slots[result]}, constants);"
                )

    def _variable(self, value: Any) -> str | None:
        if not isinstance(value, Node):
            return None
        return f"n_{value.name}" if _number_type(value) else f"{self.slots[value]}.value"

    def _call(self, node: Node) -> None:
        slot, number, target = self.slots[node], _number_type(node), node.target
        name = getattr(target, "__name__", str(target))
        if isinstance(target, OpOverload):
            call = boxed_call(target, node.args, dict(node.kwargs), self._variable)
            self.lines.append(f"safe::take({slot}, {call});")
        elif target is operator.getitem:
            whole, k = node.all_input_nodes[0], node.args[1]
            self.lines.append(f"safe::take_item({slot}, {self.slots[whole]}, {k});")
        elif number and name in _ARITHMETIC:
            text = _ARITHMETIC[name].format(*(f"({boxed(x, self._variable)})" for x in node.args))
            self.lines.append(f"const {number} n_{node.name} = {text};")
            return
        else:
            raise PackageError(f"a package cannot hold a call of {name}")
        if number:
            self.lines.append(f"const auto n_{node.name} = {slot}.value.toScalar().to<{number}>();")


def _number_type(node: Node) -> str | None:
    return _NUMBER_TYPES.get(type(node.meta.get("val")))
