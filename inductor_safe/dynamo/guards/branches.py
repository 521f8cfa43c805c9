"""Branches on a tensor's values, at which Dynamo would break the graph.

A check whose one side only raises stays in the graph, and `replay` runs the call again in Python if
it fails. A cheap test of the inputs becomes a guard, which picks between compiled graphs.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node, map_arg

from inductor_safe.compat.core import in_function_transform
from inductor_safe.compat.dynamo import (
    ConstantVariable,
    InstructionTranslatorBase,
    SymNodeVariable,
    TensorVariable,
    UserDefinedObjectVariable,
    assert_async,
    formula_of,
    truth_of,
    utils,
)
from inductor_safe.decisions import log
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import function_of, guard_together, number_of, value_at
from inductor_safe.dynamo.patching import after, before, conversion
from inductor_safe.dynamo.remedies import may_break_graph, notes, site_of
from inductor_safe.dynamo.torch_semantics.replay import rely_on_replay, written_inputs
from inductor_safe.host.plain_eager import plain_eager

# A guard may repeat these: they are cheap, draw nothing and write nothing.
_REPEATABLE = frozenset(
    {"all", "any", "sum", "max", "min", "amax", "amin", "count_nonzero", "cumsum", "diff", "isin"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "isfinite", "isnan", "isinf", "_is_all_true"}
    | {"add", "sub", "mul", "neg", "abs", "floordiv", "mod", "where", "masked_fill", "clamp"}
    | {"and_", "or_", "xor", "invert", "not_", "logical_not", "logical_and", "logical_or"}
    | {"getitem", "unsqueeze", "squeeze", "expand", "view", "reshape", "flatten", "contiguous"}
    | {"to", "bool", "int", "long", "float", "clone", "detach", "cat", "pad", "size", "numel"}
    | {"arange", "ones", "zeros", "ones_like", "zeros_like", "new_ones", "new_zeros"}
    | {"item", "truediv", "sym_float", "sym_int", "sym_not", "mean"}
)
_MOST_OPS_IN_A_TEST = 48
# Each may double the number of variants.
_MOST_TESTS = 12
# A loop that only a failing check ends would be traced for ever.
_MOST_VISITS = 128
_ENDS_OF_STRAIGHT_CODE = ("JUMP", "RETURN", "YIELD", "FOR_ITER")


@functools.lru_cache(maxsize=256)
def _function(formula: str) -> Callable[..., int]:
    return eval(formula, {"math": math, "torch": torch})


def _size(formula: str, *symbols: int) -> int:
    return _function(formula)(*symbols)


class _Test:
    """Part of a graph, as a function of the frame's inputs."""

    def __init__(self, results: list[Node]) -> None:
        self._graph, self._copies = Graph(), dict[Node, Any]()
        self._inputs: dict[Any, Node] = {}
        # Two inputs may share memory in a later call, though they do not in this one.
        self._written = {n.meta["example_value"].dtype for n in written_inputs(results[0].graph)}
        self.is_repeatable = True
        self._graph.output([self._copy(result) for result in results])

    @property
    def sources(self) -> list[Any]:
        return list(self._inputs)

    def module(self) -> GraphModule:
        return GraphModule({}, self._graph)

    def _copy(self, node: Node) -> Any:
        if node not in self._copies:
            self._copies[node] = None
            self.is_repeatable &= len(self._copies) <= _MOST_OPS_IN_A_TEST
            self._copies[node] = self._new_copy(node) if self.is_repeatable else None
        return self._copies[node]

    def _new_copy(self, node: Node) -> Any:
        value = node.meta.get("example_value")
        if isinstance(value, torch.SymInt) and value.node.has_hint():
            # It may be the size of a tensor that is costly to compute.
            formula, sources = formula_of(value)
            return self._graph.call_function(_size, (formula, *map(self._input, sources)))
        if isinstance(value, Tensor) and not value.is_inference() and value._version:
            self.is_repeatable = False
        elif node.op == "placeholder":
            argument = node.meta.get("grapharg")
            return self._input(argument and not argument.pass_arg_as_tensor and argument.source)
        elif getattr(node.target, "__name__", node.target) not in _REPEATABLE:
            self.is_repeatable = False
        args, kwargs = map_arg((node.args, node.kwargs), self._copy)
        return self._graph.create_node(node.op, node.target, args, kwargs)

    def _input(self, source: Any) -> Node:
        real = value_at(source)
        is_written = getattr(real, "dtype", None) in self._written
        self.is_repeatable &= type(real) in (Tensor, nn.Parameter, int) and not is_written
        if source not in self._inputs:
            self._inputs[source] = self._graph.placeholder(f"input_{len(self._inputs)}")
        return self._inputs[source]


def _guarded(translator: Any, test: Callable[..., bool], *operands: Any) -> Any:
    """The outcome of `test` as a constant, or None if no guard can repeat it."""
    tests: dict[Any, Any] = notes("tests of values", dict)
    is_one_too_many = conversion().has_many_variants or len(tests) >= _MOST_TESTS
    if translator.output.torch_function_mode_stack or in_function_transform():
        return None
    if not (found := _Test([operand.as_proxy().node for operand in operands])).is_repeatable:
        return None
    module, sources = found.module(), found.sources
    compute, key = module.forward, (test, module.code, *sources)
    if key in tests or (is_one_too_many and may_break_graph()):
        return tests.get(key)

    def outcome(*values: Any) -> bool | None:
        try:
            return test(*compute(*values))
        except (RuntimeError, IndexError, ZeroDivisionError) as error:
            log.debug("a test of the inputs raised %r, and is left to the program", error)
            return None

    with plain_eager():
        taken = outcome(*map(value_at, sources))
    if taken is None:
        return None
    if sources:
        text = f"the test at {translator.f_code.co_filename}:{translator.lineno} is {taken}"
        guard_together(sources, lambda *values: outcome(*values) is taken, text)
    tests[key] = ConstantVariable.create(taken)
    return tests[key]


def _only_raises(translator: Any, start: int) -> bool:
    for instruction in translator.instructions[start:]:
        if any(part in instruction.opname for part in _ENDS_OF_STRAIGHT_CODE):
            return False
        if instruction.opname == "RAISE_VARARGS":
            return True
    return False


def _checked(translator: Any, condition: Any, place: int) -> Any:
    """The outcome that does not raise, if the instruction at `place` jumps on a check."""
    jump = translator.instructions[place]
    if not jump.opname.startswith("POP_JUMP") or not jump.opname.endswith(("TRUE", "FALSE")):
        return None
    sides = translator.indexof[jump.target], place + 1
    raises_if_taken, raises_if_not = (_only_raises(translator, side) for side in sides)
    visits: Counter[Any] = notes("checks", Counter)
    visits[site := site_of(translator)] += 1
    if raises_if_taken == raises_if_not or visits[site] > _MOST_VISITS or not rely_on_replay():
        return None
    passes = jump.opname.endswith("TRUE") == raises_if_not
    holds = condition if passes else condition.call_method(translator, "logical_not", [], {})
    operands = utils.proxy_args_kwargs([holds], {})
    translator.output.create_proxy("call_function", assert_async, *operands)
    return ConstantVariable.create(passes)


def _is_tensor(variable: Any) -> bool:
    return type(variable.realize()) is TensorVariable


def _truth(translator: Any, value: Any) -> Any:
    """Dynamo's jumps take whatever they have no case for as true, such as NumPy's zero."""
    has_case = isinstance(value, TensorVariable | SymNodeVariable | UserDefinedObjectVariable)
    if has_case or value.is_python_constant():
        return None
    return ConstantVariable.create(number_of(truth_of(translator, value)))


def _decide(translator: Any) -> None:
    if (place := translator.instruction_pointer) is None:
        return
    name = translator.instructions[place].opname
    asks = "_IF_TRUE" in name or "_IF_FALSE" in name or name in ("UNARY_NOT", "TO_BOOL")
    if not asks:
        return
    condition = translator.stack[-1].realize()
    is_read = isinstance(condition, SymNodeVariable) and not condition.sym_num.node.has_hint()
    if is_read or _is_tensor(condition):
        checked = None if is_read else _checked(translator, condition, place + (name == "TO_BOOL"))
        outcome = checked or _guarded(translator, bool, condition)
    else:
        outcome = _truth(translator, condition) if "_IF_" in name else None
    if outcome is not None:
        translator.stack[-1] = outcome
        if name.endswith("OR_POP") and outcome.value == ("TRUE" in name):
            notes("results of `and` and `or`", list).append(condition)


def _put_back(_: bool, translator: Any) -> None:
    if kept := notes("results of `and` and `or`", list):
        translator.stack[-1] = kept.pop()


def _decide_item(variable: Any, translator: Any, name: str, *_: Any, **__: Any) -> Any:
    is_truth = name == "__bool__" or (name == "item" and variable.dtype == torch.bool)
    return _guarded(translator, bool, variable) if is_truth and _is_tensor(variable) else None


def _decide_equality(translator: Any, function: Any, args: Any, kwargs: Any) -> bool | None:
    is_test = function_of(function) is torch.equal and len(args) == 2
    if (
        is_test
        and all(map(_is_tensor, args))
        and (same := _guarded(translator, torch.equal, *args))
    ):
        translator.push(same)
        return True
    return None


@construct(
    "The function branches on a tensor's values, as on those of a padding mask.",
    Remedy.GUARD,
    before(InstructionTranslatorBase, "step", _decide),
    after(InstructionTranslatorBase, "step", _put_back),
    before(TensorVariable, "call_method", _decide_item),
    before(InstructionTranslatorBase, "call_function", _decide_equality),
)
def tests_of_values(wrap: Any) -> Any:
    run = wrap(lambda x, mask: x + 1 if mask.all() else x * mask, fullgraph=True)
    return [run(torch.ones(2), torch.tensor(mask)) for mask in ([1, 1], [1, 0])]
