"""Serves every row count and many image sizes through `torch.compile`, beside eager.

    python -m tools.sweep_sizes --rows 600 --images 300 --threads 1 2 5 16

Each size is tuned on its first visit, where a server would wait until that pays, and a microkernel
is used even where it is slower. The run-time check is off. The exit status is 1 if any bits differ.
"""

from __future__ import annotations

import argparse
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn

from inductor_safe.decisions import KernelDeclined, ProductChoice, listening
from inductor_safe.tensors.bits import same_bits
from tests.tuning import let_ours_win, never_wait

# Inputs by outputs. The last has a remainder in both.
WEIGHTS = ((384, 384), (1536, 96), (128, 768), (203, 333))
OPTIONS = {"verify": "off", "on_mismatch": "raise", "on_fallback": "raise"}


def products() -> Callable[[Tensor], list[Tensor]]:
    layers = [nn.Linear(*sizes) for sizes in WEIGHTS]
    turned = torch.randn(WEIGHTS[0])  # as GPT-2 keeps its weights
    return lambda x: [*(f(x[:, : f.in_features].contiguous()) for f in layers), x[:, :384] @ turned]


def convolutions() -> Callable[[Tensor], list[Tensor]]:
    stem, same = nn.Conv2d(3, 32, 7, 2, 3, bias=False), nn.Conv2d(32, 48, 3, 1, 1, bias=False)
    down, pointwise = nn.Conv2d(48, 96, 3, 2, 1), nn.Conv2d(96, 160, 1)

    def features(x: Tensor) -> list[Tensor]:
        first = same(stem(x).relu())
        return [first, pointwise(down(first.relu()))]

    return features


@torch.no_grad()
def serve(function: Callable[[Tensor], list[Tensor]], shapes: Iterable[Sequence[int]]) -> Counter:
    torch.compiler.reset()
    compiled = torch.compile(function, backend="inductor_safe", dynamic=True, options=OPTIONS)
    counts: Counter[str] = Counter(differ=0)
    for shape in shapes:
        with listening() as heard:
            for _ in range(2):
                x = torch.randn(shape)
                counts["differ"] += not all(map(same_bits, compiled(x), function(x)))
        choices = (one for one in heard if isinstance(one, ProductChoice))
        counts.update("ours" if one.method else "ATen's" for one in choices)
        counts.update("declined" for one in heard if isinstance(one, KernelDeclined))
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=600)
    parser.add_argument("--images", type=int, default=300)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2, 5, 16])
    options, differences = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as monkeypatch:
        let_ours_win(monkeypatch, Path(folder))
        never_wait(monkeypatch)
        for threads in options.threads:
            torch.set_num_threads(threads)
            torch.manual_seed(threads)
            draw = random.Random(threads).randint
            rows = [(count, 1536) for count in range(1, options.rows + 1)]
            images = [(draw(1, 2), 3, draw(24, 96), draw(24, 96)) for _ in range(options.images)]
            for name, make, shapes in (
                ("row counts", products, rows),
                ("images", convolutions, images),
            ):
                counts = serve(make(), shapes)
                differences += counts["differ"]
                print(f"{threads} threads, {len(shapes)} {name}: {dict(counts)}", flush=True)
    return int(differences > 0)


if __name__ == "__main__":
    sys.exit(main())
