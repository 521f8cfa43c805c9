"""Turns an order into the steps that microkernels follow. See tuned/order.h."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Literal

from inductor_safe.kernels.orders.order import Order
from inductor_safe.kernels.plans import encode

# What a microkernel adds at a time: a term, two or four side by side, or a lane's whole sum.
# "swapped terms" have already changed places within each pair.
Unit = Literal["terms", "swapped terms", "pairs", "quads", "lanes"]


@dataclass
class Step:
    starts: bool = False
    lane: int = -1
    first: int = 0
    stride: int = 1
    count: int = 0
    fused: bool = True
    merges: int = 0
    adds_bias: bool = False


@functools.lru_cache(maxsize=64)
def encoded(order: Order, terms: int, unit: Unit = "terms", positive_zeros: bool = False) -> bytes:
    steps = _StepWriter(order, unit).write(terms)
    head = encode("tuned/order.h", "Order", positive_zeros=positive_zeros, step_count=len(steps))
    return head + b"".join(encode("tuned/order.h", "Step", **vars(step)) for step in steps)


class _StepWriter:
    def __init__(self, order: Order, unit: Unit) -> None:
        self.order, self.unit = order, unit
        self.steps: list[Step] = []

    def write(self, terms: int) -> list[Step]:
        order, first = self.order, 0
        for share, blocks in enumerate(order.blocks(terms)):
            for place, length in enumerate(blocks):
                self._block(first, length)
                if place:
                    self._merge()
                elif order.bias == "first block" and not first:
                    self.steps[-1].adds_bias = True
                first += length
            if share:
                self._merge()
        if order.bias == "end":
            self.steps[-1].adds_bias = True
        return self.steps

    def _start(self, with_bias: bool = False) -> None:
        self.steps.append(Step(starts=True, adds_bias=with_bias))

    def _chain(self, first: int, stride: int, count: int, fused: bool) -> None:
        if not count:
            return
        last = self.steps[-1]
        if last.count or last.merges or last.adds_bias:
            self.steps.append(last := Step())
        last.first, last.stride, last.count, last.fused = first, stride, count, fused

    def _merge(self) -> None:
        if self.steps[-1].adds_bias:
            self.steps.append(Step())
        self.steps[-1].merges += 1

    def _pair_by_pair(self, first: int, length: int, with_bias: bool) -> None:
        order, end, in_round = self.order, first + length, 2 * self.order.lanes
        for lane, merges in _folding(order.lanes, order.fold):
            self._start(with_bias and lane == 0)
            start = first + 2 * lane
            if self.unit == "lanes":
                self.steps[-1].lane = lane
                start += order.rounds(length) * in_round
            for at in range(start, end, in_round):
                count = min(2, end - at)
                self._chain(at + count - 1, -1, count, order.fused)
            for _ in range(merges):
                self._merge()

    def _block(self, first: int, length: int) -> None:
        order, head = self.order, min(self.order.head, length)
        with_bias = order.bias == "start" and first == 0
        if self.unit == "pairs":
            self._start(with_bias)
            self._chain(first // 2, 1, length // 2, order.fused)
            return
        if self.unit == "swapped terms":
            self._start(with_bias)
            self._chain(first, 1, length, order.fused)
            return
        if order.swaps_pairs:
            self._pair_by_pair(first, length, with_bias)
            return
        rounds = order.rounds(length)
        rest = length - head - rounds * order.lanes
        body, tail = first + head, first + length - rest
        for lane, merges in _folding(order.lanes, order.fold, order.chained):
            self._start(with_bias and lane == 0)
            if self.unit == "lanes":
                self.steps[-1].lane = lane
            else:
                self._chain(first, 1, 0 if lane else head, order.fused)
                self._chain(body + lane, order.lanes, rounds, order.fused)
            if order.tail == "lanes":
                self._chain(tail + lane, 1, int(lane < rest), order.tail_fused)
            elif order.tail == "lane 0" and lane == 0:
                self._chain(tail, 1, rest, order.tail_fused)
            for _ in range(merges):
                self._merge()
        if order.tail == "again" and rest:
            for lane, merges in _folding(order.lanes, order.fold, order.chained):
                if lane:
                    self._start()
                self._chain(tail + lane, 1, int(lane < rest), order.tail_fused)
                for _ in range(merges):
                    self._merge()
        if order.tail == "narrow" and rest >= 2 * (narrow := order.lanes // 8):
            rounds = rest // (2 * narrow) * 2
            for lane, merges in _folding(narrow, halving(narrow)):
                self._start()
                self._chain(tail + lane, narrow, rounds, order.fused)
                self.steps[-1].merges = merges
            self._merge()
            tail, rest = tail + rounds * narrow, rest - rounds * narrow
        if order.tail in ("after", "narrow"):
            self._chain(tail, 1, rest, order.tail_fused)


@functools.cache
def _folding(lanes: int, fold: tuple[int, ...] | None, chained: int = 0) -> list[tuple[int, int]]:
    """Each lane in its turn, with the number of merges that follow it."""
    if fold is None:
        return [(lane, int(lane > 0)) for lane in range(lanes)]
    turns = []
    for turn in range(lanes):
        chain, link = divmod(turn, 2**chained)
        in_tree = (chain ^ chain + 1).bit_length() - 1 if link == 2**chained - 1 else 0
        lane = sum((turn >> k & 1) << bit for k, bit in enumerate(fold))
        turns.append((lane, (link > 0) + in_tree))
    return turns


def halving(lanes: int) -> tuple[int, ...]:
    return tuple(reversed(range(lanes.bit_length() - 1)))
