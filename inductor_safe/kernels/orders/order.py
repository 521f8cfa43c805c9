"""One order of additions, as a rule that holds for any number of terms."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Blocking(NamedTuple):
    """How terms are cut into blocks: of one `length`, or into `parts` that are about equal."""

    length: int = 0
    parts: int = 1
    unit: int = 1  # an even cut is rounded up to a multiple of this; or down, if it is 0
    # Rather than leave a short last block, a library may even it out with the one before.
    evens: Literal["never", "two", "last two"] = "never"

    def blocks(self, terms: int) -> tuple[int, ...]:
        length = self.length or self._even(terms, self.parts)
        if self.evens == "two" and length < terms < 2 * length:
            length = self._even(terms, 2)
        whole, rest = divmod(terms, length)
        if self.evens == "last two" and whole and rest:
            half = min(self._even(length + rest, 2), length)
            return (length,) * (whole - 1) + (half, length + rest - half)
        return (length,) * whole + (rest,) * (rest > 0)

    def _even(self, terms: int, count: int) -> int:
        unit = self.unit
        return -(-terms // (count * unit)) * unit if unit else max(terms // count, 1)


ONE_BLOCK = Blocking()


@dataclass(frozen=True)
class Order:
    """Blocks of terms are summed one by one, and their sums are added in turn.

    Within a block, the `head` goes to lane 0. Then term k goes to lane k modulo `lanes`, and the
    lanes are folded.
    """

    blocking: Blocking = ONE_BLOCK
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
    channels_at_once: int = 1
    reverses_taps: bool = False
    bias: Literal["none", "start", "first block", "end"] = "none"
    chained: int = 0  # this many bits at the start of `fold` are added lane by lane
    shares: int = 1  # this many threads each cut their share of the terms into blocks
    # The terms come as 1, 0, 3, 2 and so on. Lanes take whole pairs in turn, up to the last.
    swaps_pairs: bool = False

    def blocks(self, terms: int) -> list[tuple[int, ...]]:
        """The lengths of each share's blocks."""
        least, longer = divmod(terms, self.shares)
        lengths = (least + (share < longer) for share in range(self.shares))
        return [self.blocking.blocks(length) for length in lengths if length]

    def rounds(self, length: int) -> int:
        in_round = self.lanes * (2 if self.swaps_pairs else 1)
        return max(length - self.head, 0) // (in_round * self.unrolled) * self.unrolled

    @property
    def is_fused(self) -> bool:
        return self.fused and self.tail_fused

    def described(self, terms: int) -> str:
        first, *others = self.blocks(terms)
        parts = ["one chain" if self.lanes == 1 else f"{self.lanes} lanes"]
        parts += ["with FMA" if self.fused else "without FMA"]
        if len(first) > 1:
            parts.append(f"in blocks of {first[0]}")
        if self.swaps_pairs:
            parts.append("by swapped pairs")
        if others:
            parts.append(f"in {self.shares} shares")
        if self.channels_at_once > 1:
            parts.append(f"over {self.channels_at_once} channels at a time")
        if self.reverses_taps:
            parts.append("from the last tap to the first")
        return " ".join(parts)
