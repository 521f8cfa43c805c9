"""What the generated Python of either engine needs in order to run."""

from __future__ import annotations

import hashlib
import linecache
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch

from inductor_safe.build.pages import embedding_gradient, in_huge_pages
from inductor_safe.compat.core import empty_strided_cpu, get_mkldnn_enabled, reinterpret_tensor
from inductor_safe.compat.kernels import RecordFunctionFast
from inductor_safe.decisions import KernelDeclined, record
from inductor_safe.host.interruptions import comes_from_a_handler
from inductor_safe.kernels.sites import Site, names_for


def compiled_source(source: str) -> CodeType:
    """Tracebacks can show its lines."""
    file = f"<inductor_safe {hashlib.sha256(source.encode()).hexdigest()[:10]}>"
    linecache.cache[file] = (0, None, source.splitlines(keepends=True), file)
    return compile(source, file, "exec")


def run_source(source: str, names: dict[str, Any]) -> dict[str, Any]:
    """`names`, with what `source` defines."""
    exec(compiled_source(source), names)
    return names


@dataclass
class Script:
    """A wrapper's source, which defines `run`, and the objects that it names. It can be pickled."""

    source: str
    constants: list[Any]
    sites: list[Site]

    def bind(self, machine: str, more: Mapping[str, Any], *, as_events: bool) -> dict[str, Any]:
        """Its globals, with `run` among them. That takes a list of arguments, which it empties."""
        names = {
            "math": math,
            "torch": torch,
            "_constants": self.constants,
            "_declined": lambda kernel: record(KernelDeclined(kernel)),
            "_embedding_gradient": embedding_gradient,
            "_empty": empty_strided_cpu,
            "_huge": in_huge_pages,
            "_onednn_is_on": get_mkldnn_enabled,
            "_restride": reinterpret_tensor,
            "_view_or_copy": view_or_copy,
        }
        tuned = names_for(self.sites, machine, as_events=as_events)
        return run_source(self.source, {**names, **tuned, **more})


def as_event(name: str, kernel: Callable[..., Any], *arguments: Any) -> Any:
    with RecordFunctionFast(name):
        return kernel(*arguments)


def view_or_copy(view: Callable[..., Any], tensor: torch.Tensor, sizes: Sequence[int]) -> Any:
    """A traced `reshape` is recorded as a view, which other strides than the traced ones forbid."""
    try:
        return view(tensor, sizes)
    except RuntimeError as error:
        if comes_from_a_handler(error):
            raise
        return tensor.reshape(sizes)  # raises the same error if the sizes are to blame
