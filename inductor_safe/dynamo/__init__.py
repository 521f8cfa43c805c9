"""Keeps Dynamo's picture of the program true.

`gate/` lets through only the Python that Dynamo is known to trace faithfully, `guards/` notices
changes between calls, and `torch_semantics/` keeps torch's own code as it is in eager. Each holds
entries of one table. An entry acts through `guarding` or `remedies`, and `patching` installs all.
"""

from __future__ import annotations

from inductor_safe.dynamo import gate, guards, patching, remedies, torch_semantics
from inductor_safe.dynamo.construct import CONSTRUCTS

__all__ = ["CONSTRUCTS", "gate", "guards", "install", "torch_semantics"]


def install() -> None:
    patches = [(entry.name, patch) for entry in CONSTRUCTS for patch in entry.patches]
    patching.install([*patches, *(("every entry", patch) for patch in remedies.PATCHES)])
