"""What matrix products and convolutions share: each result is one sum of products."""

from __future__ import annotations

import abc
import functools
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from inductor_safe.ir.dtypes import CPP_TYPES
from inductor_safe.kernels import native_code
from inductor_safe.kernels.family import Operands, Problem, Recipe, Stage, Trial, as_tuple
from inductor_safe.kernels.launch import Runner
from inductor_safe.kernels.orders import steps
from inductor_safe.kernels.orders.candidates import candidates, with_each_bias
from inductor_safe.kernels.orders.order import Order
from inductor_safe.kernels.placement import PIECES, Placement, unexpanded
from inductor_safe.kernels.registry import Microkernel

# Two orders may agree on one result by chance. So each row and each column is to meet this many
# different lines of the other operand, and more where roundings are few or hard to see.
_LINES_MET, _FEW_TERMS = 12, 32
_WITNESSES = 64  # the results by which an order is recognised
_MOST_EDGES, _MOST_KNOWN_ORDERS = 16, 12
_MOST_KEPT_BYTES = 1 << 22  # of one of eager's results; a larger one is computed again


class Rectangle(NamedTuple):
    row: int
    rows: int
    column: int
    columns: int

    def cut(self, matrix: Tensor) -> Tensor:
        return matrix.narrow(-2, self.row, self.rows).narrow(-1, self.column, self.columns)

    def within(self, other: Rectangle) -> Rectangle | None:
        row, column = max(self.row, other.row), max(self.column, other.column)
        rows = min(self.row + self.rows, other.row + other.rows) - row
        columns = min(self.column + self.columns, other.column + other.columns) - column
        return Rectangle(row, rows, column, columns) if rows > 0 and columns > 0 else None

    def bands(self, count: int) -> Iterator[Rectangle]:
        edges = sorted({self.rows * k // count for k in range(count + 1)})
        for top, bottom in itertools.pairwise(edges):
            yield self._replace(row=self.row + top, rows=bottom - top)


class SumsOfProducts(Problem):
    """The results are matrices of `rows` by `columns`. The operands are two factors and a bias."""

    @property
    @abc.abstractmethod
    def rows(self) -> int: ...

    @property
    @abc.abstractmethod
    def columns(self) -> int: ...

    @property
    @abc.abstractmethod
    def terms(self) -> int: ...

    @property
    def taps(self) -> int:
        return 1

    @property
    @abc.abstractmethod
    def signed_operand(self) -> int:
        """The factor that carries the signs of a probe. It is never filled in pieces."""

    @property
    def is_in_pieces(self) -> bool:
        return self.first.is_large or self.second.is_large

    @property
    @abc.abstractmethod
    def fewest_lines(self) -> int:
        """The number of different results in the shortest row or column of one probe."""

    @property
    def witness(self) -> Rectangle:
        """Where the order is looked for first. Libraries leave remainders to the end."""
        rows, columns = (min(8, 1 << n.bit_length() - 1) for n in (self.rows, self.columns))
        return Rectangle(0, rows, 0, columns)

    def candidates(self) -> Iterator[Order]:
        is_float32 = self.first.dtype == torch.float32
        return candidates(self.terms, self.taps, self.settings.threads, is_float32)

    @abc.abstractmethod
    def probes(self, piece: int) -> Iterator[Operands]:
        """Ever new operands that tell orders apart. Each overwrites the one before."""

    def probed_by(self, piece: int) -> Rectangle:
        """The results that the probes of one piece can tell anything about."""
        return Rectangle(0, self.rows, 0, self.columns)

    @abc.abstractmethod
    def matrices(self, out: Tensor) -> Tensor:
        """`out` with two dimensions for its batch, and then its rows and columns."""

    @abc.abstractmethod
    def terms_at(self, operands: Operands, rows: Tensor, columns: Tensor) -> list[Tensor]:
        """For results of the first matrix: the terms of each factor, and the bias if it has one."""

    @abc.abstractmethod
    def edge_kernel(self, region: Rectangle, order: Order) -> Microkernel | None: ...

    @property
    def rounds(self) -> int:
        is_hard = self.first.dtype.itemsize == 2 or self.terms < _FEW_TERMS
        return math.ceil(_LINES_MET * (2 if is_hard else 1) / self.fewest_lines)

    @property
    def probe_calls(self) -> int:
        return self.rounds * (PIECES if self.is_in_pieces else 1)

    def trial(self, known_orders: list[Order]) -> Trial:
        return SumsTrial(self, known_orders)

    def result_of(self, operands: Operands) -> Tensor:
        return as_tuple(self.reference(self.options, *operands))[0]

    def describe(self, order: Order) -> str:
        return order.described(self.terms)

    def arithmetic(self, order: Order) -> Hashable:
        return order.lanes, order.fused, order.swaps_pairs

    def region_of(self, stage: Stage) -> dict[str, int]:
        row, rows, column, columns = stage.region or (0, self.rows, 0, self.columns)
        return {"first_row": row, "rows": rows, "first_column": column, "columns": columns}


class SumsTrial(Trial):
    def __init__(self, problem: SumsOfProducts, known_orders: list[Order]) -> None:
        self.problem, self._known = problem, known_orders
        self._expected: dict[tuple[int, int], Tensor] = {}
        self._results: tuple[Placement, ...] = ()

    def _samples(self, piece: int, count: int) -> Iterator[tuple[Operands, Tensor]]:
        """Probes, with eager's result for each."""
        problem = self.problem
        for turn, operands in enumerate(itertools.islice(problem.probes(piece), count)):
            expected = self._expected.get((piece, turn))
            if expected is None:
                expected = problem.result_of(operands)
                self._results = (Placement.of(expected),)
                is_first = turn == 0 == piece and not self._results[0].is_large
                if is_first or expected.nbytes <= _MOST_KEPT_BYTES:
                    self._expected[piece, turn] = expected
            yield operands, expected
            del expected

    def results(self) -> tuple[Placement, ...]:
        if not self._results:
            next(self._samples(0, 1))
        return self._results

    def identify(self) -> Order | None:
        return self._order_in(self.problem.witness, piece=0)

    def _order_in(self, region: Rectangle, piece: int) -> Order | None:
        """An order that gives eager's bits in the first results of `region`, or in its first."""
        first = region._replace(rows=1, columns=1)
        region = region._replace(rows=min(region.rows, 8), columns=min(region.columns, 8))
        searched = dict.fromkeys(
            [region, first] if piece or region.row or region.column else [region]
        )
        return next(filter(None, (self._search(part, piece) for part in searched)), None)

    def _search(self, region: Rectangle, piece: int) -> Order | None:
        problem, has_bias = self.problem, self.problem.operands[2] is not None
        witnesses = _Witnesses(problem, region, self._samples(piece, _LINES_MET))
        for shape in itertools.chain(self._known.copy(), problem.candidates()):
            for order in with_each_bias(shape, has_bias):
                if witnesses.follow(order):
                    others = (known for known in self._known if known != shape)
                    self._known[:] = [shape, *others][:_MOST_KNOWN_ORDERS]
                    return order
        return None

    def confirm(self, microkernel: Microkernel, order: Order, *, mend: bool) -> Recipe | None:
        problem, stages = self.problem, [Stage(microkernel.name, order)]
        for piece in range(PIECES if problem.is_in_pieces else 1):
            if len(stages) == 1 and self._wrong(stages, piece, problem.rounds) is None:
                continue
            # An edge may be a single result, which only many probes are sure to show.
            while mend and (wrong := self._wrong(stages, piece, 2 * _LINES_MET)) is not None:
                if not self._add_edges(stages, wrong, piece):
                    return None
            if not mend:
                return None
        return Recipe(self.results(), tuple(stages))

    def _add_edges(self, stages: list[Stage], wrong: Tensor, piece: int) -> bool:
        while wrong.any():
            region = _first_rectangle(wrong)
            region.cut(wrong).fill_(False)
            order = self._order_in(region, piece) if len(stages) <= _MOST_EDGES else None
            kernel = order and self.problem.edge_kernel(region, order)
            if not kernel or (stage := Stage(kernel.name, order, region)) in stages:
                return False
            stages.append(stage)
        return True

    def _wrong(self, stages: list[Stage], piece: int, count: int) -> Tensor | None:
        """By row and column: does the result differ from eager's in any matrix? None if none."""
        problem, wrong = self.problem, None
        runners = functools.cache(functools.partial(self._runner, tuple(stages)))
        for operands, expected in self._samples(piece, count):
            (result,) = self._results
            for window in problem.probed_by(piece).bands(PIECES if result.is_large else 1):
                (out,) = runners(window)(operands, out=result.zeros() if result.is_large else None)
                ours, eagers = (window.cut(problem.matrices(x)) for x in (out, expected))
                # The sign of a zero is in doubt whatever the order, so values are compared.
                if not torch.equal(ours, eagers):
                    if wrong is None:
                        wrong = ours.new_zeros(problem.rows, problem.columns, dtype=torch.bool)
                    window.cut(wrong).logical_or_((ours != eagers).flatten(0, 1).any(0))
                del out, ours, eagers
            del expected
        return wrong

    def _runner(self, stages: tuple[Stage, ...], window: Rectangle) -> Runner:
        """It computes no result outside the window."""
        regions = (window.within(Rectangle(*(x.region or window))) for x in stages)
        inside = (x._replace(region=y) for x, y in zip(stages, regions, strict=True) if y)
        return Runner(self.problem, Recipe(self._results, tuple(inside)))

    def has_positive_zeros(self) -> bool:
        problem = self.problem
        operands = [placement and placement.zeros() for placement in problem.operands]
        for tensor in (operands[problem.signed_operand], operands[2]):
            if tensor is not None:
                unexpanded(tensor).fill_(-0.0)
        return not problem.result_of(operands).signbit().any()


class _Witnesses:
    """A few sums with their terms, on which an order is tried without a microkernel."""

    def __init__(
        self, problem: SumsOfProducts, region: Rectangle, samples: Iterator[tuple[Operands, Tensor]]
    ) -> None:
        self._problem = problem
        places = torch.arange(region.rows * region.columns, device="cpu")
        rows, columns = (
            region.row + places // region.columns,
            region.column + places % region.columns,
        )
        gathered = [
            [*problem.terms_at(operands, rows, columns), problem.matrices(out)[0, 0, rows, columns]]
            for operands, out in itertools.islice(samples, math.ceil(_WITNESSES / len(places)))
        ]
        turns = torch.arange(_WITNESSES, device="cpu") % (len(gathered) * len(places))
        left, right, *rest = (
            torch.cat(parts)[turns].float() for parts in zip(*gathered, strict=True)
        )
        self._factors, self._bias, self._expected = (left, right), rest[0], rest[-1]
        self._gives = native_code.support(f"gives<{CPP_TYPES[problem.first.dtype]}>", 6)
        self._in_turn = functools.cache(self._by_channels)

    def _by_channels(self, at_once: int, reverses_taps: bool) -> list[Tensor]:
        taps = self._problem.taps
        terms = torch.arange(self._problem.terms, device="cpu")
        tap = taps - 1 - terms % taps if reverses_taps else terms % taps
        turns = (terms // (at_once * taps) * taps + tap).argsort(stable=True)
        return [factor.t()[turns].contiguous() for factor in self._factors]

    def follow(self, order: Order) -> bool:
        factors = self._in_turn(order.channels_at_once, order.reverses_taps)
        tensors = (*factors, self._bias, self._expected)
        words = steps.encoded(order, self._problem.terms)
        return bool(self._gives(words, *(x.data_ptr() for x in tensors), _WITNESSES))


def _first_rectangle(wrong: Tensor) -> Rectangle:
    row = int(wrong.any(1).byte().argmax())
    column = int(wrong[row].byte().argmax())
    lines = (wrong[row:, column], wrong[row, column:])
    rows, columns = (int(line.cumprod(0).sum()) for line in lines)
    return Rectangle(row, rows, column, columns)
