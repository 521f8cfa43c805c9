"""Compares compiled with eager on random programs with several outputs.

    python tools/fuzz.py --count 500 --seed 0

Each program runs twice: as drawn, and with its outputs permuted and others added. One that differs
is cut down and printed as a script. The exit status is 1 if any differs or fails to compile.
"""

from __future__ import annotations

import argparse
import random
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

if not __package__:
    sys.path.insert(0, str(Path(__file__).parents[1]))

from inductor_safe.forms.tails import ATEN_GRAIN
from tools.comparison import Outcome, compare, observe

# {a}, {b} and {c} are earlier values, {s} a scalar, {d} a dimension of {a}, {t} a dtype.
ARITHMETIC = """
    {a} + {b} | {a} - {b} | {a} * {b} | {a} / {b} | {a} * {s} | {s} - {a} | {a} / {s} | {a} + {s}
    -{a} | {a}.abs() | {a} ** 2 | {a} ** 3 | {a} // {s} | {a} % {s}
    torch.add({a}, {b}, alpha={s})
    torch.addcmul({a}, {b}, {c}, value={s}) | torch.addcdiv({a}, {b}, {c}, value={s})
    torch.lerp({a}, {b}, 0.3) | torch.maximum({a}, {b}) | torch.minimum({a}, {b})
    {a}.clamp(-0.5, {s}) | {a}.relu() | {a}.sigmoid() | {a}.tanh() | {a}.exp() | {a}.abs().sqrt()
    {a}.abs().log() | {a}.rsqrt() | {a}.reciprocal() | {a}.round() | {a}.floor() | {a}.sign()
    {a}.sin() | {a}.erf() | F.gelu({a}) | F.silu({a}) | F.leaky_relu({a}) | F.hardtanh({a})
    {a} * {a}.shape[{d}] | {a} / {a}.numel() | {a} * {a}.shape[{d}] ** -0.5
    F.celu({a}) | F.hardshrink({a}) | F.glu({a}, {d}) | torch.xlogy({a}, {b})
"""
MASKS = """
    {a} > {b} | {a} <= {b} | {a} == {b} | {a} != {s} | {a} >= {s} | {a}.bool() | ~{a} | {a} & {b}
    {a} ^ {b} | {a}.isnan() | torch.where({a} > 0, {b}, {c}) | {a}.masked_fill({b} < 0, {s})
    {a}.to({t}) | {a}.to({t}) | {a}.float() | torch.logical_or({a}, {b})
"""
REDUCTIONS = """
    {a}.sum({d}, keepdim=True) | {a}.mean({d}, keepdim=True) | {a}.sum({d}) | {a}.sum() | {a}.mean()
    {a}.amax({d}, keepdim=True) | {a}.amin({d}) | {a}.argmax({d}) | {a}.any({d}) | {a}.prod({d})
    {a}.var({d}, keepdim=True) | {a}.softmax({d}) | {a}.log_softmax({d}) | {a}.cumsum({d})
    F.layer_norm({a}, {a}.shape[-1:]) | F.normalize({a}, dim={d}) | {a} @ {b}.mT
    {a}.logsumexp({d}) | {a}.norm(1, {d}) | {a}.norm(torch.inf, {d}) | {a}.nansum({d})
    {a}.count_nonzero({d}) | {a}.aminmax(dim={d})[1] | {a}.sum((0, -1)) | {a}.mean((0, -1))
    F.max_pool2d({a}[None], 2) | F.avg_pool2d({a}[None], 3, 2, 1) | F.max_pool1d({a}, 3, 1, 1)
    {a}.cumprod({d}) | F.batch_norm({a}.expand(2, *{a}.shape[-2:]) * {s}, None, None, training=True)
    F.layer_norm({a}, {a}.shape[-1:], {b}.flatten()[: {a}.shape[-1]], {c}[..., 0, :])
"""
VIEWS = """
    {a}.transpose(0, -1) | {a}.mT | {a}[1:] | {a}[..., :-1] | {a}[..., ::2] | {a}[0] | {a}[..., 1]
    {a}.unsqueeze({d}) | {a}.flatten() | {a}.reshape(-1, {a}.shape[-1]) | {a}.view_as({a})
    {a}.expand(2, *{a}.shape) | {a}[:1].expand_as({a}) | {a}.unfold({d}, 2, 3)
    {a}.unfold({d}, 3, 2) | {a}.chunk(2, {d})[0] | {a}.diagonal() | {a}.detach() | {a}.contiguous()
"""
MOVEMENT = """
    {a}.clone() | {a}.flip({d}) | {a}.roll(2, {d}) | torch.cat([{a}, {b}], {d})
    torch.stack([{a}, {b}]) | torch.full_like({a}, {s})
    F.pad({a}, (3, 1), value={s}) | F.pad({a}, (0, 2, 1, 0)) | {a}.tril()
    F.dropout({a}, 0.3) | {a} + torch.rand_like({a}) | {a} + torch.arange({a}.shape[-1])
    F.pad({a}, (2, 1), "reflect") | F.pad({a}[None], (1, 2, 1, 0), "replicate")
    F.interpolate({a}[None], scale_factor=2) | torch.cat([{a}.sin(), {b} * 2, {c}], {d})
"""
WRITES = """
    {a}.add_({b}) | {a}.mul_({s}) | {a}.mul_({b}) | {a}.sub_({s}) | {a}.relu_() | {a}.sigmoid_()
    {a}.copy_({b}) | {a}.clamp_(min={s}) | {a}.addcmul_({b}, {c}, value={s}) | {a}[..., 1:3].zero_()
    {a}[0].fill_({s}) | {a}[1:].copy_({b}[:-1]) | {a}[..., ::2].mul_({s}) | {a}.mT.add_({s})
    {a}.masked_fill_({b} > 0, {s}) | {a}.clone().mul_({s}).add_({b})
    {a}.index_put_(({b} > 0,), torch.tensor({s}).to({a}.dtype)) | {a}[..., 1:].sub_({b}[..., :-1])
"""
FAMILIES = [
    [form.strip() for line in family.strip().splitlines() for form in line.split(" | ")]
    for family in (ARITHMETIC, ARITHMETIC, ARITHMETIC, MASKS, REDUCTIONS, VIEWS, MOVEMENT, WRITES)
]
SCALARS = ("0.1", "1.1", "-0.7", "3", "2", "-1", "0.5", "1e-3", "7.3")
FLOATS = ("float32", "float32", "float32", "float64", "bfloat16", "float16")
DTYPES = (*FLOATS, "int64", "int32", "uint8", "bool")
SIZES = ((5, 7), (3, 37), (8, 64), (19, 33), (1, 130), (67, 515), (301, 127), (9, 4099))
SHAPES = ("n, m", "n, m", "n, m", "m,", "n, 1", "2, n, m", "")
LAYOUTS = ("dense", "dense", "dense", "transposed", "gapped")
GRADIENTS = ("dense", "dense", "transposed", "gapped", "expanded", "absent")
MOST_ELEMENTS = 400_000
GRAPH_BREAK = "torch._dynamo.graph_break()"

PRELUDE = """\
import torch
import torch.nn.functional as F
from tools.fuzz import make


"""


def make(shape: Sequence[int], dtype: torch.dtype, layout: str, special: bool = False) -> Tensor:
    values = torch.randn(tuple(shape), dtype=torch.float64) * 3
    if special and dtype.is_floating_point and values.numel() > 8:
        places = torch.randint(values.numel(), (5,))
        values.view(-1)[places] = torch.tensor([0.0, -0.0, torch.inf, torch.nan, 1e-40]).double()
    values = values.to(dtype) if dtype.is_floating_point else values.long().to(dtype)
    if layout == "transposed" and values.dim() > 1:
        return torch.empty(values.mT.shape, dtype=dtype).mT.copy_(values).detach()
    if layout == "gapped":
        return values.new_zeros(*shape, 2)[..., 0].copy_(values).detach()
    if layout == "expanded" and values.numel():
        return values.flatten()[0].expand(tuple(shape))
    return values


@dataclass(frozen=True)
class Program:
    inputs: tuple[str, ...]  # expressions over the sizes n and m
    statements: tuple[str, ...]
    outputs: tuple[str, ...]
    sizes: tuple[tuple[int, int], ...]  # one pair per call
    gradients: tuple[str, ...]

    def source(self) -> str:
        names = ", ".join(f"x{index}" for index in range(len(self.inputs)))
        body = [*self.statements, f"return {', '.join(self.outputs)},"]
        arguments = "".join(f"        {expression},\n" for expression in self.inputs)
        return (
            f"{PRELUDE}def program({names}):\n"
            + "".join(f"    {line}\n" for line in body)
            + f"\n\ndef arguments(n, m):\n    return (\n{arguments}    )\n"
        )

    def script(self) -> str:
        return (
            f"{self.source()}\n\nfrom tools.fuzz import judge\n"
            f"print(judge(program, arguments, {self.sizes}, {self.gradients}).difference)\n"
        )

    def load(self) -> tuple[Any, Any]:
        namespace: dict[str, Any] = {}
        exec(self.source(), namespace)
        return namespace["program"], namespace["arguments"]

    def run(self, *, kernels: bool) -> Outcome:
        return judge(*self.load(), self.sizes, self.gradients, kernels=kernels)

    def is_valid(self) -> bool:
        """Whether eager gets through the first call, backward pass included."""
        program, arguments = self.load()
        seen = observe(lambda: (program, arguments(*self.sizes[0])), lambda f: f, _seed(("dense",)))
        return not any(isinstance(value, Exception) for _, value in seen)


def _seed(layouts: Sequence[str]) -> Any:
    def seed(position: int, output: Tensor) -> Tensor | None:
        layout = layouts[position % len(layouts)]
        return None if layout == "absent" else make(output.shape, output.dtype, layout)

    return seed


def judge(
    program: Any, arguments: Any, sizes: Any, gradients: Any, kernels: bool = True
) -> Outcome:
    return compare(
        lambda: (program, [arguments(*pair) for pair in sizes]),
        seed=_seed(gradients),
        kernels=kernels,
        dynamic=len(sizes) > 1,
    )


def draw(rng: random.Random) -> Program:
    trains = rng.random() < 0.4
    usual_dtype = rng.choice(FLOATS)
    inputs = []
    for index in range(rng.randint(2, 4)):
        dtype = usual_dtype if rng.random() < 0.7 else rng.choice(DTYPES)
        shape = rng.choice(SHAPES) if index else SHAPES[0]
        made = f"make(({shape}), torch.{dtype}, {rng.choice(LAYOUTS)!r}, {rng.random() < 0.25})"
        inputs.append(made + (".requires_grad_()" if trains and dtype in FLOATS else ""))
    sizes = tuple(rng.sample(SIZES, 2 if rng.random() < 0.3 else 1))
    gradients = tuple(rng.choices(GRADIENTS, k=5))
    program = Program(tuple(inputs), (), ("x0",), sizes, gradients)

    names = [f"x{index}" for index in range(len(inputs))]
    length = rng.randint(4, 14)
    while len(program.statements) < length:
        name = f"v{len(program.statements)}"
        operands = {key: rng.choice(names[-4:] if rng.random() < 0.6 else names) for key in "abc"}
        expression = rng.choice(rng.choice(FAMILIES)).format(
            s=rng.choice(SCALARS),
            d=rng.choice((0, -1, -1)),
            t=f"torch.{rng.choice(DTYPES)}",
            **operands,
        )
        longer = replace(program, statements=(*program.statements, f"{name} = {expression}"))
        if _gives_a_small_result(replace(longer, outputs=(name,))):
            names.append(name)
            program = longer
    statements = list(program.statements)
    if trains and rng.random() < 0.4:
        statements.insert(rng.randrange(1, length), GRAPH_BREAK)
    outputs = (names[-1], *rng.sample(names[len(inputs) : -1], rng.randint(1, 3)))
    program = replace(program, statements=tuple(statements), outputs=outputs)
    return program if program.is_valid() and not races_in_eager(program) else draw(rng)


class _RaceSpotter(TorchFunctionMode):
    """Notes a write that ATen splits over threads, and that reads other places of its target."""

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_write = func.__name__.endswith("_") and not func.__name__.endswith("__")
        if is_write and args[0].numel() > ATEN_GRAIN:
            target, *operands = (arg for arg in args if isinstance(arg, Tensor))
            for x in operands:
                is_shared = x.untyped_storage() is target.untyped_storage()
                self.found |= is_shared and _places(x) != _places(target)
        return func(*args, **(kwargs or {}))


def _places(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def races_in_eager(candidate: Program) -> bool:
    """Then eager itself has several answers, and there is nothing to compare with."""
    program, arguments = candidate.load()
    spotter = _RaceSpotter()
    for sizes in candidate.sizes:
        with torch.device("meta"), spotter:
            program(*arguments(*sizes))
    return spotter.found


def _gives_a_small_result(candidate: Program) -> bool:
    program, arguments = candidate.load()
    try:
        for sizes in candidate.sizes:
            # The meta device finds a huge result without making it.
            with torch.device("meta"):
                if program(*arguments(*sizes))[0].numel() > MOST_ELEMENTS:
                    return False
        program(*arguments(*candidate.sizes[0]))
    except (RuntimeError, IndexError, TypeError, ValueError, AssertionError, ArithmeticError):
        return False
    return True


def with_other_outputs(program: Program, rng: random.Random) -> Program:
    defined = [line.partition(" = ")[0] for line in program.statements if line != GRAPH_BREAK]
    outputs = list(dict.fromkeys([*program.outputs, *rng.sample(defined, 2)]))
    rng.shuffle(outputs)
    other = replace(program, outputs=tuple(outputs))
    return other if other.is_valid() else replace(program, outputs=program.outputs[::-1])


def shrink(program: Program, *, kernels: bool) -> Program:
    """Drop outputs and statements for as long as the program still differs."""
    for field in ("sizes", "outputs", "statements"):
        for index in reversed(range(len(getattr(program, field)))):
            items = getattr(program, field)
            shorter = replace(program, **{field: items[:index] + items[index + 1 :]})
            if len(items) > 1 and shorter.is_valid() and shorter.run(kernels=kernels).difference:
                program = shorter
    return program


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="program k is drawn from seed + k")
    parser.add_argument("--threads", type=int, help="as in torch.set_num_threads")
    parser.add_argument(
        "--no-kernels", dest="kernels", action="store_false", help="test capture alone"
    )
    options = parser.parse_args(arguments)
    if options.threads:
        torch.set_num_threads(options.threads)

    counts: Counter[str] = Counter()
    failed = []
    for number, seed in enumerate(range(options.seed, options.seed + options.count), 1):
        print(f"[{number}/{options.count}] seed {seed}", end=" ", flush=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            rng = random.Random(seed)
            drawn = draw(rng)
            for program in (drawn, with_other_outputs(drawn, rng)):
                outcome = program.run(kernels=options.kernels)
                if outcome.difference:
                    failed.append(seed)
                    print(f"DIFFERS: {outcome.difference}", flush=True)
                    print(shrink(program, kernels=options.kernels).script())
                    break
        counts[outcome.how_it_ran] += 1
        reasons = [f"({graph.reason.detail})" for graph in outcome.eager_graphs[:1]]
        print(f"ran {outcome.how_it_ran}", *reasons, flush=True)
    ways = ", ".join(f"{count} ran {how}" for how, count in counts.most_common())
    print(f"{len(failed)} of {options.count} programs differ {failed or ''}; {ways}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
