"""The family of `mm`, `addmm`, `bmm` and `baddbmm`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from inductor_safe.build import pages
from inductor_safe.kernels.family import Match, Operands, Recipe, Stage, layouts, octave
from inductor_safe.kernels.orders import order_probes, steps
from inductor_safe.kernels.orders.order import Order
from inductor_safe.kernels.placement import PIECES
from inductor_safe.kernels.plans import encode
from inductor_safe.kernels.registry import MICROKERNELS, Microkernel, microkernels
from inductor_safe.kernels.sums import Rectangle, SumsOfProducts

aten = torch.ops.aten

_FEWEST_16_BIT_TERMS = 16
_MOST_REFILLED = 2**15
_SHORTEST_PIECE = 8192  # in bytes; shorter runs would touch every page


class Steps(NamedTuple):
    batch: int
    line: int
    term: int


class Shape(NamedTuple):
    """What decides which microkernels apply."""

    rows: int
    columns: int
    terms: int
    left: Steps
    right: Steps

    def turned(self) -> Shape:
        return Shape(self.columns, self.rows, self.terms, self.right, self.left)


class MatMul(SumsOfProducts):
    family, weights = "matmul", 1

    @classmethod
    def match(cls, node: Node) -> Match | None:
        args: Any = node.args
        if any(value != 1 for value in node.kwargs.values()):  # `alpha` and `beta`
            return None
        if node.target in (aten.mm.default, aten.bmm.default):
            return Match((args[0], args[1], None), None)
        if node.target in (aten.addmm.default, aten.baddbmm.default):
            return Match((args[1], args[2], args[0]), None)
        return None

    @staticmethod
    def reference(options: None, *operands: Any) -> Tensor:
        left, right, bias = operands
        is_batched, sizes = left.dim() > 2, torch.Size((*left.shape[:-1], right.shape[-1]))
        given = {}
        if sizes.numel() * left.itemsize >= pages.FEWEST_BYTES and type(left) is Tensor:
            # Given a contiguous `out`, these ops run the very code that they run on their own.
            given["out"] = pages.in_huge_pages(left.new_empty(sizes))
        if bias is None:
            return (torch.bmm if is_batched else torch.mm)(left, right, **given)
        return (torch.baddbmm if is_batched else torch.addmm)(bias, left, right, **given)

    @functools.cached_property
    def shape(self) -> Shape:
        left, (batch, term, line) = ((0, *side.steps)[-3:] for side in (self.first, self.second))
        sizes = (self.first.sizes[-2], self.second.sizes[-1], self.first.sizes[-1])
        return Shape(*sizes, Steps(*left), Steps(batch, line, term))

    @property
    def batch(self) -> int:
        return (1, *self.first.sizes)[-3]

    @property
    def rows(self) -> int:
        return self.first.sizes[-2]

    @property
    def columns(self) -> int:
        return self.second.sizes[-1]

    @property
    def terms(self) -> int:
        return self.first.sizes[-1]

    @property
    def work(self) -> int:
        return self.first.numel * self.columns

    @property
    def can_pack(self) -> bool:
        return self.is_frozen and self.batch == 1

    @property
    def range(self) -> Hashable:
        sizes = (self.batch, self.rows, self.columns, self.terms)
        return tuple(map(octave, sizes)), layouts(self.operands)

    @property
    def signed_operand(self) -> int:
        return int(self.first.nbytes > self.second.nbytes)

    @property
    def fewest_lines(self) -> int:
        return min(self.rows, self.columns, order_probes.SIGNED_LINES)

    @property
    def witness(self) -> Rectangle:
        """In bfloat16, a row that oneDNN cuts between two threads has an order of its own."""
        corner, share = super().witness, self.batch * self.rows // self.settings.threads
        is_cut = self.first.dtype == torch.bfloat16 and share < corner.rows
        return corner._replace(rows=max(share, 1)) if is_cut else corner

    def obstacle(self) -> str | None:
        left, right, bias = self.first, self.second, self.operands[2]
        if self.terms < (_FEWEST_16_BIT_TERMS if left.dtype.itemsize == 2 else 2):
            return "a sum of so few terms hides its order"
        batch_dims = len(left.sizes) - 2
        if left.overlaps(batch_dims) or right.overlaps(batch_dims):
            return "an operand's elements share memory"
        if bias and bias.overlaps(len(bias.sizes)):
            return "the bias's elements share memory"
        shape = self.shape.turned() if self.signed_operand else self.shape
        run = shape.columns // PIECES * shape.right.line * right.dtype.itemsize
        others = (self.operands[self.signed_operand], bias)
        if any(x and x.is_large for x in others) or (self.is_in_pieces and run < _SHORTEST_PIECE):
            return "probing it would take a second copy of a large operand"
        return None

    def plan(self, recipe: Recipe, stage: Stage) -> bytes:
        order, bias, names = stage.order, self.operands[2], ("batch", "row", "column")
        lanes = {"head": order.head, "count": order.lanes, "fused": order.fused}
        return encode(
            "matmul/plan.h",
            "Plan",
            batch=self.batch,
            terms=self.terms,
            **self.region_of(stage),
            left=self.shape.left._asdict(),
            right=self.shape.right._asdict(),
            bias=dict(zip(names, (0, 0, 0, *(bias.steps if bias else ()))[-3:], strict=True)),
            out=dict(zip(names, (0, *recipe.results[0].strides)[-3:], strict=True)),
            lanes={**lanes, "rounds": order.rounds(self.terms)},
            order=self.encoded_order(recipe, stage),
        )

    def encoded_order(self, recipe: Recipe, stage: Stage) -> bytes:
        unit = MICROKERNELS[stage.microkernel].unit
        return steps.encoded(stage.order, self.terms, unit, recipe.positive_zeros)

    def probed_by(self, piece: int) -> Rectangle:
        whole = super().probed_by(piece)
        if not self.is_in_pieces:
            return whole
        lines = self.rows if self.signed_operand else self.columns
        first, last = (-(-lines * k // PIECES) for k in (piece, piece + 1))
        if self.signed_operand:
            return whole._replace(row=first, rows=last - first)
        return whole._replace(column=first, columns=last - first)

    def probes(self, piece: int) -> Iterator[Operands]:
        left, right = (x.zeros() if x.is_large else x.empty() for x in (self.first, self.second))
        signed, plain = (right.mT, left) if self.signed_operand else (left, right.mT)
        if self.is_in_pieces:
            row, rows, column, columns = self.probed_by(piece)
            plain = plain.narrow(-2, *((row, rows) if self.signed_operand else (column, columns)))
        alone = not plain.is_floating_point()
        lines = functools.partial(order_probes.lines, signed.dtype, self.terms, alone=alone)
        # A large factor keeps its pairs, and meets new lines of the other.
        is_small, height = plain.numel() <= _MOST_REFILLED, signed.shape[-2]
        for turn in itertools.count():
            if is_small or not turn:
                table = order_probes.lines(plain.dtype, self.terms, turn, signed=False)
                order_probes.fill(plain, table[..., 0])
            seed, start = divmod(turn, max(order_probes.SIGNED_LINES // height, 1))
            table = lines(turn, signed=True) if is_small else lines(0, seed, signed=True)
            order_probes.fill(signed, table[..., 0].roll(-start * height, 0))
            yield left, right, order_probes.bias(self.operands[2], turn)

    def matrices(self, out: Tensor) -> Tensor:
        return out.view(1, self.batch, self.rows, self.columns)

    def terms_at(self, operands: Operands, rows: Tensor, columns: Tensor) -> list[Tensor]:
        left, right, bias = operands
        assert left is not None and right is not None
        left, right = (side[0] if side.dim() > 2 else side for side in (left, right))
        terms = [left[rows], right.t()[columns]]
        if bias is not None:
            terms.append(bias.expand(self.batch, self.rows, self.columns)[0, rows, columns])
        return terms

    def edge_kernel(self, region: Rectangle, order: Order) -> Microkernel | None:
        kernels = microkernels(self.family, self.first.dtype)
        offered = {kernel.name.removeprefix(f"{self.family}_"): kernel for kernel in kernels}
        for name in ("gemv_dot", "gemv_swapped", "gemm_bf16_dot", "gemm_swapped"):
            if name in offered and offered[name].applies(self, order):
                return offered[name]
        return offered["gemm"]
