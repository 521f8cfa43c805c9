"""Inductor's build, with fast math and contraction stripped from every command line.

Nothing of Inductor's is patched, and the libraries are kept in our own cache. So stock Inductor
keeps its flags and its libraries, and neither ever gets the other's.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import operator
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from inductor_safe import settings
from inductor_safe.build.libraries import keeping_denormals, note_compiler
from inductor_safe.build.toolchain import AVX2_FLAGS, AVX512_FLAGS
from inductor_safe.cache import cache_folder
from inductor_safe.cache.files import read_sealed, write_sealed
from inductor_safe.compat.inductor import (
    AsyncCompile,
    CppCodeCache,
    CppCompileError,
    CppPythonBindingsCodeCache,
    CppTorchDeviceOptions,
    CppWrapperCodeCache,
    GraphLowering,
    InvalidCxxCompiler,
    LambdaFuture,
    output_code_log,
    precompile_header,
    seeing,
    write_source,
)
from inductor_safe.compat.stock import inductor_config
from inductor_safe.decisions import log
from inductor_safe.errors import BuildError
from inductor_safe.host import determinants, environment

# Inductor writes its flags without the dash.
_CHANGES_VALUES = re.compile(
    r"Ofast|f(no-)?(fast-math|unsafe-math-optimizations|finite-math-only|associative-math"
    r"|reciprocal-math|signed-zeros|trapping-math|math-errno)|ffp-contract=.*|fexcess-precision=.*"
)
EXACT_FLAGS = ("fno-fast-math", "fno-unsafe-math-optimizations", "ffp-contract=off", "fwrapv")
# Our vectors are written out, so -O3 only makes the build slower. The instruction set has flags
# of its own, and with "native" a package would not run on another CPU of the same kind.
_REPLACED = {"O3": ("O2", "fpeel-loops"), "march=native": (), "Wall": ("w",), "g1": ()}
# For the same reason: Inductor names these where the CPU has them, and our kernels need none.
_RARER_INSTRUCTIONS = re.compile(r"-m(amx-\S+|avx512(bf16|fp16|vnni)|avxvnni)\b")
# The header of a C++ wrapper takes hundreds of MiB, and would push all else out of a small cache.
_SMALLEST_CACHE_WITH_HEADERS = 1 << 30


class ExactOptions(CppTorchDeviceOptions):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        flags = self.get_cflags()
        kept = (flag for flag in flags if not _CHANGES_VALUES.fullmatch(flag))
        flags[:] = [new for flag in kept for new in _REPLACED.get(flag, (flag,))]
        flags += [*EXACT_FLAGS, "fno-math-errno", "fno-strict-aliasing"]
        # The headers want more than Inductor names, such as F16C beside AVX-512.
        vectors = {64: AVX512_FLAGS, 32: AVX2_FLAGS}.get(environment.register_bytes(), ())
        flags += [flag.removeprefix("-") for flag in vectors]
        passed = self.get_passthrough_args()
        passed[:] = [_RARER_INSTRUCTIONS.sub("", text) for text in passed]
        self.get_include_dirs().append(str(environment.templates_dir()))
        if kwargs.get("include_pytorch") is False:
            # A kernel on its own needs nothing of torch's, and builds in half the time without.
            flags.append("std=c++17")
            self.get_libraries()[:] = [x for x in self.get_libraries() if "torch" not in x]


def with_exact_options(function: Any, **names: Any) -> Callable[..., Any]:
    """One of Inductor's functions that build, with our flags for headers, objects and links."""
    return seeing(
        function, CppTorchDeviceOptions=ExactOptions, _precompile_header=_precompile, **names
    )


def _precompile(header: str, *args: Any, **kwargs: Any) -> str:
    """The file to include. A precompiled header lies in our cache, and counts towards its limit."""
    folder = environment.cache_dir() / "headers"
    try:
        if settings.cache_limit() >= _SMALLEST_CACHE_WITH_HEADERS:
            cache_folder.make(folder)
            if not all(map(os.path.exists, _precompiled(folder, header, *args, **kwargs))):
                _precompiled.cache_clear()  # one has been evicted since
            for file in (files := _precompiled(folder, header, *args, **kwargs)):
                cache_folder.note_use(file)
            return str(files[0])
    except OSError as error:
        log.debug("%s is not precompiled: %s", header, error)
    return str(environment.templates_dir() / header)


@functools.cache
def _precompiled(folder: Path, *args: Any, **kwargs: Any) -> list[Path]:
    """The header, and then what the compiler has made of it."""
    names = {"_HEADER_DIR": str(folder), "_HEADER_LOCK_DIR": str(folder / "locks")}
    stock = seeing(precompile_header.__wrapped__, CppTorchDeviceOptions=ExactOptions, **names)
    header = Path(stock(*args, **kwargs))
    made = list(folder.glob(f"{header.name}.*"))
    for file in made:
        cache_folder.note_write(file, file.stat().st_size)
    return [header, *made]


def announce(code: str) -> None:
    """Show generated code wherever Inductor shows its own, as under `TORCH_LOGS=output_code`."""
    output_code_log.debug("Output code: \n%s", code)
    if GraphLowering.save_output_code is not None:
        GraphLowering.save_output_code(code)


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


_functions: dict[Path, Callable[..., Any]] = {}

# Besides the source, these options of Inductor's decide what a library is.
_BUILD_OPTIONS = operator.attrgetter(
    "cpp.simdlen", "cpp.march", "aot_inductor.debug_compile", "aot_inductor.debug_symbols"
)


class _KeptByUs(CppPythonBindingsCodeCache):
    """Inductor builds in a scratch folder. The library goes into our cache, which is vetted,
    sealed and carried, and whose keys can be worked out without a compiler.
    """

    @classmethod
    def start(cls, submit_fn: Any = None, **arguments: Any) -> Callable[[], Callable[..., Any]]:
        """Begin to build a library unless it is at hand. The result waits for its function."""
        path = _place_of(arguments)
        if path not in _functions and read_sealed(path) is not None:
            try:
                library = cls._load_library(str(path), path.stem)
            except (ImportError, OSError) as error:  # another process may have just removed it
                log.debug("%s is built again, since it did not load: %s", path, error)
            else:
                _functions[path] = getattr(library, cls.entry_function)
                note_compiler()
        if path in _functions:
            return lambda: _functions[path]
        scratch = cache_folder.scratch()
        load_async = with_exact_options(
            CppCodeCache.load_async,
            write=functools.partial(write_source, specified_dir=scratch.name),
            get_lock_dir=lambda: scratch.name,
            _get_cpp_prefix_header=lambda device: "inductor/prefix.h",
        )
        once = type(cls.__name__, (cls,), {"cache": {}, "load_async": classmethod(load_async)})
        built = once.load_pybinding_async(**arguments, submit_fn=submit_fn)  # type: ignore[attr-defined]

        def finish() -> Callable[..., Any]:
            with scratch:
                function = built()
                if path not in _functions:
                    _keep(next(Path(scratch.name).glob("*.so")), path)
            return _functions.setdefault(path, function)

        return finish

    @classmethod
    def _load_library(cls, path: str, key: str) -> Any:
        with keeping_denormals():
            return super()._load_library(path, key)


def _place_of(arguments: object) -> Path:
    machine = (determinants.build_of_torch(), environment.register_bytes(), sys.version_info[:2])
    capability = torch.backends.cpu.get_cpu_capability()
    tools = (_own_digest(), environment.compiler_identity())
    facts = (machine, capability, tools, _BUILD_OPTIONS(inductor_config), arguments)
    name = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    return environment.cache_dir() / "inductor_kernels" / f"safe_{name}.so"


@functools.cache
def _own_digest() -> str:
    """Of this file, which holds the flags, and of the headers that a library may include."""
    texts, names = [Path(__file__).read_text()], ["inductor/module.h", "inductor/wrapper.h"]
    for name in names:
        texts.append((environment.templates_dir() / name).read_text())
        names += [x for x in re.findall(r'#include "(.+?)"', texts[-1]) if x not in names]
    return hashlib.sha256("".join(texts).encode()).hexdigest()


def _keep(built: Path, path: Path) -> None:
    try:
        write_sealed(path, built.read_bytes())
    except OSError as error:
        message = f"inductor_safe cannot keep kernels in {path.parent} ({error.strerror or error})"
        warnings.warn(f"{message}, so each process will build them again", RuntimeWarning, 2)
    note_compiler()


class KernelCache(_KeptByUs):
    suffix_template = _KeptByUs.suffix_template.replace("#include <sstream>", "")  # slow, unused

    @classmethod
    def _get_uncompiled_header(cls, device: str) -> str:
        return "inductor/module.h"


class WrapperCache(_KeptByUs, CppWrapperCodeCache):
    @classmethod
    def _get_uncompiled_header(cls, device: str) -> str:
        return "inductor/wrapper.h"

    @classmethod
    def load_pybinding(cls, **arguments: Any) -> Callable[..., Any]:
        return cls.start(**arguments)()


@functools.cache
def _builders(_process: int, count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, thread_name_prefix="inductor_safe build")


class ExactCompile(AsyncCompile):
    """What a Python wrapper calls `async_compile`."""

    @classmethod
    def submit(cls, task: Callable[..., Any]) -> Future[Any]:
        """A forked child inherits Inductor's own pool without its threads, and would hang on it."""
        return _builders(os.getpid(), inductor_config.compile_threads or 1).submit(task)

    def cpp_pybinding(self, argtypes: Sequence[str], source: str) -> Any:
        return LambdaFuture(KernelCache.start(self.submit, argtypes=argtypes, main_code=source))

    def wait(self, scope: dict[str, Any]) -> None:
        pending = {name: x for name, x in scope.items() if isinstance(x, LambdaFuture)}
        scope.update({name: future.result() for name, future in pending.items()})
