"""Python that eager runs in the backward pass, and Dynamo traces with the forward pass."""

from __future__ import annotations

import dis
import functools
import types
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from inductor_safe.compat.core import in_function_transform, tree_leaves
from inductor_safe.compat.dynamo import (
    AttrSource,
    AutogradFunctionVariable,
    CheckpointHigherOrderVariable,
    GradModeVariable,
    NestedUserFunctionVariable,
    SymNodeVariable,
    TensorVariable,
    TorchInGraphFunctionVariable,
    UserFunctionVariable,
    VariableTracker,
    eval_frame,
    get_eval_frame_callback,
    utils,
    wrap_fx_proxy,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import (
    fakes_of,
    guard,
    is_programs,
    shares_memory,
    source_for,
    type_of,
)
from inductor_safe.dynamo.patching import around, before, once, our_call
from inductor_safe.dynamo.remedies import leave_to_python, may_break_graph
from inductor_safe.dynamo.torch_semantics.regions import call
from inductor_safe.fallback.eager_graph import whole_function

_METHODS = ("forward", "setup_context", "backward", "vjp", "jvp", "vmap")
_PURE_BUILTINS = frozenset(
    {"abs", "all", "any", "bool", "enumerate", "float", "int", "isinstance", "len", "list", "max"}
    | {"min", "range", "reversed", "sum", "tuple", "zip", "ValueError", "RuntimeError"}
)
_PURE_MODULES = ("torch", "math", "torch.nn.functional")
_WRITES = ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME")
# What a tensor or torch keeps besides the values that a graph is given.
_STATE = frozenset(
    {"grad", "grad_fn", "is_leaf", "retains_grad", "_version", "_base", "data_ptr", "__dict__"}
    | {"backward", "register_hook", "retain_grad", "backends", "distributed"}
)
_CONSTANTS = (int, float, str, type(None), torch.dtype)


def _methods(cls: Any) -> Iterator[tuple[str, Any]]:
    for name in _METHODS:
        if (method := getattr(cls, name)) is not getattr(torch.autograd.Function, name):
            yield name, method


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _is_self_contained(function: Any) -> bool:
    if not isinstance(function, types.FunctionType):
        return False
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    are_constant = all(isinstance(value, int | float | str | None) for value in defaults)
    return are_constant and _reads_only_arguments(function.__code__, function.__globals__)


def _reads_only_arguments(code: types.CodeType, global_values: dict[str, Any]) -> bool:
    """It may call torch and `math`."""
    for instruction in _instructions(code):
        name = instruction.argval
        is_attribute = instruction.opname.endswith(("_ATTR", "_METHOD"))
        if instruction.opname in _WRITES or (is_attribute and name in _STATE):
            return False
        if instruction.opname == "LOAD_GLOBAL" and name not in global_values:
            if name not in _PURE_BUILTINS:
                return False
        elif instruction.opname == "LOAD_GLOBAL":
            value = global_values[name]
            if not isinstance(value, types.ModuleType) or value.__name__ not in _PURE_MODULES:
                return False
    return not code.co_freevars


def _is_graph_value(variable: Any) -> bool:
    if isinstance(variable, TensorVariable | SymNodeVariable):
        return True
    is_constant = variable.is_python_constant()
    return is_constant and isinstance(variable.as_python_constant(), _CONSTANTS)


def _is_differentiated(args: Any, kwargs: Any) -> bool:
    tensors = (arg for arg in [*args, *kwargs.values()] if isinstance(arg, TensorVariable))
    needs_gradient = any(tensor.requires_grad is not False for tensor in tensors)
    return (torch.is_grad_enabled() and needs_gradient) or in_function_transform()


def _keeps_unsaved(node: Any) -> bool:
    """`backward` sees later writes to an argument or a result that is an attribute of `ctx`."""
    results = fakes_of(node)
    reachable = [*results, *(fake for given in node.all_input_nodes for fake in fakes_of(given))]
    kept = tree_leaves([getattr(result.grad_fn, "__dict__", {}) for result in results])
    return any(
        isinstance(value, torch.Tensor) and shares_memory(value, other)
        for value in kept
        for other in reachable
    )


def _call_as_written(variable: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    cls = variable.fn_cls
    if is_programs(cls) and any("apply" in vars(c) for c in cls.__mro__ if is_programs(c)):
        leave_to_python("an `autograd.Function` that has an `apply` of its own")
    if not is_programs(cls) or not _is_differentiated(args, kwargs):
        return None
    methods = dict(_methods(cls))
    is_closed = all(map(_is_self_contained, methods.values()))
    if is_closed and not kwargs and all(map(_is_graph_value, args)):
        for name in methods:
            guard(AttrSource(source_for(cls), name), "CLOSURE_MATCH")
        operands = utils.proxy_args_kwargs(args, {})
        proxy = translator.output.create_proxy("call_function", whole_function(cls), *operands)
        result = wrap_fx_proxy(translator, proxy)
        if _keeps_unsaved(proxy.node):
            leave_to_python("an `autograd.Function` that keeps a tensor without saving it")
        return result
    names = {name for method in methods.values() for name in method.__code__.co_names}
    if may_break_graph() or in_function_transform() or "set_materialize_grads" in names:
        leave_to_python("an `autograd.Function` that reaches Python state")
    return None


@construct(
    "A traced `autograd.Function` loses its derivatives under `torch.func`, its second "
    "derivatives and `set_materialize_grads`, and its `backward` reads Python state too early.",
    Remedy.BREAK,
    before(AutogradFunctionVariable, "call_apply", _call_as_written),
    report="pytorch#193279, pytorch#192985, pytorch#118396",
)
def custom_derivatives(wrap: Any) -> Any:
    class Rounded(torch.autograd.Function):
        forward = staticmethod(lambda x: x.round())
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, gradient: gradient)

    return wrap(lambda x: torch.func.grad(lambda x: Rounded.apply(x).sum())(x))(torch.ones(2))


def _without_gradients(apply: Any, variable: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    if not is_programs(variable.fn_cls) or _is_differentiated(args, kwargs):
        return apply(variable, translator, args, kwargs)
    mode = GradModeVariable.create(translator, False)
    mode.enter(translator)

    def wrapped(output: Any) -> Any:
        """An argument that `forward` hands back comes out as another tensor."""
        if not any(
            isinstance(arg, TensorVariable) and arg.realize() is output.realize() for arg in args
        ):
            return output
        name, operands = ("detach", []) if output.requires_grad else ("view_as", [output])
        return output.call_method(translator, name, operands, {})

    try:
        result = apply(variable, translator, args, kwargs)
        if type_of(result) is tuple:
            return VariableTracker.build(translator, tuple(map(wrapped, result.items)))
        return wrapped(result)
    finally:
        mode.exit(translator)


@construct(
    "No argument of an `autograd.Function` has a gradient, and Dynamo leaves gradients on inside.",
    Remedy.TRACE,
    around(AutogradFunctionVariable, "call_apply", _without_gradients),
)
def gradients_inside_forward(wrap: Any) -> Any:
    weight = torch.ones(2, requires_grad=True)

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * weight)

    return wrap(lambda x: Scaled.apply(x))(torch.ones(2)).requires_grad


def _check_checkpoint(variable: Any, translator: Any, args: Any, kwargs: Any) -> None:
    if not torch.is_grad_enabled():
        return
    given = kwargs.get("use_reentrant")
    if given is None or given.as_python_constant() is not False:
        # It adds to `.grad` at once, and only if an argument has a gradient.
        return leave_to_python("a checkpoint with `use_reentrant=True`")
    function, *operands = (arg.realize() for arg in args)
    if type(function) is UserFunctionVariable:
        is_closed = _is_self_contained(function.fn)
    elif isinstance(function, NestedUserFunctionVariable):
        is_closed = not (function.defaults or function.kwdefaults)
        is_closed &= _reads_only_arguments(function.get_code(), function.get_globals())
    else:
        is_closed = isinstance(function, TorchInGraphFunctionVariable)
    if not (is_closed and all(map(_is_graph_value, (*operands, *kwargs.values())))):
        leave_to_python("a checkpoint that reaches Python state")


def _with_compiled_body(untraced: Any, callback: Any, args: Any, kwargs: Any) -> Any:
    """Torch would run the function uncompiled. Compiled, its guards run in both passes."""
    context = our_call.get() and our_call.get()()
    # Contexts may differ between the two passes, which must save the same tensors.
    if args and context and context.callback is callback and "context_fn" not in kwargs:
        if "inductor_safe_call" not in vars(context):
            context.inductor_safe_call = context(call)
        args = functools.partial(context.inductor_safe_call, args[0]), *args[1:]
    return untraced(*args, **kwargs)


def _compile_bodies() -> None:
    plain = vars(checkpoint)["__wrapped__"]
    run = torch.compiler.disable(functools.partial(_with_compiled_body, plain))

    def start(*args: Any, **kwargs: Any) -> Any:
        return run(get_eval_frame_callback(), args, kwargs)

    eval_frame.skip_code(start.__code__)
    vars(plain)["__dynamo_disable"] = start  # what `checkpoint` calls


@construct(
    "A checkpoint is reentrant, or reads Python state, which may change before the backward pass.",
    Remedy.BREAK,
    once(_compile_bodies),
    before(CheckpointHigherOrderVariable, "call_function", _check_checkpoint),
)
def checkpoints(wrap: Any) -> Any:
    weight = torch.ones(2, requires_grad=True)
    run = wrap(lambda x: checkpoint(lambda t: t * weight, x, use_reentrant=True))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        return run(torch.ones(2)).requires_grad
