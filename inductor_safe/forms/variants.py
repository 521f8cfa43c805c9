"""The ways in which builds of ATen differ. The self-check finds the one in use for each form."""

from __future__ import annotations

import itertools
import platform
from dataclasses import dataclass
from typing import Literal

import torch

# inline: SLEEF, with our own copy of its float exponential. libm: one C library call per lane.
Math = Literal["inline", "sleef", "libm"]


@dataclass(frozen=True)
class Variant:
    vector_bytes: int  # the width of ATen's vectors in this op's kernel
    fused: bool  # whether ATen's compiler turned a * b + c into one rounding
    math: Math
    # GCC 13 leaves a multiply-add unfused when it accumulates around a loop.
    loose_chains: bool

    def __str__(self) -> str:
        fma = "separate" if not self.fused else "fused" if self.loose_chains else "always fused"
        return f"{self.vector_bytes}-byte vectors, {fma} multiply-add, {self.math} math"


def candidates() -> list[Variant]:
    """The variants that this process's ATen might be, the likeliest first."""
    capability = torch.backends.cpu.get_cpu_capability()
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    is_scalar = is_x86 and capability not in ("AVX2", "AVX512")
    # With AVX-512, ATen still runs many kernels at AVX2's width.
    widths = {"AVX512": (64, 32), "SVE256": (32, 16)}.get(capability, (32,) if is_x86 else (16, 32))
    maths: tuple[Math, ...] = ("libm",) if is_scalar else ("inline", "sleef")
    contractions = [(False, True)] if is_scalar else [(True, True), (True, False), (False, True)]
    return [
        Variant(width, fused, math, loose_chains)
        for (fused, loose_chains), math, width in itertools.product(contractions, maths, widths)
    ]
