"""A tuned call as a wrapper sees it. Calls that read their arguments alike share one site.

A wrapper hands `call_tuned` the site's launches and the tensors that the operands are views of. It
gets a key back if there is no launch for them, and only then makes the views and comes here.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from inductor_safe.build.library import Source
from inductor_safe.compat.core import storage_address
from inductor_safe.compat.kernels import RecordFunctionFast
from inductor_safe.decisions import KernelDeclined, Op, ProductChoice, record
from inductor_safe.host.determinants import CallSettings, call_settings
from inductor_safe.host.plain_eager import flushes_denormals
from inductor_safe.kernels import native_code
from inductor_safe.kernels.family import Operands, Problem, Recipe
from inductor_safe.kernels.launch import Launch, Runner
from inductor_safe.kernels.placement import Placement
from inductor_safe.kernels.tuning import tuner
from inductor_safe.kernels.tuning.findings import Findings, findings_for, put

MOST_KEYS = 512
# Other graphs may learn meanwhile, and a kernel that declined may suit the next values.
_LONGEST_WAIT = 64

_settings_numbers: dict[CallSettings, int] = {}


def settings_number() -> int:
    """Stands for torch's present settings in a launch's key."""
    settings = call_settings()
    return _settings_numbers.setdefault(settings, id(settings))


@dataclass
class _Visits:
    problem: Problem
    views: list[tuple[int, int] | None]
    to_wait: float = 0
    unreported: int = 0
    declines: int = 0
    told: str | None = None


class Site:
    findings: Findings  # set by the program, whenever it is loaded

    def __init__(
        self, family: type[Problem], options: Any, dtype: torch.dtype, is_fixed: bool, frozen: bool
    ) -> None:
        self.family, self.options, self.dtype = family, options, dtype
        self.is_fixed, self.frozen = is_fixed, frozen
        self.ops: list[Op] = []
        self.launches: dict[bytes, Launch] = {}
        self._visits: dict[bytes, _Visits] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        made_of = (self.family, self.options, self.dtype, self.is_fixed, self.frozen)
        return Site, made_of, {"ops": self.ops}

    def __call__(self, key: bytes, roots: Sequence[Tensor], *operands: Tensor | None) -> Any:
        """The result for a key that `call_tuned` gave back. Each operand lies in its root."""
        has_declined = len(key) % 8
        key = key[: len(key) - has_declined]
        visits = self._visits.get(key)
        if visits is None and key:
            visits = self._meet(key, roots, operands)
        if visits is None or flushes_denormals():
            return self.family.reference(self.options, *operands)
        if has_declined:
            self._note_decline(key, visits)
            return self.family.reference(self.options, *operands)
        if visits.to_wait <= 0 and self._has_launch(key, visits, operands):
            return self._launched(key, visits, roots, operands)
        start = time.perf_counter()
        results = self.family.reference(self.options, *operands)
        visits.to_wait, visits.unreported = visits.to_wait - 1, visits.unreported + 1
        if visits.to_wait <= 0:
            seconds = time.perf_counter() - start
            tuner.note_aten_call(visits.problem, self.findings, seconds, visits.unreported)
            visits.unreported = 0
        return results

    def _meet(self, key: bytes, roots: Sequence[Tensor], operands: Operands) -> _Visits:
        placements = tuple(None if x is None else Placement.of(x) for x in operands)
        arguments = iter(enumerate(roots))
        places = [None if x is None else (x, *next(arguments)) for x in operands]
        owner = None if self.family.weights is None else places[self.family.weights]
        is_frozen = self.frozen and owner is not None and type(owner[2]) is torch.nn.Parameter
        problem = self.family(placements, self.options, is_frozen, call_settings())
        views = [x and (x[1], x[0].data_ptr() - x[2].data_ptr()) for x in places]
        visits = _Visits(problem, views)
        # A traced view is a copy if the strides are not the traced ones.
        is_copied = any(storage_address(x[0]) != storage_address(x[2]) for x in places if x)
        if (
            why := "an operand is not laid out as it was traced"
            if is_copied
            else tuner.obstacle(problem)
        ):
            visits.to_wait = float("inf")
            self._tell(visits, None, why)
        if len(self._visits) >= MOST_KEYS:
            for oldest in list(self._visits)[: 1 + MOST_KEYS // 8]:
                self.launches.pop(oldest, None)
        return put(self._visits, key, visits, MOST_KEYS)

    def _has_launch(self, key: bytes, visits: _Visits, operands: Operands) -> bool:
        problem, findings, uses = visits.problem, self.findings, len(self.ops)
        size = findings.size(problem)
        if not size.recipe:
            if not tuner.visits_to_wait(problem, findings, uses, is_fixed=self.is_fixed):
                tuner.tune(problem, operands, findings, waits=self.is_fixed)
            if not size.recipe:
                wait = tuner.visits_to_wait(problem, findings, uses, is_fixed=self.is_fixed)
                visits.to_wait = min(wait, _LONGEST_WAIT)
        self._tell(visits, size.recipe, tuner.why(problem, findings))
        return size.recipe is not None

    def _launched(
        self, key: bytes, visits: _Visits, roots: Sequence[Tensor], operands: Operands
    ) -> Any:
        """Installs the launch for the wrapper's next call, and runs it for this one."""
        recipe = self.findings.size(visits.problem).recipe
        if recipe is None:  # it has just been evicted
            return self.family.reference(self.options, *operands)
        launch = self.launches[key] = Runner(visits.problem, recipe).launch(visits.views)
        call = native_code.python_function("call_tuned<false>")
        results = call({call({}, *roots): launch}, *roots)
        return self(key + b"!", roots, *operands) if type(results) is bytes else results

    def _note_decline(self, key: bytes, visits: _Visits) -> None:
        record(KernelDeclined(visits.problem.name))
        visits.declines += 1
        if visits.declines == 1:
            tuner.settle_zeros(visits.problem, self.findings)
        # Values that a kernel declines again and again would cost its time on top of ATen's.
        visits.to_wait = min(visits.declines - 4 * len(self.ops), _LONGEST_WAIT)
        if visits.to_wait > 0 or visits.declines == 1:
            self.launches.pop(key, None)

    def _tell(self, visits: _Visits, recipe: Recipe | None, why: str) -> None:
        if visits.told == why:
            return
        visits.told, method = why, None
        if recipe:
            first, *edges = recipe.stages
            method = f"our {first.microkernel}, adding in {visits.problem.describe(first.order)}"
            method += ", and in other orders at the edges" if edges else ""
        for op in self.ops:
            record(ProductChoice(op, visits.problem.name, method, why))

    def name_of(self, key: bytes) -> str | None:
        visits = self._visits.get(key)
        return visits.problem.name if visits and key in self.launches else None


def sources_for(sites: Iterable[Site]) -> list[Source]:
    """What is built with a program, so that no later call waits for the compiler."""
    kinds = dict.fromkeys((site.family.family, site.dtype) for site in sites)
    return [source for kind in kinds for source in native_code.sources_of(*kind)]


def names_for(sites: Sequence[Site], machine: str, *, as_events: bool) -> dict[str, Any]:
    """What a wrapper with these sites may name."""
    if not sites:
        return {}
    call, later = (native_code.python_function(f"call_tuned<{x}>") for x in ("false", "true"))
    names: dict[str, Any] = {"_settings_number": settings_number}
    for number, site in enumerate(sites):
        site.findings = findings_for(machine)
        names |= {f"_site{number}": site, f"_launches{number}": site.launches}
    if as_events:
        call = _with_events(call, sites)
        later = lambda *arguments: (call(*arguments), 0, None)  # noqa: E731
    return names | {"_tuned": call, "_tuned_later": later}


def _with_events(call: Callable[..., Any], sites: Sequence[Site]) -> Callable[..., Any]:
    """An epilogue then runs on its own, so that each has a time of its own in the profiler."""
    by_launches = {id(site.launches): site for site in sites}

    def call_as_event(launches: dict[bytes, Launch], *arguments: Any) -> Any:
        key = call({}, *arguments)
        if (name := by_launches[id(launches)].name_of(key)) is None:
            return key
        with RecordFunctionFast(name):
            return call(launches, *arguments)

    return call_as_event
