"""Runs a wrapper on ATen's calls, and beside them each kernel on copies of what it writes to."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from inductor_safe.engines.native.lowering.plan import KernelStep
from inductor_safe.fallback.inspection import MOST_COPIED_BYTES, KernelComparison
from inductor_safe.tensors.bits import copy_with_strides


@dataclass(frozen=True)
class Launch:
    kernel: str
    by_aten: str  # the function of the wrapper that does the kernel's work if it declines
    input_count: int
    # For each argument that the kernel writes, its place among the results of `by_aten`, if any.
    written: Mapping[int, int | None]

    @classmethod
    def of(cls, step: KernelStep, kernel: str, by_aten: str) -> Launch:
        arguments = [*step.kernel.inputs, *step.kernel.outputs]
        places = {step.reuses.get(node, node).name: k for k, node in enumerate(step.results)}
        stored = {store.buffer for store in step.kernel.stores}
        written = {k: places.get(name) for k, name in enumerate(arguments) if name in stored}
        return cls(kernel, by_aten, len(step.kernel.inputs), written)


def compare_kernels(
    names: dict[str, Any], launches: list[Launch], comparison: KernelComparison
) -> None:
    """Change the `names` of a wrapper, so that each kernel declines after a trial run."""
    trial: dict[int, tuple[Tensor, Tensor]] = {}

    def try_kernel(launch: Launch, kernel: Callable[..., bool], *arguments: Any) -> bool:
        trial.clear()
        overwritten = {k: arguments[k] for k in launch.written if k < launch.input_count}
        if sum(tensor.nbytes for tensor in overwritten.values()) > MOST_COPIED_BYTES:
            comparison.skip(launch.kernel)
            return False
        own = list(arguments)
        for k, tensor in overwritten.items():
            own[k] = copy_with_strides(tensor)
        if kernel(*own):
            trial.update({k: (arguments[k], own[k]) for k in launch.written})
        return False

    def run_aten(launch: Launch, by_aten: Callable[..., Any], *leaves: Any) -> Any:
        results = by_aten(*leaves)
        while trial:
            position, (given, ours) = trial.popitem()
            place = launch.written[position]
            expected = given if place is None else results[place]
            if ours.shape != expected.shape:  # it has taken over the memory of an input
                ours = ours.as_strided(expected.shape, expected.stride())
            comparison.compare(launch.kernel, ours, expected)
        return results

    for name, launch in {f"_{launch.kernel}": launch for launch in launches}.items():
        names[name] = functools.partial(try_kernel, launch, names[name])
    for launch in launches:
        names[launch.by_aten] = functools.partial(run_aten, launch, names[launch.by_aten])
    names["_declined"] = lambda kernel: None
