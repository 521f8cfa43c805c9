"""What running one of Dynamo's graphs does besides returning values."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from inductor_safe.compat.core import (
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    has_storage,
    is_functorch_wrapped_tensor,
)
from inductor_safe.fallback.inspection import MOST_COPIED_BYTES

_PURE_NAMESPACES = {"aten", "prims", "quantized", "mkl", "mkldnn", "onednn", "inductor_safe"}
_PURE_PACKAGES = {"torch", "_operator", "operator", "math", "builtins", "einops", "inductor_safe"}
_PURE_HIGHER_ORDER = {
    "associative_scan",
    "autograd_function_apply",
    "cond",
    "flex_attention",
    "hints_wrapper",
    "invoke_subgraph",
    "map_impl",
    "scan",
    "strict_mode",
    "tag_activation_checkpoint",
    "while_loop",
    "wrap",
    "wrap_activation_checkpoint",
    "wrap_with_autocast",
    "wrap_with_set_grad_enabled",
}
_PRINTING = {"print", "_print"}
_UNINITIALISED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}
# These update running statistics without saying so in their schemas or version counters.
_HIDDEN_WRITERS = ("batch_norm", "instance_norm", "fused_moving_avg_obs")
_CONSTANTS = (int, float, complex, str, slice, torch.dtype, torch.device, torch.layout)


def op_name(node: Node) -> str:
    target = getattr(node.target, "overloadpacket", node.target)
    return target if isinstance(target, str) else getattr(target, "__name__", str(target))


def all_nodes(graph: GraphModule) -> Iterator[Node]:
    for module in graph.modules():
        if isinstance(module, GraphModule):
            yield from module.graph.nodes


def flatten(value: Any) -> list[Any]:
    found: list[Any] = []
    map_aggregate(value, found.append)
    return found


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in flatten(value) if isinstance(leaf, Tensor)]


def storage_key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def is_plain(value: Any) -> bool:
    """Whether a faithful stand-in can be made for `value`."""
    if not isinstance(value, Tensor):
        return value is None or isinstance(value, (*_CONSTANTS, torch.memory_format))
    return (
        type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        and value.is_cpu
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized)
        and not is_functorch_wrapped_tensor(value)
    )


def is_uninitialised(node: Node) -> bool:
    return node.op.startswith("call") and op_name(node) in _UNINITIALISED


def why_inputs_are_unfit(inputs: Sequence[Any]) -> str | None:
    for value in inputs:
        if not is_plain(value):
            return f"an input ({type(value).__name__}) is no number and no dense CPU tensor"
    return None


def why_too_large(inputs: Sequence[Any], written: Collection[int]) -> str | None:
    tensors = tensors_in([inputs[k] for k in written if is_plain(inputs[k])])
    sizes = {storage_key(tensor): tensor.untyped_storage().nbytes() for tensor in tensors}
    if sum(sizes.values()) > MOST_COPIED_BYTES:
        return f"it writes to more than {MOST_COPIED_BYTES >> 20} MiB, which would be copied"
    return None


def differentiates(graph: GraphModule) -> bool:
    """Whether it takes gradients itself. `torch.func.grad` then forbids saved-tensor hooks."""
    names = (op_name(node) for node in all_nodes(graph) if node.op.startswith("call"))
    return any("saved_tensors_hooks" in name or name in ("grad", "backward") for name in names)


def why_not_repeatable(graph: GraphModule, *, trust_custom_code: bool) -> str | None:
    """Why running `graph` an extra time might be noticed, or None where it would not."""
    for node in all_nodes(graph):
        if node.op == "call_module":
            return f"it calls the module {node.target}, which may have state"
        if node.op == "get_attr" and node.meta.get("written"):
            return "it writes to a constant tensor"
        if node.op != "call_function":
            continue
        home, name = _home(node.target), op_name(node)
        if "c10d" in home or home.startswith("torch.distributed"):
            return f"{home}.{name} is a collective"
        if not trust_custom_code and (name in _PRINTING or not _is_pure(node.target)):
            return f"{home}.{name} may have side effects"
    return None


def mark_written(graph: GraphModule) -> None:
    """Set `meta["written"]` on each node whose memory the graph may write to.

    Dynamo ran the graph on fake tensors, whose version counters show most writes. An error
    towards "written" costs a copy; the opposite error would write twice.
    """
    nodes = list(all_nodes(graph))
    written: set[int] = set()
    for node in nodes:
        written.update(storage_key(t) for t in _fakes(node) if t.is_inference() or t._version)
        written.update(storage_key(t) for t in _quietly_written(node))
    for node in nodes:
        unknown = node.op == "placeholder" and "example_value" not in node.meta
        node.meta["written"] = unknown or any(storage_key(t) in written for t in _fakes(node))


def _fakes(node: Node) -> list[Tensor]:
    found = tensors_in(node.meta.get("example_value"))
    return [tensor for tensor in found if has_storage(tensor)]


def _quietly_written(node: Node) -> list[Tensor]:
    if not node.op.startswith("call"):
        return []
    name = op_name(node)
    operands = [tensor for operand in node.all_input_nodes for tensor in _fakes(operand)]
    if any(writer in name for writer in _HIDDEN_WRITERS):
        return [tensor for tensor in operands if tensor.dim() <= 1 and not tensor.requires_grad]
    in_place = name.endswith("_") and not name.endswith("__")
    # Fused optimiser steps and custom ops write to lists of tensors and leave the counters alone.
    if (in_place and name.startswith("_")) or "set_version_counter" in name:
        return operands
    if any(schema.is_mutable for schema in _schemas(node.target)) and not _is_pure(node.target):
        return operands
    return _fakes(node.all_input_nodes[0]) if in_place and node.all_input_nodes else []


def _schemas(target: Any) -> list[Any]:
    if isinstance(target, OpOverloadPacket):
        return [getattr(target, overload)._schema for overload in target.overloads()]
    return [target._schema] if isinstance(target, OpOverload) else []


def _home(target: Any) -> str:
    if schemas := _schemas(target):
        return schemas[0].name.partition("::")[0]
    if isinstance(target, FunctionType):  # `functools.wraps` copies `__module__`
        return str(target.__globals__.get("__name__"))
    owner = getattr(target, "__objclass__", target)
    return getattr(owner, "__module__", None) or type(target).__module__


def _is_pure(target: Any) -> bool:
    if isinstance(target, HigherOrderOperator):
        return target.name() in _PURE_HIGHER_ORDER
    if _schemas(target):
        return _home(target) in _PURE_NAMESPACES
    # Dynamo wraps the user's untraced functions in closures of its own.
    is_closure = "<locals>" in getattr(target, "__qualname__", "")
    wraps_user_code = is_closure and _home(target).startswith("torch._dynamo")
    return _home(target).partition(".")[0] in _PURE_PACKAGES and not wraps_user_code
