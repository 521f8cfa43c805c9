"""The C++ compiler and its flags. No Inductor setting or environment switch reaches them."""

from __future__ import annotations

import functools
import hashlib
import os
import subprocess
import sys

from inductor_safe.build.libraries import headers_digest
from inductor_safe.errors import BuildError
from inductor_safe.host import environment

# In the link step too, where fast math would add a start-up routine that turns on flush-to-zero.
_EXACT = ("-fno-fast-math", "-fno-unsafe-math-optimizations", "-ffp-contract=off", "-fwrapv")
_QUICK = (
    "-O2",
    "-fpeel-loops",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    "-fno-rtti",
)
_LIBRARY = ("-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-pipe", "-w")

AVX2_FLAGS = ("-mavx2", "-mfma", "-mf16c")
AVX512_FLAGS = (*AVX2_FLAGS, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq")


def compiler() -> str:
    found = environment.compiler_path()
    if found is None and (named := os.environ.get("CXX")):
        raise BuildError(f"no C++ compiler was found: CXX is {named!r}, which is not a program")
    if found is None:
        raise BuildError("no C++ compiler was found: install g++ or clang++, or point CXX at one")
    return found


def compiler_version() -> str:
    return _version_of(compiler())


@functools.cache
def _version_of(path: str) -> str:
    try:
        asked = subprocess.run([path, "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"the C++ compiler {path} does not run: {error}") from error
    return asked.stdout.partition("\n")[0]


def instruction_set() -> str:
    if environment.is_arm():
        return "NEON"
    return {64: "AVX-512", 32: "AVX2"}.get(environment.register_bytes(), "128-bit vectors")


def identity() -> str:
    """Changes with anything, other than its own text, that could change a kernel's binary."""
    facts = (headers_digest(), environment.compiler_identity(), flags())
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def flags() -> list[str]:
    vectors = {64: AVX512_FLAGS, 32: AVX2_FLAGS}.get(environment.register_bytes(), ())
    # Python's functions are found in the running interpreter when the library loads.
    python = ("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()
    return [*_QUICK, *_EXACT, *_LIBRARY, *vectors, *python]
