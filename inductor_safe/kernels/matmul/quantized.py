"""The families of products with int8 weights: by int8, and by floats."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from inductor_safe.compat.kernels import int_mm, int_mm_op
from inductor_safe.kernels.family import Match, Recipe, Stage, Trial
from inductor_safe.kernels.launch import Runner
from inductor_safe.kernels.matmul.problem import MatMul
from inductor_safe.kernels.orders import order_probes, steps
from inductor_safe.kernels.orders.order import Order
from inductor_safe.kernels.placement import Placement
from inductor_safe.kernels.registry import MICROKERNELS, Microkernel

# With more, a sum of the largest products would not fit 32 bits.
_MOST_TERMS = 2**17 - 1


class WidenedMatMul(MatMul):
    """A product whose second factor eager first converts from int8 to the dtype of the first.

    No recorded graph has one. `selection/widening.py` makes them.
    """

    family = "widened"

    @staticmethod
    def takes(dtypes: Sequence[torch.dtype]) -> bool:
        return dtypes[1] == torch.int8 and MatMul.takes([dtypes[0], *dtypes[2:]])

    @staticmethod
    def reference(options: None, *operands: Any) -> Tensor:
        left, right, bias = operands
        return MatMul.reference(options, left, right.to(left.dtype), bias)

    @property
    def signed_operand(self) -> int:
        """Whole numbers cannot be made to differ in their last bits."""
        return 0


class Int8MatMul(MatMul):
    """The family of `_int_mm`."""

    family = "int8"

    @classmethod
    def match(cls, node: Node) -> Match | None:
        args: Any = node.args
        return Match((args[0], args[1], None), None) if node.target is int_mm_op else None

    @staticmethod
    def reference(options: None, *operands: Any) -> Tensor:
        return int_mm(*operands[:2])

    def obstacle(self) -> str | None:
        if self.first.is_large or self.second.is_large:
            return "probing it would take a second copy of a large operand"
        return "its sums could overflow" if self.terms > _MOST_TERMS else super().obstacle()

    def encoded_order(self, recipe: Recipe, stage: Stage) -> bytes:
        words = self.terms // (4 if MICROKERNELS[stage.microkernel].unit == "quads" else 2)
        return steps.encoded(stage.order, words, "terms", True)

    def trial(self, known_orders: list[Order]) -> Trial:
        return _Int8Trial(self)

    def describe(self, order: Order) -> str:
        return "whole numbers"

    @property
    def probe_calls(self) -> int:
        return 1


class _Int8Trial(Trial):
    """There is no order to find. But a library may saturate, which the largest values show."""

    def __init__(self, problem: Int8MatMul) -> None:
        self.problem = problem

    @functools.cached_property
    def _sample(self) -> tuple[tuple[Tensor, Tensor, None], Tensor]:
        problem = self.problem
        left, right = problem.first.empty(), problem.second.empty()
        for side, is_left in ((left, True), (right.mT, False)):
            table = order_probes.lines(torch.int8, problem.terms, 0, int(is_left), signed=False)
            table = table[: -1 if is_left else None, :, 0].clone()
            table[0, ::3], table[0, 1::3], table[1, ::2] = -128, -128, 127
            order_probes.fill(side, table)
        return (left, right, None), problem.reference(None, left, right)

    def identify(self) -> Order:
        return Order()

    def results(self) -> tuple[Placement, ...]:
        return (Placement.of(self._sample[1]),)

    def confirm(self, microkernel: Microkernel, order: Order, *, mend: bool) -> Recipe | None:
        recipe = Recipe(self.results(), (Stage(microkernel.name, order),))
        operands, expected = self._sample
        return recipe if torch.equal(Runner(self.problem, recipe)(operands)[0], expected) else None

    def has_positive_zeros(self) -> bool:
        return False
