"""Indices and conditions inside one loop: worked out once per run, or else once per lane."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from inductor_safe.engines.native.codegen.frame import Frame
from inductor_safe.ir.index import POSITION, AllNegative, Atom, Condition, Index, InTail, Quotient
from inductor_safe.ir.sizes import Size, exact_quotient, hint

# A quotient that changes more often than this would cut runs shorter than a vector.
SHORTEST_RUN = 8


def _is_natural(index: Index) -> bool:
    numbers = (index.constant, *index.terms.values())
    if not all(n >= 0 if isinstance(n, int) else n.is_nonnegative for n in numbers):
        return False
    return all(_is_natural(atom.index) for atom in index.terms if isinstance(atom, Quotient))


class Period(NamedTuple):
    """The index `start + counter % length` if it `cycles`, and else `start + counter // length`."""

    start: Index
    counter: Index
    length: int
    cycles: bool


class Addresses:
    """Writes C++ in terms of the run's start `p`, its length `run`, the vector `i` and `lane`."""

    def __init__(self, frame: Frame, head: list[str], row_length: Size | None) -> None:
        self.frame, self.head, self.row_length = frame, head, row_length
        # Whether the loop must go row by row, and name the current one `row`.
        self.uses_row = False
        self._named: dict[str, str] = {}

    def is_by_lane(self, index: Index) -> bool:
        return any(map(self._changes_by_lane, index.terms))

    def is_uniform(self, index: Index) -> bool:
        return index.step == 0 and not self.is_by_lane(index)

    def period(self, index: Index) -> Period | None:
        """As when a few channels come last, and a value is given for each channel or pixel."""
        atom = next(filter(self._changes_by_lane, index.terms), None)
        if not (isinstance(atom, Quotient) and isinstance(atom.divisor, int)):
            return None
        counter, quotient = atom.index, Index({atom: 1})
        if counter.step != 1 or self.is_by_lane(counter) or not _is_natural(counter):
            return None
        for cycles, offset in ((False, quotient), (True, counter - quotient * atom.divisor)):
            if self.is_uniform(index - offset):
                return Period(index - offset, counter, atom.divisor, cycles)
        return None

    def _changes_by_lane(self, atom: Atom) -> bool:
        if not isinstance(atom, Quotient):
            return False
        step, divisor = (abs(hint(n, self.frame.hints)) for n in (atom.index.step, atom.divisor))
        return divisor < SHORTEST_RUN * step or self.is_by_lane(atom.index)

    def _name(self, kind: str, prefix: str, text: str) -> str:
        if text not in self._named:
            self._named[text] = f"{prefix}{len(self._named)}"
            self.head.append(f"const {kind} {self._named[text]} = {text};")
        return self._named[text]

    def _sum(self, index: Index, atom_text: Callable[[Atom], str]) -> str:
        size = self.frame.size
        # Sorted by structure: which of two equal indices was built first must not show.
        terms = sorted(index.terms.items(), key=lambda term: _depth_and_text(term[0]))
        parts = [atom_text(a) + ("" if k == 1 else f" * {size(k)}") for a, k in terms]
        parts += [size(index.constant)] if index.constant != 0 or not parts else []
        return " + ".join(parts)

    def _atom_at_start(self, atom: Atom) -> str:
        if not isinstance(atom, Quotient):
            return "p"
        if atom.index == POSITION and self.row_length is not None:
            rows = exact_quotient(atom.divisor, self.row_length)
            if rows is not None:
                self.uses_row = True
                return "row" if rows == 1 else f"divide_natural(row, {self.frame.size(rows)})"
        value, divisor = self._sum(atom.index, self._atom_at_start), self.frame.size(atom.divisor)
        natural = "true" if _is_natural(atom.index) else "false"
        step = self.frame.size(atom.index.step)
        return self._name(
            "int64_t", "q", f"run_quotient<{natural}>({value}, {divisor}, {step}, run)"
        )

    def _atom_at_lane(self, atom: Atom) -> str:
        if not isinstance(atom, Quotient):
            return "(p + i + lane)"
        if not self._changes_by_lane(atom):
            return self._atom_at_start(atom)
        divide = "divide_natural" if _is_natural(atom.index) else "floor_divide"
        value = self._sum(atom.index, self._atom_at_lane)
        return f"{divide}({value}, {self.frame.size(atom.divisor)})"

    def at_start(self, index: Index) -> str:
        text = self._sum(index, self._atom_at_start)
        return self._name("int64_t", "at", text) if " " in text else text

    def at_lane(self, index: Index) -> str:
        if self.is_by_lane(index):
            return self._sum(index, self._atom_at_lane)
        if index.step == 0:
            return self.at_start(index)
        return f"{self.at_start(index)} + (i + lane) * {self.frame.size(index.step)}"

    def condition(self, condition: Condition) -> tuple[str | None, str | None]:
        """The part of a condition that holds for the whole run, and the part for each lane."""
        size = self.frame.size
        if isinstance(condition, InTail):
            tails, index = self.frame.tails_of(condition), condition.index
            if self.is_by_lane(index):
                return None, f"{tails}.has({self.at_lane(index)})"
            test = f"{tails}.has({self.at_start(index)}, {size(index.step)}, run)"
            return self._name("bool", "is", test), None
        assert isinstance(condition, AllNegative)
        of_run, of_lane = [], []
        for index in condition.indices:
            if self.is_by_lane(index):
                of_lane.append(f"{self.at_lane(index)} < 0")
            else:
                test = f"run_negative({self.at_start(index)}, {size(index.step)}, run)"
                of_run.append(self._name("bool", "is", test))
        return " && ".join(of_run) or None, " && ".join(of_lane) or None


def _depth_and_text(atom: Atom) -> tuple[int, str]:
    if not isinstance(atom, Quotient):
        return 0, ""
    below = sorted((_depth_and_text(a), str(k)) for a, k in atom.index.terms.items())
    depth = 1 + max((key[0] for key, _ in below), default=0)
    return depth, f"{atom.divisor} {below} {atom.index.constant}"
