"""The family of `_weight_int4pack_mm_for_cpu`, which torchao's int4 weights call."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from inductor_safe.compat.kernels import int4_mm_op
from inductor_safe.kernels.family import Match, Operands, Recipe, Stage, Trial
from inductor_safe.kernels.launch import Runner
from inductor_safe.kernels.matmul.problem import MatMul, Shape, Steps
from inductor_safe.kernels.orders import order_probes
from inductor_safe.kernels.orders.order import Order
from inductor_safe.kernels.placement import Placement
from inductor_safe.kernels.plans import encode
from inductor_safe.kernels.registry import MICROKERNELS, Microkernel

_GROUP_TERMS, _FEWEST_COLUMNS = (32, 64, 128, 256), 16


class Int4Order(NamedTuple):
    """As in matmul/int4.h. ATen adds each result's terms in one chain."""

    block_columns: int
    shifts_zero: bool
    fused: bool

    @property
    def chain(self) -> Order:
        return Order(fused=self.fused, tail_fused=self.fused)


class Int4MatMul(MatMul):
    """The operands are the left factor, the packed weights, no bias, and the scales and zeros.

    Its option is the number of terms in a group.
    """

    family = "int4"

    @classmethod
    def match(cls, node: Node) -> Match | None:
        args: Any = node.args
        if node.target is not int4_mm_op or len(args) != 4 or args[2] not in _GROUP_TERMS:
            return None
        return Match((args[0], args[1], None, args[3]), args[2])

    @staticmethod
    def takes(dtypes: Sequence[torch.dtype]) -> bool:
        return dtypes[1] == torch.uint8 and dtypes[0] == dtypes[2]

    @staticmethod
    def reference(options: Any, *operands: Any) -> Tensor:
        left, weights, _, pairs = operands
        return int4_mm_op(left, weights, options, pairs)

    @property
    def columns(self) -> int:
        return self.second.sizes[0]

    @functools.cached_property
    def shape(self) -> Shape:
        left, right = Steps(0, self.terms, 1), Steps(0, self.terms // 2, 1)
        return Shape(self.rows, self.columns, self.terms, left, right)

    @property
    def probe_calls(self) -> int:
        return 1 if self.first.dtype == torch.float32 else 4

    def obstacle(self) -> str | None:
        rows, columns, terms, pairs = self.rows, self.columns, self.terms, self.operands[3]
        assert pairs
        given = (self.first, self.second, pairs)
        sizes = ((rows, terms), (columns, terms // 2), (terms // self.options, columns, 2))
        if terms % self.options or columns % _FEWEST_COLUMNS:
            return "its sizes are not whole groups and vectors"
        if not all(
            x.sizes == size and x.is_contiguous for x, size in zip(given, sizes, strict=True)
        ):
            return "an operand is not laid out as ATen packs it"
        if any(x.is_large for x in given):
            return "probing it would take a second copy of a large operand"
        return None

    def plan(self, recipe: Recipe, stage: Stage) -> bytes:
        order: Int4Order = stage.order
        product = super().plan(recipe, stage._replace(order=order.chain))
        fields = {"group_terms": self.options, **order._asdict()}
        return encode("matmul/int4.h", "Int4Plan", **fields, product=product)

    def trial(self, known_orders: list[Any]) -> Trial:
        return _Int4Trial(self)

    def describe(self, order: Any) -> str:
        return super().describe(order.chain)

    def arithmetic(self, order: Any) -> Hashable:
        return order.fused


class _Int4Trial(Trial):
    def __init__(self, problem: Int4MatMul) -> None:
        self.problem = problem
        self._expected: list[Tensor] = []

    def _samples(self) -> Iterator[tuple[Operands, Tensor]]:
        """Random operands show everything in float32. In 16 bits, sums must cancel as well."""
        problem, source = self.problem, torch.Generator().manual_seed(0)
        operands: Any = [x and x.empty() for x in problem.operands]
        left, weights, _, pairs = operands
        weights.random_(generator=source), left.normal_(generator=source)
        pairs.uniform_(1, 2, generator=source)[..., 1].neg_()
        for turn in range(problem.probe_calls):
            if turn == 1:  # The zeros cancel, and leave how the weights were rounded.
                left[:, ::2], left[:, 1::2] = 1, -1
                pairs[..., 0] *= 2.0**-20
            elif turn:  # A column's weights are alike, so the errors of the sum are left.
                weights.fill_(0xDD)
                pairs.copy_(pairs[0].uniform_(1, 2, generator=source).clone())[..., 1] *= 2.0**-12
                lines = order_probes.lines(left.dtype, problem.terms, turn, signed=True, alone=True)
                order_probes.fill(left, lines[..., 0])
            if turn == len(self._expected):
                self._expected.append(problem.reference(problem.options, *operands))
            yield operands, self._expected[turn]

    def results(self) -> tuple[Placement, ...]:
        return (Placement.of(self._expected[0] if self._expected else next(self._samples())[1]),)

    def identify(self) -> Int4Order | None:
        orders = itertools.starmap(Int4Order, itertools.product((64, 32), *[(False, True)] * 2))
        kernel = MICROKERNELS["gemm_int4"]
        return next((x for x in orders if self.confirm(kernel, x, mend=False)), None)

    def confirm(self, microkernel: Microkernel, order: Any, *, mend: bool) -> Recipe | None:
        recipe = Recipe(self.results(), (Stage(microkernel.name, order),))
        run = Runner(self.problem, recipe)
        agrees = all(torch.equal(run(given)[0], expected) for given, expected in self._samples())
        return recipe if agrees else None

    def has_positive_zeros(self) -> bool:
        operands: Any = [x and x.zeros() for x in self.problem.operands]
        operands[0].fill_(-0.0), operands[3][..., 1].fill_(1)
        return not self.problem.reference(self.problem.options, *operands).signbit().any()
