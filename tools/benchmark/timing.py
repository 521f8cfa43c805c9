"""A stopwatch under which every side meets the same noise."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

FEWEST_ROUNDS = 5
TIMED_CALLS_PER_TURN = 3
# A call this long gains nothing from warm caches, and is timed once in a turn.
LONG_CALL_SECONDS = 0.1


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def medians_in_turns(
    calls: Mapping[str, Callable[[], Any]], budget: float, pause: float = 0
) -> dict[str, float]:
    """The median seconds of each call, over as many rounds as fit in `budget` seconds."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    is_long = min(map(_seconds, calls.values())) > LONG_CALL_SECONDS
    order, rounds, deadline = list(calls), 0, time.perf_counter() + budget
    while rounds < FEWEST_ROUNDS or time.perf_counter() < deadline:
        for name in order:
            time.sleep(pause)
            if not is_long:
                calls[name]()  # refills the caches that the other sides emptied
            repeats = 1 if is_long else TIMED_CALLS_PER_TURN
            samples[name] += [_seconds(calls[name]) for _ in range(repeats)]
        order, rounds = [*order[1:], order[0]], rounds + 1
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
