"""Shows stock Inductor changing an answer, both of our engines keeping it, and what each costs."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from inductor_safe.tensors.bits import differing
from tools.benchmark.sides import compiled_for
from tools.benchmark.timing import medians_in_turns
from tools.benchmark.workloads.layers import WORKLOADS

SIDES = {
    "eager": "eager",
    "stock": "stock Inductor",
    "ours": "inductor_safe, native engine",
    "ours wrapped": "inductor_safe, inductor engine",
}
TIMED = "rms_norm"


def mask_first(x: Tensor) -> dict[str, Tensor]:
    padded = F.pad(x, (46, 0), value=1.1)
    return {"mask": padded.bool(), "above": padded.mean(0) > padded}


def comparison_first(x: Tensor) -> dict[str, Tensor]:
    padded = F.pad(x, (46, 0), value=1.1)
    return {"above": padded.mean(0) > padded, "mask": padded.bool()}


def changed(actual: Tensor, expected: Tensor) -> int:
    return int(differing(actual, expected).sum())


def show_answers(program: Callable[[Tensor], dict[str, Tensor]], x: Tensor) -> bool:
    """Returns whether both engines gave eager's answer."""
    expected = program(x)
    print(f"\n  {program.__name__.replace('_', ' ')}", flush=True)
    flips = {}
    for side in SIDES:
        actual = compiled_for(side, program)(x)
        flips[side] = sum(changed(actual[name], expected[name]) for name in expected)
        above = actual["above"]
        print(
            f"    {SIDES[side]:32}{int(above.sum()):6,} of {above.numel():,} true,"
            f"{flips[side]:6,} flipped",
            flush=True,
        )
    return flips["ours"] == flips["ours wrapped"] == 0


def show_times() -> bool:
    """Returns whether both engines gave eager's bits."""
    function, args = WORKLOADS[TIMED]()
    shape = " x ".join(map(str, args[0].shape))
    print(f"\nRMS norm of {shape} floats, threads: {torch.get_num_threads()}\n", flush=True)
    calls: dict[str, Callable[[], Any]] = {
        side: partial(compiled_for(side, function), *args) for side in SIDES
    }
    expected = function(*args)
    wrong = {side: changed(call(), expected) for side, call in calls.items()}
    seconds = medians_in_turns(calls, budget=2.0)
    for side in SIDES:
        print(
            f"    {SIDES[side]:32}{seconds[side] * 1e3:6.2f} ms"
            f"{seconds['eager'] / seconds[side]:6.1f}x eager's speed,"
            f"{wrong[side]:10,} values differ"
        )
    return wrong["ours"] == wrong["ours wrapped"] == 0


def main() -> int:
    torch.manual_seed(0)
    x = torch.randn(56, 1)
    print(f"torch {torch.__version__}. The first run compiles, and takes about two minutes.\n")
    print("padded = F.pad(x, (46, 0), value=1.1)      x is float32, 56 x 1")
    print("return padded.bool(), padded.mean(0) > padded")
    exact = [show_answers(mask_first, x), show_answers(comparison_first, x), show_times()]
    return 0 if all(exact) else 1


if __name__ == "__main__":
    sys.exit(main())
