"""The state outside a graph that decides which ATen calls eager makes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch.backends import cuda as attention  # the switches govern the CPU's kernels too

from inductor_safe.compat.core import (
    dual_level,
    get_mkldnn_enabled,
    set_deterministic_algorithms,
    set_mkldnn_enabled,
    top_saved_tensors_default_hooks,
)
from inductor_safe.host import forking, jobs

T = TypeVar("T")

_one_trace_at_a_time = forking.lock()


@dataclass(frozen=True)
class Autocast:
    enabled: bool
    dtype: torch.dtype
    caches_weights: bool

    @classmethod
    def current(cls) -> Autocast:
        return cls(
            torch.is_autocast_enabled("cpu"),
            torch.get_autocast_dtype("cpu"),
            torch.is_autocast_cache_enabled(),
        )

    def set(self) -> None:
        torch.set_autocast_enabled("cpu", self.enabled)
        torch.set_autocast_dtype("cpu", self.dtype)
        torch.set_autocast_cache_enabled(self.caches_weights)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Leaving a `torch.autocast` would clear the cache of weights, which all threads share."""
        before = Autocast.current()
        self.set()
        if self.enabled:  # A region that is not needed would keep inner ones from clearing it.
            torch.autocast_increment_nesting()
        try:
            yield
        finally:
            if self.enabled:
                torch.autocast_decrement_nesting()
            before.set()


AUTOCAST_OFF = Autocast(False, torch.bfloat16, True)


def kernel_switches() -> tuple[bool, bool, bool, bool]:
    """They choose between ATen's kernels, and Dynamo does not guard on them."""
    return (
        attention.flash_sdp_enabled(),
        attention.math_sdp_enabled(),
        attention.fp16_bf16_reduction_math_sdp_allowed(),
        get_mkldnn_enabled(),
    )


@dataclass(frozen=True)
class ProcessState:
    """Settings that all threads share."""

    default_dtype: torch.dtype
    switches: tuple[bool, bool, bool, bool]
    deterministic: bool

    @classmethod
    def current(cls) -> ProcessState:
        return cls(
            torch.get_default_dtype(),
            kernel_switches(),
            torch.are_deterministic_algorithms_enabled(),
        )

    def set(self) -> None:
        if self == ProcessState.current():
            return
        torch.set_default_dtype(self.default_dtype)
        attention.enable_flash_sdp(self.switches[0])
        attention.enable_math_sdp(self.switches[1])
        attention.allow_fp16_bf16_reduction_math_sdp(self.switches[2])
        set_mkldnn_enabled(self.switches[3])
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        set_deterministic_algorithms(self.deterministic, warn_only=warn_only)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        before = ProcessState.current()
        try:
            self.set()
            yield
        finally:
            if before != self:  # Otherwise a change since then is another thread's, and stays.
                before.set()


@dataclass(frozen=True)
class Ambient:
    grad_enabled: bool
    inference: bool
    autocast: Autocast
    process: ProcessState

    @classmethod
    def current(cls) -> Ambient:
        grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return cls(grad, inference, Autocast.current(), ProcessState.current())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        is_in_mode = self.inference == torch.is_inference_mode_enabled()
        with (
            self.process.applied(),
            contextlib.nullcontext() if is_in_mode else torch.inference_mode(self.inference),
            torch.set_grad_enabled(self.grad_enabled),
            self.autocast.applied(),
        ):
            yield


def set_generator(state: Tensor) -> None:
    if not torch.equal(torch.get_rng_state(), state):
        torch.set_rng_state(state)


def in_isolation(work: Callable[[], T]) -> T:
    """Run a trace on a new thread, so that one that fails halfway leaves no modes behind."""

    def trace() -> T:
        with _one_trace_at_a_time:
            outer_level = dual_level()
            try:
                return work()
            finally:
                while dual_level() > outer_level:
                    torch.autograd.forward_ad.exit_dual_level()

    return jobs.run(trace)


def is_in_checkpoint() -> bool:
    hooks = top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
