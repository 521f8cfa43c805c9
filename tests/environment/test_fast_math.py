"""Nothing that turns on fast math for stock Inductor reaches our kernels."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from inductor_safe.build import toolchain
from inductor_safe.host import environment
from tests.environment.runs import HEALTHY, observed, ours, plain_run, step

SWITCHES = {
    "TORCHINDUCTOR_CPP_ENABLE_UNSAFE_MATH_OPT_FLAG": "1",
    "TORCHINDUCTOR_CPP_ENABLE_FLOATING_POINT_CONTRACT_FLAG": "fast",
    "CXXFLAGS": "-ffast-math",
    "LDFLAGS": "-ffast-math",
}
UNSAFE_FLAGS = [
    "-ffast-math",
    "-funsafe-math-optimizations",
    "-ffinite-math-only",
    "-freciprocal-math",
    "-fno-signed-zeros",
]


def assert_built_exactly(machine):
    builds = [line.split() for line in machine.builds()]
    assert builds
    for words in builds:
        assert [word for word in words if "fp-contract" in word] == ["-ffp-contract=off"]
        assert not {*words} & {*UNSAFE_FLAGS}


def with_the_switches_read():
    from torch._inductor.config import cpp

    assert cpp.enable_unsafe_math_opt_flag
    assert cpp.enable_floating_point_contract_flag == "fast"
    return plain_run()


def with_the_config_set_and_another_thread():
    """The backward graph is compiled late, when no context of the forward pass is left."""

    def on_a_thread(function):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(unsafely, function).result()

    def unsafely(function):
        torch._inductor.config.cpp.enable_unsafe_math_opt_flag = True
        torch._inductor.config.cpp.enable_floating_point_contract_flag = "fast"
        return step(function)

    return observed(ours(), on_a_thread)


def test_both_switches_on_an_empty_cache(empty):
    assert empty.run(with_the_switches_read, reimport=True, **SWITCHES) == HEALTHY
    assert_built_exactly(empty)


def test_both_switches_on_a_cache_hit_whose_binaries_were_deleted(warm):
    warm.forget("*.so")
    written = {path: path.stat().st_ino for path in warm.files("*.pickle")}
    assert warm.run(with_the_switches_read, reimport=True, **SWITCHES) == HEALTHY
    assert {path: path.stat().st_ino for path in warm.files("*.pickle")} == written
    assert_built_exactly(warm)


def test_the_global_config_on_another_thread(warm):
    warm.forget("*.so", "*.pickle")
    assert warm.run(with_the_config_set_and_another_thread) == HEALTHY
    assert_built_exactly(warm)


def test_a_compiler_whose_default_is_fast_math(warm):
    warm.forget("*.so")
    assert warm.run(FAULT='set -- -Ofast -ffast-math -ffp-contract=fast "$@"') == HEALTHY


def test_a_compiler_that_forces_fast_math_builds_nothing(warm):
    warm.forget("*.so")
    result = warm.run(FAULT='set -- "$@" -ffast-math', INDUCTOR_SAFE_ON_MISMATCH="raise")
    assert "must not be built with fast math" in result.error


def test_a_compiler_that_forces_contraction_changes_no_bits(warm):
    warm.forget("*.so")
    assert warm.run(FAULT='set -- "$@" -ffp-contract=fast').exact


def test_a_library_that_turns_on_flush_to_zero_as_it_loads(warm):
    """Linking with fast math adds this object, and no header can see that."""
    ask = [toolchain.compiler(), "-print-file-name=crtfastmath.o"]
    startup = subprocess.run(ask, capture_output=True, text=True, check=True).stdout.strip()
    warm.forget("*.so")
    assert warm.run(FAULT=f'set -- "$@" {startup}') == HEALTHY


@pytest.mark.parametrize("flag", UNSAFE_FLAGS)
def test_the_header_refuses_each_flag(flag):
    if "clang" in toolchain.compiler_version() and flag not in (
        "-ffast-math",
        "-ffinite-math-only",
    ):
        pytest.skip("clang defines no macro for this flag")
    header = environment.templates_dir() / "simd/guard.h"
    command = [toolchain.compiler(), *toolchain.flags(), "-E", "-x", "c++", header]
    assert subprocess.run(command, capture_output=True).returncode == 0
    refused = subprocess.run([*command, flag], capture_output=True, text=True)
    assert refused.returncode != 0
    assert "must not be built with fast math" in refused.stderr
