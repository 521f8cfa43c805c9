"""Code that asks whether it is being compiled, and takes another branch if so.

transformers keeps masks that eager drops, and `nn.MultiheadAttention` leaves its fast path. So
all code outside torch's own machinery hears what it would hear in eager, wherever it is installed.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
from typing import Any

import torch
from torch import nn
from torch.distributions.utils import lazy_property

from inductor_safe.compat.dynamo import (
    IS_COMPILING,
    ConstantVariable,
    InstructionTranslatorBase,
    SkipFunctionVariable,
    TorchInGraphFunctionVariable,
    VariableTracker,
    distributions_validate,
    eval_frame,
    is_make_fx_tracing,
    mark_static_address,
    raise_observed_exception,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import (
    function_of,
    is_in_torch,
    source_for,
    type_of,
)
from inductor_safe.dynamo.patching import HANDLERS, always, before, is_converting, is_ours
from inductor_safe.dynamo.remedies import attempt, leave_to_python

_ASKS = "code that asks `is_compiling()` is told yes, since eager's branch needs a graph break"
_ASK_FOR_OTHERS = ("_call_impl", "is_compiling")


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


@construct(
    "Code asks `torch.compiler.is_compiling()`, in any spelling.",
    Remedy.TRACE,
    *(before(HANDLERS, question, _answer) for question in IS_COMPILING),
    before(InstructionTranslatorBase, "call_function", _skip_marking),
    before(SkipFunctionVariable, "call_function", _ask_absent_accelerator),
    before(TorchInGraphFunctionVariable, "call_function", _ask_absent_accelerator),
)
def is_compiling(wrap: Any) -> Any:
    return wrap(lambda x: x + torch.compiler.is_compiling())(torch.ones(2))


def _leave_the_flag_down(raise_flag: Any) -> Any:
    return contextlib.nullcontext() if is_converting() else raise_flag()


@construct(
    "While one thread compiles, `is_compiling()` is true in every other.",
    Remedy.TRACE,
    always(torch.compiler, "_compile_session_context", _leave_the_flag_down),
)
def is_compiling_in_other_threads(wrap: Any) -> Any:
    heard: list[bool] = []
    asker = threading.Thread(target=lambda: heard.append(torch.compiler.is_compiling()))

    @torch.compiler.assume_constant_result
    def wait_for_asker() -> None:
        if asker.ident is None:
            asker.start()
            asker.join()

    wrap(lambda x: (wait_for_asker(), x + 1))(torch.ones(2))
    return heard


@construct(
    "`nn.MultiheadAttention` in eval mode leaves its fast path when it is traced.",
    Remedy.TRACE,
    before(HANDLERS, is_make_fx_tracing, lambda *_: ConstantVariable.create(False)),
)
def attention_fast_path(wrap: Any) -> Any:
    attention, x = nn.MultiheadAttention(64, 4, batch_first=True).eval(), torch.randn(3, 17, 64)
    with torch.no_grad():
        return wrap(lambda x: attention(x, x, x, need_weights=False)[0])(x)


# Set while we have kept on what another backend's first `torch.compile` would have turned off.
_has_kept_validation = threading.Event()


def _keep_validation(start: Any, context: Any, callback: Any, *args: Any, **kwargs: Any) -> None:
    validates = distributions_validate()
    start(context, callback, *args, **kwargs)
    if is_ours(callback) and validates != distributions_validate():
        torch.distributions.Distribution.set_default_validate_args(validates)
        _has_kept_validation.set()
    elif not is_ours(callback) and _has_kept_validation.is_set():
        torch.distributions.Distribution.set_default_validate_args(False)
        _has_kept_validation.clear()


def _help_validation(translator: Any, function: Any, args: Any, kwargs: Any) -> bool | None:
    """It asks two things about each parameter, at which Dynamo breaks the graph or fails."""
    called, constraints = function_of(function), torch.distributions.constraints
    if called is constraints.is_dependent and len(args) == 1:
        is_dependent = issubclass(type_of(args[0]), type(constraints.dependent))
        translator.push(ConstantVariable.create(is_dependent))
        return True
    if (
        called is getattr
        and translator.f_code is torch.distributions.Distribution.__init__.__code__
    ):
        found = inspect.getattr_static(function_of(args[0]), args[1].as_python_constant(), None)
        if isinstance(found, lazy_property) and issubclass(type_of(args[0]), type):
            translator.push(VariableTracker.build(translator, found, source_for(found)))
            return True
    return None


@construct(
    "The first `torch.compile` turns off the validation in `torch.distributions`, for good.",
    Remedy.TRACE,
    always(eval_frame.OptimizeContext, "__init__", _keep_validation),
    before(InstructionTranslatorBase, "call_function", _help_validation),
)
def validation_of_distributions(wrap: Any) -> Any:
    """It shows the fault only in a process that has not compiled before."""
    return wrap(lambda scale: torch.distributions.Normal(0.0, scale).mean + 1)(-torch.ones(2))
