"""Fake results for an op whose fake kernel refuses what the real one accepts.

The real kernel is run on dummy tensors at two sizes, which shows how its results' sizes follow.
"""

from __future__ import annotations

import contextvars
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx.node import map_aggregate

from inductor_safe.capture.layouts import SYMBOLIC, Nesting, hint
from inductor_safe.compat.core import FakeTensorMode, tree_flatten, tree_leaves, tree_unflatten
from inductor_safe.decisions import log
from inductor_safe.host.plain_eager import plain_eager
from inductor_safe.tensors.dummy_tensors import dummy_tensor

_REFUSALS = (RuntimeError, ValueError, AssertionError)
_UNREPEATABLE = {torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape}
# Sizes grow by multiples of this, since kernels ask for aligned rows.
_STEP = 16

_is_ours = contextvars.ContextVar("is_ours", default=False)
logging.getLogger(FakeTensorMode.__module__).addFilter(
    lambda record: not (_is_ours.get() and record.exc_info)
)


def tolerant(mode: Any) -> FakeTensorMode:
    """No subclass would do, since control flow looks its rules up by the mode's exact type."""
    mode.dispatch = functools.partial(dispatch, FakeTensorMode.dispatch, mode)
    return mode


def dispatch(
    torchs: Callable[..., Any], mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """As `torchs`, which is `FakeTensorMode.dispatch`, with no traceback in the log."""
    token = _is_ours.set(True)
    try:
        return torchs(mode, op, types, args, kwargs or {})
    except _REFUSALS as error:
        is_refusal = type(error) in _REFUSALS and _only_computes(op)
        if not is_refusal or (found := _from_real_kernel(mode, op, (args, kwargs or {}))) is None:
            raise
        return found
    finally:
        _is_ours.reset(token)


def _only_computes(op: Any) -> bool:
    if getattr(op, "namespace", None) != "aten" or _UNREPEATABLE.intersection(op.tags):
        return False
    return not any(argument.alias_info for argument in op._schema.arguments)


def _value(number: Any, symbols: dict[Any, int]) -> Any:
    return int(number.node.expr.subs(symbols)) if isinstance(number, SymInt) else hint(number)


def _run(op: Any, arguments: Any, symbols: dict[Any, int]) -> Any:
    def real(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return _value(value, symbols)
        sizes, strides = ([_value(n, symbols) for n in ns] for ns in (value.shape, value.stride()))
        return dummy_tensor(sizes, strides, value.dtype, is_divisor=False)

    with plain_eager():
        args, kwargs = map_aggregate(arguments, real)
        return op(*args, **kwargs)


def _from_real_kernel(mode: Any, op: Any, arguments: Any) -> Any:
    given = tree_leaves(arguments)
    tensors = [value for value in given if isinstance(value, Tensor)]
    if any(tensor.device.type != "cpu" or tensor.layout != torch.strided for tensor in tensors):
        return None
    numbers = [*given, *(n for tensor in tensors for n in (*tensor.shape, *tensor.stride()))]
    symbolic = [number for number in numbers if isinstance(number, SYMBOLIC)]
    if not all(isinstance(n, SymInt) and hint(n) is not None for n in symbolic):
        return None
    names = sorted({symbol for n in symbolic for symbol in n.node.expr.free_symbols}, key=str)
    now = {name: int(mode.shape_env.size_hint(name)) for name in names}
    later = {name: now[name] + _STEP * (place + 1) for place, name in enumerate(names)}
    try:
        first, structure = tree_flatten(_run(op, arguments, now))
        second = tree_leaves(_run(op, arguments, later)) if names else first
    except (RuntimeError, IndexError, ValueError) as error:
        log.debug("the real kernel of %s refuses dummy tensors too: %s", op, error)
        return None
    follows = {(_value(n, now), _value(n, later)): n for n in symbolic}
    fakes = []
    for one, other in zip(first, second, strict=True):
        if not isinstance(one, Tensor) or one.dim() != other.dim():
            return None
        pairs = zip(one.shape, other.shape, strict=True)
        sizes: list[Any] = [a if a == b else follows.get((a, b)) for a, b in pairs]
        if any(size is None for size in sizes):
            return None
        strides = Nesting.of(one.shape, one.stride()).strides(sizes) if names else one.stride()
        with mode:
            fakes.append(torch.empty_strided(sizes, strides, dtype=one.dtype, device="cpu"))
    return tree_unflatten(fakes, structure)
