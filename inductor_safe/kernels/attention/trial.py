"""Finds the arithmetic of ATen's attention, and the orders of the two products inside it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inductor_safe.host.plain_eager import on_one_thread
from inductor_safe.kernels.family import Operands, Recipe, Stage, Trial
from inductor_safe.kernels.launch import Runner
from inductor_safe.kernels.matmul.problem import MatMul
from inductor_safe.kernels.orders import order_probes
from inductor_safe.kernels.orders.order import Order
from inductor_safe.kernels.placement import Placement, unexpanded
from inductor_safe.kernels.registry import MICROKERNELS, Microkernel
from inductor_safe.tensors.bits import same_bits

KEY_BLOCK = 512  # as in attention/plan.h
# The errors that are left of a probe's scores are about this many times smaller than 1.
_ERRORS, _NARROW_GROWTH = 2.0**9, 2.0**9


class Block(NamedTuple):
    """The orders of the two products for one block of queries and of keys."""

    scores: Order = Order()
    # The keys beyond the last multiple of `key_unit` have another order.
    last_scores: Order = Order()
    key_unit: int = 1
    output: Order = Order()
    second_scores: Order | None = None  # if the second of those last keys has yet another


class Arithmetic(NamedTuple):
    vector_lanes: int
    fuses_mask: bool
    fuses_mask_in_tail: bool
    fuses_sum: bool
    has_rough_exp: bool
    sum_vectors: int


class AttentionOrder(NamedTuple):
    arithmetic: Arithmetic
    # For the first, a later whole and a short last block of keys.
    before_edge: tuple[Block, ...]
    after_edge: tuple[Block, ...]  # in ATen's last block of queries


class AttentionTrial(Trial):
    def __init__(self, problem: Any, known_orders: list[Order]) -> None:
        self.problem, self._known = problem, known_orders
        self._expected: list[tuple[Tensor, ...]] = []
        self._operands = [x and x.empty() for x in problem.operands]
        self._filled_for: int | None = None

    def _sampled(self) -> Iterator[tuple[Operands, tuple[Tensor, ...]]]:
        """Each probe overwrites the one before."""
        problem = self.problem
        for turn in range(problem.probe_calls):
            if self._filled_for != turn:
                self._fill(turn)
            if turn == len(self._expected):
                self._expected.append(problem.reference(problem.options, *self._operands))
            yield self._operands, self._expected[turn]

    def _fill(self, turn: int) -> None:
        """Each score is a sum's rounding errors, so any other order gives quite other weights."""
        problem = self.problem
        query, key, value, mask = self._operands[:4]
        lines = functools.partial(order_probes.lines, torch.float32, even=True)
        growth = 2.0 ** round(math.log2(_ERRORS / problem.scale))
        order_probes.fill(query, lines(problem.width, turn, signed=True)[..., 0] * growth)
        order_probes.fill(key, lines(problem.width, turn, signed=False)[..., 0])
        order_probes.fill(value, lines(2 * problem.width, turn + 1, signed=False)[2:, :, 0])
        if mask is not None:
            shifts = lines(2 * KEY_BLOCK, turn, signed=True)[..., 0] / 2**order_probes.TOP
            order_probes.fill(mask, shifts.repeat(1, math.ceil(problem.keys / shifts.shape[1])))
        self._filled_for = turn

    def results(self) -> tuple[Placement, ...]:
        return tuple(
            map(Placement.of, self._expected[0] if self._expected else next(self._sampled())[1])
        )

    def identify(self) -> Any:
        problem = self.problem
        kinds = (problem.__class__, problem.options.__class__, problem.first.dtype)
        arithmetic = _arithmetic(*kinds, problem.settings)
        if arithmetic is None:
            return None
        block_of = functools.cache(self._block)
        blocks = []
        for rows, (k, length) in itertools.product(
            problem.query_blocks, enumerate(problem.key_blocks)
        ):
            if (block := block_of(rows, length, k == 0) if length else Block()) is None:
                return None
            blocks.append(block)
        return AttentionOrder(arithmetic, tuple(blocks[:3]), tuple(blocks[3:]))

    def _block(self, rows: int, keys: int, is_first: bool) -> Block | None:
        scores, output = (
            x.trial(self._known) for x in self._products(rows, keys, is_first=is_first)
        )
        with on_one_thread():
            order = scores.identify()
            recipe = order and scores.confirm(MICROKERNELS["gemm"], order, mend=True)
            adding = recipe and output.identify()
        if not order or not recipe or not adding:
            return None
        if len(recipe.stages) == 1:
            return Block(order, order, 1, adding)
        _, edge, *further = recipe.stages
        unit = max(4, 1 << edge.region.columns.bit_length())
        return Block(order, edge.order, unit, adding, further[0].order if further else None)

    def _products(self, rows: int, keys: int, *, is_first: bool) -> Iterator[MatMul]:
        """The two calls that ATen makes of MKL for one block. The second adds to what it has."""
        problem, width = self.problem, self.problem.width
        query, key, value = map(self._as_multiplied, problem.operands[:3])
        weights = Placement(query.dtype, (rows, keys), (keys, 1))
        so_far = None if is_first else Placement(query.dtype, (rows, width), (width, 1))
        for operands in (
            (
                query._replace(sizes=(rows, width), strides=(max(query.steps[2], width), 1)),
                key._replace(sizes=(width, keys), strides=(1, max(key.steps[2], width))),
                None,
            ),
            (
                weights,
                value._replace(sizes=(keys, width), strides=(max(value.steps[2], width), 1)),
                so_far,
            ),
        ):
            yield MatMul(operands, None, False, problem.settings._replace(threads=1))

    def _as_multiplied(self, operand: Placement) -> Placement:
        return operand

    def confirm(self, microkernel: Microkernel, order: Any, *, mend: bool) -> Recipe | None:
        recipe = Recipe(self.results(), (Stage(microkernel.name, order),))
        run = Runner(self.problem, recipe)
        for operands, expected in self._sampled():
            if not all(map(same_bits, run(operands), expected)):
                return None
        return recipe

    def has_positive_zeros(self) -> bool:
        problem = self.problem
        query, key, value, mask = (x and x.zeros() for x in problem.operands)
        if mask is None:
            return False
        unexpanded(value).fill_(-0.0), unexpanded(mask).fill_(-math.inf)
        return not problem.reference(problem.options, query, key, value, mask)[0].signbit().any()


class NarrowAttentionTrial(AttentionTrial):
    """In 16 bits, the rounding of the results would hide most differences between two orders."""

    def _as_multiplied(self, operand: Placement) -> Placement:
        """Only a library that multiplies copies in float32 is followed."""
        return Placement(torch.float32, operand.sizes, (0, 0, operand.sizes[3], 1))

    def _fill(self, turn: int) -> None:
        """By turns the scores cancel, and the values. The last values are denormal."""
        problem, dtype = self.problem, self.problem.first.dtype
        query, key, value, mask = self._operands
        lines = functools.partial(order_probes.lines, dtype)
        super()._fill(turn)
        if turn % 2:  # Every weight is 1. Each block of keys cancels, so that none hides the next.
            unexpanded(query).zero_()
            for block in value.split(KEY_BLOCK, -2):
                table = lines(block.shape[-2], turn, signed=True, alone=True)
                order_probes.fill(block.mT, table[..., 0])
            if mask is not None:
                unexpanded(mask).zero_()
            return
        order_probes.fill(query, lines(problem.width, turn, signed=True)[..., 0] * _NARROW_GROWTH)
        order_probes.fill(key, lines(problem.width, turn, signed=False)[..., 0])
        if turn + 1 == problem.probe_calls:
            unexpanded(value).mul_(2.0**-order_probes.TOP).mul_(torch.finfo(dtype).tiny / 4)

    def confirm(self, microkernel: Microkernel, order: Any, *, mend: bool) -> Recipe | None:
        """On a call that shows more: with every key, and with the logarithms, which are floats."""
        problem = self.problem
        options = problem.options._replace(is_causal=False, wants_logs=True)
        open_trial = NarrowAttentionTrial(replace(problem, options=options), self._known)
        if not AttentionTrial.confirm(open_trial, microkernel, order, mend=mend):
            return None
        if problem.options.is_causal:
            return super().confirm(microkernel, order, mend=mend)
        results = open_trial.results()[: 1 + problem.options.wants_logs]
        return Recipe(results, (Stage(microkernel.name, order),))


@functools.cache
def _arithmetic(family: Any, options: Any, dtype: torch.dtype, settings: Any) -> Arithmetic | None:
    """Tried on products of which only one term is not zero, so that their order cannot matter.

    The second problem has many keys in the scalar tail, whose exponential a few could not show.
    In the third, each sum of weights is just over 1, so that its logarithm shows its last bit.
    """
    source = torch.Generator().manual_seed(0)
    normal = functools.partial(torch.randn, generator=source, dtype=torch.float32, device="cpu")
    samples = []
    sizes = ((2, 32, 2 * KEY_BLOCK + 15, True), (32, 128, 7, False), (2, 64, 120, True))
    for heads, queries, keys, has_mask in sizes:
        query = normal(1, heads, queries, 16)
        query[..., 1:] = 0
        value = torch.zeros(1, heads, keys, 16, dtype=torch.float32, device="cpu")
        chosen = torch.linspace(0, 1, 16, device="cpu").square().mul(1 - keys).long() - 1
        value[0, :, chosen, torch.arange(16, device="cpu")] = 1
        mask = normal(queries, keys) if has_mask else None
        if keys == sizes[-1][2] and mask is not None:
            query.zero_(), mask.mul_(2).sub_(9).clamp_(max=0)[:, 0].zero_()
        given = (query, normal(1, heads, keys, 16) * 3, value, mask)
        operands = tuple(None if x is None else x.to(dtype) for x in given)
        placements = tuple(None if x is None else Placement.of(x) for x in operands)
        problem = family(placements, options(False, 0.7, True), False, settings)
        samples.append((problem, operands, problem.reference(problem.options, *operands)))
    orders = (Block(), *[Block(output=Order(bias="start"))] * 2)

    def agrees(arithmetic: Arithmetic, problem: Any, operands: Operands, expected: Any) -> bool:
        stage = Stage("flash_attention", AttentionOrder(arithmetic, orders, orders))
        run = Runner(problem, Recipe(tuple(map(Placement.of, expected)), (stage,)))
        return all(map(torch.equal, run(operands), expected))

    narrow = [(True, False), (2, 1)] if dtype.itemsize == 2 else [(False,), (1,)]
    every = itertools.starmap(Arithmetic, itertools.product((16, 8), *[(True, False)] * 3, *narrow))
    return next((x for x in every if all(agrees(x, *sample) for sample in samples)), None)
