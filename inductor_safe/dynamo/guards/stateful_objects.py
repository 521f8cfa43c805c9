"""Objects that keep state where Dynamo cannot see it."""

from __future__ import annotations

import contextvars
import functools
import random
import threading
import types
from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    AttrSource,
    CallFunctionNoArgsSource,
    CatchErrorsWrapper,
    ConstantVariable,
    ContextVarVariable,
    InstructionTranslatorBase,
    OutputGraph,
    SideEffects,
    UserDefinedObjectVariable,
    UserFunctionVariable,
    VariableTracker,
    WrapperUserFunctionVariable,
    convert_frame,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import (
    can_guard,
    function_of,
    guard,
    guard_that,
    is_immutable,
    is_plain,
    is_programs,
    package_of,
    source_for,
)
from inductor_safe.dynamo.patching import always, around, before, conversion, is_converting
from inductor_safe.dynamo.remedies import EarlierCall, leave_to_python, notes
from inductor_safe.host import forking

# Their caches hold only what the arguments determine, and nobody writes to it.
_PURE_CACHES = ("torch", "einops")
_UNSET = object()
_SAVES_AND_TRACES: Any = convert_frame.trace_frame


class _TorchThatNeverRewinds:
    random = types.SimpleNamespace(get_rng_state=lambda: None, set_rng_state=lambda _: None)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _keep_draws(trace_frame: Any, *args: Any, **kwargs: Any) -> Any:
    """Winding the generator forward again afterwards would still lose the draws in between."""
    if is_converting():
        saver = _SAVES_AND_TRACES
        names = saver.__globals__ | {"torch": _TorchThatNeverRewinds()}
        trace_frame = types.FunctionType(saver.__code__, names, closure=saver.__closure__)
    return trace_frame(*args, **kwargs)


class _SkippedRewind:
    """Stands in for `random.setstate` until Dynamo's C++ calls it, right after a compilation."""

    def __init__(self) -> None:
        self._threads: set[int] = set()
        self._lock, self._set_state = forking.lock(), random.setstate

    def expect(self) -> None:
        with self._lock:
            if random.setstate is not self:
                self._set_state, random.setstate = random.setstate, self
            self._threads.add(threading.get_ident())

    def __call__(self, state: Any) -> None:
        if threading.get_ident() not in self._threads:
            return self._set_state(state)
        with self._lock:
            self._threads.remove(threading.get_ident())
            if not self._threads:
                random.setstate = self._set_state


_skipped_rewind = _SkippedRewind()


def _keep_pythons_draws(convert: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return convert(*args, **kwargs)
    finally:
        # Where the graph may not break, Dynamo's own model of `random` draws while it traces.
        if is_converting() and not conversion().limits:
            _skipped_rewind.expect()


@construct(
    "Another thread draws during a compilation. Dynamo rewinds torch's and Python's generators, so "
    "it draws the same numbers again.",
    Remedy.TRACE,
    always(CatchErrorsWrapper, "__call__", _keep_pythons_draws),
    always(convert_frame, "trace_frame", _keep_draws),
)
def draws_of_other_threads(wrap: Any) -> Any:
    random.seed(0)
    drawer = threading.Thread(target=lambda: (torch.rand(1), random.random()))

    @torch.compiler.assume_constant_result
    def wait_for_drawer() -> None:
        if drawer.ident is None:
            drawer.start()
            drawer.join()

    wrap(lambda x: (wait_for_drawer(), x + 1))(torch.ones(2))
    return torch.rand(1), random.random()


def _ask_the_cache(call: Any, variable: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    cached, output = variable.wrapper_obj, translator.output
    if not hasattr(cached, "cache_info") or package_of(cached.__wrapped__) in _PURE_CACHES:
        return call(variable, translator, args, kwargs)
    what = "a call through a `functools` cache"
    given = [*variable.self_args(), *args, *kwargs.values()]
    if not (can_guard(variable.source) and all(map(is_plain, given))):
        leave_to_python(what)
        return call(variable, translator, args, kwargs)

    def effects() -> tuple[int, int]:
        return output.count_calls(), _writes()[0]

    earlier = effects()
    body = VariableTracker.build(
        translator, cached.__wrapped__, AttrSource(variable.source, "__wrapped__")
    )
    traced = body.call_function(translator, args, kwargs)
    if effects() != earlier or not is_plain(traced):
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


def _refuse_effects(call: Any, translator: Any, function: Any, args: Any, kwargs: Any) -> None:
    earlier, called = _writes()[0], function_of(function)
    call(translator, function, args, kwargs)
    if _writes()[0] != earlier and (called is hasattr or (called is getattr and len(args) == 3)):
        leave_to_python("`hasattr` of an attribute whose lookup has effects")


@construct(
    "`hasattr`, or `getattr` with a default, meets a property with effects. A guard repeats them.",
    Remedy.BREAK,
    around(InstructionTranslatorBase, "call_function", _refuse_effects),
)
def lookups_with_effects(wrap: Any) -> Any:
    class Counted:
        reads = 0

        @property
        def gain(self) -> int:
            self.reads += 1
            return 2

    counted = Counted()
    return wrap(lambda x: x * getattr(counted, "gain", 1))(torch.ones(2)), counted.reads


def _guard_constant_result(variable: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    if not variable.is_constant or not is_programs(function := variable.fn):
        return None
    if all(map(is_plain, [*args, *kwargs.values()])) and not variable.self_args():
        values = [arg.as_python_constant() for arg in args]
        named = {name: arg.as_python_constant() for name, arg in kwargs.items()}
        ask = functools.partial(function, *values, **named)
        if is_immutable(answer := ask()) and ask() == answer:
            text = f"{function.__name__} gives {answer!r}"
            guard_that(source_for(ask), lambda ask: ask() == answer, text)
            return VariableTracker.build(translator, answer)
    return None


@construct(
    "A function marked with `assume_constant_result` comes to give another constant.",
    Remedy.GUARD,
    before(UserFunctionVariable, "call_function", _guard_constant_result),
)
def assumed_constants(wrap: Any) -> Any:
    gains = [2]
    gain = torch.compiler.assume_constant_result(lambda: gains[-1])
    run = wrap(lambda x: x * gain())
    run(torch.ones(2))
    gains.append(3)
    return run(torch.ones(2))


def _settings() -> list[tuple[Any, Any, Any, EarlierCall]]:
    """The variable, the value, the token and the call of each `set` that has not been reset."""
    return notes("context variables", list)


def _use_context(variable: Any, translator: Any, name: str, args: Any, kwargs: Any) -> Any:
    context = variable.cv_obj if hasattr(variable, "cv_obj") else variable.value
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
    for setting in _settings():
        setting[-1].leave_to_python()


@construct(
    "The function reads a `ContextVar`, or sets and resets one, as libraries do in eager.",
    Remedy.TRACE,
    before(ContextVarVariable, "call_method", _use_context),
    before(OutputGraph, "compile_subgraph", _refuse_lasting_settings),
)
def context_variables(wrap: Any) -> Any:
    gain = contextvars.ContextVar("gain", default=2)
    return wrap(lambda x: x * gain.get(), fullgraph=True)(torch.ones(2))
