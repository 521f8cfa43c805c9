"""The ways in which builds of ATen differ. The self-check finds the one in use for each form."""

from __future__ import annotations

import itertools
import platform
from dataclasses import dataclass
from typing import Literal

import torch

# inline: SLEEF, with our own copy of its float exponential. libm: one C library call per lane.
Math = Literal["inline", "sleef", "libm"]
# Whose vector code ATen and oneDNN run. Each has its own erf, tanh and exponential inside them.
Vectors = Literal["x86", "neon", "sve"]


@dataclass(frozen=True)
class Variant:
    vector_bytes: int  # the width of ATen's vectors in this op's kernel
    fused: bool  # whether ATen's compiler turned a * b + c into one rounding
    math: Math
    # GCC 13 leaves a multiply-add unfused when it accumulates around a loop.
    loose_chains: bool
    vectors: Vectors = "x86"

    @property
    def fuses_operators(self) -> bool:
        """Whether `a * b + c` on vectors is one rounding. No compiler merges SVE's operators."""
        return self.fused and self.vectors != "sve"

    def __str__(self) -> str:
        fma = "separate" if not self.fused else "fused" if self.loose_chains else "always fused"
        kind = "" if self.vectors == "x86" else f" {self.vectors.upper()}"
        return f"{self.vector_bytes}-byte{kind} vectors, {fma} multiply-add, {self.math} math"


def _kinds_of_vector(capability: str, is_x86: bool) -> list[tuple[int, Vectors]]:
    if is_x86:  # with AVX-512, ATen still runs many kernels at AVX2's width
        return [(64, "x86"), (32, "x86")] if capability == "AVX512" else [(32, "x86")]
    return [(32, "sve"), (16, "neon")] if capability == "SVE256" else [(16, "neon"), (32, "neon")]


def candidates() -> list[Variant]:
    """The variants that this process's ATen might be, the likeliest first."""
    capability = torch.backends.cpu.get_cpu_capability()
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    is_scalar = is_x86 and capability not in ("AVX2", "AVX512")
    maths: tuple[Math, ...] = ("libm",) if is_scalar else ("inline", "sleef")
    contractions = [(False, True)] if is_scalar else [(True, True), (True, False), (False, True)]
    return [
        Variant(width, fused, math, loose_chains, vectors)
        for (fused, loose_chains), math, (width, vectors) in itertools.product(
            contractions, maths, _kinds_of_vector(capability, is_x86)
        )
    ]
