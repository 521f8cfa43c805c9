"""How many bytes a call holds at once, and how many it must move."""

from __future__ import annotations

import itertools
import math
import os
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tools.benchmark.suite import Built, Call


def peak_bytes(call: Call) -> int:
    """The most that torch's allocator holds for one call, results included and inputs not."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or each start and stop prints a line
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes, initial=0))


def least_traffic(built: Built) -> int:
    """The bytes of a workload's inputs, read once, and of its results, written once."""
    function, args = built
    return _bytes_in(args) + _bytes_in(function(*args))


def _bytes_in(values: Any) -> int:
    tensors = [value for value in tree_leaves(values) if isinstance(value, Tensor)]
    return sum(
        t.element_size() * math.prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step)
        for t in tensors
    )


def plain_copy(traffic: int) -> Call:
    """Reads half of the bytes and writes the other half, into a new tensor as a kernel does."""
    return torch.ones(traffic // 8, dtype=torch.float32).clone
