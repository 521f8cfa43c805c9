"""The family of the backward pass of ATen's flash attention, and how its orders are found."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from inductor_safe.compat.kernels import flash_attention_backward_op
from inductor_safe.host.plain_eager import on_one_thread
from inductor_safe.kernels.attention.problem import Attention, Options, heads
from inductor_safe.kernels.attention.trial import KEY_BLOCK, AttentionTrial, Block
from inductor_safe.kernels.family import Match, Recipe, Stage
from inductor_safe.kernels.matmul.problem import MatMul
from inductor_safe.kernels.orders import order_probes, steps
from inductor_safe.kernels.orders.order import Order
from inductor_safe.kernels.placement import Placement, unexpanded
from inductor_safe.kernels.plans import encode
from inductor_safe.kernels.registry import MICROKERNELS, Microkernel

_HEADER = "attention/backward.h"
_FEWEST_TERMS = 16  # ATen adds a dot product that is shorter than a vector in another way
_PERIODS = (13, 31, 29, 7, 23, 19, 17)  # of each operand's rows
_ODD_FACTOR = 0.7  # unlike a power of two, it shows where it is multiplied in


class Scaled(IntEnum):
    """As in attention/scaled_products.h."""

    LEFT, RIGHT, SUMS = 1, 2, 3


class Products(NamedTuple):
    """How ATen multiplies for one block of queries and of keys."""

    block: Block  # its output's order is that of the queries' gradients
    of_keys: Order
    scaled: tuple[Scaled, ...]  # in the scores, and in the gradients of the queries and the keys


class BackwardOrder(NamedTuple):
    dot_lanes: int
    fuses_dot: bool
    products: tuple[Products, ...]  # for each of `AttentionBackward.blocks`


class AttentionBackward(Attention):
    """After the forward pass's operands come the output's gradient, the output and the logs."""

    family = "attention_backward"

    @classmethod
    def match(cls, node: Node) -> Match | None:
        if node.target is not flash_attention_backward_op or len(node.args) != 8:
            return None
        args: Any = node.args
        gradient, query, key, value, out, logs, dropout, is_causal = args
        given: dict[str, Any] = dict(node.kwargs)
        if dropout or isinstance(is_causal, Node) or isinstance(given.get("scale"), Node):
            return None
        operands = (query, key, value, given.get("attn_mask"), gradient, out, logs)
        return Match(operands, Options(bool(is_causal), given.get("scale"), wants_logs=False))

    @staticmethod
    def reference(options: Options, *operands: Any) -> tuple[Tensor, ...]:
        query, key, value, mask, gradient, out, logs = operands
        given = (gradient, query, key, value, out, logs, 0.0, options.is_causal)
        return tuple(flash_attention_backward_op(*given, attn_mask=mask, scale=options.scale))

    @property
    def work(self) -> int:
        return 5 * self.first.numel * self.keys

    @property
    def blocks(self) -> list[tuple[int, int]]:
        """The lengths of the first and last block of queries, with the first and last of keys."""
        keys = (min(self.keys, KEY_BLOCK), (self.keys - 1) % KEY_BLOCK + 1)
        return list(itertools.product(self.query_blocks, keys))

    @property
    def adds_zeros(self) -> bool:
        return False

    def obstacle(self) -> str | None:
        gradient, out, logs = self.operands[4:]
        assert gradient and out and logs
        if self.width < _FEWEST_TERMS:
            return "its heads are too narrow"
        sizes = self.first.sizes
        if any(x.sizes != sizes or x.strides[3] != 1 or x.overlaps(0) for x in (gradient, out)):
            return "the rows of its output or of their gradient have gaps, or share memory"
        if logs.sizes != sizes[:3] or logs.overlaps(0):
            return "its logarithms are not those of a forward pass"
        return super().obstacle()

    def plan(self, recipe: Recipe, stage: Stage) -> bytes:
        order: BackwardOrder = stage.order
        gradient, out, logs = self.operands[4:]
        names = ("query_gradient", "key_gradient", "value_gradient")
        return encode(
            _HEADER,
            "BackwardPlan",
            **self.fields_of_both_passes(),
            out_gradient=heads(gradient),
            out=heads(out),
            logs=heads(logs, 3),
            **dict(zip(names, map(heads, recipe.results), strict=True)),
            query_block=self.query_blocks[0],
            dot_lanes=order.dot_lanes,
            fuses_dot=order.fuses_dot,
            products=b"".join(map(self._encoded_products, order.products, self.blocks)),
        )

    def _encoded_products(self, products: Products, lengths: tuple[int, int]) -> bytes:
        queries, keys = lengths
        block = self.encoded_block(products.block, keys) + steps.encoded(products.of_keys, queries)
        names = ("scores_scaled", "queries_scaled", "keys_scaled")
        scaled = dict(zip(names, products.scaled, strict=True))
        return encode(_HEADER, "Products", **scaled, block=block)

    def trial(self, known_orders: list[Order]) -> AttentionTrial:
        return _BackwardTrial(self, known_orders)

    def describe(self, order: BackwardOrder) -> str:
        return order.products[0].block.output.described(self.blocks[0][1])

    def arithmetic(self, order: BackwardOrder) -> Hashable:
        return order.products[0].block.scores.lanes, order.products[0].of_keys.fused


class _BackwardTrial(AttentionTrial):
    def _fill(self, turn: int) -> None:
        """As the scores are, so each weight's gradient and each dot is a sum's rounding errors."""
        super()._fill(turn)
        _, _, value, _, gradient, out, logs = self._operands
        width, pairing = self.problem.width, turn + 1
        lines = functools.partial(order_probes.lines, torch.float32, width, pairing, even=True)
        order_probes.fill(gradient, lines(signed=True)[..., 0])
        order_probes.fill(value, lines(signed=False)[2:, :, 0])
        order_probes.fill(out, lines(1, signed=False)[2:, :, 0])
        order_probes.fill(logs[..., None], lines(2, signed=False)[..., 0] / 2**order_probes.TOP)

    def identify(self) -> BackwardOrder | None:
        products = tuple(map(functools.cache(self._products_of), self.problem.blocks))
        if None in products:
            return None
        kernel = MICROKERNELS["flash_attention_backward"]
        dots = itertools.product((16, 8), (True, False))
        orders = (BackwardOrder(*dot, products) for dot in dots)  # type: ignore[arg-type]
        confirm = functools.partial(self.confirm, kernel, mend=False)
        return next(filter(confirm, orders), None)

    def _products_of(self, lengths: tuple[int, int]) -> Products | None:
        (queries, keys), width, dtype = lengths, self.problem.width, torch.float32
        scores, of_queries = self._products(queries, keys, is_first=False)
        slopes = Placement(dtype, (keys, queries), (1, keys))
        so_far = Placement(dtype, (keys, width), (width, 1))
        of_keys = replace(scores, operands=(slopes, scores.first, so_far))
        block = self._block(queries, keys, is_first=False)
        with on_one_thread():
            order = block and of_keys.trial(self._known).identify()
            # An underflow in a chain that starts from the gradient so far could leave a -0.
            if not block or not order or any(map(_fuses_into_bias, (order, block.output))):
                return None
            return Products(
                block, order, tuple(map(_what_is_scaled, (scores, of_queries, of_keys)))
            )

    @functools.cached_property
    def _plain(self) -> AttentionTrial:
        """Only denormals show where a power of two comes in, so this one has another scale."""
        problem, scale = self.problem, self.problem.scale
        if scale != 1 and math.frexp(scale)[0] == 0.5:
            problem = replace(problem, options=problem.options._replace(scale=scale * _ODD_FACTOR))
        return _PlainTrial(problem, self._known)

    def confirm(self, microkernel: Microkernel, order: Any, *, mend: bool) -> Recipe | None:
        recipe = super().confirm(microkernel, order, mend=mend)
        return recipe if recipe and self._plain.confirm(microkernel, order, mend=mend) else None

    def has_positive_zeros(self) -> bool:
        return False


class _PlainTrial(AttentionTrial):
    """Terms that do not cancel show the rounding of one that has no pair."""

    def _fill(self, turn: int) -> None:
        source = torch.Generator().manual_seed(turn)
        normal = functools.partial(torch.randn, generator=source, dtype=torch.float32, device="cpu")
        *matrices, logs = self._operands
        for matrix, period in zip((*matrices, logs[..., None]), _PERIODS, strict=True):
            if matrix is not None:
                order_probes.fill(matrix, normal(period, matrix.shape[-1]))
        unexpanded(matrices[0]).div_(self.problem.scale * math.sqrt(self.problem.width))
        self._filled_for = turn


def _fuses_into_bias(order: Order) -> bool:
    return order.bias == "start" and (order.fused or order.tail_fused)


def _what_is_scaled(product: MatMul) -> Scaled:
    """Where BLAS multiplies by `alpha`."""
    for scaled, side in ((Scaled.RIGHT, 1), (Scaled.LEFT, 0)):
        operands: Any = next(product.probes(0))
        left, right, bias = operands
        so_far, beta = (left.new_zeros(()), 0) if bias is None else (bias, 1)
        expected = torch.addmm(so_far, left, right, beta=beta, alpha=_ODD_FACTOR)
        operands[side].mul_(_ODD_FACTOR)
        if torch.equal(torch.addmm(so_far, left, right, beta=beta), expected):
            return scaled
    return Scaled.SUMS
