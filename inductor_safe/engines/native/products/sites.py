"""One product of a graph, as its wrapper calls it: by the recipe for these operands, or by ATen."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from inductor_safe.build import pages
from inductor_safe.compat import core, kernels
from inductor_safe.decisions import Op, ProductChoice, record
from inductor_safe.engines.native.products import tuner
from inductor_safe.engines.native.products.findings import Findings
from inductor_safe.engines.native.products.problems import (
    ALIGNMENT,
    Placement,
    Problem,
    Window,
    by_aten,
)
from inductor_safe.engines.native.products.recipes import Runner, runner
from inductor_safe.host import environment

_PLAIN = (Tensor, torch.nn.Parameter)
MOST_KEYS = 1024
# With changing sizes, a shape is worth tuning only once it has come back.
_CALLS_BEFORE_TUNING = 3

_mkl_threads: Callable[[], int] = getattr(environment.libtorch(), "MKL_Get_Max_Threads", int)


def product_settings() -> tuple[Any, ...]:
    """The number of threads, and then torch's other settings that choose among its kernels."""
    return (
        torch.get_num_threads(),
        core.get_mkldnn_enabled(),
        kernels.get_nnpack_enabled(),
        kernels.get_fp32_precision("mkldnn", "matmul"),
        kernels.get_fp32_precision("mkldnn", "conv"),
        _mkl_threads(),
    )


def key_of(
    settings: Any, left: Tensor, right: Tensor, bias: Tensor | None, owner: Tensor | None
) -> Any:
    """All that a recipe depends on, or None for a subclass, which only ATen may be given."""
    if type(left) not in _PLAIN or type(right) not in _PLAIN:
        return None
    if bias is not None and type(bias) not in _PLAIN:
        return None
    return (
        (left.shape, left.stride(), left.data_ptr() % ALIGNMENT),
        (right.shape, right.stride(), right.data_ptr() % ALIGNMENT),
        bias is not None and (bias.shape, bias.stride(), bias.data_ptr() % ALIGNMENT),
        type(owner) is torch.nn.Parameter,
        settings,
    )


class Site:
    findings: Findings  # set by the program, whenever it is loaded

    def __init__(self, op: Op, dtype: torch.dtype, window: Window | None, is_static: bool) -> None:
        self.op, self.dtype, self.window, self.is_static = op, dtype, window, is_static
        self._known: dict[Any, tuple[Runner, str]] = {}
        self._calls: Counter[Any] = Counter()
        self._is_first_call = True

    def __reduce__(self) -> tuple[Any, ...]:
        return Site, (self.op, self.dtype, self.window, self.is_static)

    def __call__(
        self, settings: Any, left: Tensor, right: Tensor, bias: Tensor | None, owner: Tensor | None
    ) -> Tensor:
        """With freezing, `owner` is the graph's input that the weights are a view of."""
        return self.run(key_of(settings, left, right, bias, owner), left, right, bias, owner)

    def runner_for(self, key: Any) -> Runner | None:
        known = self._known.get(key)
        return known and known[0]

    def run(
        self, key: Any, left: Tensor, right: Tensor, bias: Tensor | None, owner: Tensor | None
    ) -> Tensor:
        if key is None:
            return by_aten(self.window, left, right, bias)
        known = self._known.get(key)
        if known is None:
            return self._learn(key, left, right, bias, owner)
        run, name = known
        if name and kernels.profiler_enabled():
            with kernels.RecordFunctionFast(name):
                result = run(left, right, bias, owner)
        else:
            result = run(left, right, bias, owner)
        return by_aten(self.window, left, right, bias) if result is None else result

    def _learn(
        self, key: Any, left: Tensor, right: Tensor, bias: Tensor | None, owner: Tensor | None
    ) -> Tensor:
        is_first, self._is_first_call = self._is_first_call, False
        if len(self._calls) + len(self._known) > MOST_KEYS:
            self._calls.clear()
            self._known.clear()
        self._calls[key] += 1
        if not is_first and self._calls[key] < _CALLS_BEFORE_TUNING:
            return by_aten(self.window, left, right, bias)
        placements = (Placement.of(left), Placement.of(right))
        shift = None if bias is None else Placement.of(bias)
        is_frozen, settings = key[-2:]
        choices = (is_frozen, settings[0], settings[1:])
        problem = Problem(self.dtype, *placements, shift, self.window, *choices)
        finding = self.findings.find(problem)
        if finding is None:
            result = by_aten(self.window, left, right, bias)  # any error is ATen's own
            out = Placement.of(result)._replace(misalignment=0)
            finding = tuner.without_tuning(problem, out)
            if finding is None and is_first and self.is_static:
                finding = tuner.TUNER.now(problem, out, self.findings)
            if finding is None:
                if is_first:
                    why = "it is tuned a little at a time, once its sizes have come back"
                    record(ProductChoice(self.op, problem.name, None, why))
                else:
                    tuner.TUNER.a_little(problem, out, self.findings)
                return result
            del result
        if recipe := finding.recipe:
            self._known[key] = runner(problem, recipe), problem.name
        else:
            self._known[key] = self._aten(problem), ""
        record(ProductChoice(self.op, problem.name, str(recipe) if recipe else None, finding.why))
        return self.run(key, left, right, bias, owner)

    def _aten(self, problem: Problem) -> Runner:
        window, sizes = self.window, (*problem.left.sizes[:-1], problem.right.sizes[-1])
        if window or torch.Size(sizes).numel() * self.dtype.itemsize < pages.FEWEST_BYTES:
            return lambda left, right, bias, _: by_aten(window, left, right, bias)

        # Given a contiguous `out`, these ops run the very code that they run on their own result.
        def into_huge_pages(left: Tensor, right: Tensor, bias: Tensor | None, _: Any) -> Tensor:
            out = pages.in_huge_pages(torch.empty(sizes, dtype=self.dtype, device="cpu"))
            if bias is None:
                return (torch.mm if len(sizes) == 2 else torch.bmm)(left, right, out=out)
            return (torch.addmm if len(sizes) == 2 else torch.baddbmm)(bias, left, right, out=out)

        return into_huge_pages
