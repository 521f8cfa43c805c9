"""Code that asks whether it is being compiled, and takes another branch if so.

transformers keeps masks that eager drops, and `nn.MultiheadAttention` leaves its fast path. So
all code outside torch's own machinery hears what it would hear in eager, wherever it is installed.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from inductor_safe.compat.dynamo import (
    IS_COMPILING,
    ConstantVariable,
    InstructionTranslatorBase,
    SkipFunctionVariable,
    TensorVariable,
    TorchInGraphFunctionVariable,
    distributions_validate,
    eval_frame,
    is_make_fx_tracing,
    mark_static_address,
    raise_observed_exception,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import (
    can_guard,
    function_of,
    guard_together,
    is_in_torch,
    next_opname,
    value_at,
)
from inductor_safe.dynamo.patching import HANDLERS, always, before, is_ours
from inductor_safe.dynamo.remedies import attempt, attempts, leave_to_python, may_break_graph
from inductor_safe.host.plain_eager import plain_eager

_ASKS = "code that asks `is_compiling()` is told yes, since eager's branch needs a graph break"
_ASK_FOR_OTHERS = ("_call_impl", "is_compiling")
# A guard may repeat these: they are cheap, draw nothing and write nothing.
_REPEATABLE = frozenset(
    {"all", "any", "sum", "eq", "ne", "lt", "le", "gt", "ge", "getitem", "to", "bool", "long"}
    | {"add", "sub", "mul", "and_", "or_", "invert", "logical_not", "arange", "cumsum", "diff"}
    | {"unsqueeze", "expand", "view", "size", "ones", "zeros", "pad", "isfinite", "isnan", "max"}
)


def _answer(variable: Any, translator: Any, *_: Any, **__: Any) -> Any:
    if translator.f_code is nn.TransformerEncoder.forward.__code__:
        return leave_to_python("the padding mask of `nn.TransformerEncoder`")
    is_machinery = is_in_torch(translator) and translator.f_code.co_name not in _ASK_FOR_OTHERS
    return None if is_machinery or not attempt(_ASKS) else ConstantVariable.create(False)


def _skip_marking(translator: Any, function: Any, *_: Any) -> Any:
    """Libraries make this call in eager only. It changes no value, and Dynamo forbids it."""
    if function_of(function) is not mark_static_address:
        return None
    translator.push(ConstantVariable.create(None))
    return True


def _ask_absent_accelerator(variable: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    """Libraries ask next whether a stream is being captured, at which Dynamo breaks the graph."""
    for device in () if args else (torch.cuda, torch.xpu):
        question = getattr(device, "is_current_stream_capturing", None)
        if question and variable.value is question and not device.is_available():
            try:
                return ConstantVariable.create(question())
            except RuntimeError:  # as in a build for CPUs
                raise_observed_exception(RuntimeError, translator)
    return None


def _repeatable(condition: Node) -> tuple[GraphModule, list[Any]] | None:
    """The condition as a function of the frame's inputs, and the sources of those."""
    needed, nodes = {condition}, list[Node]()
    for node in reversed(condition.graph.nodes):
        if node in needed:
            nodes.insert(0, node)
            needed.update(node.all_input_nodes)
    graph, copies, sources = Graph(), dict[Node, Node](), []
    for node in nodes:
        value = node.meta.get("example_value")
        if isinstance(value, Tensor) and not value.is_inference() and value._version:
            return None
        if node.op == "placeholder":
            argument = node.meta.get("grapharg")
            if argument is None or argument.pass_arg_as_tensor or not can_guard(argument.source):
                return None
            sources.append(argument.source)
        elif getattr(node.target, "__name__", node.target) not in _REPEATABLE:
            return None
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].type = None
    graph.output(copies[condition])
    return GraphModule({}, graph), sources


def _guard_branch(translator: Any) -> None:
    """Where the graph may not break, eager's branch on a tensor is decided by a guard."""
    name = next_opname(translator)
    is_jump = name.startswith("POP_JUMP") and name.endswith(("IF_TRUE", "IF_FALSE"))
    if not is_jump or not isinstance(translator.stack[-1], TensorVariable) or may_break_graph():
        return
    has_asked = any(code is translator.f_code for site in attempts() for code, _ in site)
    if not has_asked or not (found := _repeatable(translator.stack[-1].as_proxy().node)):
        return
    condition, sources = found[0].forward, found[1]
    with plain_eager():
        taken = bool(condition(*map(value_at, sources)))
    if sources:
        text = f"the branch at {translator.f_code.co_filename}:{translator.lineno} is {taken}"
        guard_together(sources, lambda *values: bool(condition(*values)) == taken, text)
    translator.stack[-1] = ConstantVariable.create(taken)


@construct(
    "Code asks `torch.compiler.is_compiling()`, in any spelling.",
    Remedy.TRACE,
    *(before(HANDLERS, question, _answer) for question in IS_COMPILING),
    before(InstructionTranslatorBase, "call_function", _skip_marking),
    before(InstructionTranslatorBase, "step", _guard_branch),
    before(SkipFunctionVariable, "call_function", _ask_absent_accelerator),
    before(TorchInGraphFunctionVariable, "call_function", _ask_absent_accelerator),
)
def is_compiling(wrap: Any) -> Any:
    return wrap(lambda x: x + torch.compiler.is_compiling())(torch.ones(2))


@construct(
    "`nn.MultiheadAttention` in eval mode leaves its fast path when it is traced.",
    Remedy.TRACE,
    before(HANDLERS, is_make_fx_tracing, lambda *_: ConstantVariable.create(False)),
)
def attention_fast_path(wrap: Any) -> Any:
    attention, x = nn.MultiheadAttention(64, 4, batch_first=True).eval(), torch.randn(3, 17, 64)
    with torch.no_grad():
        return wrap(lambda x: attention(x, x, x, need_weights=False)[0])(x)


def _keep_validation(start: Any, context: Any, callback: Any, *args: Any, **kwargs: Any) -> None:
    validates = distributions_validate()
    start(context, callback, *args, **kwargs)
    if is_ours(callback):
        torch.distributions.Distribution.set_default_validate_args(validates)


@construct(
    "The first `torch.compile` turns off the validation in `torch.distributions`, for good.",
    Remedy.TRACE,
    always(eval_frame.OptimizeContext, "__init__", _keep_validation),
)
def validation_of_distributions(wrap: Any) -> Any:
    """It shows the fault only in a process that has not compiled before."""
    return wrap(lambda scale: torch.distributions.Normal(0.0, scale).mean + 1)(-torch.ones(2))
