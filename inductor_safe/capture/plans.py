"""What a trace is asked for, and what the run time needs to know about its result."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from inductor_safe.capture.layouts import Nesting
from inductor_safe.capture.outputs import Assembly, Root
from inductor_safe.capture.signature import Values
from inductor_safe.compat.core import set_conj, set_neg
from inductor_safe.host.ambient import AUTOCAST_OFF, Ambient, Autocast


@dataclass(frozen=True)
class Request:
    values: Values
    ambient: Ambient
    weights: tuple[int, ...]  # the arguments whose casts autocast keeps


@dataclass(frozen=True)
class Policy:
    """How a trace treats numbers that vary."""

    pinned: frozenset[int]  # these floats are constants, and guarded
    hides_floats: bool = False  # calls that might ask for another's value are left to eager
    fix_sizes: frozenset[str] = frozenset()  # so are these functions, which ask for a size's


@dataclass(frozen=True)
class Incoming:
    """The layout of one output's gradient. It decides the order of sums, so it is never changed."""

    layout: tuple[int, ...] | Nesting
    is_conj: bool = False
    is_neg: bool = False

    @classmethod
    def of(cls, gradient: Tensor, is_symbolic: bool) -> Incoming:
        strides = gradient.stride()
        layout = Nesting.of(gradient.shape, strides) if is_symbolic else strides
        return cls(layout, gradient.is_conj(), gradient.is_neg())

    def fake(self, root: Tensor) -> Tensor:
        layout = self.layout
        strides = layout.strides(root.shape) if isinstance(layout, Nesting) else layout
        gradient = torch.empty_strided(root.shape, strides, dtype=root.dtype)
        set_conj(gradient, self.is_conj)
        set_neg(gradient, self.is_neg)
        return gradient


@dataclass(frozen=True)
class BackwardRequest:
    incoming: tuple[Incoming | None, ...]  # None where no gradient arrived
    autocast: Autocast

    @classmethod
    def of(cls, incoming: Iterable[Incoming | None], autocast: Autocast) -> BackwardRequest:
        return cls(tuple(incoming), autocast if autocast.enabled else AUTOCAST_OFF)


@dataclass(frozen=True)
class ForwardPlan:
    """The forward program takes numbers and then inputs. It returns results and then saved values.

    An input's index counts Dynamo's arguments and then autocast's copies of the weights.
    """

    digest: str
    policy: Policy
    numbers: tuple[int, ...]
    inputs: tuple[int, ...]
    written: tuple[int, ...]
    written_quietly: tuple[
        int, ...
    ]  # eager leaves their version alone: `.data`, running statistics
    assembly: Assembly
    result_count: int
    roots: tuple[Root, ...]
    symbolic_roots: tuple[bool, ...]
    saved: tuple[str, ...]  # tensors last
    saved_tensor_count: int
    edges: tuple[int, ...]  # the input that each addend belongs to
    draws: bool
    in_inference_mode: bool
    suspends_grad: bool
    grad_enabled_after: bool
