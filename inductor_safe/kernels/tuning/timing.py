"""Times microkernels against ATen on the program's own operands."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from inductor_safe.kernels import native_code
from inductor_safe.kernels.family import Operands, Problem
from inductor_safe.kernels.launch import Runner
from inductor_safe.kernels.placement import Placement

_LARGEST_CACHE = 2**25
_MOST_TURNS, _ENOUGH_SECONDS = 6, 0.004
# A candidate that is this much slower than the best, twice, is not timed again.
_HOPELESS = 1.4


def least_seconds(problem: Problem, runners: Sequence[Runner], operands: Operands) -> list[float]:
    """Of each runner, and then of ATen. The least of a few times is the least disturbed."""
    # In a model the weights come from memory, and the other operands from the last op.
    weights = None if problem.weights is None else operands[problem.weights]
    copies: dict[str | None, Tensor | None] = {}
    calls: list[tuple[Callable[[], Any], Tensor | None]] = []
    for runner in runners:
        packer = runner.kernels[0].packer
        if packer not in copies:
            copies[packer] = runner.pack(operands)
        packed = copies[packer]
        calls.append((partial(runner, operands, packed), weights if packed is None else packed))
    calls.append((partial(problem.reference, problem.options, *operands), weights))
    least = [math.inf] * len(calls)
    for turn in range(_MOST_TURNS):
        for k, (call, cold) in enumerate(calls):
            if turn < 2 or least[k] < _HOPELESS * min(least):
                if cold is not None:
                    _evict(cold)
                start = time.perf_counter()
                call()
                least[k] = min(least[k], time.perf_counter() - start)
        if turn >= 2 and turn * min(least) > _ENOUGH_SECONDS:
            break
    return least


def _evict(tensor: Tensor) -> None:
    """Drops a tensor from the CPU's caches, unless it is too large to stay there anyway."""
    if (size := Placement.of(tensor).nbytes) <= _LARGEST_CACHE:
        native_code.support("evict", 2)(tensor.data_ptr(), size)
