"""Compares the product kernels with ATen on random matrix products and convolutions.

    python tools/sweep_products.py --products 2000 --convolutions 300 --seed 1

Each problem has random sizes, strides, offsets and thread count. One candidate is drawn for it,
fast or not, and goes through the checks that tuning makes. If it is admitted, it must give eager's
bits on operands that tuning never saw. The exit status is 1 if any differs.
"""

from __future__ import annotations

import argparse
import math
import random
import sys
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from inductor_safe.engines.native.products.problems import (
    Placement,
    Problem,
    Window,
    by_aten,
)
from inductor_safe.engines.native.products.recipes import Recipe, candidates, runner
from inductor_safe.engines.native.products.tuning import Pausing, ProductBench
from inductor_safe.tensors.bits import same_bits

DTYPES = (torch.float32,) * 4 + (torch.bfloat16, torch.float16)
SPECIALS = (0.0, -0.0, math.inf, -math.inf, math.nan, 1e-40, -1e-30, 3e38, -6e4, 1e-7)


def finished(work: Pausing):
    while True:
        try:
            next(work)
        except StopIteration as done:
            return done.value


def _size(rng: random.Random, largest: int) -> int:
    size = round(largest ** rng.random())
    return -(-size // 8) * 8 if rng.random() < 0.3 else size


def _placed(rng: random.Random, dtype, sizes: Sequence[int], order: Sequence[int]) -> Placement:
    """`order` lists the dimensions from the innermost outwards."""
    strides, step = [0] * len(sizes), rng.choice((1,) * 15 + (2,))
    for d in order:
        strides[d] = step
        step = step * sizes[d] + rng.choice((0, 0, 0, 0, 1, 5, 16))
    byte = rng.randrange(64)
    misalignment = rng.choice((0, 0, 0, byte, byte - byte % dtype.itemsize, byte - byte % 16))
    return Placement(tuple(sizes), tuple(strides), misalignment)


def _problem(rng: random.Random, dtype, left, right, bias, window=None) -> Problem:
    is_frozen, threads = rng.random() < 0.3, rng.choice((1, 2, 2, 3, 4))
    return Problem(dtype, left, right, bias, window, is_frozen, threads, ())


def random_product(rng: random.Random) -> Problem:
    dtype = rng.choice(DTYPES)
    rows, terms, columns = _size(rng, 100), _size(rng, 900), 3 + _size(rng, 200)
    if rng.random() < 0.2:
        rows, columns = columns, rows
    batch = [rng.randint(1, 5)] if rng.random() < 0.2 else []

    def matrix(*sizes: int) -> Placement:
        order = [len(batch) + d for d in rng.sample((0, 1), 2)] + [0] * len(batch)
        placement = _placed(rng, dtype, [*batch, *sizes], order)
        is_expanded = batch and rng.random() < 0.2
        return placement._replace(strides=(0, *placement.strides[1:])) if is_expanded else placement

    shape = rng.choice((None, None, [columns], [columns], [rows, 1], [rows, columns], [1]))
    bias = shape and _placed(rng, dtype, shape, range(len(shape))[::-1])
    return _problem(rng, dtype, matrix(rows, terms), matrix(terms, columns), bias)


def random_convolution(rng: random.Random) -> Problem:
    dtype, rank = rng.choice(DTYPES), rng.choice((1, 2, 2, 2, 2, 3))
    groups, channels, outputs = rng.choice((1, 1, 1, 2, 8)), _size(rng, 40), _size(rng, 40)
    channels = 1 if groups == 8 else channels
    kernel = [rng.choice((1, 2, 3, 3, 5)[: 7 - rank]) for _ in range(rank)]
    stride, dilation = (tuple(rng.choice((1, 1, 1, 2)) for _ in kernel) for _ in range(2))
    padding = tuple(rng.choice((0, taps // 2, taps // 2, 2)) for taps in kernel)
    reach = ((taps - 1) * gap for taps, gap in zip(kernel, dilation, strict=True))
    sizes = [least + _size(rng, (200, 24, 6)[rank - 1]) for least in reach]
    inside = list(range(rank + 1, 1, -1))
    order = [1, *inside, 0] if rng.random() < 0.3 else [*inside, 1, 0]
    images = _placed(rng, dtype, [rng.randint(1, 3), groups * channels, *sizes], order)
    weights = _placed(rng, dtype, [groups * outputs, channels, *kernel], order)
    bias = Placement((groups * outputs,), (1,), 0) if rng.random() < 0.6 else None
    return _problem(rng, dtype, weights, images, bias, Window(stride, padding, dilation, groups))


def _operand(placement: Placement | None, dtype: torch.dtype, kind: str) -> Tensor | None:
    if placement is None:
        return None
    tensor = placement.new(dtype)
    values = torch.randn(placement.span)
    if kind == "wide":
        values *= 2.0 ** torch.randint(-6, 7, values.shape)
    elif kind == "signs":
        values = values.sign()
    elif kind == "spiky":  # where two spikes cancel, even 16 bits show what they rounded away
        is_spike = torch.rand(values.shape) * placement.sizes[-1] ** 0.5 < 0.5
        values = torch.where(is_spike, values.sign() * 2**14, values / 64)
    elif kind == "zeros":
        values *= torch.tensor([0, 0, 1e-30])[torch.randint(3, values.shape)]
    elif kind == "special":
        count = 1 + len(values) // 200
        specials = torch.tensor(SPECIALS)[torch.randint(len(SPECIALS), (count,))]
        values[torch.randint(len(values), (count,))] = specials
    tensor.as_strided(values.shape, (1,)).copy_(values)
    return tensor


def operands(problem: Problem, kind: str) -> tuple[Tensor, Tensor, Tensor | None]:
    sides = (problem.left, problem.right, problem.bias)
    kinds = ("spiky", "signs", "plain") if kind == "spiky" else (kind,) * 3
    return tuple(map(_operand, sides, [problem.dtype] * 3, kinds))


def admitted(problem: Problem, rng: random.Random) -> Recipe | None:
    if problem.obstacle():
        return None
    out = Placement.of(by_aten(problem.window, *operands(problem, "plain")))
    bench = ProductBench(problem, out)
    recipes = list(candidates(problem, out, finished(bench.identify(bench.witness, roughly=True))))
    return finished(bench.made_exact(rng.choice(recipes))) if recipes else None


def outcome(problem: Problem, rng: random.Random) -> str:
    recipe = admitted(problem, rng)
    if recipe is None:
        return "left to ATen"
    run = runner(problem, recipe)
    for kind in ("plain", "wide", "spiky", "spiky", "zeros", "zeros", "special", "special"):
        left, right, bias = operands(problem, kind)
        expected = by_aten(problem.window, left, right, bias)
        actual = run(left, right, bias, left if problem.window else right)
        if actual is None:
            continue
        if not same_bits(actual, expected) or actual.stride() != expected.stride():
            print(f"DIFFERS on {kind} operands: {problem}\n  {recipe!r}", flush=True)
            return "differs"
    return str(recipe.method)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--products", type=int, default=200)
    parser.add_argument("--convolutions", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    threads, differences = torch.get_num_threads(), 0
    kinds = {"products": random_product, "convolutions": random_convolution}
    try:
        for name, draw in kinds.items():
            outcomes: Counter[str] = Counter()
            for index in range(getattr(options, name)):
                rng = random.Random(f"{options.seed} {name} {index}")
                torch.manual_seed(rng.getrandbits(32))
                problem = draw(rng)
                torch.set_num_threads(problem.threads)
                outcomes[outcome(problem, rng)] += 1
            differences += outcomes["differs"]
            print(f"{outcomes['differs']} of {outcomes.total()} {name} differ: {dict(outcomes)}")
    finally:
        torch.set_num_threads(threads)
    return int(differences > 0)


if __name__ == "__main__":
    sys.exit(main())
