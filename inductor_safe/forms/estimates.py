"""Where the routines of math/estimates.h and math/replicas.h may stand in for MKL's.

A sample cannot show that, so each is compared with MKL on all 2^32 inputs. No call waits for it:
verdicts for known builds are listed here, and `inductor-safe doctor --full` finds others.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import json
import re
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from inductor_safe.build.library import Source, load_kernels
from inductor_safe.build.templates import filled
from inductor_safe.cache.files import read_sealed, write_sealed
from inductor_safe.errors import InductorSafeError
from inductor_safe.host import environment

FUNCTIONS = ("Tanh", "Erf", "Exp", "Ln", "Sqrt", "Sin", "Cos")
_HEADERS = ("math/stand_ins.h", "math/estimates.h", "math/replicas.h", "math/estimate_tables.h")
_INPUTS, _INPUTS_AT_ONCE = 2**32, 2**26
# A stand-in has to be this many times as fast, since some values are slower than the timed ones.
_LEAST_GAIN = 1.3


class Mkl(NamedTuple):
    version: str
    cpu_type: int  # by which it picks its routines; 0 on every CPU that is not Intel's


# `python -m tools.fit_estimates --prove` prints these. They hold for one text of the headers.
PROVEN_HEADERS = "94ae1641c975a860"
PROVEN = {Mkl("2024.2-Product Build 20240605", 0): FUNCTIONS}
# Of that MKL's plain routines, only the square root uses an instruction that differs between CPUs.
PROVEN_ROOTS = 2550424076
# With AVX2, its lookup in a table takes longer than MKL does.
_SLOWER_WITH_AVX2: tuple[str, ...] = ("Erf",)


@functools.cache
def loaded_mkl() -> Mkl | None:
    """None if the estimates cannot be used here at all."""
    asked = ("MKL_Get_Version_String", "mkl_vml_serv_cpu_detect", environment.MKL_THREADS)
    if environment.register_bytes() < 32 or not all(map(environment.has_routine, asked)):
        return None
    text, library = ctypes.create_string_buffer(256), environment.libtorch()
    library[asked[0]](text, len(text) - 1)
    version = re.search(r"Version (\S+ Build \d+)", text.value.decode())
    return Mkl(version[1], library[asked[1]]()) if version else None


@functools.cache
def headers_digest() -> str:
    texts = b"".join((environment.templates_dir() / name).read_bytes() for name in _HEADERS)
    return hashlib.sha256(texts).hexdigest()[:16]


@functools.cache
def roots_checksum() -> int:
    """Tells kinds of CPU apart by their guesses at a reciprocal root, which show in MKL's roots."""
    count, high_accuracy = 2**14, 0x140102
    bits = (ctypes.c_uint32 * count)(*range(0x3F800000, 0x3F800000 + 1023 * count, 1023))
    for first in range(0, count, 64):  # so few that MKL starts no threads
        piece = ctypes.byref(bits, 4 * first)
        environment.libtorch().vmsSqrt(
            ctypes.c_int64(64), piece, piece, ctypes.c_int64(high_accuracy)
        )
    return functools.reduce(lambda total, root: (31 * total + root) % 2**32, bits, 0)


def _verdict_file(function: str) -> Path:
    key = repr((function, loaded_mkl(), headers_digest(), environment.cpu()))
    return environment.cache_dir() / "proofs" / hashlib.sha256(key.encode()).hexdigest()[:32]


def stands_in(function: str) -> bool:
    mkl = loaded_mkl()
    if mkl is None or function not in FUNCTIONS:
        return False
    is_listed = headers_digest() == PROVEN_HEADERS and function in PROVEN.get(mkl, ())
    is_listed = is_listed and (function != "Sqrt" or roots_checksum() == PROVEN_ROOTS)
    if is_listed and (environment.register_bytes() == 64 or function not in _SLOWER_WITH_AVX2):
        return True
    return read_sealed(_verdict_file(function)) is not None


def caller(function: str) -> str:
    """The C++ that is called in the place of `mkl_tile`."""
    mkl = loaded_mkl()
    assert mkl is not None
    fields = [*mkl, roots_checksum()] if function == "Sqrt" else mkl
    return f"estimates::StandIn<estimates::{function}>{{{', '.join(map(json.dumps, fields))}}}"


def op_name(function: str) -> str:
    return "log" if function == "Ln" else function.lower()


def _built(function: str) -> tuple[Callable[..., int], Callable[..., None]]:
    name, routine, threads = f"proof_of_{function}", f"vms{function}", environment.MKL_THREADS
    words = {"name": name, "function": function, "routine": routine, "threads": threads}
    source = Source(name, "\n".join(filled("math/estimate_proof", **words)), (routine, threads))
    table: Any = load_kernels([source])[name]
    count, run = ctypes.cast(table, ctypes.POINTER(ctypes.c_size_t))[:2]
    three = [ctypes.c_int64] * 3
    return ctypes.CFUNCTYPE(ctypes.c_int64, *three)(count), ctypes.CFUNCTYPE(None, *three)(run)


def differences(function: str, step: int = 1) -> int:
    """On how many inputs the estimate and MKL differ. With a `step`, of a sample."""
    count, total, found = _built(function)[0], _INPUTS // step, 0
    for done in range(0, total, _INPUTS_AT_ONCE):
        if (more := count(done * step, step, min(_INPUTS_AT_ONCE, total - done))) < 0:
            raise InductorSafeError("a thread flushes denormals, so MKL cannot be compared with")
        found += more
    return found


def gain(function: str) -> float:
    """MKL's time over the estimate's, on so few ordinary values that ATen takes one thread."""
    x, out = torch.randn(2, 2048, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    x = x.abs() if function in ("Ln", "Sqrt") else x
    ours = functools.partial(_built(function)[1], x.data_ptr(), out.data_ptr())
    eager = getattr(torch, op_name(function))

    def seconds(call: Callable[[], Any]) -> float:
        return min(timeit.repeat(call, number=20, repeat=50))

    # Each side's time for no values is that of calling it from Python.
    mkls = [seconds(functools.partial(eager, x[:n], out=out[:n])) for n in (len(x), 1)]
    own = [seconds(functools.partial(ours, n)) for n in (len(x), 0)]
    return (mkls[0] - mkls[1]) / (own[0] - own[1])


def prove(function: str) -> str | None:
    """Lets graphs that are compiled from now on use the estimate, or says why they will not."""
    if loaded_mkl() is None:
        return "it needs MKL, and AVX2 or AVX-512"
    if stands_in(function):
        return None
    if gain(function) < _LEAST_GAIN:
        return "MKL's is about as fast here"
    if count := differences(function):
        return f"ours differs from it on {count:,} inputs"
    write_sealed(_verdict_file(function), b"no input differs")
    return None
