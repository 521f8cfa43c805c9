"""Builds kernels into shared libraries, keeps them on disk, and loads them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import signal
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from inductor_safe.build import toolchain
from inductor_safe.build.libraries import keeping_denormals, note_compiler
from inductor_safe.build.templates import filled
from inductor_safe.cache.atomic import replacing
from inductor_safe.cache.files import follow_link, read_sealed, write_link, write_sealed
from inductor_safe.decisions import log
from inductor_safe.errors import BuildError
from inductor_safe.host import environment, forking, jobs

Function = Callable[..., bool]

# Starting the compiler costs about as much as compiling this many characters of kernels.
_SMALLEST_PART = 4000

_loaded: dict[tuple[Path, str], Function] = {}
_lock = forking.lock()


@dataclass(frozen=True)
class Source:
    """The C++ of one exported function, and the routines of libtorch that it calls."""

    name: str
    text: str
    routines: tuple[str, ...]

    @property
    def cost(self) -> int:
        """How slow it is to compile, in characters of a fused kernel."""
        return len(self.text)


def load_kernels(sources: Iterable[Source]) -> dict[str, Function]:
    """The function of each kernel, by name. Builds those that are neither loaded nor on disk."""
    wanted = {source.name: source for source in sources}
    if not wanted:
        return {}
    folder = environment.cache_dir() / f"kernels_{toolchain.identity()}"
    with _lock:
        missing = [source for name, source in wanted.items() if (folder, name) not in _loaded]
        if missing:
            found = _from_folder(folder, missing)
            note_compiler()
            _loaded.update({(folder, name): function for name, function in found.items()})
        return {name: _loaded[folder, name] for name in wanted}


def translation_unit(sources: Sequence[Source]) -> str:
    routines = dict.fromkeys(name for source in sources for name in source.routines)
    borrowed = [f'static void* const borrowed_{name} = borrow("{name}");' for name in routines]
    kernels = [line for source in sources for line in ("", *source.text.splitlines())]
    return "\n".join(filled("runtime/library", routines=borrowed, kernels=kernels)) + "\n"


def _from_folder(folder: Path, sources: list[Source]) -> dict[str, Function]:
    """`<kernel>.so` is a link to whichever library was built with that kernel in it."""
    functions: dict[str, Function] = {}
    opened: dict[Path, ctypes.PyDLL | None] = {}
    for source in sources:
        path = follow_link(folder / f"{source.name}.so")
        if path not in opened:
            opened[path] = _open_if_whole(path)
        library = opened[path]
        if library is not None and hasattr(library, source.name):
            functions[source.name] = _function(library, source.name)
    unbuilt = [source for source in sources if source.name not in functions]
    if unbuilt:
        with tempfile.TemporaryDirectory(prefix="inductor_safe_") as scratch:
            for part, binary in _build(_parts(unbuilt), Path(scratch)):
                # The copy in the cache may have been evicted already.
                library = _open_if_whole(_kept(binary, part, folder)) or _open(binary)
                functions.update({source.name: _function(library, source.name) for source in part})
    return functions


def _parts(sources: list[Source]) -> list[list[Source]]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    work = sum(source.cost for source in sources)
    count = max(1, min(cores or 1, len(sources), work // _SMALLEST_PART))
    parts: list[list[Source]] = [[] for _ in range(count)]
    for source in sorted(sources, key=lambda source: -source.cost):
        min(parts, key=lambda part: sum(x.cost for x in part)).append(source)
    return parts


def _build(parts: list[list[Source]], scratch: Path) -> list[tuple[list[Source], Path]]:
    compiler = toolchain.compiler()
    command = [compiler, *toolchain.flags(), f"-I{environment.templates_dir()}"]
    running: list[tuple[subprocess.Popen[str], Path]] = []
    try:
        for k, part in enumerate(parts):
            source, binary = scratch / f"{k}.cpp", scratch / f"{k}.so"
            source.write_text(translation_unit(part))
            process = subprocess.Popen(
                [*command, str(source), "-o", str(binary), "-ldl"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                start_new_session=True,
            )
            running.append((process, binary))
        for process, binary in running:
            output = _output_of(process)
            if process.returncode != 0 or not binary.exists():
                raise BuildError(_failure(compiler, process.returncode, output))
    except OSError as error:
        raise BuildError(f"could not run the C++ compiler {compiler}: {error}") from error
    finally:
        for process, _ in running:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # the driver and the programs it started
                process.communicate()
    return [(part, binary) for part, (_, binary) in zip(parts, running, strict=True)]


def _output_of(process: subprocess.Popen[str]) -> str:
    while True:
        with jobs.stage("building kernels"), contextlib.suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=jobs.SECONDS_BETWEEN_LOOKS)[0]


def _failure(compiler: str, status: int, output: str) -> str:
    if status < 0:
        return f"the C++ compiler {compiler} was killed by {signal.Signals(-status).name}"
    lines = output.splitlines()
    errors = [line for line in lines if "error" in line] or lines
    outcome = f"failed with status {status}" if status else "wrote no library"
    return "\n".join([f"the C++ compiler {compiler} {outcome}", *errors[:8]])


def _kept(binary: Path, part: list[Source], folder: Path) -> Path:
    """Move a library into the cache. Every step is one rename, so no lock is needed."""
    content = binary.read_bytes()
    kept = folder / f"{hashlib.sha256(content).hexdigest()[:32]}.so"
    try:
        with replacing(kept.with_suffix(".cpp")) as staged:
            staged.write_bytes(binary.with_suffix(".cpp").read_bytes())
        write_sealed(kept, content)
        for source in part:
            write_link(folder / f"{source.name}.so", kept.name)
    except OSError as error:
        message = f"inductor_safe cannot keep kernels in {folder} ({error.strerror or error})"
        warnings.warn(f"{message}, so each process will build them again", RuntimeWarning, 2)
    else:
        log.debug("built %s from %s", kept, kept.with_suffix(".cpp"))
    return kept


def _open_if_whole(path: Path) -> ctypes.PyDLL | None:
    """Loading a truncated library would end the process, so each ends in its own checksum."""
    if read_sealed(path) is None:
        return None
    try:
        return _open(path)
    except BuildError as error:  # a lasting cause is raised when the new build is loaded
        log.debug("building again: %s", error)
        return None


def _open(path: Path) -> ctypes.PyDLL:
    try:
        with keeping_denormals():
            library = ctypes.PyDLL(str(path))
    except OSError as error:
        raise BuildError(f"could not load a kernel library: {error}") from error
    library.safe_prepare.restype = ctypes.c_char_p
    missing = library.safe_prepare(_tensor_objects())
    if missing:
        raise BuildError(f"this torch has no routine {missing.decode()}, which kernels need")
    return library


def _function(library: ctypes.PyDLL, name: str) -> Function:
    make = library[name]
    make.restype = ctypes.py_object
    return make()


@functools.cache
def _tensor_objects() -> ctypes.Array[ctypes.c_ssize_t]:
    """Where a tensor object keeps its type and its C++ tensor, as binding.h wants to know."""
    sample, word = torch.empty(1, device="cpu"), ctypes.sizeof(ctypes.c_void_p)
    handle_offset = object.__basicsize__
    type_offset = handle_offset - word
    found = [
        ctypes.c_size_t.from_address(id(sample) + at).value for at in (type_offset, handle_offset)
    ]
    if found != [id(torch.Tensor), sample._cdata]:
        raise BuildError("this torch lays out its tensor objects in a way that kernels do not know")
    types = (id(torch.Tensor), id(torch.nn.Parameter))
    return (ctypes.c_ssize_t * 4)(type_offset, handle_offset, *types)
