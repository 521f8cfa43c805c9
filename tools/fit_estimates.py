"""Writes the tables of math/estimates.h, or compares the estimates with MKL on every input.

python -m tools.fit_estimates           # on a CPU that is not Intel's, whose MKL sets the margins
python -m tools.fit_estimates --prove   # prints what forms/estimates.py is to list
"""

from __future__ import annotations

import argparse
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from inductor_safe.forms import estimates
from inductor_safe.host import environment

Function = Callable[[Tensor], Tensor]

PIECES, DEGREE, SAMPLES = 32, 7, 1 << 19
# The largest error of a sample is not the largest of all.
SAFETY = 1.15
EXP_MARGIN = 0.085  # in units of the last place


def _float32(value: float) -> float:
    return torch.tensor(value, dtype=torch.float32).item()


def _in_two(value: float) -> list[float]:
    return [head := _float32(value), _float32(value - head)]


def _fitted(function: Function, low: float, high: float) -> list[float]:
    """The centre and the coefficients. Each is rounded before the higher ones are fitted."""
    centre = _float32((low + high) / 2) if low else 0.0
    nodes = (torch.arange(400, dtype=torch.float64) + 0.5).mul(math.pi / 400).cos()
    x = (low + high) / 2 + (high - low) * 0.5005 * nodes
    offset, weight, width = x - centre, 1 / function(x), high - low
    rest, row = function(x), [centre]
    for degree in range(DEGREE + 1):
        powers = (offset[:, None] / width) ** torch.arange(degree, DEGREE + 1)
        fit = torch.linalg.lstsq(powers * weight[:, None], (rest * weight)[:, None], driver="gelsd")
        best = fit.solution[0].item() / width**degree if low or degree else 0.0
        row += (parts := _in_two(best)[: 2 if degree < 2 else 1])
        rest = rest - sum(parts) * offset**degree
    return row


def _margin(function: Function, row: Sequence[float], low: float, high: float) -> float:
    """The error of the estimate, and MKL's beyond that of rounding, over the result's binade."""

    def fma(a: Tensor | float, b: Tensor, c: Tensor | float) -> Tensor:
        return (a * b + c).float().double()

    x = torch.empty(SAMPLES).uniform_(low, high).clamp(min=1e-20)
    centre, value, value_tail, slope, *others = row
    offset = x.double() - centre
    head, rest = fma(slope, offset, value), torch.full_like(offset, others[-1])
    for coefficient in others[-2::-1]:
        rest = fma(rest, offset, coefficient)
    tail = fma(rest, offset, fma(1, fma(slope, offset, value - head), value_tail))
    exact = function(x.double())
    binade = (torch.frexp(exact).exponent - 1).double().exp2()
    ours = ((head + tail - exact).abs() / binade).max().item()
    mkls = ((function(x) - exact).abs() / binade).max().item() - 2**-24
    return _float32(SAFETY * (ours + max(mkls, 0)) + 2**-33)


def _literals(values: Iterable[float]) -> str:
    return ", ".join(f"{value:.9g}" for value in values)


def _struct(name: str, constants: dict[str, float], rows: Sequence[Sequence[float]]) -> list[str]:
    return [
        f"struct {name} {{",
        *(f"  static constexpr float {key} = {value:.9g};" for key, value in constants.items()),
        f"  static constexpr float rows[{len(rows)}][{len(rows[0])}] = {{",
        *(f"    {{{_literals(row)}}}," for row in rows),
        "  };",
        "};",
        "",
    ]


def _pieces(name: str, function: Function, scale: float, limit: float) -> list[str]:
    """`1 + scale * x` has eight pieces in each binade. From `limit` on, the result is 1."""
    edges = [(2 ** (k // 8) * (1 + k % 8 / 8) - 1) / scale for k in range(PIECES + 1)]
    rows = []
    for low, high in itertools.pairwise(edges):
        row = _fitted(function, low, high)
        rows.append([_margin(function, row, low, high), *row])
    return _struct(name, {"scale": scale, "limit": limit}, rows)


def _steps() -> list[str]:
    step = math.log(2) / PIECES
    head = round(step * 2**17) / 2**17  # its product with any count of steps is exact
    constants = {"per_unit": 1 / step, "step": head, "step_tail": step - head}
    rows = [_in_two(2 ** (k / PIECES)) for k in range(PIECES)]
    return _struct("ExpSteps", constants | {"margin": EXP_MARGIN * 2**-23}, rows)


def write_tables() -> None:
    torch.manual_seed(0)
    lines = ["// Written by tools/fit_estimates.py.", "#pragma once", ""]
    lines += ["namespace safe::estimates {", ""]
    lines += _pieces("TanhPieces", torch.tanh, 1.5, 9.875)
    lines += _pieces("ErfPieces", torch.erf, 3.5, 4.25)
    lines += [*_steps(), "}  // namespace safe::estimates", ""]
    (environment.templates_dir() / "math/estimate_tables.h").write_text("\n".join(lines))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prove", action="store_true")
    if not parser.parse_args().prove:
        write_tables()
        return 0
    print(f"headers {estimates.headers_digest()}, {estimates.loaded_mkl()}")
    counts = []
    for function in estimates.FUNCTIONS:
        gain = estimates.gain(function)
        counts.append(estimates.differences(function))
        print(f"{function}: {counts[-1]} inputs differ; {gain:.1f} times MKL's speed", flush=True)
    return int(any(counts))


if __name__ == "__main__":
    sys.exit(main())
