"""This machine's torch, CPU and compiler: what they offer, and what identifies them."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import sys
import sysconfig
import uuid
from pathlib import Path

import torch

import inductor_safe
from inductor_safe.cache import cache_folder
from inductor_safe.host import overrides

PACKAGE = Path(inductor_safe.__file__).parent
MKL_THREADS = "MKL_Set_Num_Threads_Local"

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})
_THIS_PROCESS = uuid.uuid4().hex
_CPUINFO_KEYS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU part")
_AVX2 = {"avx2", "fma", "f16c"}
_AVX512 = {"avx512f", "avx512vl", "avx512bw", "avx512dq"}


def cache_dir() -> Path:
    """It may not exist yet, or be writable."""
    return cache_folder.in_use()


def templates_dir() -> Path:
    """Inside the installed package, or beside it in a checkout."""
    inside = PACKAGE / "codegen_templates"
    return inside if inside.is_dir() else PACKAGE.parent / "codegen_templates"


@functools.cache
def is_installed(file: str) -> bool:
    """Packages may come from several folders: the user's own, the system's, or a `.pth` file's."""
    is_in_torch = file.startswith(os.path.join(os.path.dirname(torch.__file__), ""))
    is_in_package = not _PACKAGE_FOLDERS.isdisjoint(file.split(os.sep))
    return is_in_torch or is_in_package or file.startswith(_STANDARD_LIBRARY)


@functools.cache
def libtorch() -> ctypes.CDLL:
    name = "libtorch_cpu.dylib" if sys.platform == "darwin" else "libtorch_cpu.so"
    return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name))


def has_routine(name: str) -> bool:
    return hasattr(libtorch(), name)


@functools.cache
def _cpu() -> dict[str, str]:
    found = {"machine": platform.machine()}
    info = Path("/proc/cpuinfo")
    first_core = info.read_text().split("\n\n")[0] if info.exists() else ""
    for line in first_core.splitlines():
        key, _, value = (part.strip() for part in line.partition(":"))
        if key in _CPUINFO_KEYS:
            found[key] = value
    return found


def is_arm() -> bool:
    return platform.machine().lower() in ("aarch64", "arm64")


def register_bytes() -> int:
    """The width of the vectors in our kernels."""
    features = set(_cpu().get("flags", "").split())
    if not features >= _AVX2:
        return 16
    return 64 if features >= _AVX512 else 32


def has_bfloat16_pairs() -> bool:
    """Whether the CPU has the instruction that adds two bfloat16 products to each lane."""
    return register_bytes() == 64 and "avx512_bf16" in _cpu()["flags"].split()


def onednn_takes(dtype: torch.dtype) -> bool:
    """Whether ATen gives oneDNN work in this dtype on this CPU, while oneDNN is switched on."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return dtype == torch.float32


def onednn_register_bytes() -> int | None:
    """The width of oneDNN's vectors, if it is known to use AVX2 or AVX-512."""
    is_known = onednn_takes(torch.float32) and register_bytes() >= 32 and not any(_onednn_limits())
    return register_bytes() if is_known else None


def _onednn_limits() -> tuple[str | None, ...]:
    return os.environ.get("ONEDNN_MAX_CPU_ISA"), os.environ.get("DNNL_MAX_CPU_ISA")


def compiler_path() -> str | None:
    """The C++ compiler that Inductor would use, if there is one."""
    from inductor_safe.compat.stock import inductor_config

    named = os.environ.get("CXX") or inductor_config.cpp.cxx
    names = [named] if isinstance(named, str) else [name for name in named if name]
    return next(filter(None, map(shutil.which, names)), None)


def compiler_notes() -> Path:
    return cache_dir() / "compilers"


def compiler_identity() -> str:
    """Of the compiler's content, so that caches hold on another machine with the same one.

    Where there is no compiler, it is that of the one whose libraries were last used from the cache.
    That does not hold if CXX names a missing one, since another's libraries were not asked for.
    """
    if path := compiler_path():
        status = os.stat(path)
        return _digest_of(path, status.st_size, status.st_mtime_ns)
    if os.environ.get("CXX"):
        return ""
    try:
        notes = [note for note in compiler_notes().iterdir() if not note.name.startswith(".")]
        return max(notes, key=lambda note: note.stat().st_mtime_ns).name if notes else ""
    except OSError:  # no cache
        return ""


@functools.cache
def _digest_of(path: str, *state: int) -> str:
    """With its name, since ccache and its kin are one file that stands for many compilers."""
    named = os.path.basename(path).encode() + Path(path).read_bytes()
    return hashlib.sha256(named).hexdigest()[:32]


def torch_build() -> tuple[object, ...]:
    return torch.__version__, torch.version.git_version, os.stat(libtorch()._name).st_size


@functools.cache
def _installation() -> str:
    digest = hashlib.sha256()
    sources = [*PACKAGE.rglob("*.py"), *templates_dir().rglob("*")]
    for path in sorted(path for path in sources if path.suffix in (".py", ".h", ".in")):
        digest.update(path.read_bytes())
    digest.update(repr((torch_build(), _cpu(), platform.libc_ver(), sys.version_info[:2])).encode())
    return digest.hexdigest()


def fingerprint() -> str:
    """Changes with anything that could change a kernel, or whether it gives ATen's bits."""
    facts = (
        _installation(),
        torch.backends.cpu.get_cpu_capability(),
        overrides.variables(),
        overrides.aliases(),
        # What cannot be told from its name holds for this process alone.
        (unknown := overrides.unknowable()) and (unknown, _THIS_PROCESS, os.getpid()),
        _onednn_limits(),
        compiler_identity(),
        torch.get_num_threads() > 1,  # on one thread the self-check sees no thread splits
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
