"""Everything that a caller could see of one call, and how two such views differ."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from inductor_safe.errors import InductorSafeError
from inductor_safe.host.ambient import AUTOCAST_OFF
from inductor_safe.host.generator import in_use as generator_in_use
from inductor_safe.verification.replay.digests import describe
from inductor_safe.verification.replay.effects import is_plain, storage_key, tensors_in
from inductor_safe.verification.replay.graph_call import GraphCall
from inductor_safe.verification.replay.saved_tensors import saving_into
from inductor_safe.verification.replay.standins import StandIns
from inductor_safe.verification.values.difference import (
    Difference,
    Kind,
    compare_leaves,
    significant_strides,
)
from inductor_safe.verification.values.nesting import Outline

GENERATOR = "the random generator"


@dataclass
class Observation:
    values: dict[str, Any] = field(default_factory=dict)
    memory: dict[str, str] = field(default_factory=dict)
    generator: str = ""
    error: Exception | None = None
    seeds: dict[int, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor | None] = field(default_factory=dict)
    backward_error: Exception | None = None

    def keep_only_digests(self, originals: Sequence[Any]) -> None:
        """Memory that is shared with `originals` is the same in every rehearsal."""
        shared = {storage_key(tensor) for tensor in tensors_in(originals) if is_plain(tensor)}
        for label, value in self.values.items():
            if isinstance(value, Tensor) and is_plain(value) and storage_key(value) in shared:
                layout = value.dtype, value.shape, value.storage_offset(), value.is_conj()
                self.values[label] = Outline(repr([*layout, significant_strides(value)]))
            else:
                self.values[label] = digested(value)

    def note_values(self, values: Mapping[str, Any]) -> None:
        self.values = dict(values)
        owners: dict[int, str] = {}
        for label, value in values.items():
            if isinstance(value, Tensor) and is_plain(value) and value.numel():
                owner = owners.setdefault(storage_key(value), label)
                self.memory[label] = "its own" if owner == label else f"that of {owner}"
        state = bytes(generator_in_use().get_state().tolist())
        self.generator = f"state {hashlib.sha256(state).hexdigest()[:8]}"

    def note_gradients(
        self,
        outputs: Sequence[Any],
        given_seeds: Mapping[int, Tensor | None],
        leaves: Mapping[str, Tensor],
        *,
        retain_graph: bool = False,
        as_digests: bool = False,
        may_overwrite_seeds: bool = True,  # as some compiled backward passes do
    ) -> None:
        """Run the backward pass, outside autocast as torch recommends."""
        for position, output in enumerate(outputs if leaves else ()):
            if isinstance(output, Tensor) and output.requires_grad:
                if position not in given_seeds:
                    self.seeds[position] = _random_seed(output, position)
                elif (seed := given_seeds[position]) is not None:
                    self.seeds[position] = seed.detach()
        if not self.seeds:
            return
        roots = [outputs[position] for position in self.seeds]
        seeds = list(self.seeds.values())
        if may_overwrite_seeds:
            seeds = [StandIns([s], {0}).values[0] if is_plain(s) else s for s in seeds]
        digests: dict[str, Any] = {}

        def digest_and_drop(label: str, gradient: Tensor | None) -> Tensor | None:
            digests[label] = digested(gradient)
            if gradient is None or digests[label] is gradient:
                return None
            return gradient.new_zeros(()).expand_as(gradient)

        for label, leaf in leaves.items() if as_digests else ():
            leaf.register_hook(functools.partial(digest_and_drop, label))
        try:
            with AUTOCAST_OFF.applied():
                gradients = torch.autograd.grad(
                    roots, list(leaves.values()), seeds, retain_graph, allow_unused=True
                )
        except InductorSafeError:
            raise
        except Exception as error:
            self.backward_error = error
        else:
            self.gradients = dict(zip(leaves, gradients, strict=True)) | digests


def digested(value: Any) -> Any:
    """Stands for a tensor in a comparison, and takes no memory."""
    return Outline(describe(value)) if isinstance(value, Tensor) and is_plain(value) else value


def output_label(position: int) -> str:
    return f"output {position}"


def input_label(name: str) -> str:
    return f"input {name}"


def gradient_label(name: str) -> str:
    return f"gradient of {name}"


def _random_seed(output: Tensor, position: int) -> Tensor:
    """An incoming gradient that is the same on every run and leaves the global generator alone."""
    generator = torch.Generator().manual_seed(position)
    dtype = output.dtype if output.element_size() > 2 else torch.float32
    noise = torch.randn(output.shape, dtype=dtype, generator=generator, device="cpu")
    if output.layout != torch.strided:
        return noise.to(output.dtype)
    return torch.empty_like(output).copy_(noise)


def observe(run: Callable[..., Any], call: GraphCall, *, as_digests: bool = False) -> Observation:
    """Rehearse `call` on a graph's callable, which takes and returns flat sequences."""
    seen = Observation()
    stand_ins = call.stand_ins()
    inputs = stand_ins.values
    histories = [getattr(value, "grad_fn", None) for value in inputs]
    with call.rehearsal(), saving_into(call.held) if call.held else contextlib.nullcontext():
        try:
            outputs = list(run(*inputs))
        except InductorSafeError:
            raise
        except Exception as error:
            seen.error = error
            return seen
        seen.note_values(
            {
                input_label(name): value
                for name, value in zip(call.names, inputs, strict=True)
                if is_plain(value)
            }
            | {output_label(i): value for i, value in enumerate(outputs)}
        )
        if as_digests:
            seen.keep_only_digests(call.inputs)
        if call.backward:
            outputs = [t._base if i in call.bases else t for i, t in enumerate(outputs)]
            # A write gives an input a new history, through which a gradient can come back.
            outputs += [
                value if getattr(value, "grad_fn", None) is not history else None
                for value, history in zip(inputs, histories, strict=True)
            ]
            leaves = {gradient_label(call.names[i]): leaf for i, leaf in stand_ins.leaves.items()}
            guess = _all_but_the_loss(outputs) if call.from_loss and not call.seeds else []
            seeds = dict.fromkeys(guess) or call.seeds
            seen.note_gradients(
                outputs, seeds, leaves, as_digests=as_digests, may_overwrite_seeds=not call.held
            )
            seen.seeds = {} if as_digests else seen.seeds
    return seen


def _all_but_the_loss(outputs: Sequence[Any]) -> list[int]:
    roots = {i: t for i, t in enumerate(outputs) if isinstance(t, Tensor) and t.requires_grad}
    others = [position for position, root in roots.items() if root.dim()]
    return others if len(roots) - len(others) == 1 else []


def compare_forward(actual: Observation, expected: Observation) -> list[Difference]:
    if actual.error or expected.error:
        return _compare_errors("the call", actual.error, expected.error)
    found = compare_leaves(actual.values, expected.values, strides=True)
    for label, owner in expected.memory.items():
        if actual.memory.get(label, owner) != owner:
            found.append(Difference(label, Kind.ALIASING, owner, actual.memory[label]))
    if actual.generator != expected.generator:
        found.append(Difference(GENERATOR, Kind.GENERATOR, expected.generator, actual.generator))
    return found


def compare_backward(actual: Observation, expected: Observation) -> list[Difference]:
    # Where eager has no gradient to offer, the caller may never have meant to ask for one.
    if actual.error or expected.error or expected.backward_error:
        return []
    if actual.backward_error:
        return _compare_errors("the backward pass", actual.backward_error, None)
    labels = {**expected.gradients, **actual.gradients}
    got, want = ({label: s.gradients.get(label) for label in labels} for s in (actual, expected))
    return compare_leaves(got, want, strides=True)


def compare(actual: Observation, expected: Observation) -> list[Difference]:
    found = compare_forward(actual, expected) + compare_backward(actual, expected)
    return sorted(found, key=lambda difference: difference.kind.rank)


def describe_error(error: BaseException | None) -> str:
    if error is None:
        return "no error"
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _compare_errors(
    where: str, actual: Exception | None, expected: Exception | None
) -> list[Difference]:
    if expected is not None and isinstance(actual, type(expected)):
        return []
    return [Difference(where, Kind.ERROR, describe_error(expected), describe_error(actual))]
