"""Functions that Dynamo treats as a unit of their own."""

from __future__ import annotations

import types
from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    InvokeSubgraphHigherOrderVariable,
    TorchInGraphFunctionVariable,
    UserFunctionVariable,
    eval_frame,
    trace_rules,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import is_programs, package_of
from inductor_safe.dynamo.patching import always, before, is_ours
from inductor_safe.dynamo.remedies import attempt


def _inline_region(variable: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    return args[0].call_function(translator, list(args[1:]), kwargs)


@construct(
    "A `nested_compile_region` is traced once, and reused where the state that it read differs.",
    Remedy.TRACE,
    before(InvokeSubgraphHigherOrderVariable, "call_function", _inline_region),
    report="pytorch#192905, pytorch#191821",
)
def nested_regions(wrap: Any) -> Any:
    class Block(torch.nn.Module):
        def __init__(self, gated: bool) -> None:
            super().__init__()
            self.gated = gated

        @torch.compiler.nested_compile_region
        def activate(self, x: Any) -> Any:
            return x.sigmoid() if self.gated else x.relu()

        @torch.compiler.nested_compile_region
        def forward(self, x: Any) -> Any:
            return self.activate(x) - 0.5

    return wrap(torch.nn.Sequential(Block(True), Block(False)))(torch.ones(2))


def _trace_into(variable: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    function = variable.value
    is_python = isinstance(function, types.FunctionType) and is_programs(function)
    # The functions of einops depend on nothing but their arguments.
    if not is_python or package_of(function) == "einops":
        return None
    if not trace_rules.is_callable_allowed(function):
        return None
    if not attempt("Python state that an `allow_in_graph` function reads is read only once"):
        return None
    inlined = UserFunctionVariable(function, source=variable.source)
    return inlined.call_function(translator, args, kwargs)


@construct(
    "An `allow_in_graph` function reads or changes Python state, which then is neither guarded "
    "nor replayed.",
    Remedy.TRACE,
    before(TorchInGraphFunctionVariable, "call_function", _trace_into),
    shown_by="aot_eager",
)
def functions_allowed_in_graphs(wrap: Any) -> Any:
    factors = [2]
    scale = torch.compiler.allow_in_graph(lambda x: x * factors[-1])
    run = wrap(lambda x: scale(x))
    run(torch.ones(2))
    factors.append(3)
    return run(torch.ones(2))


def _keep_bound(compile_function: Any, context: Any, function: Any) -> Any:
    is_method = type(function) is types.MethodType and type(function.__func__) is types.FunctionType
    # Torch itself compiles these, and looks into what it gets back.
    if not (is_method and is_ours(context.callback)) or function.__name__.endswith("_call_impl"):
        return compile_function(context, function)
    return types.MethodType(compile_function(context, function.__func__), function.__self__)


@construct(
    "A compiled method is a plain function, so a copy of its object still calls the original's.",
    Remedy.TRACE,
    always(eval_frame.OptimizeContext, "__call__", _keep_bound),
    report="torchtune#2263",
)
def compiled_methods(wrap: Any) -> Any:
    layer: Any = torch.nn.Tanh()
    return wrap(layer.forward).__self__ is layer
