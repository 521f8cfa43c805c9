"""Makes tuning independent of the clock, and tells which tuned kernels really ran."""

import contextlib

import torch

from inductor_safe.kernels.families import FAMILIES
from inductor_safe.kernels.registry import MICROKERNELS
from inductor_safe.kernels.tuning import findings, timing, tuner

_ATENS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::convolution")
_ATENS += ("aten::_int_mm", "aten::_weight_int4pack_mm_for_cpu")


def let_ours_win(monkeypatch, folder):
    """The last microkernel that applies is the fastest, or one that packs. Lists what is timed."""
    timed = []

    def least_seconds(problem, runners, operands):
        timed.append(problem)
        rank = [*MICROKERNELS.values()].index
        kernels = (runner.kernels[0] for runner in runners)
        return [*(1e-4 / (1 + rank(x) + 99 * bool(x.packer)) for x in kernels), 1e-3]

    path = findings.Findings._path
    monkeypatch.setattr(findings.Findings, "_path", lambda *key: folder / path(*key).name)
    monkeypatch.setattr(findings, "_by_machine", {})
    monkeypatch.setattr(timing, "least_seconds", least_seconds)
    return timed


def never_wait(monkeypatch):
    """Every size is tried on its first visit, and only then."""
    monkeypatch.setattr(
        tuner, "visits_to_wait", lambda x, known, *_, **__: 1e9 * known.size(x).wasted_seconds
    )


class Calls:
    ours: list[str]
    atens: list[str]


@contextlib.contextmanager
def counting_calls():
    """Afterwards it lists the events of our tuned kernels, and those of ATen's products."""
    calls = Calls()
    with torch.profiler.profile() as profile:
        yield calls
    names = [event.name for event in profile.events()]
    calls.ours = [x for x in names if x.startswith(tuple(f"{f.family}_" for f in FAMILIES))]
    calls.atens = [x for x in names if x in _ATENS or "flash_attention" in x]
