"""Serves a stream beside eager, with default settings, in a fresh process on an empty cache.

A second process then starts on the cache that the first has left.
"""

from __future__ import annotations

import json
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from random import Random
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tools.benchmark.compile_time import in_fresh_process
from tools.benchmark.results import Row
from tools.benchmark.run_time import Progress, agree
from tools.benchmark.streams import STREAMS, Stream

BACKENDS = {"stock": "inductor", "ours": "inductor_safe"}


def measure(name: str, sides: Sequence[str], threads: int, progress: Progress) -> Row:
    measured = {}
    for side in filter(BACKENDS.__contains__, sides):
        progress(side)
        request = {"name": name, "backend": BACKENDS[side], "threads": threads}
        with tempfile.TemporaryDirectory(prefix="stream_") as cache:
            run = partial(in_fresh_process, __name__, TORCHINDUCTOR_CACHE_DIR=cache)
            measured[side] = cold = run(request)
            cold["warm_seconds"] = run(request | {"only_start": True})["start_up_seconds"]
    return {"suite": "streams", "name": name, "sides": measured}


def in_turns(eager: Stream, compiled: Stream, only_start: bool = False) -> Row:
    """The first third of the requests is the start-up. Stalls in the rest count against speed."""
    seconds: tuple[list[float], list[float]] = [], []
    exact, third = True, len(eager.requests) // 3
    for index in range(third + 1 if only_start else len(eager.requests)):
        results = []
        for stream, spent in zip((eager, compiled), seconds, strict=True):
            torch.manual_seed(index)
            start = time.perf_counter()
            result = stream.serve(stream.requests[index])
            spent.append(time.perf_counter() - start)
            results.append(tree_leaves(result))
        exact &= agree(*results)
    eagers, others = seconds
    return {
        "start_up_seconds": sum(others[:third]) - sum(eagers[:third]),
        "speed": sum(eagers[third:]) / sum(others[third:]),
        "exact": exact,
    }


def _built(name: str) -> Stream:
    torch.manual_seed(0)
    return STREAMS[name](Random(0))


def main(name: str, backend: str, threads: int, only_start: bool = False) -> Any:
    torch.set_num_threads(threads)
    eager, compiled = _built(name), _built(name)
    compiled.model.compile(backend=backend)
    return in_turns(eager, compiled, only_start)


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))
