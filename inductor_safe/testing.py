"""Assertions for test suites."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import inductor_safe
from inductor_safe.verification.values.difference import compare_leaves
from inductor_safe.verification.values.nesting import leaves

__all__ = ["assert_matches_eager", "assert_same_bits"]

_MOST_SHOWN = 10


def assert_same_bits(actual: Any, expected: Any) -> None:
    """Require the same nesting, dtypes, shapes and bits.

    All NaNs are one value, and 0.0 differs from -0.0. Strides are not compared.
    """
    __tracebackhide__ = True
    found = compare_leaves(dict(leaves("value", actual)), dict(leaves("value", expected)))
    if found:
        lines = [str(difference) for difference in found[:_MOST_SHOWN]]
        if len(found) > _MOST_SHOWN:
            lines.append(f"and {len(found) - _MOST_SHOWN} more")
        raise AssertionError("\n  ".join(["The bits differ.", *lines]))


def assert_matches_eager(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    **verify_arguments: Any,
) -> None:
    """Require `inductor_safe.verify` to pass. It takes the same keyword arguments."""
    __tracebackhide__ = True
    report = inductor_safe.verify(fn, args, kwargs, **verify_arguments)
    if not report.ok:
        raise AssertionError(str(report))
