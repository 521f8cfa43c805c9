"""The orders in which a library may add the terms of one result, and the steps that follow one."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

# As `Step::Start` in product_plan.h.
GO_ON, FROM_PLUS_ZERO, FROM_MINUS_ZERO = range(3)
_LONGEST_BLOCK = 1024


@dataclass(frozen=True)
class Order:
    """Blocks of terms are summed one by one, and their sums are added in turn.

    Within a block, the `head` goes to lane 0. Then term k goes to lane k modulo `lanes`, and the
    lanes are folded.
    """

    blocks: tuple[int, ...]
    lanes: int = 1
    head: int = 0
    # The bits of a lane's number, in the order in which they are folded away. None: lane by lane.
    fold: tuple[int, ...] | None = None
    # Where the terms after the last whole round go. "narrow" is a second sum, of an eighth as many
    # lanes, and then "after". "again" is a second fold, whose lane 0 starts from the first.
    tail: Literal["after", "lanes", "lane 0", "narrow", "again"] = "after"
    unrolled: int = 1  # the number of rounds is a multiple of this
    fused: bool = True
    tail_fused: bool = True
    # A convolution takes this many channels at one tap, and then the next tap.
    channels_at_once: int = 0
    bias: Literal["none", "start", "first block", "end"] = "none"
    start: int = FROM_PLUS_ZERO
    ends_with_zero: bool = False  # adding +0 at the end turns -0 into +0
    chained: int = 0  # this many bits at the start of `fold` are added lane by lane
    # Where threads share the terms: how many blocks each sums before their sums are added.
    shares: tuple[int, ...] = ()
    swaps_pairs: bool = False  # the terms of a chain come as 1, 0, 3, 2 and so on

    def rounds(self, length: int) -> int:
        return (length - self.head) // (self.lanes * self.unrolled) * self.unrolled

    def __str__(self) -> str:
        parts = ["one chain" if self.lanes == 1 else f"{self.lanes} lanes"]
        parts += ["with FMA" if self.fused else "without FMA"]
        if len(self.blocks) > 1:
            parts.append(f"in blocks of {self.blocks[0]}")
        if self.swaps_pairs:
            parts.append("by swapped pairs")
        if self.shares:
            parts.append(f"in {len(self.shares)} shares")
        if self.channels_at_once:
            parts.append(f"over {self.channels_at_once} channels at a time")
        return " ".join(parts)


@dataclass
class Step:
    """As in product_plan.h."""

    start: int = GO_ON
    lane: int = -1
    first: int = 0
    stride: int = 1
    count: int = 0
    fused: bool = True
    merges: int = 0
    adds_bias: bool = False


@functools.lru_cache(maxsize=256)
def step_words(order: Order, taps: int = 1, lanes_are_summed: bool = False) -> tuple[int, ...]:
    """The number of steps, and then their fields. With `lanes_are_summed`, as dots want them."""
    steps = _StepWriter(order, taps, lanes_are_summed).write()
    return len(steps), *(word for step in steps for word in vars(step).values())


class _StepWriter:
    def __init__(self, order: Order, taps: int, lanes_are_summed: bool) -> None:
        self.order, self.taps, self.lanes_are_summed = order, taps, lanes_are_summed
        self.steps: list[Step] = []

    def write(self) -> list[Step]:
        order, first, blocks = self.order, 0, iter(self.order.blocks)
        for share, count in enumerate(order.shares or (len(order.blocks),)):
            for place, length in enumerate(itertools.islice(blocks, count)):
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
        if order.ends_with_zero:
            self.steps.append(Step(FROM_PLUS_ZERO, merges=1))
        return self.steps

    def _start(self, with_bias: bool = False) -> None:
        start = FROM_MINUS_ZERO if with_bias else self.order.start
        self.steps.append(Step(start, adds_bias=with_bias))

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

    def _block(self, first: int, length: int) -> None:
        order, taps = self.order, self.taps
        with_bias = order.bias == "start" and first == 0
        if order.channels_at_once:
            self._start(with_bias)
            for at in range(first, first + length, order.channels_at_once * taps):
                count = min(order.channels_at_once, (first + length - at) // taps)
                for tap in range(taps):
                    self._chain(at + tap, taps, count, order.fused)
            return
        if order.swaps_pairs:
            self._start(with_bias)
            for at in range(first, first + length, 2):
                count = min(2, first + length - at)
                self._chain(at + count - 1, -1, count, order.fused)
            return
        rounds = order.rounds(length)
        rest = length - order.head - rounds * order.lanes
        body, tail = first + order.head, first + length - rest
        for lane, merges in _folding(order.lanes, order.fold, order.chained):
            self._start(with_bias and lane == 0)
            if self.lanes_are_summed:
                self.steps[-1].lane = lane
            else:
                self._chain(first, 1, 0 if lane else order.head, order.fused)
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
            for lane, merges in _folding(narrow, _halving(narrow)):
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


def _halving(lanes: int) -> tuple[int, ...]:
    return tuple(reversed(range(lanes.bit_length() - 1)))


def finishes(order: Order, has_bias: bool) -> Iterator[Order]:
    """The ways in which the bias and the zeros may enter a sum of this shape."""
    places: Sequence[Literal["none", "start", "first block", "end"]] = (
        ("first block", "start", "end") if has_bias else ("none",)
    )
    starts = (FROM_PLUS_ZERO, FROM_MINUS_ZERO)
    for start, ends_with_zero, bias in itertools.product(starts, (False, True), places):
        yield replace(order, bias=bias, start=start, ends_with_zero=ends_with_zero)


def shapes_of_sums(terms: int, taps: int, threads: int, is_float32: bool) -> Iterator[Order]:
    """Every order that is tried, but for its finish. The likelier ones come first."""
    chains = (Order(blocks) for blocks in _blockings(terms, threads))
    in_lanes = filter(_uses_its_lanes, _in_lanes(terms))
    pairs = (Order(blocks, lanes=2) for blocks in _blockings(terms, threads) if min(blocks) > 1)
    unfused = [Order((terms,), fused=False, tail_fused=False)]
    # x86's instruction for a pair of bfloat16 products adds the second first.
    likeliest = itertools.islice(_blockings(terms, threads), 12)
    swapped = (Order(blocks, swaps_pairs=True) for blocks in likeliest)
    usual = (
        (chains, _in_shares(terms, threads), unfused, in_lanes)
        if is_float32
        else (itertools.islice(swapped, 1), in_lanes, unfused, chains, swapped)
    )
    return itertools.chain(_by_channels(terms, taps), *usual, pairs)


def _uses_its_lanes(order: Order) -> bool:
    (terms,) = order.blocks
    is_narrow = order.tail == "narrow" and terms >= order.lanes // 4
    return order.rounds(terms) > 0 or is_narrow or order.tail == "lanes"


def _by_channels(terms: int, taps: int) -> Iterator[Order]:
    channels = terms // taps
    if 1 in (taps, channels):  # then it is a plain chain
        return
    sizes = [size for size in (8, 16, 4, 32, 64) if size < channels] + [channels]
    for size in sizes:
        yield Order((terms,), channels_at_once=size)
    for size in sizes[:-1]:
        for block in range(size, min(channels, 33 * size), size):
            yield Order(_cut(terms, block * taps), channels_at_once=size)


def _in_lanes(terms: int) -> Iterator[Order]:
    for lanes in (64, 128, 32):  # ATen's own dot product of 16-bit floats
        for tail_fused in (True, False):
            yield Order((terms,), lanes, 0, _halving(lanes), "narrow", tail_fused=tail_fused)
    for lanes in (16, 8):  # MKL on Intel, for a few rows and for one
        halving = _halving(lanes)
        quarters = (*range(2, len(halving)), 0, 1)
        yield Order((terms,), lanes, 0, quarters, "lanes", chained=len(halving) - 2)
        for tail_fused in (True, False):
            yield Order((terms,), lanes, 1, halving, "again", tail_fused=tail_fused)
    for with_head, lanes in itertools.product((False, True), (4, 8, 2, 16, 32, 64)):
        halving = _halving(lanes)
        inside = halving[-3:] if lanes == 8 else halving[-4:] if lanes > 8 else halving
        outside = halving[: len(halving) - len(inside)]
        folds = [halving, None]
        if not with_head:
            folds += [outside + bits for bits in itertools.permutations(inside)]
            folds += [outside[::-1] + inside]
        heads = range(1, min(lanes, 16, terms) + 1) if with_head else (0,)
        for fold, head, fused in itertools.product(dict.fromkeys(folds), heads, (True, False)):
            order = Order((terms,), lanes, head, fold, fused=fused, tail_fused=fused)
            yield order
            if (terms - head) % lanes:
                yield replace(order, tail="lanes")
                yield replace(order, tail="lane 0")
                yield from [replace(order, tail_fused=False)] if fused else []
            for unrolled in (2, 4) if fold == halving else ():
                if (terms - head) // lanes % unrolled:
                    yield replace(order, unrolled=unrolled)


def _cut(terms: int, length: int) -> tuple[int, ...]:
    whole, rest = divmod(terms, length)
    return (length,) * whole + ((rest,) if rest else ())


def _blockings(terms: int, threads: int) -> Iterator[tuple[int, ...]]:
    lengths = sorted(
        range(16, min(terms, _LONGEST_BLOCK + 1), 8), key=lambda n: -(n & -n & 127 or 128)
    )
    seen = set()
    for blocks in itertools.chain(
        [(terms,), _cut(terms, -(-terms // 2)), _cut(terms, 192)],
        (_cut(terms, length) for length in lengths),
        (_cut(terms, length) for length in _even_lengths(terms, threads)),
        (blocks for length in lengths for blocks in _with_even_end(terms, length)),
    ):
        if blocks not in seen:
            seen.add(blocks)
            yield blocks


def _in_shares(terms: int, threads: int) -> Iterator[Order]:
    cuts: list[Callable[[int], tuple[int, ...]]] = [lambda share: _cut(share, -(-share // 2))]
    cuts += [functools.partial(_cut, length=length) for length in range(128, 513, 64)]
    for count, cut in itertools.product(range(2, min(threads, terms // 128) + 1), cuts):
        least, longer = divmod(terms, count)
        shares = [cut(least + (share < longer)) for share in range(count)]
        if len(shares[-1]) > 1:
            yield Order(sum(shares, ()), shares=tuple(map(len, shares)))


def _even_lengths(terms: int, threads: int) -> Iterator[int]:
    fewest = max(2, terms // _LONGEST_BLOCK)
    for count in (threads, *range(fewest, min(fewest + 32, terms // 64 + 1))):
        for unit in (1, 2, 4, 8, 16):
            yield -(-terms // (count * unit)) * unit


def _with_even_end(terms: int, length: int) -> Iterator[tuple[int, ...]]:
    """Rather than leave a short last block, a library may share it with the one before."""
    blocks = _cut(terms, length)
    shared = sum(blocks[-2:])
    for half in (shared // 2, *(-(-shared // (2 * unit)) * unit for unit in (1, 4, 8))):
        if length % 32 == 0 and 0 < half < shared:
            yield (*blocks[:-2], half, shared - half)
