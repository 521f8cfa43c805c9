"""Objects that keep state where Dynamo cannot see it."""

from __future__ import annotations

import contextvars
import functools
import random
from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    AttrSource,
    CallFunctionNoArgsSource,
    ConstantVariable,
    OutputGraph,
    RandomVariable,
    SideEffects,
    UserDefinedObjectVariable,
    VariableTracker,
    WrapperUserFunctionVariable,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import (
    can_guard,
    guard,
    guard_that,
    package_of,
    source_for,
)
from inductor_safe.dynamo.patching import around, before
from inductor_safe.dynamo.remedies import EarlierCall, leave_to_python, notes

_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, type)
# Their caches hold only what the arguments determine, and nobody writes to it.
_PURE_CACHES = ("torch", "einops")
_UNSET = object()


def _refuse_draw(*_: Any) -> None:
    leave_to_python("a draw from `random`")


def _refuse_shared_draw(variable: Any, *_: Any) -> None:
    if isinstance(getattr(variable.value, "__self__", None), random.Random):
        _refuse_draw()


@construct(
    "The function draws from `random`. Dynamo replays one state, and makes the number a tensor.",
    Remedy.BREAK,
    before(RandomVariable, "call_method", _refuse_draw),
    before(UserDefinedObjectVariable, "call_function", _refuse_shared_draw),
    report="pytorch#145445",
)
def random_generators(wrap: Any) -> Any:
    source = random.Random(1)
    jitter = wrap(lambda x: x * source.random())
    return [jitter(torch.ones(2)) for _ in range(3)]


def _is_immutable(value: Any) -> bool:
    if type(value) in (tuple, frozenset, torch.Size):
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE)


def _is_plain_constant(variable: Any) -> bool:
    return variable.is_python_constant() and _is_immutable(variable.as_python_constant())


def _ask_the_cache(call: Any, variable: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    cached, output = variable.wrapper_obj, translator.output
    if not hasattr(cached, "cache_info") or package_of(cached.__wrapped__) in _PURE_CACHES:
        return call(variable, translator, args, kwargs)
    what = "a call through a `functools` cache"
    given = [*variable.self_args(), *args, *kwargs.values()]
    if not (can_guard(variable.source) and all(map(_is_plain_constant, given))):
        leave_to_python(what)
        return call(variable, translator, args, kwargs)

    def effects() -> tuple[int, int]:
        return output.count_calls(), _writes()[0]

    earlier = effects()
    body = VariableTracker.build(
        translator, cached.__wrapped__, AttrSource(variable.source, "__wrapped__")
    )
    traced = body.call_function(translator, args, kwargs)
    if effects() != earlier or not _is_plain_constant(traced):
        leave_to_python(what)
        return traced
    # The body only computes a constant, so it does no harm to fill the cache now.
    values = [arg.as_python_constant() for arg in args]
    named = {name: arg.as_python_constant() for name, arg in kwargs.items()}
    answer = cached(*values, **named)
    guard_that(
        variable.source,
        lambda found: hasattr(found, "cache_info") and found(*values, **named) == answer,
        f"the cache of {cached.__name__} gives {answer!r}",
    )
    return VariableTracker.build(translator, answer)


def _writes() -> list[int]:
    return notes("writes", lambda: [0])


def _count_write(effects: Any, variable: Any, *_: Any, **__: Any) -> None:
    _writes()[0] += variable.source is not None


@construct(
    "A function with a `functools` cache has effects, or returns more than a constant.",
    Remedy.BREAK,
    around(WrapperUserFunctionVariable, "call_function", _ask_the_cache),
    before(SideEffects, "mutation", _count_write),
    before(SideEffects, "store_attr", _count_write),
    report="pytorch#152994",
)
def cached_functions(wrap: Any) -> Any:
    noise = functools.cache(lambda width: torch.randn(width))
    run = wrap(lambda x: x + noise(2))
    return run(torch.ones(2)), run(torch.ones(2))


def _settings() -> list[tuple[Any, Any, Any, EarlierCall]]:
    """The variable, the value, the token and the call of each `set` that has not been reset."""
    return notes("context variables", list)


def _use_context(variable: Any, translator: Any, name: str, args: Any, kwargs: Any) -> Any:
    context = variable.value
    if type(context) is not contextvars.ContextVar or kwargs or not can_guard(variable.source):
        return None
    guard(variable.source, "ID_MATCH")
    own = [setting for setting in _settings() if setting[0] is context]
    if name == "set" and len(args) == 1:
        token = UserDefinedObjectVariable(object())
        call = EarlierCall.now("a context variable that stays set")
        _settings().append((context, args[0], token, call))
        return token
    if name == "reset" and own and len(args) == 1 and args[0].realize() is own[-1][2]:
        _settings()[:] = [setting for setting in _settings() if setting is not own[-1]]
        return ConstantVariable.create(None)
    if name != "get" or len(args) > 1:
        return None
    if own:
        return own[-1][1]
    get = functools.partial(context.get, *[_UNSET] * len(args))
    try:
        value, source = get(), CallFunctionNoArgsSource(source_for(get))
    except LookupError:
        return None
    if value is _UNSET:
        guard(source, "ID_MATCH")
        return args[0]
    return VariableTracker.build(translator, value, source)


def _refuse_lasting_settings(*_: Any, **__: Any) -> None:
    for *_, call in _settings():
        call.leave_to_python()


@construct(
    "The function reads a `ContextVar`, or sets and resets one, as libraries do in eager.",
    Remedy.TRACE,
    before(UserDefinedObjectVariable, "call_method", _use_context),
    before(OutputGraph, "compile_subgraph", _refuse_lasting_settings),
)
def context_variables(wrap: Any) -> Any:
    gain = contextvars.ContextVar("gain", default=2)
    return wrap(lambda x: x * gain.get(), fullgraph=True)(torch.ones(2))
