"""Finds the ATen calls of a graph that are worth tuning."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from inductor_safe.decisions import Op
from inductor_safe.engines.native.products.problems import Window
from inductor_safe.engines.native.products.sites import Site
from inductor_safe.engines.native.products.tuner import is_worth_tuning
from inductor_safe.forms.table import aten
from inductor_safe.host import environment
from inductor_safe.ir.sizes import hint
from inductor_safe.selection.tensors import Tensors, schema_of

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# A changing size may be traced small and come back larger.
_ROOM_TO_GROW = 4


@dataclass(frozen=True)
class Spotted:
    site: Site
    operands: tuple[Node, Node, Node | None]  # left, right and the bias
    owner: Node | None


def spot(node: Node, tensors: Tensors, freezing: bool) -> Spotted | None:
    found = _operands(node)
    if found is None or environment.register_bytes() < 32:
        return None
    left, right, bias, window = found
    nodes = [operand for operand in (node, left, right, bias) if operand is not None]
    layouts = [layout for operand in nodes if (layout := tensors.layout(operand))]
    if len(layouts) != len(nodes) or any(x.dtype != layouts[0].dtype for x in layouts):
        return None
    out, first = layouts[:2]
    if out.dtype not in _DTYPES or (window and out.rank != len(window.stride) + 2):
        return None
    terms = first.sizes[1:] if window else first.sizes[-1:]
    work = math.prod(hint(size, tensors.hints) for size in (*out.sizes, *terms))
    is_static = all(isinstance(n, int) for x in layouts for n in (*x.sizes, *x.strides))
    larger = max(hint(operand.numel, tensors.hints) for operand in layouts[1:3])
    if not is_worth_tuning(work * (1 if is_static else _ROOM_TO_GROW), larger):
        return None
    root = tensors.root(left if window else right)
    # A weight that the graph itself writes to gets its new version only after the call.
    is_frozen = freezing and root.op == "placeholder" and not _is_written(root, tensors)
    site = Site(Op.of(node), out.dtype, window, is_static)
    return Spotted(site, (left, right, bias), root if is_frozen else None)


def _operands(node: Node) -> tuple[Node, Node, Node | None, Window | None] | None:
    args: Any = node.args
    if any(value != 1 for value in node.kwargs.values()):  # `alpha` and `beta`
        return None
    if node.target in (aten.mm.default, aten.bmm.default):
        return args[0], args[1], None, None
    if node.target in (aten.addmm.default, aten.baddbmm.default):
        return args[1], args[2], args[0], None
    if node.target is not aten.convolution.default or len(args) != 9:
        return None
    images, weights, bias, *steps, is_transposed, _, groups = args
    numbers = [groups, *(number for step in steps for number in step)]
    if is_transposed or not all(isinstance(number, int) for number in numbers):
        return None
    rank = weights.meta["val"].dim() - 2
    stride, padding, dilation = (tuple(step) * (rank if len(step) == 1 else 1) for step in steps)
    return weights, images, bias, Window(stride, padding, dilation, groups)


def _is_written(root: Node, tensors: Tensors) -> bool:
    pending = [root]
    while pending:
        for user in pending.pop().users:
            if tensors.is_view(user):
                pending.append(user)
            elif tensors.storages(user) & tensors.storages(root) or _may_write(user):
                return True
    return False


def _may_write(node: Node) -> bool:
    schema = schema_of(node)
    return schema is not None and schema.is_mutable
