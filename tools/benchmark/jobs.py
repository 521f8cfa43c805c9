"""Everything that can be measured, by suite and name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tools.benchmark import models, whole_jobs
from tools.benchmark.suite import Built, Call, Prepare, Wrap
from tools.benchmark.workloads import SUITES


@dataclass(frozen=True)
class Job:
    suite: str
    name: str
    load: Callable[[], Prepare]
    # The function and arguments of a workload, whose bytes can be counted. A model has none.
    build: Callable[[], Built] | None = None
    may_freeze: bool = False


def _workload(suite: str, name: str, build: Callable[[], Built]) -> Job:
    def prepare(wrap: Wrap) -> Call:
        function, args = build()  # for each side anew, since a workload may write to its arguments
        return partial(wrap(function), *args)

    return Job(suite, name, lambda: prepare, build)


def jobs_of(suite: str) -> list[Job]:
    if suite == "whole_jobs":
        jobs = whole_jobs.JOBS.items()
        return [Job(suite, name, load, None, name in whole_jobs.FROZEN_JOBS) for name, load in jobs]
    if suite == "models":
        return [Job(suite, name, load) for name, load in models.JOBS.items()]
    return [_workload(suite, name, build) for name, build in SUITES[suite].items()]


def loaded(suite: str, name: str, **options: Any) -> Prepare:
    (job,) = (job for job in jobs_of(suite) if job.name == name)
    return job.load(**options)
