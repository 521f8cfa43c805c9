"""`torch.optim`, which does other arithmetic when it is traced."""

from __future__ import annotations

from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    CatchErrorsWrapper,
    ConvertFrameReturn,
    FrameAction,
    FrameExecStrategy,
    InliningInstructionTranslator,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.patching import always, before, is_ours
from inductor_safe.dynamo.remedies import break_graph

# Every optimizer's `step` is wrapped in this one function.
_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def _skip_step(convert: Any, converter: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
    if frame.f_code is _STEP and is_ours(converter):
        with_its_callees = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
        return ConvertFrameReturn(frame_exec_strategy=with_its_callees, apply_to_code=False)
    return convert(converter, frame, *args, **kwargs)


def _refuse_step(function: Any) -> None:
    if function.get_code() is _STEP:
        break_graph("an optimizer's step")


@construct(
    "A traced `step` keeps its count and its bias corrections in float32.",
    Remedy.BREAK,
    always(CatchErrorsWrapper, "__call__", _skip_step),
    before(InliningInstructionTranslator, "check_inlineable", _refuse_step),
)
def optimizer_steps(wrap: Any) -> Any:
    weight = torch.nn.Parameter(torch.zeros(9))
    weight.grad = torch.randn(9)
    optimizer = torch.optim.Adam([weight])
    wrap(lambda: optimizer.step())()
    return weight
