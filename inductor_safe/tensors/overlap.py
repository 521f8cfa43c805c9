"""Whether two elements of one tensor lie in the same place."""

from __future__ import annotations

from collections.abc import Iterable


def may_overlap(strides_and_sizes: Iterable[tuple[int, int]]) -> bool:
    reach = 0
    for step, size in sorted(strides_and_sizes):
        if size > 1 and step <= reach:
            return True
        reach += (size - 1) * step
    return False
