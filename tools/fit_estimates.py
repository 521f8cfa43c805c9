"""Fits math/estimate_tables.h to MKL's results, or compares the stand-ins with it on every input.

python -m tools.fit_estimates           # on a CPU that is not Intel's, with the MKL to be matched
python -m tools.fit_estimates --prove   # prints what forms/estimates.py is to list
"""

from __future__ import annotations

import argparse
import itertools
import math
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from inductor_safe.forms import estimates
from inductor_safe.host import environment

Function = Callable[[Tensor], Tensor]

PIECES, DEGREE, SAMPLES = 32, 5, 1 << 19
# The largest error of a sample is not the largest of all.
SAFETY = 1.15
EXP_STEPS = 128


def _float32(value: float) -> float:
    return torch.tensor(value, dtype=torch.float32).item()


def _in_two(value: float) -> list[float]:
    return [head := _float32(value), _float32(value - head)]


def _last_place(y: Tensor) -> Tensor:
    return (torch.frexp(y).exponent - 24).double().exp2()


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
    """The error of the estimate, and MKL's beyond that of rounding, relative to the result."""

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
    ours = ((head + tail - exact).abs() / head).max().item()
    mkls = (((function(x) - exact).abs() - _last_place(exact) / 2) / head).max().item()
    return _float32(SAFETY * (ours + max(mkls, 0)) + 2**-33)


def _struct(
    name: str, constants: dict[str, float], rows: Sequence[Sequence[float]], kind: str = "float"
) -> list[str]:
    def literal(value: float) -> str:
        return f"{value:.9g}" if kind == "float" else repr(value)

    lines = [f"struct {name} {{"]
    lines += [f"  static constexpr {kind} {key} = {literal(v)};" for key, v in constants.items()]
    lines += [f"  static constexpr {kind} rows[{len(rows)}][{len(rows[0])}] = {{"]
    lines += [f"    {{{', '.join(map(literal, row))}}}," for row in rows]
    return [*lines, "  };", "};", ""]


def _pieces(name: str, function: Function, scale: float, limit: float) -> list[str]:
    """`1 + scale * x` has eight pieces in each binade. From `limit` on, the result is 1."""
    edges = [(2 ** (k // 8) * (1 + k % 8 / 8) - 1) / scale for k in range(PIECES + 1)]
    rows = []
    for low, high in itertools.pairwise(edges):
        row = _fitted(function, low, high)
        rows.append([_margin(function, row, low, high), *row])
    return _struct(name, {"scale": scale, "limit": limit}, rows)


def _split(step: float, bits: int) -> dict[str, float]:
    """The head has so few bits that its product with any count of steps is exact."""
    head = round(step * 2**bits) / 2**bits
    return {"step": head, "step_tail": step - head}


def _exp_steps() -> list[str]:
    step, powers = math.log(2) / EXP_STEPS, (2 ** (k / EXP_STEPS) for k in range(EXP_STEPS))
    heads_and_tails = list(zip(*map(_in_two, powers), strict=True))
    return _struct("ExpSteps", {"per_unit": 1 / step, **_split(step, 17)}, heads_and_tails)


def _floats(low: float, high: float, step: int) -> Tensor:
    first, last = torch.tensor([low, high]).view(torch.int32).tolist()
    return torch.arange(first, last, step, dtype=torch.int32).view(torch.float32)


def _solved(terms: Tensor, target: Tensor) -> Tensor:
    return torch.linalg.lstsq(terms, target[:, None], driver="gelsd").solution[:, 0]


def _ln_series() -> list[str]:
    """Fits floats to what still differs from MKL's results, and fixes them one after another."""
    x = _floats(0.6667, 1.3333, 1)
    x = x[x != 1]
    r, y, unit = x - 1, x.log(), _last_place(x.log())
    scales = 3.0 ** torch.arange(2, 11, dtype=torch.float64)
    terms = (3 * r.double()[:, None]) ** torch.arange(2, 11) / unit[:, None]
    row = _solved(terms, (y.double() - r) / unit) * scales
    for k, _ in itertools.product(range(len(row)), range(4)):
        row, series = row.float().double(), torch.zeros_like(r)
        for coefficient in row.tolist()[::-1]:
            series = series * r + coefficient
        if not (missed := y - (r + series * r * r)).any():
            return _struct("LnSeries", _split(math.log(2), 16), [row.tolist()])
        row[k:] += _solved(terms[:, k:], missed / unit) * scales[k:]
        lost = (row[k] - row[k].float()) / scales[k]
        row[k + 1 :] += _solved(terms[:, k + 1 :], terms[:, k] * lost) * scales[k + 1 :]
    raise SystemExit("no polynomial gives this MKL's logarithms")


def _sine_series() -> list[str]:
    """Moves the polynomial until each of MKL's results is its nearest float."""
    x = _floats(0.125, 1.57, 7)
    unit = _last_place(x.sin())
    terms = x.double()[:, None] ** torch.arange(3, 11, 2) / unit[:, None]
    target = (x.sin().double() - x) / unit
    row = _solved(terms, target)
    for _ in range(100):
        error = target - terms @ row
        excess = error - error.clamp(-0.5, 0.5)
        if excess.abs().max() < 2**-24:
            constants = {"per_unit": 1 / math.pi, "step": math.pi, "step_tail": math.sin(math.pi)}
            return _struct("SineSeries", constants, [row.tolist()], "double")
        row += _solved(terms[excess != 0], excess[excess != 0])
    raise SystemExit("no polynomial gives this MKL's sines")


def write_tables() -> None:
    torch.manual_seed(0)
    lines = ["// Written by tools/fit_estimates.py.", "#pragma once", ""]
    lines += ["namespace safe::estimates {", ""]
    lines += _pieces("TanhPieces", torch.tanh, 1.5, 9.875)
    lines += _pieces("ErfPieces", torch.erf, 3.5, 4.25)
    lines += [*_exp_steps(), *_ln_series(), *_sine_series()]
    lines += ["}  // namespace safe::estimates", ""]
    (environment.templates_dir() / "math/estimate_tables.h").write_text("\n".join(lines))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prove", action="store_true")
    if not parser.parse_args().prove:
        write_tables()
        return 0
    print(f"headers {estimates.headers_digest()}, {estimates.loaded_mkl()}")
    print(f"roots {estimates.roots_checksum()}")
    counts = []
    for function in estimates.FUNCTIONS:
        gain = estimates.gain(function)
        counts.append(estimates.differences(function))
        print(f"{function}: {counts[-1]} inputs differ; {gain:.1f} times MKL's speed", flush=True)
    return int(any(counts))


if __name__ == "__main__":
    sys.exit(main())
