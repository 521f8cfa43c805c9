"""Runs a function uncompiled where compiling makes it no faster. Both give the same bits.

Real calls are timed, guards included, and none is made twice. Each range of sizes has a verdict of
its own, which is tried again at growing intervals.
"""

from __future__ import annotations

import contextvars
import math
import statistics
import time
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from inductor_safe.compat.core import get_sequence_nr, top_saved_tensors_default_hooks
from inductor_safe.compat.dynamo import (
    DynamoContext,
    eval_frame,
    get_eval_frame_callback,
    has_default_stance,
)
from inductor_safe.compat.kernels import profiler_enabled
from inductor_safe.decisions import SLOWER, Cause
from inductor_safe.dynamo.patching import always, in_place_of, is_ours, wrappers_of_ours
from inductor_safe.dynamo.remedies import arguments_of, report_fallback
from inductor_safe.fallback.fallback import because
from inductor_safe.kernels.tuning import tuner

# Below this share of eager's time, a few pairs settle it, and little of the gain is lost.
_CLEARLY_FASTER, _FEW_PAIRS, _PAIRS = 0.9, 3, 15
_CALLS_BEFORE_A_TRIAL, _FIRST_INTERVAL, _GROWTH = 24, 256, 4
_LONGEST_TRIAL = 256
_CONTAINERS = (list, tuple, dict)
_MOST_ITEMS = 8  # that are looked at in a container


class Race:
    """The two ways of making the calls of one range of sizes."""

    def __init__(self) -> None:
        self.countdown: float = _CALLS_BEFORE_A_TRIAL
        self.is_eager = False
        self._interval, self._sizes_confirmed = _FIRST_INTERVAL, tuner.sizes_confirmed
        self._unpaired: dict[int, float] = {}  # by size, the time of a compiled call
        self._ratios: list[float] = []

    def wait_for_tuning(self) -> None:
        """While tuning goes on, compiled calls are getting faster, and only they let it go on."""
        if self._sizes_confirmed != tuner.sizes_confirmed and not self.is_eager:
            self._sizes_confirmed, self._ratios, self._unpaired = tuner.sizes_confirmed, [], {}
            self.countdown = _CALLS_BEFORE_A_TRIAL

    def wants_eager(self, size: int) -> bool:
        return _rounded(size) in self._unpaired

    def note(self, size: int, seconds: float, *, was_eager: bool) -> float | None:
        """The compiled time over eager's, if this call ends the trial."""
        if not was_eager:
            self._unpaired[_rounded(size)] = seconds
        elif compiled := self._unpaired.pop(_rounded(size), None):
            self._ratios.append(compiled / seconds)
        ratios = list(self._ratios)
        is_clear = len(ratios) >= _FEW_PAIRS and statistics.median(ratios) < _CLEARLY_FASTER
        if not (is_clear or len(ratios) >= _PAIRS or self.countdown < -_LONGEST_TRIAL):
            return None
        ratio = statistics.median(ratios) if len(ratios) >= _FEW_PAIRS else 0.0
        self.is_eager, self._ratios, self._unpaired = ratio > SLOWER, [], {}
        self.countdown, self._interval = self._interval, self._interval * _GROWTH
        return ratio

    def stay_compiled(self) -> None:
        self.countdown, self.is_eager = math.inf, False


# The race that a call is part of, and our callback if that call runs uncompiled.
_watching = contextvars.ContextVar[tuple[Race | None, Any]]("watching", default=(None, None))


def _rounded(size: int) -> int:
    """To four binary digits, so that sizes which never come back still make pairs."""
    dropped = max(0, size.bit_length() - 4)
    return size >> dropped << dropped


def _elements(values: Iterable[Any], is_outermost: bool = True) -> int:
    count = 0
    for value in values:
        if type(value) is Tensor:
            count += value.numel()
        elif is_outermost and type(value) in _CONTAINERS and len(value) <= _MOST_ITEMS:
            count += _elements(value.values() if type(value) is dict else value, False)
    return count


def _run_for(race: Race, ours: Any, way: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    token = _watching.set((race, ours))
    try:
        return way(*args, **kwargs)
    finally:
        _watching.reset(token)


def _notice_other_backends(choose: Any, callback: Any) -> Any:
    """Our trace takes in a function that another backend has compiled. Uncompiled, its caller
    would get that backend's bits, so this call compiles it with ours and the race ends.
    """
    race, ours = _watching.get()
    if race and callable(callback) and not is_ours(callback):
        race.stay_compiled()
        callback = ours or callback
    return choose(callback)


def _with_a_choice(wrap: Any, context: Any, function: Any) -> Any:
    compiled: Any = wrap(context, function)
    wrappers = wrappers_of_ours(getattr(context, "callback", None))
    may_choose = wrappers and getattr(wrappers[-1], "may_run_uncompiled", None)
    if not may_choose or type(compiled) is not types.FunctionType or context.export:
        return compiled
    eager, races, announced = eval_frame.innermost_fn(function), dict[int, Race](), list[bool]()

    def try_one(race: Race, size: int, args: Any, kwargs: Any) -> Any:
        race.wait_for_tuning()
        if not may_choose(**arguments_of(context.callback)):
            race.stay_compiled()
        if race.countdown > 0 or profiler_enabled() or not has_default_stance():
            return compiled(*args, **kwargs)
        is_eager, nodes, start = race.wants_eager(size), get_sequence_nr(), time.perf_counter()
        ours, way = (context.callback, eager) if is_eager else (None, compiled)
        result = _run_for(race, ours, way, args, kwargs)
        if race.countdown == math.inf:
            return result
        ratio = race.note(size, time.perf_counter() - start, was_eager=is_eager)
        if torch.is_grad_enabled() and get_sequence_nr() != nodes:
            race.stay_compiled()  # The time of its backward pass is not known.
        elif ratio and race.is_eager and not announced:
            announced.append(True)
            name = getattr(eager, "__qualname__", "a function")
            detail = f"some calls of {name} took {ratio:.2f} times eager's time"
            report_fallback(context.callback, because(Cause.NO_FASTER_COMPILED, detail))
        return result

    def call(*args: Any, **kwargs: Any) -> Any:
        has_gradients = torch.is_grad_enabled()
        # A checkpoint must save the same tensors when it repeats a call.
        is_hooked = has_gradients and top_saved_tensors_default_hooks(False) is not None
        if is_hooked or get_eval_frame_callback() is not None:
            return compiled(*args, **kwargs)
        size = _elements(args) + (_elements(kwargs.values()) if kwargs else 0)
        key = size.bit_length() & ~1 | has_gradients
        race = races.get(key) or races.setdefault(key, Race())
        race.countdown -= 1
        if race.countdown <= 0:
            return try_one(race, size, args, kwargs)
        if race.is_eager:
            return _run_for(race, context.callback, eager, args, kwargs)
        return compiled(*args, **kwargs)

    return in_place_of(compiled, call)


PATCHES = (
    always(DynamoContext, "__call__", _with_a_choice),
    always(eval_frame, "_callback_from_stance", _notice_other_backends),
)
