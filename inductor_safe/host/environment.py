"""This machine's torch, CPU and compiler: what they offer, and what identifies them."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

import inductor_safe
from inductor_safe.cache import cache_folder

PACKAGE = Path(inductor_safe.__file__).parent
MKL_THREADS = "MKL_Set_Num_Threads_Local"
ONEDNN_LIMITS = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})
_SYSCTL_KEYS = ("machdep.cpu.brand_string", "hw.l1dcachesize", "hw.l2cachesize", "hw.l3cachesize")
_CPUINFO_KEYS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU part")
_AVX2 = {"avx2", "fma", "f16c"}
_AVX512 = {"avx512f", "avx512vl", "avx512bw", "avx512dq"}


def cache_dir() -> Path:
    """It may not exist yet, or be writable."""
    return cache_folder.in_use()


def templates_dir() -> Path:
    """Inside the installed package, or beside it in a checkout, which a link may lead to."""
    inside = PACKAGE / "codegen_templates"
    return inside if inside.is_dir() else PACKAGE.resolve().parent / "codegen_templates"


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
def cpu() -> dict[str, str]:
    """Libraries cut their sums into blocks by the sizes of its caches."""
    found = {"machine": platform.machine()}
    if sys.platform == "darwin":
        asked = ["/usr/sbin/sysctl", "-i", *_SYSCTL_KEYS]
        text = subprocess.run(asked, capture_output=True, text=True, check=True).stdout
        return found | {"model": text}
    info = Path("/proc/cpuinfo")
    first_core = info.read_text().split("\n\n")[0] if info.exists() else ""
    for line in first_core.splitlines():
        key, _, value = (part.strip() for part in line.partition(":"))
        if key in _CPUINFO_KEYS:
            found[key] = value
    sizes = sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    return found | {"caches": " ".join(path.read_text().strip() for path in sizes)}


def is_arm() -> bool:
    return platform.machine().lower() in ("aarch64", "arm64")


def register_bytes() -> int:
    """The width of the vectors in our kernels."""
    features = set(cpu().get("flags", "").split())
    if not features >= _AVX2:
        return 16
    return 64 if features >= _AVX512 else 32


def instruction_sets() -> frozenset[str]:
    """Those that microkernels may ask for."""
    if is_arm():
        return frozenset({"neon"})
    extensions = {"avx512_bf16", "avx512_vnni"}.intersection(cpu().get("flags", "").split())
    return frozenset({64: {"avx2", "avx512", *extensions}, 32: {"avx2"}}.get(register_bytes(), ()))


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
    is_limited = any(map(os.environ.get, ONEDNN_LIMITS))
    is_known = onednn_takes(torch.float32) and register_bytes() >= 32 and not is_limited
    return register_bytes() if is_known else None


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


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), *((name, ctypes.c_void_p) for name in "abc"))


@functools.cache
def library_of(routine: str) -> str | None:
    """Identifies the loaded library that gives libtorch a routine, wherever it is installed.

    conda-forge ships BLAS apart from torch, behind a link that the user may switch.
    """
    info = _SymbolInfo()
    if not has_routine(routine) or not ctypes.CDLL(None).dladdr(
        libtorch()[routine], ctypes.byref(info)
    ):
        return None
    path = Path(os.fsdecode(info.file)).resolve()
    if not path.exists():  # macOS keeps its own libraries in a cache
        return f"{path.name} of {platform.platform()}"
    with path.open("rb") as file:  # its first page has the linker's hash of the build
        start = hashlib.sha256(file.read(4096)).hexdigest()[:8]
    return f"{path.name} of {path.stat().st_size} bytes, {start}"
