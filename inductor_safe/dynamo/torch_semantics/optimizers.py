"""`torch.optim`, which does other arithmetic when it is traced."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    CatchErrorsWrapper,
    ConvertFrameReturn,
    FrameAction,
    FrameExecStrategy,
    InliningInstructionTranslator,
    VariableBuilder,
    always_run,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.patching import always, before, wrappers_of_ours
from inductor_safe.dynamo.remedies import arguments_of, break_graph

# Every optimizer's `step` is wrapped in this one function.
_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def _code_that_calls(run: Callable[..., Any]) -> types.CodeType:
    """Code with the arguments and the one free variable of `_STEP`, so that it can stand in."""
    func = None

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        stand_in: Any = "run"
        return stand_in(func, args, kwargs)

    code = wrapper.__code__
    return code.replace(co_consts=tuple(run if x == "run" else x for x in code.co_consts))


def _replace_step(convert: Any, converter: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
    """Nothing of a step is traced. Its Python runs as it is, around an update of the backend's."""
    wrappers = wrappers_of_ours(converter) if frame.f_code is _STEP else []
    if not wrappers:
        return convert(converter, frame, *args, **kwargs)
    steps = getattr(wrappers[-1], "optimizer_steps", None)
    if steps is None or _STEP.co_freevars != ("func",) or _STEP.co_cellvars:
        with_its_callees = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
        return ConvertFrameReturn(frame_exec_strategy=with_its_callees, apply_to_code=False)
    fused = steps(**arguments_of(converter))
    hooked = functools.cache(lambda func: torch.optim.Optimizer.profile_hook_step(fused(func)))
    run = torch.compiler.disable(lambda func, args, kwargs: hooked(func)(*args, **kwargs))
    return always_run(_code_that_calls(run), instead_of=_STEP)


def _refuse_step(function: Any) -> None:
    if function.get_code() is _STEP:
        break_graph("an optimizer's step")


def _as_any_object(builder: Any, value: Any) -> Any:
    """Dynamo's own model of an optimizer sets `capturable`, and leaves most guards out."""
    is_optimizer = issubclass(type(value), torch.optim.Optimizer)
    return builder.wrap_user_defined(value) if is_optimizer else None


@construct(
    "A traced `step` keeps its count and its bias corrections in float32.",
    Remedy.BREAK,
    before(VariableBuilder, "_wrap", _as_any_object),
    always(CatchErrorsWrapper, "__call__", _replace_step),
    before(InliningInstructionTranslator, "check_inlineable", _refuse_step),
)
def optimizer_steps(wrap: Any) -> Any:
    weight = torch.nn.Parameter(torch.zeros(9))
    weight.grad = torch.randn(9)
    optimizer = torch.optim.Adam([weight])
    wrap(lambda: optimizer.step())()
    return weight
