"""Learns a range of sizes once, confirms each size in it, and decides when either pays.

A size is confirmed when the time that it has cost, or is about to cost, on ATen would have paid
for that. So a size that comes only once is left alone, unless many layers share it.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from inductor_safe.decisions import log
from inductor_safe.host import forking, interruptions
from inductor_safe.host.plain_eager import flushes_denormals, plain_eager
from inductor_safe.kernels.family import Operands, Problem, Recipe, Stage, Trial
from inductor_safe.kernels.launch import KernelFailed, Runner
from inductor_safe.kernels.registry import MICROKERNELS, microkernels
from inductor_safe.kernels.tuning import timing
from inductor_safe.kernels.tuning.findings import Choice, Findings, Range

# What tuning costs besides the calls themselves: for each probe, and to learn a range.
_SECONDS_TO_PROBE, _SECONDS_TO_LEARN, _CALLS_TO_LEARN = 3e-4, 3e-3, 10
# Until a range has been timed, a microkernel is taken to be this many times as fast as ATen.
_LIKELY_GAIN = 1.8
# A microkernel that loses by less than this is timed again, as one disturbance can do that.
_CLOSE_CALL = 1.3
# After a failure, the next try waits until ATen has taken many times as long as that did.
_PATIENCE = 16
_SECONDS_WORTH_KEEPING, _LONG_STALL = 5e-3, 0.25
# A larger problem is not tuned on its first call, which that would hold up for seconds.
_MOST_WORK_AT_ONCE = 2**33

UNKNOWN_ORDER, NOT_FASTER = "no order that we know gives eager's bits", "no microkernel is faster"

# One problem is tuned at a time, since timings disturb each other and probes take memory.
_lock = forking.lock()
sizes_confirmed = 0  # of graphs whose sizes change


def obstacle(problem: Problem) -> str | None:
    if any(0 in x.sizes for x in problem.operands if x):
        return "an operand is empty"
    if problem.settings.omp_is_dynamic:
        return "OpenMP chooses its team by the load, and eager's order may follow it"
    if why := problem.obstacle():
        return why
    return None if problem.is_worth_tuning() else "it is too small to gain from tuning"


def visits_to_wait(problem: Problem, findings: Findings, uses: int, *, is_fixed: bool) -> float:
    """How many more calls ATen is to make first. Each call of the graph makes `uses` of them."""
    size, known = findings.size(problem), findings.range(problem)
    is_hopeful = not size.wasted_seconds and (known.confirmed or not known.wasted_seconds)
    if is_fixed and is_hopeful and problem.work <= _MOST_WORK_AT_ONCE:
        return 0
    seconds = known.seconds_per_multiplication * problem.work
    if not seconds:
        return 1
    choice = known.choices.get(problem.arithmetic(known.order)) if known.order else None
    share = 1 / (choice.gain if choice else _LIKELY_GAIN)
    price = problem.probe_calls * (_SECONDS_TO_PROBE + seconds * (1.2 + share))
    # What is learnt of a range serves its other sizes too, so their visits count towards it.
    learning = _SECONDS_TO_LEARN + _CALLS_TO_LEARN * seconds - known.seconds_on_aten * (1 - share)
    price += 0 if choice else max(learning, 0)
    price += _PATIENCE * (size.wasted_seconds + known.wasted_seconds / (1 + known.confirmed) ** 2)
    # A size that has come back is likely to come at least twice as often again. But a request is
    # held up for long only once the size has lost as much.
    hope = 2 if price < _LONG_STALL else 1
    requests = math.ceil((price / (uses * seconds * (1 - share)) - 1) / hope)
    return max(requests * uses - size.visits, 0)


def note_aten_call(problem: Problem, findings: Findings, seconds: float, visits: int) -> None:
    """ATen has made this many more calls, of which the last took `seconds`."""
    known, rate = findings.range(problem), seconds / max(problem.work, 1)
    findings.size(problem).visits += visits
    if not known.choices:
        known.seconds_per_multiplication = min(known.seconds_per_multiplication or rate, rate)
        known.seconds_on_aten += known.seconds_per_multiplication * problem.work * visits


@contextlib.contextmanager
def _turn(*, waits: bool) -> Iterator[bool]:
    if flushes_denormals() or not _lock.acquire(blocking=waits):
        yield False
        return
    try:
        with interruptions.delivered(), torch.inference_mode(False), plain_eager():
            yield True
    except KernelFailed as error:
        log.debug("tuning is put off: %s", error)
    finally:
        _lock.release()


def tune(problem: Problem, operands: Operands, findings: Findings, *, waits: bool) -> None:
    """Leaves a recipe in the findings if it can. `operands` are only read, and only for timing."""
    global sizes_confirmed
    size, known = findings.size(problem), findings.range(problem)
    with _turn(waits=waits) as has_turn:
        if not has_turn or size.recipe:
            return
        start, choices = time.perf_counter(), len(known.choices)
        found = _recipe(problem, problem.trial(findings.orders(problem)), known, operands)
        seconds = time.perf_counter() - start
        log.debug("tuned %s in %.1f ms: %s", problem.name, seconds * 1e3, found)
        if isinstance(found, Recipe):
            size.recipe, known.order = found, found.stages[0].order
            known.confirmed += 1
            sizes_confirmed += not waits
        else:
            size.wasted_seconds += seconds
            known.wasted_seconds, known.why_not = known.wasted_seconds + seconds, found
        if seconds > _SECONDS_WORTH_KEEPING or len(known.choices) > choices or waits:
            findings.save(problem, size.recipe)


def _recipe(problem: Problem, trial: Trial, known: Range, operands: Operands) -> Recipe | str:
    choice = known.choices.get(problem.arithmetic(known.order)) if known.order else None
    kernel = choice and MICROKERNELS[choice.microkernel]
    applies = kernel and kernel.applies(problem, known.order)
    if kernel and applies and (recipe := trial.confirm(kernel, known.order, mend=False)):
        return recipe
    order = trial.identify()
    if order is None:
        return UNKNOWN_ORDER
    choice = known.choices.get(problem.arithmetic(order))
    if not choice or not MICROKERNELS[choice.microkernel].applies(problem, order):
        choice = fastest(problem, trial, order, known, operands)
        if choice is None:
            return NOT_FASTER
        known.choices[problem.arithmetic(order)] = choice
    recipe = trial.confirm(MICROKERNELS[choice.microkernel], order, mend=True)
    if recipe is None:
        return UNKNOWN_ORDER
    if len(recipe.stages) > 1:
        ours, atens = timing.least_seconds(problem, [Runner(problem, recipe)], operands)
        return recipe if ours < atens else NOT_FASTER
    return recipe


def fastest(
    problem: Problem, trial: Trial, order: Any, known: Range, operands: Operands
) -> Choice | None:
    kernels = microkernels(problem.family, problem.first.dtype)
    names = [kernel.name for kernel in kernels if kernel.applies(problem, order)]
    runners = [Runner(problem, Recipe(trial.results(), (Stage(name, order),))) for name in names]
    *ours, atens = times = timing.least_seconds(problem, runners, operands)
    if atens <= min(ours, default=math.inf) < _CLOSE_CALL * atens:
        *ours, atens = map(min, times, timing.least_seconds(problem, runners, operands))
    known.seconds_per_multiplication = atens / problem.work
    seconds, name = min(zip(ours, names, strict=True), default=(math.inf, ""))
    return Choice(name, atens / seconds) if seconds < atens else None


def settle_zeros(problem: Problem, findings: Findings) -> None:
    """A kernel has declined, perhaps over the sign of a zero. Eager may be known to settle that."""
    size = findings.size(problem)
    with _turn(waits=False) as has_turn:
        if has_turn and size.recipe and problem.trial([]).has_positive_zeros():
            size.recipe = replace(size.recipe, positive_zeros=True)


def why(problem: Problem, findings: Findings) -> str:
    """What `explain` says of a problem as it stands."""
    recipe, known = findings.size(problem).recipe, findings.range(problem)
    choice = recipe and known.choices.get(problem.arithmetic(recipe.stages[0].order))
    if recipe:
        return f"it was {choice.gain:.2f} times as fast as ATen" if choice else "it is faster"
    return known.why_not or "it is tuned once its sizes have come often enough to pay for that"
