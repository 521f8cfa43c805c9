"""Finds the calls without a form that a tuned kernel may take."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node, map_arg

from inductor_safe.host.determinants import call_settings
from inductor_safe.ir.layout import Layout
from inductor_safe.ir.sizes import hint
from inductor_safe.kernels.families import FAMILIES
from inductor_safe.kernels.family import Problem
from inductor_safe.kernels.placement import ALIGNMENT, Placement
from inductor_safe.kernels.registry import microkernels
from inductor_safe.selection.tensors import Tensors, is_aten, schema_of

# A changing size may be traced small and come back this many times larger.
_ROOM_TO_GROW = 4


@dataclass(frozen=True)
class TunedCall:
    family: type[Problem]
    options: Any
    dtype: torch.dtype
    operands: tuple[Node | None, ...]
    roots: tuple[Node, ...]  # what each operand that is there is a view of
    # Besides the roots' layouts, the views follow from these and from `views` alone.
    symbols: tuple[sympy.Symbol, ...]
    views: Hashable
    is_fixed: bool  # no size changes
    may_freeze: bool  # its weights are an input that the graph leaves as it is

    def as_traced(self, tensors: Tensors, shifts: dict[Node, int]) -> Problem:
        """`shifts` has the place in a cache line of each root that does not start one."""
        placements = tuple(
            _placement(tensors.known_layout(x), tensors, shifts.get(tensors.root(x), 0))
            if x
            else None
            for x in self.operands
        )
        return self.family(placements, self.options, False, call_settings())


def tuned_call(node: Node, tensors: Tensors) -> TunedCall | None:
    calls = (_call_of(family, node, tensors) for family in FAMILIES if is_aten(node))
    return next(filter(None, calls), None)


def _call_of(family: type[Problem], node: Node, tensors: Tensors) -> TunedCall | None:
    if (match := family.match(node)) is None:
        return None
    given = [operand for operand in match.operands if operand is not None]
    layouts = [layout for operand in given if (layout := tensors.layout(operand))]
    if len(layouts) != len(given) or not family.takes([layout.dtype for layout in layouts]):
        return None
    if not microkernels(family.family, layouts[0].dtype):
        return None
    symbols: set[sympy.Symbol] = set()
    views = tuple(x and _views(x, tensors, symbols) for x in match.operands)
    weights = None if family.weights is None else match.operands[family.weights]
    root = weights and tensors.root(weights)
    call = TunedCall(
        family,
        match.options,
        layouts[0].dtype,
        match.operands,
        tuple(map(tensors.root, given)),
        tuple(sorted(symbols, key=str)),
        views,
        is_fixed=all(isinstance(n, int) for x in layouts for n in (*x.sizes, *x.strides)),
        # A weight that the graph itself writes to gets its new version only after the call.
        may_freeze=root is not None and root.op == "placeholder" and not is_written(root, tensors),
    )
    changing = set().union(*(sympy.sympify(n).free_symbols for x in layouts for n in x.sizes))
    room = math.prod([_ROOM_TO_GROW] * min(len(changing), 2))
    return call if call.as_traced(tensors, {}).is_worth_tuning(room) else None


def _placement(layout: Layout, tensors: Tensors, shift: int) -> Placement:
    sizes, strides = (
        tuple(hint(n, tensors.hints) for n in x) for x in (layout.sizes, layout.strides)
    )
    start = shift + hint(layout.offset, tensors.hints) * layout.dtype.itemsize
    return Placement(layout.dtype, sizes, strides, start % ALIGNMENT)


def _views(node: Node, tensors: Tensors, symbols: set[sympy.Symbol]) -> str:
    """The chain of views from the root, without its names. Adds the symbols that it reads."""
    if not tensors.is_view(node):
        return "root"

    def spelled(argument: Node) -> Any:
        if argument is node.args[0]:
            return _views(argument, tensors, symbols)
        size = sympy.sympify(tensors.size(argument.meta["val"]))
        symbols.update(size.free_symbols)
        return size

    return f"{node.target}{map_arg((node.args, node.kwargs), spelled)}"


def is_written(root: Node, tensors: Tensors) -> bool:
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
