"""How many variants of a function are compiled, and what happens after that.

The recompile limit is the user's, for the variants that Dynamo itself would compile. Those that
exist because of a guard of ours have a bound of their own. A wrapper that many functions share is
counted for each of them apart, and other backends have counts and skipped frames of their own.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    CatchErrorsWrapper,
    ConvertFrameReturn,
    FrameAction,
    FrameExecStrategy,
    code_context,
    config,
    convert_frame,
    eval_frame,
    new_cache_region,
)
from inductor_safe.decisions import Cause, SourceLine
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.patching import always, conversion, is_converting, is_ours
from inductor_safe.dynamo.remedies import report_fallback
from inductor_safe.fallback.fallback import because

# Beyond this many variants, a test of values breaks the graph instead of adding more.
_MANY_VARIANTS = 24
_MOST_UNCOUNTED = 40
# Dynamo keeps compiled code, skipped frames and counts apart by region.
_OUR_REGION, _SHARED_REGION = new_cache_region(), -1


@dataclasses.dataclass(frozen=True)
class _Variant:
    owner: tuple[Any, ...]
    our_guards: tuple[str, ...]
    is_counted: bool


def _owner(frame: Any) -> tuple[Any, ...]:
    """What tells apart the functions, and the kinds of callable, that share the frame's code."""
    code, values = frame.f_code, frame.f_locals
    found: list[Any] = []
    for value in map(values.get, (*code.co_varnames[:1], *code.co_freevars)):
        value = value.func if isinstance(value, functools.partial) else value
        if isinstance(value, types.MethodType):
            found.append(type(value.__self__))
            value = value.__func__
        if isinstance(value, types.FunctionType):
            found.append(getattr(inspect.unwrap(value), "__code__", None))
        elif callable(value):
            found.append(type(value))
    return tuple(found)


def _variant(entry: Any) -> _Variant | None:
    return getattr(entry.guard_manager, "inductor_safe_variant", None)


def _fails_our_guard(entry: Any, variant: _Variant, frame: Any) -> bool:
    reasons = entry.guard_manager.check_verbose(frame.f_locals).verbose_code_parts
    return any(reason.startswith(variant.our_guards) for reason in reasons)


def _count(count: Any, frame: Any, entries: list[Any], total: int = 0) -> Any:
    if not is_converting():
        return count(frame, entries, total)
    owner, now = _owner(frame), conversion()
    own = [(entry, v) for entry in entries if (v := _variant(entry)) and v.owner == owner]
    counted = [entry for entry, variant in own if variant.is_counted]
    now.has_many_variants = len(own) >= _MANY_VARIANTS
    now.is_counted = len(own) - len(counted) >= _MOST_UNCOUNTED or not any(
        _fails_our_guard(entry, variant, frame) for entry, variant in own
    )
    # One entry stays, so that Dynamo still logs why it compiles again.
    return count(frame, counted if now.is_counted else counted[: config.recompile_limit > 1], total)


def _run_uncompiled(converter: Any, code: types.CodeType) -> Any:
    source = SourceLine(code.co_filename, code.co_firstlineno, code.co_name)
    detail = "torch._dynamo.config.recompile_limit raises it"
    report_fallback(converter, because(Cause.RECOMPILE_LIMIT, detail, source))
    compiles_nothing = FrameExecStrategy(FrameAction.RUN_ONLY, FrameAction.RUN_ONLY)
    return ConvertFrameReturn(frame_exec_strategy=compiles_nothing, apply_to_code=False)


def _convert(convert: Any, converter: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_converting():
        return convert(converter, frame, *args, **kwargs)
    owner, inner = _owner(frame), converter._torchdynamo_orig_backend
    limit = getattr(inner, "_recompile_limit", None) or config.recompile_limit
    key = (
        owner,
        limit,
        config.accumulated_recompile_limit,
        eval_frame.get_eval_frame_isolate_recompiles_id(),
    )
    spent = code_context.get_context(frame.f_code).setdefault("inductor_safe_spent", set())
    if key in spent and hasattr(inner, "_inner_convert") and not config.fail_on_recompile_limit_hit:
        return _run_uncompiled(converter, frame.f_code)
    converted = convert(converter, frame, *args, **kwargs)
    if converted.guarded_code:
        texts = tuple(text for made in conversion().guards for text in made.code_list or ())
        variant = _Variant(owner, texts, conversion().is_counted)
        converted.guarded_code.guard_manager.inductor_safe_variant = variant
    elif converted.frame_exec_strategy.cur_action == FrameAction.RUN_ONLY:
        spent.add(key)
        return _run_uncompiled(converter, frame.f_code)
    return converted


def _use_our_region(initialise: Any, context: Any, *args: Any, **kwargs: Any) -> None:
    initialise(context, *args, **kwargs)
    if is_ours(context.callback) and context._isolate_recompiles_id == _SHARED_REGION:
        context._isolate_recompiles_id = _OUR_REGION


@construct(
    "Our guards, or the functions that share a wrapper, would use up the recompile limit.",
    Remedy.GUARD,
    always(convert_frame, "compute_cache_size", _count),
    always(CatchErrorsWrapper, "__call__", _convert),
    always(eval_frame.OptimizeContext, "__init__", _use_our_region),
)
def shared_wrappers(wrap: Any) -> Any:
    def wrapped(function: Any) -> Any:
        return wrap(lambda x: function(x), fullgraph=True)

    with config.patch(recompile_limit=1):
        return [wrapped(f)(torch.ones(2)) for f in (lambda x: x + 1, lambda x: x * 3)]
