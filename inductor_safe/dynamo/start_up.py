"""Spares, or begins early, work that a start would otherwise wait for. No result depends on it."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F

from inductor_safe.compat.dynamo import (
    CatchErrorsWrapper,
    TensorVariable,
    TorchInGraphFunctionVariable,
    builder,
    guards,
    pgo,
)
from inductor_safe.dynamo.patching import after, always, around, is_converting, is_ours
from inductor_safe.host import collector
from inductor_safe.kernels import native_code
from inductor_safe.kernels.family import Problem

_FAMILIES: dict[Any, str] = {
    **dict.fromkeys((F.linear, torch.addmm), "matmul"),
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), "conv"),
    F.scaled_dot_product_attention: "attention",
}


def _let_the_batch_change_too(record: Any, translator: Any, name: str, tensor: Any) -> Any:
    """Where lengths change, the batch soon does too, which would take one more compilation."""
    seen = record(translator, name, tensor)
    if isinstance(seen.size, tuple) and pgo.auto_dynamic in seen.size[1:]:
        return dataclasses.replace(seen, size=(pgo.auto_dynamic, *seen.size[1:]))
    return seen


def _build_while_tracing(result: Any, function: Any, _: Any, args: Any, __: Any) -> None:
    """Tracing keeps only one core busy, and a family's kernels take seconds to build."""
    family = next((name for known, name in _FAMILIES.items() if known is function.value), None)
    if family is None or type(result) is not TensorVariable or result.device.type != "cpu":
        return
    sizes = (x.as_proxy().node.meta["example_value"].numel() for x in args if x.is_tensor())
    is_large = any(type(size) is int and size >= Problem.least_elements for size in sizes)
    if is_large or (family == "attention" and result.ndim == 4):
        native_code.start_building(family, result.dtype)


def _without_full_collections(convert: Any, converter: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_ours(converter):
        return convert(converter, *args, **kwargs)
    with collector.only_young_generations():
        return convert(converter, *args, **kwargs)


def _unmeasured(measure: Any, *args: Any) -> Any:
    """Dynamo empties the CPU's caches to time the new guards, only for its log."""
    return 0.0 if is_converting() else measure(*args)


PATCHES = (
    always(guards, "profile_guard_manager", _unmeasured),
    around(builder, "record_automatic_dynamic", _let_the_batch_change_too),
    after(TorchInGraphFunctionVariable, "call_function", _build_while_tracing),
    always(CatchErrorsWrapper, "__call__", _without_full_collections),
)
