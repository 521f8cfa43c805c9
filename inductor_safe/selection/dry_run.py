"""Runs ATen's own kernel once on stand-in tensors, before its op is fused.

The trace comes from meta functions, which miss some of eager's errors and get some strides
wrong. A fused op never reaches ATen again, so this is the one chance to ask.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate

from inductor_safe.forms import Access, Form
from inductor_safe.forms.call import Operand, Refusal, Symbolic, require
from inductor_safe.ir.layout import Layout
from inductor_safe.ir.sizes import Hints, hint
from inductor_safe.selection.tensors import tensors_in
from inductor_safe.tensors.dummy_tensors import dummy_tensor


def dry_run(
    op: Any,
    form: Form,
    arguments: tuple[Any, Any],
    outputs: Sequence[Layout],
    hints: Hints,
) -> tuple[Layout, ...]:
    """The outputs' layouts as ATen makes them. Raises `Refusal` unless the trace agrees."""

    def stand_in(argument: Any) -> Any:
        if isinstance(argument, Operand):
            return _tensor_like(argument.layout, hints, form.access)
        if isinstance(argument, Symbolic):
            if argument.is_size:
                return hint(argument.value, hints)
            return 1.0 if argument.dtype.is_floating_point else 1
        return argument

    args, kwargs = map_aggregate(arguments, stand_in)
    try:
        results = list(tensors_in(op(*args, **kwargs)))
    except (RuntimeError, IndexError, ValueError, TypeError, OverflowError) as error:
        # The same call will raise it, or not, when the program runs.
        raise Refusal(f"ATen raises {type(error).__name__}") from error
    require(len(results) >= len(outputs), "the trace has too many outputs")
    return tuple(_agreed(*pair, hints) for pair in zip(outputs, results, strict=False))


def _tensor_like(layout: Layout, hints: Hints, access: Access) -> torch.Tensor:
    sizes, strides = ([hint(n, hints) for n in part] for part in (layout.sizes, layout.strides))
    return dummy_tensor(sizes, strides, layout.dtype, is_divisor=access != Access.GATHER)


def _agreed(traced: Layout, real: torch.Tensor, hints: Hints) -> Layout:
    same_sizes = [hint(size, hints) for size in traced.sizes] == list(real.shape)
    require(same_sizes and traced.dtype == real.dtype, "the trace has the wrong dtype or shape")
    differing = [d for d, step in enumerate(traced.strides) if hint(step, hints) != real.stride(d)]
    require(not set(differing) & set(traced.order), "the trace has the wrong strides")
    if not differing:
        return traced
    # The stride of a dimension of size 1 moves no element, but later ops and users can see it.
    require(isinstance(traced.span, int), "the trace has the wrong strides")
    return dataclasses.replace(traced, strides=real.stride())
