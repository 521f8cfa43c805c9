"""Keeps torch from rewriting the program. A patch acts only while this thread traces for us."""

from __future__ import annotations

import functools
import math
from types import ModuleType
from typing import Any

import torch

from inductor_safe.capture.layouts import SYMBOLIC
from inductor_safe.compat.dynamo import (
    BuiltinVariable,
    CatchErrorsWrapper,
    CheckpointHigherOrderVariable,
    ConvertFrameReturn,
    FrameAction,
    FrameExecStrategy,
    GuardBuilder,
    InliningInstructionTranslator,
    InstructionTranslator,
    SideEffects,
    SymNodeVariable,
    TensorVariable,
    config,
    foreach_lerp_,
    foreach_pow,
    function_handlers,
    output_graph,
    utils,
)
from inductor_safe.dynamo.library_patches import (
    answer_for_absent_accelerators,
    give_libraries_eagers_branch,
)
from inductor_safe.dynamo.patching import (
    break_graph,
    is_ours,
    may_break_graph,
    our_translator,
    wrap,
)
from inductor_safe.errors import UnsupportedTorchError


def _configure_dynamo() -> None:
    """The backend is called after tracing, too late to set Dynamo's options."""

    # `addcmul_`, `addcdiv_` and `add_` would become fused multiply-adds.
    always = {"enable_dynamo_decompositions": False}
    # The profiler's marks around Dynamo's own bytecode cost a small graph a fifth of its call.
    always |= (
        {"record_runtime_overhead": False} if hasattr(config, "record_runtime_overhead") else {}
    )
    # NumPy calls would become torch calls, and `assert` would raise RuntimeError. Without these
    # the graph breaks there, which `fullgraph=True` does not allow.
    if_graph_may_break = {"trace_numpy": False, "rewrite_assert_with_torch_assert": False}
    for option in always | if_graph_may_break:
        getattr(config, option)

    def run(original: Any, translator: Any) -> Any:
        if not is_ours(translator.output.compiler_fn):
            return original(translator)
        options = always if translator.one_graph else always | if_graph_may_break
        token = our_translator.set(translator)
        try:
            with config.patch(options):
                return original(translator)
        finally:
            our_translator.reset(token)

    wrap(InstructionTranslator, "run", run)


def _keep_functions_whole() -> None:
    """Dynamo rewrites these whatever its options say, to other roundings or another dtype."""

    def gated(handler: Any) -> Any:
        @functools.wraps(handler)
        def handle(*args: Any, **kwargs: Any) -> Any:
            return None if our_translator.get() else handler(*args, **kwargs)

        return handle

    handlers = function_handlers()
    rewritten = (torch.addcdiv, foreach_lerp_, foreach_pow, torch.full, math.radians)
    for function in rewritten:
        if function in handlers:
            handlers[function] = gated(handlers[function])


def _take_views_where_they_are_written() -> None:
    """Dynamo takes an input's `.T` after the graph if it is returned, which moves its addend."""

    def attribute(original: Any, variable: Any, translator: Any, name: str) -> Any:
        found = original(variable, translator, name)
        is_view = name in ("T", "mT", "H", "mH") and isinstance(found, TensorVariable)
        if is_view and our_translator.get() and found.requires_grad:
            found.source = None
        return found

    getter = "var_getattr" if "var_getattr" in vars(TensorVariable) else "tp_getattro_impl"
    wrap(TensorVariable, getter, attribute)


def _switch_backends_in_order() -> None:
    """Dynamo would do `torch.backends.mkldnn.enabled = False` after the graph, or not at all."""

    def store(original: Any, effects: Any, item: Any, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(item, "value", None)
        is_backend = isinstance(owner, ModuleType) and owner.__name__.startswith("torch.backends")
        if is_backend and may_break_graph():
            break_graph("a backend's setting", "The ops after it must see it.")
        return original(effects, item, *args, **kwargs)

    wrap(SideEffects, "store_attr", store)


def _leave_optimizers_to_eager() -> None:
    """Under Dynamo, `torch.optim` keeps its step count and bias corrections in float32."""

    # Every optimizer's `step` is wrapped in this one function.
    step_code = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__
    skip_this_call = ConvertFrameReturn(
        frame_exec_strategy=FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP),
        apply_to_code=False,
    )

    def convert(original: Any, converter: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if frame.f_code is step_code and is_ours(converter):
            return skip_this_call
        return original(converter, frame, *args, **kwargs)

    def check_inlineable(original: Any, function: Any) -> Any:
        if our_translator.get() and function.get_code() is step_code:
            break_graph("an optimizer's step", "A traced step rounds differently.")
        return original(function)

    wrap(CatchErrorsWrapper, "__call__", convert)
    wrap(InliningInstructionTranslator, "check_inlineable", check_inlineable)


def _leave_reentrant_checkpoints_to_eager() -> None:
    """Their own backward pass adds to `.grad` at once, and only if an argument has a gradient."""

    def call(original: Any, variable: Any, translator: Any, args: Any, kwargs: Any) -> Any:
        if may_break_graph() and torch.is_grad_enabled():
            given = kwargs.get("use_reentrant")
            if given is None or given.as_python_constant() is not False:
                break_graph("a reentrant checkpoint", "Traced, it gives other gradients.")
        return original(variable, translator, args, kwargs)

    wrap(CheckpointHigherOrderVariable, "call_function", call)


def _keep_the_encoders_fast_path() -> None:
    """Given a padding mask, `nn.TransformerEncoder` leaves out the padding unless it is traced."""

    handlers = function_handlers()
    original = handlers[torch.compiler.is_compiling]
    encoder_code = torch.nn.TransformerEncoder.forward.__code__

    @functools.wraps(original)
    def handle(variable: Any, translator: Any, *args: Any, **kwargs: Any) -> Any:
        if may_break_graph() and translator.f_code is encoder_code:
            break_graph("an encoder's padding mask", "Traced, it takes another branch.")
        return original(variable, translator, *args, **kwargs)

    handlers[torch.compiler.is_compiling] = handle


def _signs_of_zeros(value: Any) -> list[float]:
    if isinstance(value, float):
        return [] if value else [math.copysign(1, value)]
    parts = (value.real, value.imag) if isinstance(value, complex) else value
    if isinstance(parts, tuple | list):
        return [sign for part in parts for sign in _signs_of_zeros(part)]
    return []


def _tell_the_zeros_apart() -> None:
    """Dynamo guards a constant with `==`, so code made for 0.0 would serve -0.0."""

    def equals_match(original: Any, builder: Any, guard: Any, *args: Any, **kwargs: Any) -> None:
        original(builder, guard, *args, **kwargs)
        if not is_ours(getattr(builder.check_fn_manager.output_graph, "compiler_fn", None)):
            return
        if signs := _signs_of_zeros(builder.get(guard)):
            builder.get_guard_manager(guard).add_lambda_guard(
                lambda value: _signs_of_zeros(value) == signs,
                [f"the zeros in {guard.name} have the signs {signs}"],
                guard.user_stack,
            )

    wrap(GuardBuilder, "EQUALS_MATCH", equals_match)


def _keep_builtin_min_and_max() -> None:
    """They pick one operand. Dynamo's forms promote, spread NaN and split a tie's gradient."""

    def is_rewritten(operands: Any) -> bool:
        if any(isinstance(value, SymNodeVariable) for value in operands):
            return len({value.python_type() for value in operands if value is not None}) > 1
        return any(isinstance(value, TensorVariable) for value in operands)

    def pick(original: Any, builtin: Any, translator: Any, *operands: Any) -> Any:
        if may_break_graph() and is_rewritten(operands):
            break_graph("min or max", "Traced, it has another type and gradient.")
        return original(builtin, translator, *operands)

    wrap(BuiltinVariable, "_call_min_max_binary", pick)


def _keep_float_arithmetic() -> None:
    """While it adds assertions, Dynamo merges what sympy finds equal, such as `a + b - a` and `b`.

    It passes over a node that has no example value.
    """

    def insert_asserts(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        hidden: dict[Any, Any] = {}
        floats: set[Any] = set()
        for node in module.graph.nodes if our_translator.get() else ():
            value = node.meta.get("example_value")
            if not isinstance(value, SYMBOLIC):
                continue
            if floats.intersection(node.all_input_nodes) and not node.meta.get("unbacked_bindings"):
                hidden[node] = node.meta.pop("example_value")
            if node in hidden or isinstance(value, torch.SymFloat):
                floats.add(node)
        try:
            return original(module, *args, **kwargs)
        finally:
            for node, value in hidden.items():
                node.meta["example_value"] = value

    wrap(output_graph, "insert_deferred_runtime_asserts", insert_asserts)


def _let_eager_judge_errors() -> None:
    """When a fake kernel refuses a call, break the graph, so that eager raises or accepts."""

    def run_node(original: Any, *args: Any, **kwargs: Any) -> Any:
        if not may_break_graph():
            return original(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        except Exception as error:
            cause = error.__cause__ or error
            if type(cause).__module__ != "builtins":  # a signal that Dynamo has a use for
                raise
            break_graph("a call that a fake kernel refuses", str(cause))

    wrap(utils, "run_node", run_node)


PATCHES = (
    _configure_dynamo,
    _keep_functions_whole,
    _take_views_where_they_are_written,
    give_libraries_eagers_branch,
    answer_for_absent_accelerators,
    _switch_backends_in_order,
    _leave_optimizers_to_eager,
    _leave_reentrant_checkpoints_to_eager,
    _keep_the_encoders_fast_path,
    _tell_the_zeros_apart,
    _keep_builtin_min_and_max,
    _keep_float_arithmetic,
    _let_eager_judge_errors,
)


def install() -> None:
    """Apply the patches. After a failure the backend is not ours, so those applied are inert."""
    try:
        for patch in PATCHES:
            patch()
    except (AttributeError, KeyError) as error:
        hook = f"{patch.__name__.strip('_')} needs {error}"
        raise UnsupportedTorchError(f"torch {torch.__version__}: {hook}") from error
