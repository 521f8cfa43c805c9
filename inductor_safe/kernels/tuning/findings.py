"""What tuning has learnt, in memory and on disk. Both are bounded, however many sizes come."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from inductor_safe.cache.files import read_sealed, write_sealed
from inductor_safe.decisions import log
from inductor_safe.host import environment, interruptions
from inductor_safe.kernels.family import Problem, Recipe

K = TypeVar("K")
V = TypeVar("V")

MOST_SIZES = 2048
_MOST_RANGES, _MOST_SIZES_ON_DISK = 1024, 8


class Choice(NamedTuple):
    microkernel: str
    gain: float  # ATen's time over its own


@dataclass
class Range:
    """What holds, as far as is known, for sizes that are about alike."""

    order: Any = None  # that of the size that was confirmed last
    choices: dict[Hashable, Choice] = field(default_factory=dict)  # by the order's arithmetic
    seconds_per_multiplication: float = 0.0  # of ATen
    seconds_on_aten: float = 0.0
    confirmed: int = 0
    wasted_seconds: float = 0.0  # on sizes that stayed ATen's
    why_not: str = ""  # of the last of those
    # Sizes that were slow to confirm, so that the next process need not.
    recipes: dict[Problem, Recipe] = field(default_factory=dict)


@dataclass
class Size:
    recipe: Recipe | None = None
    visits: int = 0
    wasted_seconds: float = 0.0


def put(table: dict[K, V], key: K, value: V, most: int) -> V:
    """The oldest entry makes room. Other threads may do the same at any moment."""
    if len(table) >= most and key not in table:
        for oldest in list(table)[: 1 + most // 8]:
            table.pop(oldest, None)
    table[key] = value
    return value


class Findings:
    """Those that hold for one fingerprint of the machine."""

    def __init__(self, folder: Path, machine: str) -> None:
        self._folder, self._machine = folder, machine
        self._ranges: dict[Hashable, Range] = {}
        self._sizes: dict[Problem, Size] = {}
        self._orders: dict[Hashable, list[Any]] = {}

    def size(self, problem: Problem) -> Size:
        if (known := self._sizes.get(problem)) is None:
            known = Size(self.range(problem).recipes.get(problem))
            put(self._sizes, problem, known, MOST_SIZES)
        return known

    def range(self, problem: Problem) -> Range:
        key = _key(problem)
        if (known := self._ranges.get(key)) is None:
            with interruptions.delivered():  # a `TimeoutError` is an `OSError`
                content = read_sealed(self._path(key))
            known = pickle.loads(content) if content else Range()
            put(self._ranges, key, known, _MOST_RANGES)
        return known

    def orders(self, problem: Problem) -> list[Any]:
        """Those that eager has been seen to take in this family, the latest first."""
        return self._orders.setdefault((problem.family, problem.first.dtype), [])

    def save(self, problem: Problem, recipe: Recipe | None) -> None:
        known = self.range(problem)
        if recipe:
            put(known.recipes, problem, recipe, _MOST_SIZES_ON_DISK)
        try:
            write_sealed(self._path(_key(problem)), pickle.dumps(known))
        except OSError as error:  # the cache of kernels has warned of such a folder already
            log.debug("what was found for %s is not kept: %s", problem.name, error)

    def _path(self, key: Hashable) -> Path:
        return self._folder / hashlib.sha256(f"{self._machine} {key}".encode()).hexdigest()[:32]


def _key(problem: Problem) -> Hashable:
    kind = (problem.family, problem.first.dtype, problem.options, problem.is_frozen)
    return kind, problem.settings, problem.range


_by_machine: dict[tuple[Path, str], Findings] = {}


def findings_for(machine: str) -> Findings:
    folder = environment.cache_dir() / "tuning"
    return _by_machine.setdefault((folder, machine), Findings(folder, machine))
