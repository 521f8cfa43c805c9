"""Finds eager's order for one problem, and the fastest candidate that gives eager's bits.

The work is a generator that pauses after about one product, so a caller can spread it over time.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from inductor_safe.engines.native.products import frozen, summation
from inductor_safe.engines.native.products.launch import (
    KernelPlan,
    Method,
    can_follow,
    evict,
    kernel_for,
    share_count,
)
from inductor_safe.engines.native.products.problems import Placement, Problem, Rectangle, by_aten
from inductor_safe.engines.native.products.recipes import Recipe, Runner, candidates, runner
from inductor_safe.engines.native.products.summation import Order
from inductor_safe.engines.native.products.telling import Operands, Telling
from inductor_safe.tensors import bits

T = TypeVar("T")
Pausing = Generator[None, None, T]

_MOST_PATCHES = 6
_KEPT_BYTES = 2**27  # of eager's results; beyond this they are computed again when needed
# What it costs to look a recipe up, and how much a second copy of the weights has to gain.
_LOOKUP_SECONDS, _PACKING_MARGIN = 3e-6, 1.04

_recent: dict[int, list[Order]] = {}  # by the number of terms


@dataclass(frozen=True)
class Finding:
    recipe: Recipe | None  # None: ATen runs it
    why: str


def tune(problem: Problem, out: Placement) -> Pausing[Finding]:
    bench = ProductBench(problem, out)
    yield
    # The shape of the sum decides the speed, and two samples show it. So a loser costs little.
    rough = yield from bench.identify(bench.witness, roughly=True)
    recipes = list(candidates(problem, out, rough))
    unknown = Finding(None, "no order that we know gives eager's bits")
    if not recipes:
        return unknown
    gains = yield from bench.gains(recipes)
    worth = {r: gain / (_PACKING_MARGIN if r.method.prepacked else 1) for r, gain in gains.items()}
    winners = sorted((r for r in recipes if worth[r] > 1), key=lambda r: -worth[r])
    if not winners:
        return Finding(None, "no candidate is faster") if rough else unknown
    failed = set()
    for timed in winners:
        # Our methods share their order, but pairs also treat denormals in a way of their own.
        arithmetic = (timed.order, timed.method.route == "pairs")
        if arithmetic in failed:
            continue
        recipe = yield from bench.made_exact(timed)
        if recipe is None:
            failed.add(arithmetic)
            continue
        gain = (yield from bench.gains([recipe]))[recipe] if recipe.patches else gains[timed]
        if gain > 1:
            return Finding(recipe, f"it was {gain:.2f} times as fast as ATen")
        unknown = Finding(None, "no candidate is faster")
    return unknown


class ProductBench:
    def __init__(self, problem: Problem, out: Placement) -> None:
        self.problem, self.out, self.geometry = problem, out, problem.geometry(out)
        self.operands = Telling(problem, self.geometry)
        # Where the order is looked for first. A convolution's corner is mostly padding.
        middle = 0
        for size in out.sizes[2:] if problem.window else ():
            middle = middle * size + size // 2
        self.witness = Rectangle(0, 1, middle, min(4, self.geometry.columns - middle))
        self._kernel = kernel_for(problem.dtype)
        self._scratch = out.new(problem.dtype)
        self._expected: dict[int, Tensor] = {}

    def _eager(self, index: int) -> Tensor:
        if index in self._expected:
            return self._expected[index]
        with self.operands.filled(index) as operands:
            result = by_aten(self.problem.window, *operands)
        if len(self._expected) * result.nbytes < _KEPT_BYTES:
            self._expected[index] = result
        return result

    def _owner(self, operands: Operands) -> Tensor:
        return operands[0] if self.problem.window else operands[1]

    def identify(self, part: Rectangle, *, roughly: bool = False) -> Pausing[Order | None]:
        """An order that gives eager's bits in `part`, one row high, or else in its first result."""
        count = 2 if roughly else self.operands.with_finite_right
        expected = []
        for index in range(count):
            expected.append(part.cut(self.geometry.matrices(self._eager(index))[0, 0]).clone())
            yield
        problem, terms = self.problem, self.geometry.terms
        recent = _recent.setdefault(terms, [])
        for width in dict.fromkeys((part.columns, 1)):
            agrees = self._test_in(part._replace(columns=width), expected)
            is_float32 = problem.dtype == torch.float32
            known = [] if problem.taps > 1 else recent[::-1]
            rest = summation.shapes_of_sums(terms, problem.taps, problem.threads, is_float32)
            for tried, shape in enumerate(itertools.chain(known, rest), 1):
                if tried % 32 == 0:
                    yield
                if not agrees(shape, range(2)):
                    continue
                for order in summation.finishes(shape, problem.bias is not None):
                    if agrees(order, range(2, count)):
                        if problem.taps == 1 and shape not in recent:
                            recent[:] = [*recent[-3:], shape]
                        return order
        return None

    def _test_in(
        self, part: Rectangle, expected: list[Tensor]
    ) -> Callable[[Order, Iterable[int]], bool]:
        problem, operands = self.problem, self.operands
        geometry = replace(self.geometry.within(part, bool(problem.window)), batch=(1, 1))
        ours = part.cut(self.geometry.matrices(self._scratch)[0, 0])[0]
        wanted = [_spelled(values[0, : part.columns]) for values in expected]
        filled: dict[int, Operands] = {}

        def agrees(order: Order, indices: Iterable[int]) -> bool:
            plan = KernelPlan(problem, geometry, Method(), order, 1)
            for index in indices:
                if index not in filled:
                    filled.clear()
                    left, right, bias = operands.with_row_filled(index, part.row)
                    filled[index] = left.contiguous() if problem.window else left, right, bias
                # A call that the kernel declines is ATen's, so it cannot differ.
                ran = self._kernel(plan.address, *filled[index], self._scratch)
                if ran and _spelled(ours) != wanted[index]:
                    return False
            return True

        return agrees

    def made_exact(self, recipe: Recipe) -> Pausing[Recipe | None]:
        """`recipe`, with the orders that it needs to give eager's bits on every sample."""
        if recipe.order:
            order = yield from self.identify(self.witness)
            if order is None or not can_follow(recipe.method, order):
                return None
            recipe = replace(recipe, order=order)
        while (wrong := (yield from self.wrong_results(runner(self.problem, recipe)))).any():
            patches = list(recipe.patches)
            while wrong.any():
                part = _first_rectangle(wrong)
                part.cut(wrong).fill_(False)
                if recipe.order is None or len(patches) == _MOST_PATCHES:
                    return None
                order = yield from self.identify(
                    part._replace(rows=1, columns=min(4, part.columns))
                )
                if order is None or (part, order) in patches:
                    return None
                if recipe.method.route == "pairs" and order == recipe.order:
                    return None  # it is not the order that differs, but what becomes of denormals
                patches.append((part, order))
            recipe = replace(recipe, patches=tuple(patches))
        return recipe

    def wrong_results(self, run: Runner) -> Pausing[Tensor]:
        """By row and column: does the result differ from eager's in any matrix, on any sample?"""
        geometry = self.geometry
        wrong = torch.zeros(geometry.rows, geometry.columns, dtype=torch.bool, device="cpu")
        has_run = False
        for index in range(len(self.operands.samples)):
            expected = self._eager(index)
            with self.operands.filled(index) as operands:
                actual = run(*operands, self._owner(operands))
            if actual is not None:
                has_run = True
                if actual.stride() != expected.stride():
                    return ~torch.zeros_like(wrong)
                if not bits.same_bits(actual, expected):
                    differing = bits.differing(*map(geometry.matrices, (actual, expected)))
                    wrong |= differing.flatten(0, 1).any(0)
            yield
        return wrong if has_run else ~wrong

    def gains(self, recipes: list[Recipe]) -> Pausing[dict[Recipe, float]]:
        """ATen's time over each recipe's. The least of a few times is the least disturbed."""
        runners = [runner(self.problem, recipe) for recipe in recipes]
        window = self.problem.window
        runners.append(lambda left, right, bias, _: by_aten(window, left, right, bias))
        least = [math.inf] * len(runners)
        with self.operands.filled(0) as operands:
            owner = self._owner(operands)
        # In a model the weights come from memory, and the other operand from the last op.
        weights = owner if window else max(operands[1::-1], key=Tensor.numel)
        shares = share_count(self.geometry, self.problem.threads)
        owners = [owner.detach() for _ in runners]  # one each, to tell their packed copies apart
        for turn in range(8):
            for k, run in enumerate(runners):
                copies = frozen.copies_of(owners[k])
                timings = turn - bool(copies)  # The first run made them.
                if timings >= 2 and run is not runners[-1] and least[k] > 1.5 * min(least):
                    continue
                for tensor in copies or [weights]:
                    evict(tensor, shares)
                start = time.perf_counter()
                if run(*operands, owners[k]) is not None:
                    least[k] = min(least[k], time.perf_counter() - start)
                yield
            if turn >= 2 and turn * least[-1] > 0.01:
                break
        return {r: least[-1] / (least[k] + _LOOKUP_SECONDS) for k, r in enumerate(recipes)}


def _spelled(values: Tensor) -> str:
    """Tells the two zeros apart, and no two NaNs."""
    return repr(values.tolist())


def _first_rectangle(wrong: Tensor) -> Rectangle:
    row = int(wrong.any(1).byte().argmax())
    column = int(wrong[row].byte().argmax())
    rows, columns = (
        int(line.cumprod(0).sum()) for line in (wrong[row:, column], wrong[row, column:])
    )
    return Rectangle(row, rows, column, columns)
