"""One job's time, memory and bits, for every side in turns in this process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from inductor_safe import decisions
from inductor_safe.tensors.bits import same_bits
from tools.benchmark import memory
from tools.benchmark.jobs import Job
from tools.benchmark.sides import FROZEN, compiled_for
from tools.benchmark.suite import Call
from tools.benchmark.timing import medians_in_turns

Progress = Callable[[str], None]

_FALLBACKS = (decisions.EagerGraph, decisions.KernelDeclined)


def measure(job: Job, sides: Sequence[str], budget: float, progress: Progress) -> dict[str, Any]:
    """`sides` starts with eager."""
    torch.compiler.reset()
    prepare = job.load()
    sides = [side for side in sides if job.may_freeze or side not in FROZEN]
    calls: dict[str, Call] = {}
    with decisions.listening() as heard:
        for side in sides:
            progress(f"preparing {side}")
            calls[side] = prepare(partial(compiled_for, side))
            # Dynamo reads this setting too, and sees no option of the backend.
            with torch._inductor.config.patch(freezing=side == "frozen"):
                _results(calls[side])
    progress("measuring")
    # The second call is judged, since a run-time check takes part in the first.
    expected = _results(calls["eager"])
    exact = {s: s == "eager" or agree(_results(calls[s]), expected) for s in sides}
    del expected
    peaks = {side: memory.peak_bytes(call) for side, call in calls.items()}
    traffic = memory.least_traffic(job.build()) if job.build else None
    copy = {"copy": memory.plain_copy(traffic)} if traffic else {}
    seconds = medians_in_turns(calls | copy, budget)
    graphs = [graph for graph in heard if isinstance(graph, decisions.CompiledGraph)]
    return {
        "suite": job.suite,
        "name": job.name,
        "sides": {
            side: {"seconds": seconds[side], "peak_bytes": peaks[side], "exact": exact[side]}
            for side in sides
        },
        "copy": {"bytes": traffic, "seconds": seconds["copy"]} if copy else None,
        "our_kernels": sum(len(graph.kernels) for graph in graphs),
        "our_fallbacks": [str(d) for d in heard if isinstance(d, _FALLBACKS)],
    }


def _results(call: Call) -> list[Any]:
    torch.manual_seed(0)
    return tree_leaves(call())


def agree(actual: list[Any], expected: list[Any]) -> bool:
    return len(actual) == len(expected) and all(
        same_bits(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else repr(a) == repr(b)
        for a, b in zip(actual, expected, strict=True)
    )
