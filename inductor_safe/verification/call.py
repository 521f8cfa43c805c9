"""One call of a graph, kept so that it can be made again and again with no visible effect."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from inductor_safe.verification.standins import StandIns


@dataclass(frozen=True)
class Modes:
    """The thread's settings that decide what an op computes and records."""

    grad: bool
    inference: bool
    autocast: torch.dtype | None
    autocast_cache: bool

    @classmethod
    def current(cls) -> Modes:
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return cls(grad, inference, autocast, torch.is_autocast_cache_enabled())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        enabled = self.autocast is not None
        with (
            torch.inference_mode(self.inference),
            torch.set_grad_enabled(self.grad),
            torch.autocast("cpu", self.autocast, enabled, self.autocast_cache),
        ):
            yield


@dataclass(frozen=True)
class Call:
    """`seeds` maps an output to its incoming gradient, or to None where it gets none.

    An output that is not listed gets a fixed random gradient. With `from_loss`, where one of the
    outputs is a scalar, only that one does.
    """

    inputs: Sequence[Any]
    names: Sequence[str]
    written: frozenset[int]
    modes: Modes
    generator: Tensor
    backward: bool = True
    seeds: Mapping[int, Tensor | None] = field(default_factory=dict)
    from_loss: bool = False

    @classmethod
    def now(cls, graph: GraphModule, inputs: Sequence[Any]) -> Call:
        holders = graph.graph.find_nodes(op="placeholder")
        written = frozenset(i for i, node in enumerate(holders) if node.meta["written"])
        names = [node.meta["input_name"] for node in holders]
        return cls(inputs, names, written, Modes.current(), torch.get_rng_state())

    def stand_ins(self) -> StandIns:
        return StandIns(self.inputs, self.written)

    def kept(self) -> Call:
        """The same call, safe from the writes of the real one."""
        return dataclasses.replace(self, inputs=self.stand_ins().values)

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Recreate the call's surroundings, and put the present ones back afterwards."""
        with keeping_the_generator(), self.modes.applied(), _no_saved_tensor_hooks():
            _set_generator(self.generator)
            yield


@contextlib.contextmanager
def keeping_the_generator() -> Iterator[None]:
    state = torch.get_rng_state()
    try:
        yield
    finally:
        _set_generator(state)


def _set_generator(state: Tensor) -> None:
    if not torch.equal(torch.get_rng_state(), state):
        torch.set_rng_state(state)


def _no_saved_tensor_hooks() -> contextlib.AbstractContextManager[Any]:
    # A surrounding checkpoint counts what is saved, and must not see a rehearsal's tensors.
    if torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
