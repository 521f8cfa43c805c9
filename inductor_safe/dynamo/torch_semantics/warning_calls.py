"""Calls of torch's that warn. A graph holds only their ops, so it would stay silent."""

from __future__ import annotations

import contextlib
import threading
import traceback
import warnings
from typing import Any

import torch
import torch.nn.functional as F

from inductor_safe.compat.dynamo import utils
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.patching import around
from inductor_safe.dynamo.remedies import break_graph, may_break_graph

# ATen says this in its warnings. Its kernels warn again when they run, or else once in a process.
_OF_ATEN = "(Triggered internally at "
# What warns below these is a fake kernel or an import, and so no part of eager's call.
_OF_TRACING = {"__torch_dispatch__", "<module>"}


class _Listener:
    """The pattern of a filter that holds back one thread's warnings.

    `warnings.catch_warnings` would take those of other threads too.
    """

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()
        self.heard: list[str] = []

    def match(self, text: str) -> bool:
        if threading.get_ident() != self.thread or _OF_ATEN in text:
            return False
        for frame, _ in traceback.walk_stack(None):
            if frame.f_code.co_name in _OF_TRACING:
                break
            if frame.f_code is _break_if_it_warns.__code__:
                self.heard.append(text)
                break
        return True


def _break_if_it_warns(run_node: Any, *args: Any) -> Any:
    if not may_break_graph():
        return run_node(*args)
    listener, filters = _Listener(), warnings.filters
    assert isinstance(filters, list)
    filters.insert(0, own := ("ignore", listener, Warning, None, 0))
    try:
        result = run_node(*args)
    finally:
        listener.thread = None  # Another thread may have copied the filters.
        with contextlib.suppress(ValueError):  # Another thread has reset the filters.
            filters.remove(own)
    if listener.heard:
        break_graph(f"a call that warns ({listener.heard[0].partition('. ')[0]})")
    return result


@construct(
    "One of torch's functions warns. It would do so while it is traced, and never again.",
    Remedy.BREAK,
    around(utils, "run_node", _break_if_it_warns),
    shown_by="aot_eager",
)
def calls_that_warn(wrap: Any) -> Any:
    loss = wrap(lambda x: F.mse_loss(x[:, None], x))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loss(torch.ones(2))
        warnings.simplefilter("error")
        return loss(torch.ones(2))
