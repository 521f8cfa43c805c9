"""A backend that compiles with another one and keeps a verdict on every graph."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from inductor_safe import settings
from inductor_safe.compat.dynamo import functorch_config, lookup_backend
from inductor_safe.compat.stock import StockInductor
from inductor_safe.errors import SettingError
from inductor_safe.fallback.eager_graph import copy_graph, run_eagerly
from inductor_safe.verification.judge import Judge, log_progress
from inductor_safe.verification.locate.locator import Progress
from inductor_safe.verification.per_graph import checked
from inductor_safe.verification.replay.graphs import (
    Compiled,
    Compiler,
    is_forward_of,
    new_caller,
    private_copy,
)
from inductor_safe.verification.reports.report import GraphReport

OURS = "inductor_safe"


def print_progress(message: str) -> None:
    print(f"inductor-safe: {message}", file=sys.stderr, flush=True)


def backend_name(backend: str | Callable[..., Any]) -> str:
    return backend if isinstance(backend, str) else getattr(backend, "__name__", repr(backend))


def find_backend(backend: str | Callable[..., Any]) -> Callable[..., Any]:
    if callable(backend):
        return backend
    if backend not in torch.compiler.list_backends(exclude_tags=()):
        known = ", ".join(torch.compiler.list_backends())
        raise SettingError(f"no backend named {backend!r} is installed; some that are: {known}")
    return lookup_backend(backend)


class Auditor:
    """Results stay the audited backend's own, right or wrong. Verdicts go into `verdicts`."""

    def __init__(
        self,
        backend: str | Callable[..., Any],
        verdicts: list[GraphReport],
        *,
        every_call: bool,
        other_orders: bool,
        gradients: bool = True,
        trust_custom_code: bool = False,
        progress: Progress = log_progress,
    ) -> None:
        self._backend = find_backend(backend)
        self.__name__ = backend_name(backend)
        self._verdicts = verdicts
        self._judge = functools.partial(
            Judge, progress=progress, trust_custom_code=trust_custom_code
        )
        self._checked = functools.partial(
            checked, every_call=every_call, other_orders=other_orders, gradients=gradients
        )

    @property
    def keeps_eager_bits(self) -> bool:
        return bool(getattr(self._backend, "keeps_eager_bits", False))

    def __call__(self, graph: GraphModule, inputs: Sequence[Any], **given: Any) -> Compiled:
        arguments = {key: given[key] for key in ("mode", "options") if given.get(key)}
        compiler = self._compiler(arguments)
        reference = private_copy(graph)
        compiled = compiler(graph, inputs)
        judge = self._judge(compiler, compile_arguments=_storable(arguments))
        return self._checked(reference, compiled, judge, _Scribe(self._verdicts)).run

    def _compiler(self, arguments: Mapping[str, Any]) -> Compiler:
        mode, options = arguments.get("mode"), arguments.get("options", {})
        backend: Callable[..., Any] = functools.partial(self._backend, **arguments)
        if self.__name__ == OURS:
            # Its own check would fall back to eager and so hide what we are looking for.
            backend = functools.partial(backend, options={**options, "verify": "off"})
        elif self.__name__ == "inductor":
            options = settings.inductor_options(options)
            backend = StockInductor(mode, options, None)

        def compiler(graph: GraphModule, inputs: Sequence[Any]) -> Compiled:
            # A backward that reuses saved memory forbids retain_graph once we have run it.
            with functorch_config.patch(donated_buffer=False):
                compiled = backend(graph, inputs)
            return run_eagerly(graph) if is_forward_of(graph, compiled) else compiled

        return compiler


class RetracingAuditor(Auditor):
    """Counts Dynamo's own rewrites as part of the backend.

    It receives graphs that are traced as for our backend, with the program's ops unchanged, and
    hands each to `torch.compile`, which rewrites them as it does for the audited backend.
    """

    @property
    def keeps_eager_bits(self) -> bool:
        return bool(getattr(find_backend(OURS), "keeps_eager_bits", False))

    def _compiler(self, arguments: Mapping[str, Any]) -> Compiler:
        backend = super()._compiler(arguments)
        return lambda graph, _: torch.compile(
            new_caller(copy_graph(graph)), backend=backend, dynamic=False
        )


def _storable(arguments: Mapping[str, Any]) -> dict[str, Any]:
    options = settings.inductor_options(arguments.get("options"))
    simple = {k: v for k, v in options.items() if isinstance(v, bool | int | float | str)}
    return {"mode": arguments.get("mode"), "options": simple or None}


class _Scribe:
    """Keeps one verdict on a graph that is checked many times: the worst."""

    @staticmethod
    def _severity(verdict: GraphReport) -> int:
        """A graph counts as eager only if no call of it was compiled."""
        return (
            -1 if verdict.ran_eagerly else ("agrees", "unverified", "differs").index(verdict.status)
        )

    def __init__(self, verdicts: list[GraphReport]) -> None:
        self._verdicts = verdicts
        self._place: int | None = None

    def __call__(self, verdict: GraphReport) -> bool:
        if self._place is None:
            self._place = len(self._verdicts)
            self._verdicts.append(verdict)
        both = self._verdicts[self._place], verdict
        self._verdicts[self._place] = max(both, key=self._severity)
        return False
