"""Every order that is tried when eager's is looked for. The likelier ones come first."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from inductor_safe.kernels.orders.order import ONE_BLOCK, Blocking, Order
from inductor_safe.kernels.orders.steps import halving

_LONGEST_BLOCK = 1024
# oneDNN's bfloat16 product of one row, with weights whose terms lie side by side and with others.
_LONE_ROWS = (
    Order(lanes=16, fold=(3, 0, 1, 2), tail="lanes", swaps_pairs=True),
    Order(Blocking(8), swaps_pairs=True),
)


def with_each_bias(order: Order, has_bias: bool) -> list[Order]:
    if not has_bias:
        return [replace(order, bias="none")]
    return [replace(order, bias=place) for place in ("first block", "start", "end")]


def candidates(terms: int, taps: int, threads: int, is_float32: bool) -> Iterator[Order]:
    """They have no bias yet."""
    chains = (Order(blocking) for blocking in _blockings(terms, threads))
    in_lanes = (order for order in _in_lanes(terms) if _uses_its_lanes(order, terms))
    pairs = (Order(x, lanes=2) for x in _blockings(terms, threads) if min(x.blocks(terms)) > 1)
    unfused = [Order(fused=False, tail_fused=False)]
    # x86's instruction for a pair of bfloat16 products adds the second first.
    likeliest = itertools.islice(_blockings(terms, threads), 12)
    swapped = (Order(blocking, swaps_pairs=True) for blocking in likeliest)
    usual: tuple[Iterable[Order], ...] = (
        (chains, _in_shares(terms, threads), unfused, in_lanes)
        if is_float32
        else (itertools.islice(swapped, 1), in_lanes, unfused, chains, swapped, _LONE_ROWS)
    )
    return itertools.chain(by_channels(terms, taps), *usual, pairs)


def _uses_its_lanes(order: Order, terms: int) -> bool:
    is_narrow = order.tail == "narrow" and terms >= order.lanes // 4
    return order.rounds(terms) > 0 or is_narrow or order.tail == "lanes"


def by_channels(terms: int, taps: int) -> Iterator[Order]:
    channels = terms // taps
    if 1 in (taps, channels):  # then it is a plain chain
        return
    sizes = [size for size in (8, 16, 4, 32, 64) if size < channels] + [channels]
    yield from (Order(channels_at_once=size) for size in sizes)
    for count, size in itertools.product(range(1, 33), sizes[:-1]):
        if count * size < channels:
            yield Order(Blocking(count * size * taps), channels_at_once=size)


def _in_lanes(terms: int) -> Iterator[Order]:
    for lanes in (64, 128, 32):  # ATen's own dot product of 16-bit floats
        for tail_fused in (True, False):
            yield Order(ONE_BLOCK, lanes, 0, halving(lanes), "narrow", tail_fused=tail_fused)
    for lanes in (16, 8):  # MKL on Intel, for a few rows and for one
        halves = halving(lanes)
        quarters = (*range(2, len(halves)), 0, 1)
        yield Order(ONE_BLOCK, lanes, 0, quarters, "lanes", chained=len(halves) - 2)
        for tail_fused in (True, False):
            yield Order(ONE_BLOCK, lanes, 1, halves, "again", tail_fused=tail_fused)
    for with_head, lanes in itertools.product((False, True), (4, 8, 2, 16, 32, 64)):
        halves = halving(lanes)
        inside = halves[-3:] if lanes == 8 else halves[-4:] if lanes > 8 else halves
        outside = halves[: len(halves) - len(inside)]
        folds = [halves, None]
        if not with_head:
            folds += [outside + bits for bits in itertools.permutations(inside)]
            folds += [outside[::-1] + inside]
        heads = range(1, min(lanes, 16, terms) + 1) if with_head else (0,)
        for fold, head, fused in itertools.product(dict.fromkeys(folds), heads, (True, False)):
            order = Order(ONE_BLOCK, lanes, head, fold, fused=fused, tail_fused=fused)
            yield order
            if (terms - head) % lanes:
                yield replace(order, tail="lanes")
                yield replace(order, tail="lane 0")
                yield from [replace(order, tail_fused=False)] if fused else []
            for unrolled in (2, 4) if fold == halves else ():
                if (terms - head) // lanes % unrolled:
                    yield replace(order, unrolled=unrolled)


def _blockings(terms: int, threads: int) -> Iterator[Blocking]:
    """Of rules that cut these terms alike, the one that is likelier to hold for other sums."""
    lengths = sorted(
        range(16, min(terms, _LONGEST_BLOCK + 1), 8), key=lambda n: -(n & -n & 127 or 128)
    )
    fewest = max(2, terms // _LONGEST_BLOCK)
    counts = (2, threads, *range(fewest, min(fewest + 32, terms // 64 + 1)))
    seen = set()
    for blocking in itertools.chain(
        [Blocking(192, unit=0, evens="two"), ONE_BLOCK, Blocking(parts=2)],  # the first is AMD's
        map(Blocking, lengths),
        (Blocking(parts=count, unit=unit) for count in counts for unit in (1, 2, 4, 8, 16)),
        (
            Blocking(length, unit=unit, evens="last two")
            for length in lengths
            for unit in (0, 1, 4, 8) * (length % 32 == 0)
        ),
    ):
        if (blocks := blocking.blocks(terms)) not in seen:
            seen.add(blocks)
            yield blocking


def _in_shares(terms: int, threads: int) -> Iterator[Order]:
    blockings = [Blocking(parts=2), *map(Blocking, range(128, 513, 64))]
    for count, blocking in itertools.product(range(2, min(threads, terms // 128) + 1), blockings):
        if len(blocking.blocks(terms // count)) > 1:
            yield Order(blocking, shares=count)
