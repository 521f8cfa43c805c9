"""Keeps Dynamo's picture of the program true.

`gate/` lets through only the Python that Dynamo is known to trace faithfully, `guards/` notices
changes between calls, and `torch_semantics/` keeps torch's own code as it is in eager. Each holds
entries of one table. An entry acts through `guarding` or `remedies`, and `patching` installs all.
`start_up` and `fastest` only save time, and `breaks` serves `explain`.
"""

from __future__ import annotations

from inductor_safe.dynamo import (
    breaks,
    fastest,
    gate,
    guards,
    patching,
    remedies,
    start_up,
    torch_semantics,
)
from inductor_safe.dynamo.construct import CONSTRUCTS

__all__ = ["CONSTRUCTS", "gate", "guards", "install", "torch_semantics"]


def install() -> None:
    patches = [(entry.name, patch) for entry in CONSTRUCTS for patch in entry.patches]
    for module in (remedies, start_up, breaks, fastest):
        patches += [(module.__name__, patch) for patch in module.PATCHES]
    patching.install(patches)
