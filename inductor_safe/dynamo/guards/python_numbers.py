"""Python's numbers, once Dynamo has made symbols of those that change."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node, Proxy
from torch.fx.node import map_aggregate

from inductor_safe.compat.core import tree_leaves
from inductor_safe.compat.dynamo import (
    BuiltinVariable,
    ConstantVariable,
    GuardBuilder,
    InstructionTranslatorBase,
    OutputGraph,
    StringFormatVariable,
    SymNodeVariable,
    TensorVariable,
    formatted,
    output_graph,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import item_types
from inductor_safe.dynamo.patching import always, around, before, is_ours
from inductor_safe.dynamo.remedies import (
    break_graph,
    leave_to_python,
    may_break_graph,
)

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_LARGEST_FLOAT = 1e308
_CONVERSIONS = ("", "!s", "!r", "!a")
_DIVISIONS = (operator.floordiv, operator.ifloordiv, operator.mod, operator.imod, divmod)
# By the end of an operation's name, the operand whose sign or size decides whether it raises.
_RAISE_BECAUSE_OF = {
    **dict.fromkeys(("div", "mod", "shift"), 1),
    **dict.fromkeys(("pow", "sqrt", "log", "log2", "int", "floor", "ceil", "trunc", "round"), 0),
}
# Guards come to hold the formulas of their results.
_DECISIONS = (
    *(operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge),
    *(torch.sym_int, math.floor, math.ceil, math.trunc, round, bool, operator.not_),
)


def _fixed(variable: Any, translator: Any) -> Any:
    """The number as a guarded constant, unless it comes from a tensor's values."""
    if isinstance(variable, StringFormatVariable):
        parts = [_fixed(part, translator) for part in variable.sym_args]
        return formatted(translator, variable.format_string, parts, variable.sym_kwargs)
    if isinstance(variable, SymNodeVariable) and variable.sym_num.node.has_hint():
        return ConstantVariable.create(variable.evaluate_expr(translator.output))
    return variable


def _round_or_format(builtin: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    if builtin.fn is not format and (builtin.fn is not round or len(args) + len(kwargs) < 2):
        return None
    args = [arg.realize() for arg in args]
    if builtin.fn is round and all(arg.is_python_constant() for arg in [*args, *kwargs.values()]):
        return None
    if builtin.fn is round and not isinstance(args[0], SymNodeVariable):
        return None
    what = f"`{builtin.fn.__name__}` of a value that changes"
    if may_break_graph() and not all(arg.is_python_constant() for arg in args):
        break_graph(what)
    fixed = [_fixed(arg, translator) for arg in args]
    if all(arg.is_python_constant() for arg in fixed) and not kwargs:
        return ConstantVariable.create(builtin.fn(*(arg.as_python_constant() for arg in fixed)))
    return leave_to_python(what)


@construct(
    "`round` with digits, or `format`, is given a number that changes.",
    Remedy.BREAK,
    before(BuiltinVariable, "call_function", _round_or_format),
    report="pytorch#198064",
)
def rounded_numbers(wrap: Any) -> Any:
    return wrap(lambda x: x.sum() / round(len(x), -1), dynamic=True)(torch.ones(17))


def _format_number(format_value: Any, translator: Any, specification: Any, flags: int) -> None:
    number, specification = translator.stack[-1].realize(), _fixed(specification, translator)
    if not isinstance(number, SymNodeVariable) or not specification.is_python_constant():
        return format_value(translator, specification, flags)
    template = f"{{{_CONVERSIONS[flags & 3]}:{specification.as_python_constant()}}}"
    # The text is made after the graph. A use of it before then breaks the graph, if it may.
    number = number if may_break_graph() else _fixed(number, translator)
    translator.stack[-1] = formatted(translator, template, [number], {})


@construct(
    "An f-string holds a number that changes.",
    Remedy.TRACE,
    around(InstructionTranslatorBase, "_format_value", _format_number),
    report="pytorch#197093, pytorch#189830",
)
def formatted_numbers(wrap: Any) -> Any:
    return wrap(lambda x: (x + 1, f"{len(x):03d}"), dynamic=True)(torch.ones(7))


def _signs_of_zeros(value: Any) -> list[float]:
    if isinstance(value, float):
        return [] if value else [math.copysign(1, value)]
    parts = (value.real, value.imag) if isinstance(value, complex) else value
    if isinstance(parts, tuple | list):
        return [sign for part in parts for sign in _signs_of_zeros(part)]
    return []


def _guard_signs(equals_match: Any, builder: Any, guard: Any, *args: Any, **kwargs: Any) -> None:
    equals_match(builder, guard, *args, **kwargs)
    if not is_ours(getattr(builder.check_fn_manager.output_graph, "compiler_fn", None)):
        return
    # Torch's own layers have too many tuples to afford this, so `dict_versions` guards those.
    if type(items := builder.get(guard)) is tuple and "BUILTIN" not in guard.source.name:
        kinds = item_types(items)
        if any(isinstance(leaf, int | float) for leaf in tree_leaves(items)):
            builder.get_guard_manager(guard).add_lambda_guard(
                lambda value: item_types(value) == kinds,
                [f"the items of {guard.name} keep their types"],
                guard.user_stack,
            )
    if signs := _signs_of_zeros(builder.get(guard)):
        builder.get_guard_manager(guard).add_lambda_guard(
            lambda value: _signs_of_zeros(value) == signs,
            [f"the zeros in {guard.name} have the signs {signs}"],
            guard.user_stack,
        )


@construct(
    "A constant 0.0 becomes -0.0, or a 1 in a tuple 1.0. Dynamo's guard takes them for the same.",
    Remedy.GUARD,
    always(GuardBuilder, "EQUALS_MATCH", _guard_signs),
)
def signed_zeros(wrap: Any) -> Any:
    run = wrap(lambda x, zero: x * zero, dynamic=False)
    return run(torch.ones(2), 0.0), run(torch.ones(2), -0.0)


def _guard_divisor(builtin: Any, translator: Any, args: Any, kwargs: Any) -> None:
    if builtin.fn in _DIVISIONS and len(args) == 2 and not isinstance(args[0], TensorVariable):
        divisor = args[1].realize()
        is_size = isinstance(divisor, SymNodeVariable) and divisor.python_type() is int
        if is_size and divisor.sym_num.node.has_hint() and divisor.sym_num == 0:  # `==` guards
            leave_to_python("a division by zero")


def _guard_unused(output: Any) -> None:
    """Nothing will compute an unused number, so a guard keeps it from coming to raise."""
    unused: set[Node] = set()
    for node in reversed(output.graph.nodes):
        if not (_is_symbolic(node) and unused.issuperset(node.users)):
            continue
        unused.add(node)
        name = getattr(node.target, "__name__", "")
        for place in (place for part, place in _RAISE_BECAUSE_OF.items() if name.endswith(part)):
            operand = node.args[place]
            number: Any = operand.meta["example_value"] if isinstance(operand, Node) else None
            if type(number) in (torch.SymInt, torch.SymFloat) and number.node.has_hint():
                _ = bool(number > 0) or bool(number < 0)  # Each comparison makes a guard.
                _ = type(number) is not torch.SymInt and bool(abs(number) < _LARGEST_FLOAT)


@construct(
    "A number that changes is a divisor. Dynamo cancels or drops it, and with it an error.",
    Remedy.GUARD,
    before(OutputGraph, "remove_unused_graphargs", _guard_unused),
    before(BuiltinVariable, "call_function", _guard_divisor),
    shown_by="aot_eager",
)
def cancelled_divisors(wrap: Any) -> Any:
    run = wrap(lambda x, n: x * (n // n))
    return [run(torch.ones(2), n) for n in (2, 3, 0)]


def _refuse_min_max(builtin: Any, translator: Any, *operands: Any) -> None:
    if any(isinstance(value, SymNodeVariable) for value in operands):
        is_rewritten = len({value.python_type() for value in operands if value is not None}) > 1
    else:
        is_rewritten = any(isinstance(value, TensorVariable) for value in operands)
    if is_rewritten:
        leave_to_python("Python's `min` or `max` of tensors, or of a float and an int")


@construct(
    "Python's `min` and `max` pick one operand. Dynamo's promote, spread NaN and split gradients.",
    Remedy.BREAK,
    before(BuiltinVariable, "_call_min_max_binary", _refuse_min_max),
)
def builtin_min_and_max(wrap: Any) -> Any:
    return wrap(lambda a, b: max(a, b))(torch.ones(()), torch.tensor(torch.nan))


class _Complex(complex):
    def __repr__(self) -> str:
        """Python's own text loses the sign of a zero."""
        return f"complex(float('{self.real}'), float('{self.imag}'))"


def _spell_out(node: Node) -> None:
    if any(type(leaf) is complex for leaf in tree_leaves((node.args, node.kwargs))):
        node.args, node.kwargs = map_aggregate(
            (node.args, node.kwargs), lambda v: _Complex(v) if type(v) is complex else v
        )
    if getattr(node.target, "__module__", None) != "_operator":
        return
    name, left = node.target.__name__, node.args[0]  # type: ignore[union-attr]
    example = left.meta.get("example_value") if isinstance(left, Node) else left
    plain = vars(operator).get(f"__{name[1:]}__") if name.startswith("i") else None
    if plain and example is not None and not hasattr(example, f"__{name}__"):
        node.target = plain  # `a += b` would bind the name `a` anew.
    if node.target is operator.pow and not isinstance(left, Node):
        node.target = pow


def _spell_out_graph(output: Any, graph: Any, *_: Any, **__: Any) -> None:
    for module in (module for module in graph.modules() if isinstance(module, GraphModule)):
        for node in module.graph.nodes:
            _spell_out(node)
        module.recompile()


@construct(
    "A graph's code writes an operator so that it means something else, as in `-2 ** x`.",
    Remedy.TRACE,
    before(OutputGraph, "call_user_compiler", _spell_out_graph),
)
def operators_as_text(wrap: Any) -> Any:
    return wrap(lambda x: (-2) ** x)(torch.arange(3))


def _hide_floats(insert_asserts: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """It passes over a node that has no example value."""
    hidden: dict[Any, Any] = {}
    floats: set[Any] = set()
    for node in module.graph.nodes:
        value = node.meta.get("example_value")
        if not isinstance(value, _SYMBOLIC):
            continue
        if floats.intersection(node.all_input_nodes) and not node.meta.get("unbacked_bindings"):
            hidden[node] = node.meta.pop("example_value")
        if node in hidden or isinstance(value, torch.SymFloat):
            floats.add(node)
    try:
        return insert_asserts(module, *args, **kwargs)
    finally:
        for node, value in hidden.items():
            node.meta["example_value"] = value


@construct(
    "Dynamo merges float arithmetic that sympy finds equal, such as `a + b - a` and `b`.",
    Remedy.TRACE,
    around(output_graph, "insert_deferred_runtime_asserts", _hide_floats),
)
def merged_float_arithmetic(wrap: Any) -> Any:
    run = wrap(lambda x, a, b: x * b + x * (a + b - a), dynamic=True)
    return run(torch.ones(2, dtype=torch.float64), 0.3, 1e-9)


def _is_symbolic(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), _SYMBOLIC)


def _roundings(node: Node) -> int:
    """How many float operations, up to two, lead to a symbolic number."""
    operands = list(filter(_is_symbolic, node.all_input_nodes))
    if not operands or not isinstance(node.meta["example_value"], torch.SymFloat):
        return 0
    if node.target is torch.sym_float:
        return _roundings(operands[0])
    inner = (n for n in operands if isinstance(n.meta["example_value"], torch.SymFloat))
    return 1 + any(n.target is not torch.sym_float and _has_operands(n) for n in inner)


def _has_operands(node: Node) -> bool:
    return any(map(_is_symbolic, node.all_input_nodes))


def _refuse_decision(output: Any, kind: str, target: Any, args: Any, *_: Any, **__: Any) -> None:
    if not any(target is decision for decision in _DECISIONS):
        return
    nodes = [arg.node for arg in args if isinstance(arg, Proxy)]
    # Sympy has nothing to rearrange in a single operation.
    if all(map(_is_symbolic, nodes)) and sum(map(_roundings, nodes)) > 1:
        leave_to_python("a comparison or rounding of arithmetic on floats that change")


@construct(
    "A condition or a size from changing floats is simplified as if floats did not round.",
    Remedy.BREAK,
    before(OutputGraph, "create_proxy", _refuse_decision),
)
def conditions_on_floats(wrap: Any) -> Any:
    run = wrap(lambda x, a, b: x + 1 if a + b - a == b else x * 3, dynamic=True)
    return run(torch.ones(1), 0.3, 1e-9)
