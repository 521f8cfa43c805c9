"""The same kernels on other compilers, instruction sets and builds of ATen."""

import os
import platform
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from inductor_safe.build import library, toolchain
from inductor_safe.decisions import KernelDeclined, listening
from inductor_safe.host import environment
from tests.fusing import Fused, fused

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86's flags")
needs_clang = pytest.mark.skipif(not shutil.which("clang++"), reason="clang++ is not installed")


def a_bit_of_everything(x, wide, half, small, rows):
    floats = (
        x.sigmoid().round() + x.exp(),
        x.softmax(1),
        x.sum(0),
        x.amax(0),
        x.argmin(1),
        x.var(1),
    )
    moves = (F.pad(x, (3, 1)).flip(1) * 2, x[:, ::2] + 1, x[rows] * 2, F.layer_norm(x, (67,)))
    doubles = (torch.addcmul(wide, wide, wide).rsqrt().floor(), wide.sum(), wide.clamp(0, 1) > 0.5)
    narrow = (half * half + 1, half.bfloat16() * 3, small * 3, small.short() - 9, x.to(torch.int8))
    return floats, moves, doubles, narrow, (small > 9) & ~(x > 0), x[:, :5] + 1, half[:, :5] + 1


def arguments():
    x = torch.randn(21, 67) * 9
    return x, x.double() / 7, x.half(), x.to(torch.uint8), torch.randint(21, (13,))


def compile_only(text, *flags, compiler=None):
    command = [compiler or toolchain.compiler(), *toolchain.flags(), *flags]
    command += [f"-I{environment.templates_dir()}", "-c", "-x", "c++", "-", "-o", os.devnull]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=False)


@pytest.fixture
def other_flags(monkeypatch):
    """Builds this test's kernels with more flags. The self-check's verdicts stay as they are."""
    usual = toolchain.flags()
    monkeypatch.setattr("inductor_safe.forms.estimates.stands_in", lambda _: False)  # needs AVX2
    Fused(a_bit_of_everything, *arguments())
    return lambda *more: monkeypatch.setattr(toolchain, "flags", lambda: [*usual, *more])


@on_x86
@pytest.mark.parametrize(
    "flags",
    [("-mno-avx", "-mno-fma", "-mno-f16c"), ("-DSAFE_VECTOR_BYTES=64",)],
    ids=["the portable path that NEON takes", "the lane counts of AVX-512"],
)
def test_other_vector_widths(other_flags, flags):
    other_flags(*flags)
    fused(a_bit_of_everything, *arguments())


@on_x86
@pytest.mark.parametrize("compiler", [None, pytest.param("clang++", marks=needs_clang)])
def test_the_avx512_path_compiles(compiler):
    kernels = Fused(a_bit_of_everything, *arguments()).program.wrapper.kernels
    text = library.translation_unit(list({kernel.name: kernel for kernel in kernels}.values()))
    text += "static_assert(register_bytes == 64);"
    result = compile_only(text, *toolchain.AVX512_FLAGS, compiler=compiler)
    assert result.returncode == 0, result.stderr


@needs_clang
def test_clang(monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    assert "clang" in toolchain.compiler_version()
    fused(a_bit_of_everything, *arguments())


@pytest.mark.parametrize("flag", ["-ffast-math", "-ffinite-math-only"])
def test_the_headers_refuse_fast_math(flag):
    assert compile_only('#include "runtime/kernel.h"').returncode == 0
    assert (
        "must not be built with fast math"
        in compile_only('#include "runtime/kernel.h"', flag).stderr
    )


def test_with_no_mkl_symbols_its_ops_are_atens(monkeypatch, tmp_path):
    has_routine = environment.has_routine
    if not has_routine("vmsTanh"):
        pytest.skip("this torch has no MKL to hide")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(environment, "has_routine", lambda n: has_routine(n) and n[:2] != "vm")
    fused(lambda x: (x * 2).erf() + 1, torch.randn(999), aten_calls=["erf"])


@on_x86
def test_atens_default_capability():
    script = (
        "import torch; from tests.engines.native.codegen.test_toolchains import *\n"
        "assert torch.backends.cpu.get_cpu_capability() == 'DEFAULT'\n"
        "fused(a_bit_of_everything, *arguments())\n"
        "fused(lambda x, y: torch.add(x, y, alpha=0.3), *torch.randn(2, 999))"
    )
    settings = {**os.environ, "ATEN_CPU_CAPABILITY": "default"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_kernels_step_aside_while_denormals_are_flushed():
    x = torch.full((99,), 1e-40)
    program = Fused(lambda x: (x * 2, x > 0), x)
    assert torch.set_flush_denormal(True)
    try:
        with listening() as heard:
            doubled, _ = program.program([x])
    finally:
        torch.set_flush_denormal(False)
    assert not doubled.any()
    assert [type(decision) for decision in heard] == [KernelDeclined]
    program.check(x)
