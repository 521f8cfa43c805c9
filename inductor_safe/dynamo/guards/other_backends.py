"""Code that another backend has compiled, which must never run in a call of ours.

Dynamo takes cached code of any backend in its run-only mode. That mode holds below a frame that has
reached the recompile limit, and under the stance `eager_on_recompile`. So the code of other
backends gets one more guard, which holds everywhere but in our calls.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    CatchErrorsWrapper,
    debug_get_cache_entry_list,
    eval_frame,
    innermost_compiled_call,
    input_codes,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.patching import always, is_ours, once, our_call


def _enter_our_call(context: weakref.ref[Any]) -> Callable[[], None]:
    return functools.partial(our_call.reset, our_call.set(context))


def _mark_our_calls(initialise: Any, context: Any, *args: Any, **kwargs: Any) -> None:
    initialise(context, *args, **kwargs)
    if is_ours(context.callback):
        context.enter_exit_hooks.append(functools.partial(_enter_our_call, weakref.ref(context)))


def _may_run_here(_: Any) -> bool:
    # A function of ours may call one that was compiled with another backend.
    return not (our_call.get() and is_ours(innermost_compiled_call()))


def _keep_out(guards: Any) -> None:
    guards.root.add_lambda_guard(_may_run_here, ["the call is not inductor_safe's"], None)


def _keep_out_new_code(convert: Any, converter: Any, *args: Any, **kwargs: Any) -> Any:
    converted = convert(converter, *args, **kwargs)
    if converted.guarded_code and not is_ours(converter):
        _keep_out(converted.guarded_code.guard_manager)
    return converted


def _keep_out_earlier_code() -> None:
    for code in filter(None, (reference() for reference in input_codes.seen)):
        for entry in debug_get_cache_entry_list(code):
            if getattr(entry.guard_manager, "root", None):  # None once Dynamo has dropped it
                _keep_out(entry.guard_manager)


@construct(
    "Past the recompile limit, and under the stance `eager_on_recompile`, a call runs what any "
    "backend has compiled.",
    Remedy.GUARD,
    always(eval_frame.OptimizeContext, "__init__", _mark_our_calls),
    always(CatchErrorsWrapper, "__call__", _keep_out_new_code),
    once(_keep_out_earlier_code),
)
def code_of_other_backends(wrap: Any) -> Any:
    def double(x: Any) -> Any:
        return x * 2

    torch.compile(double, backend=lambda graph, inputs: lambda x: (x * 3,))(torch.ones(2))
    run = wrap(double)
    with torch.compiler.set_stance("eager_on_recompile"):
        return run(torch.ones(2))
