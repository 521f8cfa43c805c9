"""Decides when tuning may take time: at once for a graph's first call, else a slice at a time."""

from __future__ import annotations

import math
import os
import threading
import time
from typing import NamedTuple

import torch

from inductor_safe.decisions import log
from inductor_safe.engines.native.products.findings import Findings
from inductor_safe.engines.native.products.problems import Placement, Problem
from inductor_safe.engines.native.products.tuning import Finding, Pausing, tune
from inductor_safe.host import environment
from inductor_safe.host.plain_eager import flushes_denormals, plain_eager

# Below both, looking a recipe up costs about as much as a kernel could gain.
_FEWEST_MULTIPLICATIONS, _FEWEST_WEIGHTS = 2**20, 2**16
_MOST_MULTIPLICATIONS = {4: 2**32, 2: 2**34}  # by the size of an element
_MOST_ELEMENTS = 2**29
# Sliced tuning takes at most this share of the time, and saves up for at most this many seconds.
_SHARE, _LONGEST_SLICE = 0.1, 0.005


def is_worth_tuning(work: int, larger_operand: int) -> bool:
    return work >= _FEWEST_MULTIPLICATIONS or larger_operand >= _FEWEST_WEIGHTS


def without_tuning(problem: Problem, out: Placement) -> Finding | None:
    if why := problem.obstacle():
        return Finding(None, why)
    if environment.has_routine("omp_get_dynamic") and environment.libtorch().omp_get_dynamic():
        return Finding(None, "OpenMP chooses its team by the load, and eager's order may follow it")
    work = problem.geometry(out).work
    if not is_worth_tuning(
        work, max(math.prod(problem.left.sizes), math.prod(problem.right.sizes))
    ):
        return Finding(None, "it is too small to gain from tuning")
    largest = max(
        problem.left.span,
        problem.right.span,
        out.span,
        problem.taps * out.span // out.sizes[0] // out.sizes[1],
    )
    if work > _MOST_MULTIPLICATIONS[problem.dtype.itemsize] or largest > _MOST_ELEMENTS:
        return Finding(None, "it is too large to tune")
    return None


class Job(NamedTuple):
    problem: Problem
    findings: Findings
    work: Pausing[Finding]

    def run_until(self, deadline: float) -> Finding | None:
        with torch.inference_mode(False), plain_eager():
            try:
                next(self.work)
                while time.perf_counter() < deadline:
                    next(self.work)
            except StopIteration as done:
                log.debug("tuned %s: %s", self.problem.name, done.value)
                self.findings.keep(self.problem, done.value)
                return done.value
        return None


class Tuner:
    """One problem is tuned at a time, since timings disturb each other and probes take memory."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._under_way: Job | None = None
        self._credit, self._credited_at = 0.0, time.perf_counter()

    def now(self, problem: Problem, out: Placement, findings: Findings) -> Finding | None:
        if flushes_denormals():
            return None
        with self._lock:
            job = Job(problem, findings, tune(problem, out))
            return findings.find(problem) or job.run_until(math.inf)

    def a_little(self, problem: Problem, out: Placement, findings: Findings) -> None:
        """Works on the problem that is under way, or else starts on this one. Never waits."""
        if flushes_denormals() or not self._lock.acquire(blocking=False):
            return
        try:
            start = time.perf_counter()
            self._credit = min(_LONGEST_SLICE, self._credit + (start - self._credited_at) * _SHARE)
            self._credited_at = start
            if self._credit <= 0:
                return
            job, self._under_way = self._under_way, None
            # Probes that ran under other settings than their problem's would prove nothing.
            settings = (problem.threads, problem.switches)
            if job is None or (job.problem.threads, job.problem.switches) != settings:
                job = Job(problem, findings, tune(problem, out))
            if job.run_until(start + self._credit) is None:
                self._under_way = job
            self._credit -= time.perf_counter() - start
        finally:
            self._lock.release()


TUNER = Tuner()
os.register_at_fork(after_in_child=TUNER.forget)  # another thread may have held the lock
