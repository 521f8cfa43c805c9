"""Functions and `with` blocks that Dynamo treats as a unit of their own."""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    DynamoContext,
    GradModeVariable,
    InstructionTranslatorBase,
    InvokeSubgraphHigherOrderVariable,
    OutputGraph,
    PyCodegen,
    TorchInGraphFunctionVariable,
    UserFunctionVariable,
    eval_frame,
    keys_of_modes,
    set_keys_of_modes,
    trace_rules,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import (
    defines,
    function_of,
    is_in_program,
    is_programs,
    next_opname,
    package_of,
    type_of,
)
from inductor_safe.dynamo.patching import after, always, before, in_place_of, is_ours
from inductor_safe.dynamo.remedies import EarlierCall, attempt, leave_frame_to_python, notes

_MODES = (torch.autocast, torch.set_grad_enabled, torch.inference_mode)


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


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _has_state(function: Any) -> bool:
    cls = type(function)
    is_plain_object = defines(cls, "__call__") and not issubclass(cls, torch.nn.Module | type)
    return is_plain_object or cls is functools.partial


def _keep_bound(compile_function: Any, context: Any, function: Any) -> Any:
    if is_ours(context.callback) and _has_state(function):
        return types.MethodType(compile_function(context, call), function)
    is_method = type(function) is types.MethodType and type(function.__func__) is types.FunctionType
    # Torch itself compiles these, and looks into what it gets back.
    if not (is_method and is_ours(context.callback)) or function.__name__.endswith("_call_impl"):
        return compile_function(context, function)
    return types.MethodType(compile_function(context, function.__func__), function.__self__)


@construct(
    "A compiled method or callable object is a plain function, so a copy calls the original.",
    Remedy.TRACE,
    always(eval_frame.OptimizeContext, "__call__", _keep_bound),
    report="torchtune#2263",
)
def compiled_methods(wrap: Any) -> Any:
    layer: Any = torch.nn.Tanh()
    return wrap(layer.forward).__self__ is layer


def _modes() -> dict[Any, tuple[Any, EarlierCall]]:
    """Each object such as `torch.no_grad()` that the trace has made, with its class and call."""
    return notes("modes", dict)


def _note_mode(_: Any, translator: Any, function: Any, *__: Any) -> None:
    made = translator.stack[-1]
    if type(made) is GradModeVariable and made not in _modes():
        _modes()[made] = function_of(function), EarlierCall.now("a mode that outlives a graph")


def _check_use(translator: Any) -> None:
    name = next_opname(translator)
    if name not in ("BEFORE_WITH", "SETUP_WITH", "LOAD_ATTR", "LOAD_METHOD"):
        return
    if not issubclass(type_of(translator.stack[-1]), _MODES):
        return
    mode = translator.stack[-1].realize()
    is_bound = translator.instructions[translator.instruction_pointer + 1].opname != "POP_TOP"
    if (is_bound or name.startswith("LOAD")) and is_in_program(translator):
        leave_frame_to_python("a mode that is used as an object")
    elif _modes().get(mode, [None])[0] in (torch.no_grad, torch.enable_grad):
        mode.initial_values = [torch.is_grad_enabled()]  # These look when they are entered.


def _refuse_escape(_: Any, variable: Any) -> None:
    if type(variable) is GradModeVariable and variable in _modes():
        _modes()[variable][1].leave_to_python()


def _refuse_kept(output: Any, translator: Any, *_: Any, **__: Any) -> None:
    if not translator.current_instruction.opname.startswith("RETURN"):
        for variable in (*translator.symbolic_locals.values(), *translator.stack):
            _refuse_escape(None, variable)


@construct(
    "A mode such as `torch.no_grad()` is kept for later. Dynamo's copy of it acts at once.",
    Remedy.BREAK,
    after(InstructionTranslatorBase, "call_function", _note_mode),
    before(InstructionTranslatorBase, "step", _check_use),
    before(PyCodegen, "call_reconstruct", _refuse_escape),
    before(OutputGraph, "compile_subgraph", _refuse_kept),
)
def kept_modes(wrap: Any) -> Any:
    with torch.enable_grad():
        wrap(lambda x: (x + 1, torch.no_grad()))(torch.ones(2))
        return torch.is_grad_enabled()


# The dispatch keys of the call that is returning, if it has left a mode switched on or off.
_returning = threading.local()
_set_keys = torch.compiler.disable(set_keys_of_modes)


def _watch_modes() -> Callable[[], None]:
    modes = torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled()

    def look_again() -> None:
        if (torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled()) != modes:
            _returning.keys = keys_of_modes()

    return look_again


def _keep_modes(wrap: Any, context: Any, function: Any) -> Any:
    compiled = wrap(context, function)
    if not is_ours(context.callback) or type(compiled) is not types.FunctionType or context.export:
        return compiled
    if _watch_modes not in context.enter_exit_hooks:
        context.enter_exit_hooks.append(_watch_modes)

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            result = compiled(*args, **kwargs)
        finally:  # A graph that raises leaves its regions open, and Dynamo rightly closes those.
            keys = _returning.__dict__.pop("keys", None)
        if keys:
            _set_keys(keys)
        return result

    return in_place_of(compiled, call)


@construct(
    "A function returns with autocast or inference mode switched on or off. Dynamo undoes that.",
    Remedy.TRACE,
    always(DynamoContext, "__call__", _keep_modes),
)
def lasting_modes(wrap: Any) -> Any:
    with torch.autocast("cpu"):
        wrap(lambda x: (x + 1, torch.set_autocast_enabled("cpu", False)))(torch.ones(2))
        return torch.is_autocast_enabled("cpu")
