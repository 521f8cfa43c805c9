"""A named set of workloads, and the shape of anything that is measured."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

Built = tuple[Callable[..., Any], tuple[Any, ...]]
Call = Callable[[], Any]
# Compiles a function for one side.
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
# Makes one side's call, which can be repeated and returns what is compared.
Prepare = Callable[[Wrap], Call]


class Suite(dict[str, Callable[[], Built]]):
    def add(self, build: Callable[[], Built]) -> Callable[[], Built]:
        """A decorator. The builder then gives the same values on every call."""

        def seeded() -> Built:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                return build()

        self[build.__name__] = seeded
        return seeded
