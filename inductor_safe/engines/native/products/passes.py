"""Runs several products in one parallel region, as `Pass` of product_passes.h describes it."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from inductor_safe.compat import kernels
from inductor_safe.engines.native.products.recipes import OwnKernels
from inductor_safe.engines.native.products.sites import MOST_KEYS, Site, key_of

MOST_JOBS = 16  # a pass with more than `Queue::most_jobs` declines
# On shorter runs of results, a kernel loses more than the cache gains it.
_SHORTEST_STRETCH = 64

# `left`, `right`, the bias and the tensor that owns frozen weights.
Operands = tuple[Tensor, Tensor, Tensor | None, Tensor | None]


class _Prepared(NamedTuple):
    runners: list[OwnKernels]
    plans: list[int]  # equal plans have one address
    function: int
    can_be_followed: bool


class Begun(NamedTuple):
    """Products that have yet to run. It keeps alive all that `words` points to."""

    sites: Sequence[Site]
    keys: tuple[Any, ...]
    operands: Sequence[Operands]
    results: list[Tensor]
    prepared: _Prepared
    words: array[int]
    held: list[tuple[Tensor, Tensor]]

    def finish(self) -> None:
        """Computes each product by itself, over whatever an attempt has left in its result."""
        jobs = zip(self.sites, self.keys, self.operands, self.results, strict=True)
        for site, key, operands, result in jobs:
            result.copy_(site.run(key, *operands))


class Pass:
    def __init__(self, sites: Sequence[Site]) -> None:
        self._sites = sites
        self._known: dict[tuple[Any, ...], _Prepared | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Pass, (self._sites,)

    def __call__(self, settings: Any, operands: Sequence[Operands]) -> list[Tensor]:
        return self.begin(settings, operands, is_followed=False)[0]

    def begin(
        self, settings: Any, operands: Sequence[Operands], is_followed: bool = True
    ) -> tuple[list[Tensor], int, Begun | None]:
        """The results, and the address by which a kernel has them computed, or 0 if they are."""
        keys = tuple([key_of(settings, *each) for each in operands])
        prepared = self._known.get(keys)
        if prepared is None and keys not in self._known:
            results = self._one_by_one(keys, operands)
            if (prepared := self._learn(keys)) is None:
                return results, 0, None
            del results  # so that the first call, which is checked, runs what later ones will
        if prepared is None or kernels.profiler_enabled():
            return self._one_by_one(keys, operands), 0, None
        words, results, held = [prepared.function, len(keys)], [], []
        jobs = zip(prepared.runners, prepared.plans, operands, strict=True)
        for runner, plan, (left, right, bias, owner) in jobs:
            if (pair := runner.operands(left, right, owner)) is None:
                return self._one_by_one(keys, operands), 0, None
            result = runner.new_result()
            shift = 0 if bias is None else bias.data_ptr()
            words += (plan, pair[0].data_ptr(), pair[1].data_ptr(), shift, result.data_ptr())
            results.append(result)
            held.append(pair)
        begun = Begun(self._sites, keys, operands, results, prepared, array("q", words), held)
        address = begun.words.buffer_info()[0]
        if is_followed and prepared.can_be_followed:
            return results, address, begun
        if not prepared.runners[0].kernel(0, address):
            begun.finish()
        return results, 0, None

    def _one_by_one(self, keys: tuple[Any, ...], operands: Sequence[Operands]) -> list[Tensor]:
        calls = zip(self._sites, keys, operands, strict=True)
        return [site.run(key, *each) for site, key, each in calls]

    def _learn(self, keys: tuple[Any, ...]) -> _Prepared | None:
        found = [site.runner_for(key) for site, key in zip(self._sites, keys, strict=True)]
        if None in found:
            return None
        if len(self._known) > MOST_KEYS:
            self._known.clear()
        runners = [each for each in found if isinstance(each, OwnKernels) and not each.patches]
        if len(runners) < len(found):
            self._known[keys] = None
            return None
        words = array("q", (0, 0))  # a pass with no jobs, into which the kernel writes its function
        if not runners[0].kernel(0, words.buffer_info()[0]):
            return None
        addresses = {runner.plan.text: runner.plan.address for runner in runners}
        can_be_followed = len(addresses) == 1 and runners[0].plan.stretch >= _SHORTEST_STRETCH
        plans = [addresses[runner.plan.text] for runner in runners]
        self._known[keys] = prepared = _Prepared(runners, plans, words[0], can_be_followed)
        return prepared
