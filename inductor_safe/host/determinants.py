"""The one table of what decides eager's bits. Every cache key and package record is read from it."""

from __future__ import annotations

import ctypes
import enum
import functools
import hashlib
import os
import platform
import sys
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from inductor_safe.compat import kernels
from inductor_safe.compat.core import get_mkldnn_enabled
from inductor_safe.host import environment, overrides
from inductor_safe.host.ambient import kernel_switches

# Whichever library gives libtorch one of these routines takes part in eager's arithmetic.
MATH_ROUTINES = (
    *("sgemm_", "cblas_sgemm", "sgetrf_", "vmsExp", "dnnl_version"),
    *("Sleef_expf4_u10", "expf", "omp_get_num_threads"),
)
_THIS_PROCESS = uuid.uuid4().hex


class Decides(enum.Enum):
    # What a trace records or a fused kernel copies. A package is refused where this differs.
    FORMS = enum.auto()
    # Only what happens inside the libraries' own routines. A package calls those as eager does, and
    # leaves its tuned kernels out where this differs.
    ROUTINES = enum.auto()


@dataclass(frozen=True)
class Determinant:
    name: str
    read: Callable[[], Any]
    decides: Decides
    # C++ that gives the same value, or each of a list of them, for a package to test by itself.
    in_cpp: str | tuple[str, ...] | None = None
    is_setting: bool = False  # it may change between calls, so programs are keyed by it elsewhere


def _variable(name: str) -> Determinant:
    return Determinant(name, lambda: os.environ.get(name, ""), _FORMS, f'safe::variable("{name}")')


def _onednn_dtypes() -> list[str]:
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    return [str(dtype) for dtype in dtypes if environment.onednn_takes(dtype)]


def _onednn_takes(name: str, dtype: torch.dtype) -> Determinant:
    in_cpp = f'safe::onednn_takes("mkldnn::_is_mkldnn_{name}_supported")'
    return Determinant(
        f"oneDNN takes {name}", lambda: environment.onednn_takes(dtype), _FORMS, in_cpp
    )


def build_of_torch() -> tuple[str, str, str | None]:
    return str(torch.__version__), torch.version.git_version, _libtorch()


def _libtorch() -> str | None:
    return environment.library_of("aoti_torch_get_dim")


def _changes_to_torch() -> Any:
    """What cannot be told from its name holds for this process alone."""
    unknown = overrides.unknowable()
    return overrides.aliases(), unknown and (unknown, _THIS_PROCESS, os.getpid())


_FORMS, _ROUTINES = Decides.FORMS, Decides.ROUTINES
_SWITCHES = ("userEnabledFlashSDP", "userEnabledMathSDP", "allowFP16BF16ReductionMathSDP")

DETERMINANTS = (
    Determinant("torch version", lambda: str(torch.__version__), _FORMS),
    Determinant("torch commit", lambda: torch.version.git_version, _FORMS),
    Determinant("MKL", torch.backends.mkl.is_available, _FORMS, "at::hasMKL()"),
    Determinant("oneDNN", torch.backends.mkldnn.is_available, _FORMS, "at::hasMKLDNN()"),
    Determinant("build of libtorch", _libtorch, _FORMS),
    Determinant("machine", platform.machine, _FORMS),
    Determinant("CPU capability", lambda: torch.backends.cpu.get_cpu_capability(), _FORMS, "at::get_cpu_capability()"),
    Determinant("bytes in a vector register", environment.register_bytes, _FORMS, "safe::widest_register()"),
    Determinant("dtypes that oneDNN takes", _onednn_dtypes, _FORMS),
    _onednn_takes("bf16", torch.bfloat16),
    _onednn_takes("fp16", torch.float16),
    Determinant("oneDNN's vector width", environment.onednn_register_bytes, _FORMS),
    *map(_variable, ("TORCH_LINEAR_FLATTEN_3D", *environment.ONEDNN_LIMITS)),
    Determinant("oneDNN enabled", get_mkldnn_enabled, _FORMS, "safe::onednn_is_on()", is_setting=True),
    Determinant("attention switches (flash, math, reduced precision)", lambda: list(kernel_switches()[:3]), _FORMS, tuple(f"at::globalContext().{name}()" for name in _SWITCHES), is_setting=True),
    Determinant("default dtype", lambda: str(torch.get_default_dtype()), _FORMS, "safe::default_dtype()", is_setting=True),
    Determinant("CPU and its caches", lambda: environment.cpu(), _ROUTINES),
    Determinant("math libraries", lambda: [*map(environment.library_of, MATH_ROUTINES)], _ROUTINES),
    Determinant("variables", overrides.variables, _ROUTINES),
    Determinant("changes to torch", _changes_to_torch, _ROUTINES),
)  # fmt: skip


def package_facts() -> dict[str, Any]:
    return {x.name: x.read() for x in DETERMINANTS if x.decides is Decides.FORMS}


def package_tests(*, of_settings: bool) -> Iterator[tuple[str, Any]]:
    """C++ expressions, each with the value that it has here."""
    for determinant in (x for x in DETERMINANTS if x.is_setting == of_settings):
        if isinstance(determinant.in_cpp, tuple):
            yield from zip(determinant.in_cpp, determinant.read(), strict=True)
        elif determinant.in_cpp:
            yield determinant.in_cpp, determinant.read()


@functools.cache
def _own_source() -> str:
    digest = hashlib.sha256()
    sources = [*environment.PACKAGE.rglob("*.py"), *environment.templates_dir().rglob("*")]
    for path in sorted(path for path in sources if path.suffix in (".py", ".h", ".in")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def fingerprint() -> str:
    """Changes with anything that could change a kernel, or whether it gives ATen's bits."""
    facts = (
        [x.read() for x in DETERMINANTS if not x.is_setting],
        (_own_source(), sys.version_info[:2], environment.compiler_identity()),
        torch.get_num_threads() > 1,  # on one thread the self-check sees no thread splits
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


class CallSettings(NamedTuple):
    """What may change between two calls, and with it the order in which a library adds."""

    threads: int
    blas_threads: int
    mkl_is_dynamic: int
    omp_is_dynamic: int
    is_in_parallel: int
    onednn: bool
    onednn_is_deterministic: bool
    nnpack: bool
    matmul_precision: str
    conv_precision: str


def _routine(*names: str) -> tuple[Callable[[], int], str]:
    """The first of these that libtorch sees, to ask from Python and from C++. Absent, it is 0."""
    name = next(filter(environment.has_routine, names), None)
    if name is None:
        return int, "0"
    return ctypes.PYFUNCTYPE(ctypes.c_int)((name, environment.libtorch())), f'safe::ask("{name}")'


def _precision(op: str) -> tuple[Callable[[], str], str]:
    asked = f"at::Float32Backend::MKLDNN, at::Float32Op::{op.upper()}"
    in_cpp = f"at::precision2str(at::globalContext().float32Precision({asked}))"
    return functools.partial(kernels.get_fp32_precision, "mkldnn", op), in_cpp


@functools.cache
def _call_settings() -> tuple[tuple[Callable[[], Any], ...], tuple[str, ...]]:
    """How to read each field of `CallSettings`, in Python and in C++."""
    rows = (
        (torch.get_num_threads, "at::get_num_threads()"),
        _routine("MKL_Get_Max_Threads", "openblas_get_num_threads", "bli_thread_get_num_threads"),
        _routine("MKL_Get_Dynamic", "mkl_serv_get_dynamic"),
        _routine("omp_get_dynamic"),
        _routine("omp_in_parallel"),
        (get_mkldnn_enabled, "safe::onednn_is_on()"),
        (kernels.get_mkldnn_deterministic, "at::globalContext().deterministicMkldnn()"),
        (kernels.get_nnpack_enabled, "at::globalContext().userEnabledNNPACK()"),
        _precision("matmul"),
        _precision("conv"),
    )
    return tuple(read for read, _ in rows), tuple(in_cpp for _, in_cpp in rows)


def call_settings() -> CallSettings:
    return CallSettings._make([read() for read in _call_settings()[0]])


def call_setting_tests() -> Iterator[tuple[str, Any]]:
    return zip(_call_settings()[1], call_settings(), strict=True)
