"""Keeps Dynamo's picture of the program true.

`constructs/` is the table of what Dynamo gets wrong, and holds every patch that we put on it.
An entry mends its fault with `guarding` or `remedies`, and `patching` installs the whole table.
"""

from __future__ import annotations

from inductor_safe.dynamo import constructs, patching, remedies
from inductor_safe.dynamo.construct import CONSTRUCTS

__all__ = ["CONSTRUCTS", "constructs", "install"]


def install() -> None:
    patches = [(entry.name, patch) for entry in CONSTRUCTS for patch in entry.patches]
    patching.install([*patches, *(("every entry", patch) for patch in remedies.PATCHES)])
