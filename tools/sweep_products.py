"""Compares the tuned kernels with ATen on random problems of each family.

    python -m tools.sweep_products --products 99 --quantized 99 --convolutions 99 --attentions 99

Each problem has random sizes, strides, offsets and thread count. One microkernel is drawn for it,
fast or not, and goes through the checks that tuning makes. If it is admitted, it must give eager's
bits on operands that tuning never saw, or decline them. The exit status is 1 if any differs.
"""

from __future__ import annotations

import argparse
import functools
import math
import random
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from inductor_safe.host.determinants import call_settings
from inductor_safe.kernels import native_code
from inductor_safe.kernels.attention.backward import AttentionBackward
from inductor_safe.kernels.attention.problem import Attention, Options
from inductor_safe.kernels.conv.problem import Convolution, Window
from inductor_safe.kernels.conv.transposed import InputGradient, TransposedConvolution
from inductor_safe.kernels.family import Problem, Recipe, as_tuple
from inductor_safe.kernels.launch import Runner
from inductor_safe.kernels.matmul.int4 import Int4MatMul
from inductor_safe.kernels.matmul.problem import MatMul
from inductor_safe.kernels.matmul.quantized import Int8MatMul, WidenedMatMul
from inductor_safe.kernels.placement import Placement
from inductor_safe.kernels.registry import microkernels
from inductor_safe.tensors.bits import same_bits

DTYPES = (torch.float32,) * 4 + (torch.bfloat16, torch.float16)
SPECIALS = (0.0, -0.0, math.inf, -math.inf, math.nan, 1e-40, -1e-30, 3e38, -6e4, 1e-7)
# What each operand is filled with, one set after another.
FILLINGS = (
    *(("plain",) * 3 + (mask,) for mask in ("plain", "masked")),
    *(("wide",) * 3 + (mask,) for mask in ("wide", "masked")),
    *[("spiky", "signs", "plain", "plain")] * 2,
    *(("rectified", weights, "plain", "plain") for weights in ("wide", "special")),
    ("zeros", "zeros", "zeros", "masked"),
    ("minus zeros", "plain", "minus zeros", "masked"),
    ("zeros", "minus zeros", "minus zeros", "masked"),
    *(tuple("special" if k == odd else "plain" for k in range(4)) for odd in range(4)),
)


def _size(rng: random.Random, largest: int) -> int:
    size = round(largest ** rng.random())
    return -(-size // 8) * 8 if rng.random() < 0.3 else size


def _placed(
    rng: random.Random,
    dtype,
    sizes: Sequence[int],
    order: Sequence[int],
    steps=(1,) * 15 + (2,),
    is_tidy=False,
) -> Placement:
    """`order` lists the dimensions from the innermost outwards."""
    if is_tidy:
        return Placement.of(torch.empty_permuted(sizes, order[::-1], dtype=dtype))
    strides, step = [0] * len(sizes), rng.choice(steps)
    for d in order:
        strides[d] = step
        step = step * sizes[d] + rng.choice((0, 0, 0, 0, 1, 5, 16))
    byte = rng.randrange(64)
    misalignment = rng.choice((0, 0, 0, byte, byte - byte % dtype.itemsize, byte - byte % 16))
    return Placement(dtype, tuple(sizes), tuple(strides), misalignment)


def _problem(rng: random.Random, family, operands, options=None) -> Problem:
    return family(operands, options, rng.random() < 0.3, call_settings())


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
    return _problem(rng, MatMul, (matrix(rows, terms), matrix(terms, columns), bias))


def random_int4_product(rng: random.Random) -> Problem:
    dtype, group = rng.choice(DTYPES[3:]), rng.choice((32, 64, 128, 256))
    rows, groups, columns = _size(rng, 60), _size(rng, 1000 // group), 16 * _size(rng, 14)
    shapes = ((rows, groups * group), (columns, groups * group // 2), (groups, columns, 2))
    left, right, pairs = (Placement.of(torch.empty(shape, dtype=dtype)) for shape in shapes)
    return _problem(rng, Int4MatMul, (left, right._replace(dtype=torch.uint8), None, pairs), group)


def random_quantized_product(rng: random.Random) -> Problem:
    if rng.random() < 0.25:
        return random_int4_product(rng)
    while len((product := random_product(rng)).first.sizes) > 2 or 1 in product.second.sizes:
        pass
    left, right = (x._replace(dtype=torch.int8) for x in (product.first, product.second))
    if rng.random() < 0.5:
        return _problem(rng, WidenedMatMul, (product.first, right, product.operands[2]))
    terms = max(left.sizes[1] // 4 * 4, 2) if rng.random() < 0.8 else left.sizes[1]
    left, right = (
        left._replace(sizes=(left.sizes[0], terms)),
        right._replace(sizes=(terms, right.sizes[1])),
    )
    return _problem(rng, Int8MatMul, (left, right, None))


def random_convolution(rng: random.Random) -> Problem:
    dtype, rank = rng.choice(DTYPES), rng.choice((1, 2, 2, 2, 2, 3))
    groups, channels, outputs = rng.choice((1, 1, 1, 2, 8)), _size(rng, 70), _size(rng, 50)
    is_tidy = rng.random() < 0.4  # as most layers are
    channels = 1 if groups == 8 else -(-channels // 16) * 16 if is_tidy else channels
    outputs *= 3 if is_tidy else 1
    kernel = [rng.choice((1, 2, 3, 3, 5)[: 7 - rank]) for _ in range(rank)]
    stride, dilation = (tuple(rng.choice((1, 1, 1, 2)) for _ in kernel) for _ in range(2))
    padding = tuple(rng.choice((0, taps // 2, taps // 2, 2)) for taps in kernel)
    reach = ((taps - 1) * gap for taps, gap in zip(kernel, dilation, strict=True))
    sizes = [least + _size(rng, (200, 24, 6)[rank - 1]) for least in reach]
    inside = list(range(rank + 1, 1, -1))
    order = [1, *inside, 0] if rng.random() < 0.3 else [*inside, 1, 0]
    placed = functools.partial(_placed, rng, dtype, order=order, is_tidy=is_tidy)
    images = placed([rng.randint(1, 3), groups * channels, *sizes])
    weights = placed([groups * outputs, channels, *kernel])
    bias = Placement(dtype, (groups * outputs,), (1,), 0) if rng.random() < 0.6 else None
    return _problem(
        rng, Convolution, (images, weights, bias), Window(stride, padding, dilation, groups)
    )


def random_transposed_convolution(rng: random.Random) -> Problem:
    """The transpose of a plain one, or the gradient of its images."""
    while (plain := random_convolution(rng)).options.groups > 1 or plain.channels < 16:
        pass
    images, weights = (x._replace(dtype=torch.float32) for x in (plain.first, plain.second))
    sizes = (images.sizes[0], plain.rows, *(axis.results for axis in plain.axes))
    order = sorted(range(len(sizes)), key=images.strides.__getitem__)
    results = _placed(rng, torch.float32, sizes, order, is_tidy=rng.random() < 0.7)
    if rng.random() < 0.5:
        return _problem(rng, InputGradient, (results, weights, None, images), plain.options)
    window = plain.options._replace(output_padding=tuple(map(rng.randrange, plain.options.stride)))
    bias = Placement(torch.float32, (plain.channels,), (1,)) if rng.random() < 0.6 else None
    problem = _problem(rng, TransposedConvolution, (results, weights, bias), window)
    return problem if all(x.results > 0 for x in problem.axes) else plain


def random_attention(rng: random.Random) -> Problem:
    batch, key_heads, group = rng.randint(1, 3), rng.randint(1, 3), rng.choice((1, 1, 2, 3))
    queries = rng.choice((rng.randint(1, 4), _size(rng, 100), _size(rng, 100), _size(rng, 900)))
    keys = rng.choice((queries, _size(rng, 100), _size(rng, 1700)))
    width, kind = rng.choice((16, 32, 64, 3 + _size(rng, 100))), rng.choice("nncmm")

    # Where rows start anywhere in a cache line, ATen may take another order for each.
    is_tidy, dtype = rng.random() < 0.6, rng.choice(DTYPES)

    def heads(count: int, rows: int, columns: int = width) -> Placement:
        order = rng.choice(([3, 2, 1, 0], [3, 1, 2, 0]))
        return _placed(rng, dtype, (batch, count, rows, columns), order, (1,), is_tidy)

    mask = heads(rng.choice((1, key_heads * group)), rng.choice((1, queries)), keys)
    operands = (heads(key_heads * group, queries), heads(key_heads, keys), heads(key_heads, keys))
    options = Options(kind == "c", rng.choice((None, None, 0.3, 1.0)), rng.random() < 0.5)
    return _problem(rng, Attention, (*operands, mask if kind == "m" else None), options)


def random_attention_backward(rng: random.Random) -> Problem:
    while (forward := random_attention(rng)).first.dtype != torch.float32:
        pass
    out = forward.first._replace(misalignment=0)
    gradient = _placed(rng, out.dtype, out.sizes, rng.choice(([3, 2, 1, 0], [3, 1, 2, 0])), (1,))
    logs = _placed(rng, out.dtype, out.sizes[:3], [1, 2, 0], is_tidy=True)
    operands = (*forward.operands, gradient, out, logs)
    return _problem(rng, AttentionBackward, operands, forward.options)


def _operand(placement: Placement | None, kind: str) -> Tensor | None:
    if placement is None:
        return None
    tensor = placement.empty()
    values = torch.randn(placement.span)
    if placement.dtype == torch.uint8:
        values = torch.randint(256, values.shape)
    elif placement.dtype == torch.int8:
        extremes = torch.tensor([-128, 127, 0])[torch.randint(3, values.shape)]
        values = torch.randint(-128, 128, values.shape) if kind in ("plain", "wide") else extremes
    elif kind == "wide":
        values *= 2.0 ** torch.randint(-6, 7, values.shape)
    elif kind == "rectified":
        values = (values - 3 * torch.rand(())).relu()
    elif kind == "signs":
        values = values.sign()
    elif kind == "spiky":  # where two spikes cancel, even 16 bits show what they rounded away
        is_spike = torch.rand(values.shape) * placement.sizes[-1] ** 0.5 < 0.5
        values = torch.where(is_spike, values.sign() * 2**14, values / 64)
    elif kind == "zeros":
        values *= torch.tensor([0, 0, 1e-30])[torch.randint(3, values.shape)]
    elif kind == "minus zeros":
        values = torch.where(torch.rand(values.shape) < 0.98, -0.0, values)
    elif kind == "masked":
        values[torch.rand(values.shape) < torch.rand(()) * 1.3] = -math.inf
    elif kind == "special":
        count = 1 + len(values) // 200
        specials = torch.tensor(SPECIALS)[torch.randint(len(SPECIALS), (count,))]
        values[torch.randint(len(values), (count,))] = specials
    tensor.as_strided(values.shape, (1,)).copy_(values)
    return tensor


def operands(problem: Problem, *kinds: str) -> list[Tensor | None]:
    """The last kind holds for all further operands."""
    given = [*map(_operand, problem.operands, (*kinds, *kinds[-1:] * 3))]
    if isinstance(problem, AttentionBackward):
        results = Attention.reference(problem.options._replace(wants_logs=True), *given[:4])
        gradient, *others = problem.operands[4:]
        copies = (x.empty().copy_(y) for x, y in zip(others, results, strict=True))
        given[4:] = _operand(gradient, random.Random(str(kinds)).choice(kinds[:3])), *copies
    return given


def launched(problem: Problem, recipe: Recipe, given: Sequence[Tensor | None]):
    """The results as a wrapper gets them, or None if the kernel declines."""
    places = iter(range(len(given)))
    launch = Runner(problem, recipe).launch(
        [None if x is None else (next(places), 0) for x in given]
    )
    call, roots = (
        native_code.python_function("call_tuned<false>"),
        [x for x in given if x is not None],
    )
    results = call({call({}, *roots): launch}, *roots)
    return None if type(results) is bytes else as_tuple(results)


def admitted(problem: Problem, rng: random.Random) -> Recipe | None:
    kernels = microkernels(problem.family, problem.first.dtype)
    trial = problem.trial([])
    if not kernels or problem.obstacle() or (order := trial.identify()) is None:
        return None
    kernels = [kernel for kernel in kernels if kernel.applies(problem, order)]
    recipe = trial.confirm(rng.choice(kernels), order, mend=True) if kernels else None
    has_zeros = recipe and rng.random() < 0.5 and trial.has_positive_zeros()
    return replace(recipe, positive_zeros=True) if has_zeros else recipe


def outcome(problem: Problem, rng: random.Random) -> str:
    recipe, ran = admitted(problem, rng), 0
    if recipe is None:
        return "left to ATen"
    for kinds in FILLINGS:
        given = operands(problem, *kinds)
        expected = as_tuple(problem.reference(problem.options, *given))
        if (actual := launched(problem, recipe, given)) is None:
            continue
        ran += 1
        pairs = zip(actual, expected, strict=True)
        if not all(same_bits(a, b) and a.stride() == b.stride() for a, b in pairs):
            print(f"DIFFERS on {kinds} operands: {problem}\n  {recipe}", flush=True)
            return "differs"
    return recipe.stages[0].microkernel if ran else "always declined"


KINDS = {
    "products": random_product,
    "quantized": random_quantized_product,
    "convolutions": random_convolution,
    "transposed": random_transposed_convolution,
    "attentions": random_attention,
    "gradients": random_attention_backward,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in KINDS:
        parser.add_argument(f"--{name}", type=int, default=0)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2, 2, 3, 4, 16, 64])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    threads, differences = torch.get_num_threads(), 0
    try:
        for name, draw in KINDS.items():
            outcomes: Counter[str] = Counter()
            for index in range(getattr(options, name)):
                rng = random.Random(f"{options.seed} {name} {index}")
                torch.manual_seed(rng.getrandbits(32))
                torch.set_num_threads(rng.choice(options.threads))
                outcomes[outcome(draw(rng), rng)] += 1
            differences += outcomes["differs"]
            if outcomes:
                print(
                    f"{outcomes['differs']} of {outcomes.total()} {name} differ: {dict(outcomes)}"
                )
    finally:
        torch.set_num_threads(threads)
    return int(differences > 0)


if __name__ == "__main__":
    sys.exit(main())
