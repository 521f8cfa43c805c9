"""Runs a random op for the layout of its result, and leaves the user's generator alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from inductor_safe.compat.core import OpOverload


def unseen_variant(op: OpOverload) -> Callable[..., Any] | None:
    """A function whose results lie as those of the random `op` do, if there is one."""
    if op is torch.ops.aten.native_dropout.default:
        return _dropout_without_draws
    if op._opname.endswith("_like"):
        return _empty_like
    names = [argument.name for argument in op._schema.arguments]
    if "generator" not in names:
        return None

    def with_own_generator(*args: Any, **kwargs: Any) -> Any:
        kwargs["generator"] = torch.Generator()
        return op(*args[: names.index("generator")], **kwargs)

    return with_own_generator


def _empty_like(x: Tensor, *bounds: Any, generator: Any = None, **options: Any) -> Tensor:
    return torch.empty_like(x, **options)


def _dropout_without_draws(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return torch.native_dropout(x, p, train)
    mask = torch.ones_like(x, dtype=torch.bool)
    return x * mask, mask
