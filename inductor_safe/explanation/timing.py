"""Where the time of a compiled call goes, and how it compares with eager's."""

from __future__ import annotations

import functools
import re
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from inductor_safe.compat.core import get_sequence_nr
from inductor_safe.compat.kernels import profiler_enabled

_MOST_ROUNDS, _FEWEST_ROUNDS, _SECONDS = 15, 2, 1.0
_USER_SCOPE = 7  # of `record_function`
_OF_PYTHON = re.compile(r"Torch|Pregraph|autograd::|torch::autograd|CompiledRegion|.*Backward\d*$")

# Runs a call inside the given function, and then puts back what it has changed.
Runner = Callable[[Callable[[Callable[[], Any]], Any]], None]


@dataclass(frozen=True)
class Timing:
    """Seconds of one forward call. `in_python` is the rest: guards, wrappers and graph breaks."""

    eager: float
    compiled: float
    in_kernels: float
    in_aten: float
    in_python: float
    is_differentiated: bool


def measure(compiled: Runner, eager: Runner) -> Timing | None:
    """None inside the program's own profiler, since two cannot run at once."""
    if profiler_enabled():
        return None
    seconds: dict[Runner, list[float]] = {compiled: [], eager: []}
    nodes, end = get_sequence_nr(), time.perf_counter() + _SECONDS
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > end:
            break
        for runner, spent in seconds.items():
            runner(functools.partial(_timed, spent))
    parts: Counter[str] = Counter()
    compiled(functools.partial(_profiled, parts))
    # The profiler slows Python most, so only the native parts are taken from it.
    total = min(seconds[compiled])
    scale = min(1e-6, total / max(parts.total(), 1e-3))
    kernels, aten = parts["kernels"] * scale, parts["ATen"] * scale
    rest = max(0.0, total - kernels - aten)
    is_differentiated = torch.is_grad_enabled() and get_sequence_nr() != nodes
    return Timing(min(seconds[eager]), total, kernels, aten, rest, is_differentiated)


def _timed(spent: list[float], call: Callable[[], Any]) -> None:
    start = time.perf_counter()
    call()
    spent.append(time.perf_counter() - start)


def _profiled(microseconds: Counter[str], call: Callable[[], Any]) -> None:
    with warnings.catch_warnings():  # It is deprecated, but the newer one writes to the terminal.
        warnings.simplefilter("ignore", FutureWarning)
        profile = torch.autograd.profiler_legacy.profile()
    with profile:
        call()
    for event in profile.function_events:
        if not (_OF_PYTHON.match(event.name) or event.scope == _USER_SCOPE):
            microseconds["ATen" if "::" in event.name else "kernels"] += event.self_cpu_time_total
