"""Inductor's build, with fast math and contraction stripped from every command line.

These classes have caches of their own, and Inductor keys what it keeps on disk by the command
line. So stock Inductor keeps its flags and its libraries, and neither ever gets the other's.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch

from inductor_safe import environment
from inductor_safe.common.plain_eager import flushes_denormals
from inductor_safe.compat.inductor import (
    AsyncCompile,
    CppCodeCache,
    CppCompileError,
    CppPythonBindingsCodeCache,
    CppTorchDeviceOptions,
    CppWrapperCodeCache,
    InvalidCxxCompiler,
    LambdaFuture,
    precompile_header,
    seeing,
)
from inductor_safe.errors import BuildError

# Inductor writes its flags without the dash.
_CHANGES_VALUES = re.compile(
    r"Ofast|f(no-)?(fast-math|unsafe-math-optimizations|finite-math-only|associative-math"
    r"|reciprocal-math|signed-zeros|trapping-math|math-errno)|ffp-contract=.*|fexcess-precision=.*"
)
EXACT_FLAGS = ("fno-fast-math", "fno-unsafe-math-optimizations", "ffp-contract=off", "fwrapv")
# Our vectors are written out, so -O3 only makes the build slower. The instruction set has flags
# of its own, and with "native" a package would not run on another CPU of the same kind.
_REPLACED = {"O3": ("O2", "fpeel-loops"), "march=native": (), "Wall": ("w",), "g1": ()}


class ExactOptions(CppTorchDeviceOptions):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        flags = self.get_cflags()
        kept = (flag for flag in flags if not _CHANGES_VALUES.fullmatch(flag))
        flags[:] = [new for flag in kept for new in _REPLACED.get(flag, (flag,))]
        flags += [*EXACT_FLAGS, "fno-math-errno", "fno-strict-aliasing"]
        self.get_include_dirs().append(str(environment.templates_dir()))
        self.get_definitions().append(f"SAFE_HEADERS={_headers_digest()}")


@functools.cache
def _headers_digest() -> str:
    headers = sorted(environment.templates_dir().glob("*.h"))
    return hashlib.sha256(b"".join(header.read_bytes() for header in headers)).hexdigest()[:16]


def with_exact_options(function: Any, **names: Any) -> Callable[..., Any]:
    """One of Inductor's functions that build, with our flags for headers, objects and links."""
    return seeing(
        function, CppTorchDeviceOptions=ExactOptions, _precompile_header=_precompile, **names
    )


_precompile = functools.cache(
    seeing(precompile_header.__wrapped__, CppTorchDeviceOptions=ExactOptions)
)


@contextlib.contextmanager
def reporting_failures() -> Iterator[None]:
    try:
        yield
    except InvalidCxxCompiler as error:
        raise BuildError(
            "no C++ compiler was found: install g++ or clang++, or point CXX at one"
        ) from error
    except CppCompileError as error:
        lines = error.output.splitlines()
        errors = [line for line in lines if "error" in line] or lines
        raise BuildError(
            "\n".join([f"the C++ compiler {error.cmd[0]} failed", *errors[:8]])
        ) from error


# By a digest of its source: each library that this process has built or been given, and the
# function in it. A program carries its libraries, so that it can run where there is no compiler.
_binaries: dict[str, bytes] = {}
_functions: dict[str, Callable[..., Any]] = {}


def libraries_in(names: Mapping[str, Any]) -> dict[str, bytes]:
    """The libraries that a wrapper has loaded, given the names that it defines."""
    used = set(map(id, names.values()))
    return {key: _binaries[key] for key, function in [*_functions.items()] if id(function) in used}


def offer_libraries(libraries: Mapping[str, bytes]) -> None:
    _binaries.update(libraries)


class _Carried(CppPythonBindingsCodeCache):
    @classmethod
    def start(cls, description: object, **arguments: Any) -> Callable[[], Callable[..., Any]]:
        """Begin to build a library unless it is at hand. The result waits for its function."""
        key = "safe_" + hashlib.sha256(repr(description).encode()).hexdigest()[:32]
        if key in _binaries:
            return lambda: _functions.get(key) or _functions.setdefault(key, cls._from_bytes(key))
        built = cls.load_pybinding_async(**arguments)

        def finish() -> Callable[..., Any]:
            function = built()
            _binaries[key] = Path(function.__self__.__file__).read_bytes()
            return _functions.setdefault(key, function)

        return finish

    @classmethod
    def _from_bytes(cls, key: str) -> Callable[..., Any]:
        with tempfile.TemporaryDirectory(prefix="inductor_safe_") as folder:
            path = Path(folder, f"{key}.so")
            path.write_bytes(_binaries[key])
            return getattr(cls._load_library(str(path), key), cls.entry_function)

    @classmethod
    def _load_library(cls, path: str, key: str) -> Any:
        was_flushing = flushes_denormals()
        library = super()._load_library(path, key)
        # A compiler's wrapper may link in fast math's start-up routine, which no header can see.
        if flushes_denormals() and not was_flushing:
            torch.set_flush_denormal(False)
        return library

    load_async = classmethod(  # type: ignore[assignment]
        with_exact_options(
            CppCodeCache.load_async, _get_cpp_prefix_header=lambda device: "inductor_module.h"
        )
    )


class KernelCache(_Carried):
    cache: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]

    @classmethod
    def _get_uncompiled_header(cls, device: str) -> str:
        return "inductor_module.h"


class WrapperCache(_Carried, CppWrapperCodeCache):
    cache: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]

    @classmethod
    def _get_uncompiled_header(cls, device: str) -> str:
        return "inductor_wrapper.h"

    @classmethod
    def load_pybinding(cls, **arguments: Any) -> Callable[..., Any]:  # type: ignore[override]
        return cls.start(arguments, **arguments)()


class ExactCompile(AsyncCompile):
    """What a Python wrapper calls `async_compile`."""

    def cpp_pybinding(self, argtypes: Sequence[str], source: str) -> Any:
        arguments = {"argtypes": argtypes, "main_code": source}
        return LambdaFuture(KernelCache.start(arguments, **arguments, submit_fn=self.submit))

    def wait(self, scope: dict[str, Any]) -> None:
        pending = {name: x for name, x in scope.items() if isinstance(x, LambdaFuture)}
        scope.update({name: future.result() for name, future in pending.items()})
