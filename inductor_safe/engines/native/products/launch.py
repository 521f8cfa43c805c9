"""Turns a method and an order into a plan that the kernels in products.h can run."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from inductor_safe.build.library import load_kernels
from inductor_safe.build.templates import filled
from inductor_safe.compat.kernels import memory_of_opaque
from inductor_safe.engines.native.codegen.kernel import KernelSource
from inductor_safe.engines.native.products.problems import Geometry, Placement, Problem
from inductor_safe.engines.native.products.summation import Order, step_words
from inductor_safe.engines.native.products.window_tables import tables
from inductor_safe.host import environment
from inductor_safe.ir.dtypes import CPP_TYPES, short_name

# In the order of `Plan::Route`.
Route = Literal[
    "tiles", "dots", "sweeps", "pack only", "planes", "ribbons", "pack ribbons", "pairs"
]
_ROUTES = get_args(Route)
TILE_ROWS = 6
# The panels that are packed at once are to stay in a core's second cache.
_PANEL_BYTES = 192 * 1024
# A thread is worth waking for this many multiplications.
_SMALLEST_SHARE = 2**15
_LARGEST_CACHE = 2**25
_PARTS_OF_A_SHARE = 12
_STREAM_BYTES = 2**19


@dataclass(frozen=True)
class Method:
    """One candidate. "packed by torch" is a packed linear or convolution of MKL's or oneDNN's."""

    route: Route | Literal["packed by torch"] = "tiles"
    turned: bool = False  # computes the transposed product
    prepacked: bool = False

    def __str__(self) -> str:
        if self.route == "packed by torch":
            return "torch's kernel on prepacked weights"
        return f"our {self.route}" + (" on prepacked weights" if self.prepacked else "")


def _source(name: str, function: str) -> KernelSource:
    return KernelSource(
        name, "\n".join(filled("matmul/product", name=name, function=function)), (), ()
    )


def kernel_sources(dtype: torch.dtype) -> list[KernelSource]:
    products = _source(f"products_{short_name(dtype)}", f"run<{CPP_TYPES[dtype]}>")
    return [products, _source("evict", "evict")]


def kernel_for(dtype: torch.dtype) -> Callable[..., bool]:
    sources = kernel_sources(dtype)
    return load_kernels(sources)[sources[0].name]


def evict(tensor: Tensor, shares: int) -> None:
    """Drops a tensor from the CPU's caches, unless it is too large to stay there anyway."""
    if tensor.is_mkldnn:
        address, size = memory_of_opaque(tensor)
    else:
        address, size = tensor.data_ptr(), Placement.of(tensor).span * tensor.itemsize
    if size <= _LARGEST_CACHE:
        load_kernels([_source("evict", "evict")])["evict"](address, size, shares)


def share_count(geometry: Geometry, threads: int) -> int:
    return max(1, min(threads, geometry.work // _SMALLEST_SHARE))


def vector_lanes() -> int:
    return environment.register_bytes() // 4


def panel_width() -> int:
    return {16: 64, 8: 16}[vector_lanes()]


def can_follow(method: Method, order: Order) -> bool:
    if method.route == "ribbons":
        return order.fused and order.tail_fused
    if method.route == "pairs":
        return order.swaps_pairs and order.fused and all(size % 2 == 0 for size in order.blocks)
    if method.route == "planes":
        is_one_chain = order.lanes == len(order.blocks) == 1 and not order.swaps_pairs
        return order.fused and order.tail_fused and is_one_chain
    in_lanes = order.lanes >= 4 and len(order.blocks) == 1 and order.bias != "start"
    return method.route != "dots" or (in_lanes and order.blocks[0] >= order.head)


class KernelPlan:
    """`Plan` of product_plan.h. The caller passes its operands in the order of `geometry`."""

    def __init__(
        self, problem: Problem, geometry: Geometry, method: Method, order: Order, threads: int
    ) -> None:
        self._tables = tables(problem, vector_lanes()) if problem.window else ()
        places, runs = [table.data_ptr() for table in self._tables] or (0, 0)
        shares = share_count(geometry, threads)
        cuts = _cuts(geometry, method, shares)
        self.stretch = _stretch(geometry, *cuts[:3])
        rounds = order.rounds(geometry.terms)
        words = (
            *(_ROUTES.index(method.route), *geometry.batch),
            *(geometry.rows, geometry.columns, geometry.terms),
            *(*geometry.left, *geometry.right, *geometry.bias, *geometry.out),
            *(*cuts, method.prepacked),
            *(order.head, order.lanes, rounds, order.fused, order.start),
            problem.taps if problem.window else 0,
            problem.is_padded,
            *(places, 0 if geometry.right.offset else runs),  # runs start at whole vectors
            *step_words(order, problem.taps, method.route == "dots"),
        )
        self._words = array("q", words)
        self.address, self.text = self._words.buffer_info()[0], self._words.tobytes()


def _stretch(geometry: Geometry, row_parts: int, column_parts: int, shares: int) -> int:
    """About how many results that lie side by side a thread finishes at a time.

    It is 0 where neither rows nor columns are runs in memory, which `Follower` cannot walk.
    """
    if geometry.out.across == 1 and geometry.columns > 1:
        parts = min(column_parts, shares) if row_parts == 1 else column_parts
        length, gap = geometry.columns, geometry.out.line
        lines = geometry.rows // row_parts
    elif geometry.out.line == 1 or geometry.rows == 1:
        length, parts, gap = geometry.rows, row_parts, geometry.out.across
        lines = geometry.columns // column_parts
    else:
        return 0
    return length * lines if parts == 1 and gap == length else length // parts


def _cuts(geometry: Geometry, method: Method, shares: int) -> tuple[int, int, int, int]:
    """The parts of each matrix's rows and columns, the shares, and the panels packed at once."""
    panels = math.ceil(geometry.columns / panel_width())
    panel_bytes = 4 * geometry.terms * panel_width()
    wanted = math.ceil(
        (_PARTS_OF_A_SHARE * shares if shares > 1 else 1) / math.prod(geometry.batch)
    )
    least = math.ceil(shares / math.prod(geometry.batch))
    # Weights that are read only once come fastest in long streams.
    long_parts = (
        max(
            1,
            min(wanted, 4 * geometry.terms * max(geometry.rows, geometry.columns) // _STREAM_BYTES)
            // least,
        )
        * least
    )
    if method.route not in ("tiles", "pairs"):
        return 1, long_parts if method.route in ("dots", "ribbons") else least, shares, 1
    if geometry.rows > geometry.columns and panels == 1:
        return long_parts, 1, shares, 1
    at_once = max(1, min(panels, _PANEL_BYTES // panel_bytes))
    if geometry.rows > 2 * geometry.columns and panels * panel_bytes <= 8 * _PANEL_BYTES:
        at_once = panels  # so that the large `left` is read only once
    elif geometry.rows * geometry.terms * 4 <= _PANEL_BYTES and geometry.left.across == 1:
        is_read_in_order = method.prepacked or geometry.right.across == 1
        at_once = 1 if is_read_in_order else min(at_once, math.ceil(panels / wanted))
    groups = math.ceil(panels / at_once)
    if groups > 1:
        groups = min(panels, math.ceil(groups / least) * least)
    column_parts = min(groups, 8 * wanted)
    row_parts = min(math.ceil(wanted / column_parts), math.ceil(geometry.rows / TILE_ROWS / 4))
    return row_parts, column_parts, shares, math.ceil(panels / groups)
