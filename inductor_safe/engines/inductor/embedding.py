"""Tunes a package's calls at its example's sizes, and writes their plans as C++."""

from __future__ import annotations

from array import array
from collections.abc import Iterable

import torch
from torch import Tensor

from inductor_safe.build.templates import filled
from inductor_safe.engines.inductor.boxed import all_hold, boxed
from inductor_safe.host import determinants, overrides
from inductor_safe.kernels import native_code
from inductor_safe.kernels.family import Problem, Recipe
from inductor_safe.kernels.launch import Runner
from inductor_safe.kernels.placement import Placement, unexpanded
from inductor_safe.kernels.registry import Microkernel
from inductor_safe.kernels.tuning import tuner
from inductor_safe.kernels.tuning.findings import findings_for

_ROUTINES, _PREFIXES = (
    "".join(f"{word} " for word in words)
    for words in (determinants.MATH_ROUTINES, overrides.READ_BY_LIBRARIES)
)


class EmbeddedPlans:
    def __init__(self) -> None:
        self._findings = findings_for(determinants.fingerprint())
        self._names: dict[Problem, str | None] = {}
        self._entries: dict[tuple[Microkernel, torch.dtype], str] = {}
        self._lines: list[str] = []

    def name_of(self, problem: Problem) -> str | None:
        """The C++ object that runs a problem, unless that stays ATen's."""
        if problem not in self._names:
            recipe = self._recipe(problem)
            self._names[problem] = self._write(problem, recipe) if recipe else None
        return self._names[problem]

    def _recipe(self, problem: Problem) -> Recipe | None:
        if tuner.obstacle(problem) or not _machine():
            return None
        size = self._findings.size(problem)
        if not size.recipe:
            operands = [placement and _ones(placement) for placement in problem.operands]
            tuner.tune(problem, operands, self._findings, waits=True)
        if problem.adds_zeros:  # a package cannot look at them later
            tuner.settle_zeros(problem, self._findings)
        return size.recipe

    def _write(self, problem: Problem, recipe: Recipe) -> str:
        name, runner, stages = f"tuned_{len(self._names)}", Runner(problem, recipe), []
        for k, (kernel, plan) in enumerate(zip(runner.kernels, runner.plans, strict=True)):
            fresh = f"safe_entry_{len(self._entries)}"
            entry = self._entries.setdefault((kernel, problem.first.dtype), fresh)
            self._lines.append(f"static const int64_t {name}_{k}[] = {_list(array('q', plan))};")
            stages.append(_list([entry, f"{name}_{k}"]))
        fields = [
            *(_list(map(_placement, filter(None, x))) for x in (problem.operands, recipe.results)),
            _list(stages),
            str(problem.returns_tuple).lower(),
        ]
        self._lines.append(f"static const safe::Embedded {name}{_list(fields)};")
        return name

    def for_wrapper(self) -> str:
        if not self._entries:
            return "static bool is_as_tuned() { return false; }\n"
        lines = filled(
            "inductor/embedded_plans",
            declarations=[f'extern "C" safe::tuned::Entry {x};' for x in self._entries.values()],
            machine=str(_machine()),
            settings=all_hold(determinants.call_setting_tests()),
            plans=self._lines,
        )
        return "\n".join(lines) + "\n"

    def for_kernels(self) -> str:
        entries = [
            f'extern "C" int {name}(const int64_t* plan, const safe::tuned::Call* call) '
            f"{{ return safe::tuned::{native_code.entry_of(*key)}(plan, call); }}"
            for key, name in self._entries.items()
        ]
        includes = [f'#include "{kernel.header}"' for kernel, _ in self._entries]
        fields = {"routines": _ROUTINES, "prefixes": _PREFIXES}
        lines = filled("inductor/embedded_entries", includes=includes, entries=entries, **fields)
        return "\n".join(["", *lines, ""]) if entries else ""


def _machine() -> int:
    return native_code.support("machine_digest", 2)(_ROUTINES.encode(), _PREFIXES.encode())


def _ones(placement: Placement) -> Tensor:
    tensor = placement.empty()
    unexpanded(tensor).fill_(1)
    return tensor


def _list(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def _placement(x: Placement) -> str:
    dtype = f"int32_t({boxed(x.dtype, lambda _: None)})"
    return _list([dtype, _list(x.sizes), _list(x.strides), x.misalignment])
