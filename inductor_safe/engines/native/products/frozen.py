"""The packed copies of frozen weights. Each lives as long as its weight does."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

_copies: dict[int, dict[Hashable, tuple[Any, Any, Tensor]]] = {}


def packed(owner: Tensor, view: Tensor, form: Hashable, pack: Callable[[Tensor], Tensor]) -> Tensor:
    """`pack(view)`, which is made again whenever `owner` is seen to have changed."""
    # A tensor that was made in inference mode counts no versions.
    state = (None if owner.is_inference() else owner._version, owner.data_ptr())
    copies = _copies.get(id(owner))
    if copies is None:
        copies = _copies[id(owner)] = {}
        weakref.finalize(owner, _copies.pop, id(owner), None)
    key = (form, view.data_ptr() - state[1])
    known = copies.get(key)
    if known is None or known[0] != state:
        if known is not None:
            copies.clear()
        # While the storage is held, no new weights can come to lie at the same address.
        known = copies[key] = (state, owner.untyped_storage(), pack(view))
    return known[2]


def copies_of(owner: Tensor) -> list[Tensor]:
    return [copy for _, _, copy in _copies.get(id(owner), {}).values()]
