"""Builds the kernel layer's C++, and gives the addresses of its functions."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from inductor_safe.build.library import Source, load_kernels
from inductor_safe.build.templates import filled
from inductor_safe.decisions import log
from inductor_safe.errors import BuildError
from inductor_safe.host import interruptions
from inductor_safe.ir.dtypes import CPP_TYPES
from inductor_safe.kernels.registry import FLOATS, Microkernel, microkernels

# About as slow to compile as this many characters of fused kernels.
_COST_OF_A_FAMILY = 20_000
_PYTHON = ("call_tuned<false>", "call_tuned<true>", "sample")


@dataclass(frozen=True)
class _Exports(Source):
    functions: tuple[str, ...]
    is_family: bool

    @property
    def cost(self) -> int:
        return _COST_OF_A_FAMILY if self.is_family else len(self.text)


def _exports(title: str, headers: Iterable[str], functions: Iterable[str]) -> _Exports:
    listed = tuple(dict.fromkeys(functions))
    name = f"{title}_{hashlib.sha256(repr(listed).encode()).hexdigest()[:10]}"
    includes = [f'#include "{header}"' for header in dict.fromkeys(headers)]
    casts = [f"reinterpret_cast<void*>({function})," for function in listed]
    text = "\n".join(filled("tuned/export", name=name, includes=includes, functions=casts))
    return _Exports(name, text, (), listed, title != "tuning")


def entry_of(kernel: Microkernel, dtype: torch.dtype) -> str:
    return f"{kernel.function}<{CPP_TYPES[dtype]}>"


def _packer_of(kernel: Microkernel, dtype: torch.dtype) -> str:
    return f"{kernel.family}::{kernel.packer}<{CPP_TYPES[dtype]}>"


def family_source(family: str, dtype: torch.dtype) -> _Exports:
    kernels = microkernels(family, dtype)
    functions = [entry_of(kernel, dtype) for kernel in kernels]
    functions += [_packer_of(kernel, dtype) for kernel in kernels if kernel.packer]
    return _exports(family, (kernel.header for kernel in kernels), functions)


def support_source() -> _Exports:
    functions = [*(f"as_python_function<{name}>" for name in _PYTHON), "evict", "machine_digest"]
    functions += [f"gives<{CPP_TYPES[dtype]}>" for dtype in FLOATS]
    return _exports("tuning", ["tuned/trials.h", "tuned/machine.h"], functions)


@functools.cache
def start_building(family: str, dtype: torch.dtype) -> None:
    """On a thread of its own, for a caller that has other work to do before it needs them."""

    def build() -> None:
        try:
            load_kernels(sources_of(family, dtype))
        except BuildError as error:  # whoever needs the kernels meets it again
            log.debug("the kernels for %s were not built ahead: %s", family, error)

    if microkernels(family, dtype):
        threading.Thread(target=build, name="inductor_safe build").start()


def sources_of(family: str, dtype: torch.dtype) -> list[Source]:
    """All that tuning a family's calls runs. Attention's orders are found with products."""
    products = [family_source("matmul", torch.float32)] if "attention" in family else []
    return [family_source(family, dtype), *products, support_source()]


def _address(source: _Exports, function: str) -> int:
    with interruptions.delivered():
        table: Any = load_kernels([source])[source.name]
    return ctypes.cast(table, ctypes.POINTER(ctypes.c_size_t))[source.functions.index(function)]


@functools.cache
def entry_address(kernel: Microkernel, dtype: torch.dtype) -> int:
    return _address(family_source(kernel.family, dtype), entry_of(kernel, dtype))


@functools.cache
def entry(kernel: Microkernel, dtype: torch.dtype) -> Callable[..., int]:
    return _c_function(entry_address(kernel, dtype), ctypes.c_int, 2)


@functools.cache
def packer(kernel: Microkernel, dtype: torch.dtype) -> Callable[..., int]:
    address = _address(family_source(kernel.family, dtype), _packer_of(kernel, dtype))
    return _c_function(address, ctypes.c_int64, 3)


@functools.cache
def support(function: str, arguments: int) -> Callable[..., int]:
    """A function of tuned/trials.h or tuned/machine.h."""
    return _c_function(_address(support_source(), function), ctypes.c_int64, arguments)


@functools.cache
def python_function(name: str) -> Callable[..., Any]:
    """A function of tuned/call.h."""
    address = _address(support_source(), f"as_python_function<{name}>")
    return ctypes.PYFUNCTYPE(ctypes.py_object)(address)()


def _c_function(address: int, result: Any, arguments: int) -> Callable[..., int]:
    """Each argument is one word: an address, bytes or a number."""
    return ctypes.CFUNCTYPE(result, *[ctypes.c_void_p] * arguments)(address)
