"""What a family of tuned calls must say: what it matches, its reference call, and its probes."""

from __future__ import annotations

import abc
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from inductor_safe.host.determinants import CallSettings
from inductor_safe.kernels.placement import Placement
from inductor_safe.kernels.registry import Microkernel

Operands = Sequence[Tensor | None]


class Match(NamedTuple):
    operands: tuple[Node | None, ...]
    options: Any  # the op's other arguments; hashable


class Stage(NamedTuple):
    """One run of a microkernel. A later stage computes some results again, in another order."""

    microkernel: str
    order: Any
    region: Any = None  # of the results; None for all


@dataclass(frozen=True)
class Recipe:
    """A way to compute one problem."""

    results: tuple[Placement, ...]
    stages: tuple[Stage, ...]
    positive_zeros: bool = False  # see tuned/results.h


@dataclass(frozen=True)
class Problem(abc.ABC):
    """One call, described by all that may decide eager's bits. Each family is a subclass."""

    operands: tuple[Placement | None, ...]
    options: Any
    is_frozen: bool
    settings: CallSettings

    family: ClassVar[str]
    weights: ClassVar[int | None] = None  # the operand that is a layer's weights
    returns_tuple: ClassVar[bool] = False
    # A smaller call has too little to gain, unless an operand has this many elements.
    least_work: ClassVar[int] = 2**20
    least_elements: ClassVar[int] = 2**16

    @classmethod
    @abc.abstractmethod
    def match(cls, node: Node) -> Match | None:
        """The operands of a call that belongs to this family."""

    @staticmethod
    def takes(dtypes: Sequence[torch.dtype]) -> bool:
        """Of the operands that are there."""
        return len(set(dtypes)) == 1

    @staticmethod
    @abc.abstractmethod
    def reference(options: Any, *operands: Any) -> Any:
        """ATen's call. It gives a tensor, or a tuple of them."""

    @property
    @abc.abstractmethod
    def work(self) -> int:
        """The number of multiplications."""

    @property
    @abc.abstractmethod
    def range(self) -> Hashable:
        """What the sizes and layouts have in common for which one microkernel is the fastest."""

    @abc.abstractmethod
    def obstacle(self) -> str | None:
        """Why neither the kernels nor the probes can take these operands."""

    @abc.abstractmethod
    def plan(self, recipe: Recipe, stage: Stage) -> bytes:
        """What the stage's microkernel reads."""

    @abc.abstractmethod
    def trial(self, known_orders: list[Any]) -> Trial:
        """`known_orders` are tried first, and the trial puts those that it finds at their front."""

    @abc.abstractmethod
    def describe(self, order: Any) -> str: ...

    def arithmetic(self, order: Any) -> Hashable:
        """What orders have in common that run at about one speed."""
        return None

    @property
    def first(self) -> Placement:
        assert self.operands[0]
        return self.operands[0]

    @property
    def second(self) -> Placement:
        assert self.operands[1]
        return self.operands[1]

    @property
    def name(self) -> str:
        sizes = "_".join("x".join(map(str, side.sizes)) for side in (self.first, self.second))
        return f"{self.family}_{sizes}_{str(self.first.dtype).removeprefix('torch.')}"

    def is_worth_tuning(self, room_to_grow: int = 1) -> bool:
        larger = max(self.first.numel, self.second.numel)
        return self.work * room_to_grow >= self.least_work or larger >= self.least_elements

    @property
    def packing(self) -> Hashable:
        """What a packed copy of the weights depends on, besides their placement."""
        return None

    @property
    def adds_zeros(self) -> bool:
        """Whether ordinary results may be in doubt until eager's zeros are known."""
        return False

    @property
    def probe_calls(self) -> int:
        """How often ATen and the microkernel run to confirm an order."""
        return 1


class Trial(abc.ABC):
    """Experiments with ATen on operands that are laid out as one problem's."""

    @abc.abstractmethod
    def identify(self) -> Any:
        """The order that eager seems to take, or None."""

    @abc.abstractmethod
    def results(self) -> tuple[Placement, ...]:
        """How ATen lays its results out."""

    @abc.abstractmethod
    def confirm(self, microkernel: Microkernel, order: Any, *, mend: bool) -> Recipe | None:
        """A recipe, if it gives eager's bits. With `mend` it may take other orders at the edges."""

    @abc.abstractmethod
    def has_positive_zeros(self) -> bool:
        """Whether eager turns every sum of nothing but -0 into +0."""


def octave(size: int) -> int:
    """Libraries have other kernels for each of the smallest sizes."""
    return size if size <= 4 else 1 << (size - 1).bit_length()


def layouts(placements: Iterable[Placement | None]) -> Hashable:
    """For each operand, which dimensions are broadcast and which has its elements side by side."""
    return tuple(x and tuple(min(step, 2) for step in x.steps) for x in placements)


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)
