"""Run in a fresh process by `compile_time`: times one first call, and prints that as JSON."""

from __future__ import annotations

import json
import sys
import time
from functools import partial
from typing import Any

import torch
import torch._dynamo  # every side needs it, so importing it is not timed

from tools.benchmark.jobs import loaded
from tools.benchmark.sides import compiled_for
from tools.benchmark.suite import Prepare


def _trivial(factor: int) -> Prepare:
    return lambda wrap: partial(wrap(lambda x: x * factor + 1), torch.ones(99))


def _time_self_check(spans: list[float]) -> None:
    from inductor_safe import selfcheck

    original = selfcheck.find_verdicts

    def timed(*args: Any) -> Any:
        start = time.perf_counter()
        verdicts = original(*args)
        spans.append(time.perf_counter() - start)
        return verdicts

    selfcheck.find_verdicts = timed


def main(side: str, threads: int, subject: dict[str, Any]) -> None:
    torch.set_num_threads(threads)
    prepare = _trivial(subject["trivial"]) if "trivial" in subject else loaded(**subject)
    spans: list[float] = []
    start = time.perf_counter()
    if side == "ours":
        _time_self_check(spans)
    prepare(partial(compiled_for, side))()
    print(json.dumps({"seconds": time.perf_counter() - start, "self_check": sum(spans)}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
