"""The packed copies of frozen weights. Each lives as long as its weight does."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

_MOST_COPIES = 4

# By the weight, and then by the form of the copy and the place in the weight where it starts.
_copies: dict[int, dict[tuple[Hashable, int], tuple[Any, Any, Tensor]]] = {}


def packed(owner: Tensor, view: Tensor, form: Hashable, pack: Callable[[Tensor], Tensor]) -> Tensor:
    """`pack(view)`, which is made again whenever `owner` is seen to have changed."""
    # A tensor that was made in inference mode counts no versions.
    state = (None if owner.is_inference() else owner._version, owner.data_ptr())
    copies = _copies.get(id(owner))
    if copies is None:
        copies = _copies[id(owner)] = {}
        weakref.finalize(owner, _copies.pop, id(owner), None)
        _watch_optimizers()
    key = (form, view.data_ptr() - state[1])
    known = copies.get(key)
    if known is None or known[0] != state:
        if known is not None:
            copies.clear()
        # While the storage is held, no new weights can come to lie at the same address.
        known = copies[key] = (state, owner.untyped_storage(), pack(view))
    return known[2]


def has_room(owner: Tensor, view: Tensor, form: Hashable) -> bool:
    """For forms that follow the input's shape, of which a server could meet any number."""
    copies, offset = list(_copies.get(id(owner), ())), view.data_ptr() - owner.data_ptr()
    return (form, offset) in copies or sum(at == offset for _, at in copies) < _MOST_COPIES


@functools.cache
def _watch_optimizers() -> None:
    """A step with `fused=True` writes to weights and counts no version."""

    def forget(optimizer: Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                _copies.get(id(weight), {}).clear()

    register_optimizer_step_post_hook(torch.compiler.disable(forget))


def copies_of(owner: Tensor) -> list[Tensor]:
    return [copy for _, _, copy in _copies.get(id(owner), {}).values()]
