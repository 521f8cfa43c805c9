"""Keeps a graph eager until its first backward pass shows whether that pass is differentiated.

A repetition gives eager's second derivatives only if they read no output and the inputs are
separate. By the time that `create_graph=True` shows, a compiled forward pass cannot be taken back.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from inductor_safe.compat.core import get_sequence_nr

# A program may keep its results, and never take a gradient.
_MOST_CALLS = 64


class FirstBackward:
    def __init__(self, *, is_awaited: bool) -> None:
        self._calls_left = _MOST_CALLS if is_awaited else 0
        self.is_differentiated = False

    def count_call(self) -> bool:
        """Whether the wait goes on."""
        self._calls_left -= 1
        return self._calls_left >= 0

    def stop_waiting(self) -> None:
        self._calls_left = 0

    def watch(self, eager: Callable[..., Any], args: Sequence[Any]) -> Any:
        first_node = get_sequence_nr()
        outputs = eager(*args)

        @torch.compiler.disable
        def arrive(_: Any) -> None:
            self.is_differentiated |= torch.is_grad_enabled()
            self.stop_waiting()

        for node in {getattr(output, "grad_fn", None) for output in outputs}:
            if node is not None and node._sequence_nr() >= first_node:
                node.register_prehook(arrive)
        # The hook dies with the nodes, which shows that nobody takes a gradient.
        weakref.finalize(arrive, self.stop_waiting)
        return outputs
