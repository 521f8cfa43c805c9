"""Inductor's three kinds of C++ loop, with our loads, stores, blocks and accumulators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from inductor_safe.compat.inductor import (
    BracesBuffer,
    CppKernel,
    CppTile2DKernel,
    CppVecKernel,
    DeferredLine,
    FloorDiv,
    IndentedBuffer,
    ModularIndexing,
    SymT,
    V,
    cexpr_index,
    symbol_is_type,
)
from inductor_safe.engines.inductor.operations import (
    Described,
    OpKind,
    VectorForms,
    lane_of,
    operation,
    per_lane,
)
from inductor_safe.engines.spelling import SHUFFLED_STEPS
from inductor_safe.host import environment
from inductor_safe.ir.expr import BlockCall, Reduce

_LANE = sympy.Symbol("lane", integer=True, nonnegative=True)
# The rest comes from the heap, so that a loop's rows and blocks take at most about 64 KiB of stack.
_MOST_ROWS_ON_STACK, _SHORT_ROW, _MOST_BLOCKS_ON_STACK = 4, 1024, 8


@dataclass(frozen=True)
class LanePlaces:
    """An index across the lanes of one vector, as C++."""

    first: str
    step: int | None  # None: only `of_lane` tells
    of_lane: str
    # If there is no step: a test that the lanes lie side by side, as most of a roll's do.
    if_adjacent: str | None = None
    is_straight: bool = False  # whether the step also holds from one vector to the next


def _if_adjacent(of_lane: sympy.Expr, lanes: int) -> str | None:
    """An index steps evenly through lanes in which none of its quotients changes."""
    quotients: list[sympy.Expr] = []

    def slope(part: sympy.Expr) -> sympy.Expr | None:
        if not part.has(_LANE) or part == _LANE:
            return sympy.Integer(part == _LANE)
        if isinstance(part, (FloorDiv, ModularIndexing)):
            inner = None if any(x.has(_LANE) for x in part.args[1:]) else slope(part.args[0])
            is_remainder = isinstance(part, ModularIndexing) and part.args[1] == 1
            quotients.append(FloorDiv(part.args[0], part.args[1 + is_remainder]))
            return inner if is_remainder or inner is None else sympy.S.Zero
        slopes = [*map(slope, part.args)]
        if None in slopes or not (part.is_Add or part.is_Mul):
            return None
        if part.is_Add:
            return sympy.Add(*slopes)
        factor, varying = part.as_independent(_LANE)
        return factor * sympy.Add(*slopes) if varying in part.args else None

    if slope(of_lane) != 1 or not quotients:
        return None
    ends = (
        [cexpr_index(x.xreplace({_LANE: sympy.Integer(k)})) for k in (0, lanes - 1)]
        for x in quotients
    )
    return " && ".join(dict.fromkeys(f"{first} == {last}" for first, last in ends))


class _InVectors(CppKernel):
    """What all three have in common. The group of kernels sets the last three fields."""

    overrides: Any = VectorForms
    lanes: int
    routines: dict[str, None]
    only_reduces: bool

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.places: dict[Any, LanePlaces] = {}
        self.on_results = False  # after a reduction's loop, where there is one value
        # In a reduction down columns: the first column of this step, and outer, rows and columns.
        self.column: str | None = None
        self.column_shape: list[str] = []
        self._rows: dict[tuple[str, Any], str] = {}
        self._plain_loads: dict[Any, tuple[str, sympy.Expr]] = {}

    @property
    def count(self) -> str:
        """How many lanes are in use."""
        return "1"

    @property
    def mask(self) -> Any:
        return self._load_mask

    @contextlib.contextmanager
    def only_where(self, mask: Any) -> Iterator[Any]:
        outer = self._load_mask
        both = operation(OpKind.APPLY, torch.bool, "{} & {}", mask, outer).value if outer else mask
        self._load_mask = both
        try:
            yield both
        finally:
            self._load_mask = outer

    @contextlib.contextmanager
    def write_to_suffix(self) -> Iterator[None]:
        self.on_results = True
        with super().write_to_suffix():
            yield
        self.on_results = False

    def in_this_lane(self, index: sympy.Expr) -> sympy.Expr:
        return self.rename_indexing(index)

    def _across_lanes(self, index: sympy.Expr) -> tuple[int | None, sympy.Expr]:
        """The step from one lane to the next if it is fixed, and the index in `lane`."""
        return 0, index

    def place_of(self, index: sympy.Expr) -> LanePlaces:
        step, of_lane = (0, index) if self.on_results else self._across_lanes(index)

        def text(expr: sympy.Expr, lane: str) -> str:
            looked_up = (s for s in expr.free_symbols if symbol_is_type(s, SymT.TMP))
            lanes = {s: sympy.Symbol(f"{s}[{lane}]", integer=True) for s in looked_up}
            return cexpr_index(expr.xreplace(lanes))

        is_known = step is not None or any(symbol_is_type(s, SymT.TMP) for s in index.free_symbols)
        if_adjacent = None if is_known else _if_adjacent(of_lane, self.lanes)
        is_straight = step is not None and of_lane - index == step * _LANE
        return LanePlaces(text(index, "0"), step, text(of_lane, "lane"), if_adjacent, is_straight)

    def load(self, name: str, index: sympy.Expr) -> Any:
        index, buffer = self.rename_indexing(index), f"own({self.args.input(name)})"
        place, lanes, count = self.place_of(index), self.lanes, self.count
        if place.step == 0:
            line = f"broadcast<{lanes}>({buffer} + {place.first})"
        elif place.step == 1 and self.mask:
            line = f"load_where<{lanes}>({buffer} + {place.first}, {self.mask}, {count})"
        elif place.step == 1:
            line = f"load<{lanes}>({buffer} + {place.first}, {count})"
        elif place.step in SHUFFLED_STEPS and not self.mask:
            line = f"load_every<{place.step}, {lanes}>({buffer} + {place.first}, {count})"
        else:
            wanted = f"{per_lane(f'{self.mask}[lane]')}, " if self.mask else ""
            line = f"gather<{lanes}>({buffer}, {per_lane(place.of_lane)}, {wanted}{count})"
            if place.if_adjacent and not self.mask:
                adjacent = f"load<{lanes}>({buffer} + {place.first}, {count})"
                line = f"{place.if_adjacent} ? {adjacent} : {line}"
        variable: Any = self.cse.generate(self.loads, line, dtype=V.graph.get_dtype(name))
        variable.update_on_args("load", (self, name, index), {})
        variable.is_vec = place.step != 0
        if not self.mask and V.graph.get_dtype(name).itemsize >= 4:
            self._plain_loads[variable] = (buffer, index)
        return variable

    def store(self, name: str, index: sympy.Expr, value: Any, mode: Any = None) -> None:
        assert mode is None, "no form adds atomically"
        place, buffer = self.place_of(self.rename_indexing(index)), f"own({self.args.output(name)})"
        if place.step == 0:
            line = f"store_first({buffer} + {place.first}, {value});"
        elif place.step == 1:
            line = f"store({buffer} + {place.first}, {value}, {self.count});"
        else:
            line = f"scatter({buffer}, {per_lane(place.of_lane)}, {value}, {self.count});"
        self.stores.writeline(DeferredLine(name, line))

    def kept_for_block(self, construction: str) -> str:
        """An object that is worth keeping from one vector to the next, if the loop has blocks."""
        return construction

    def finds_tail(self, tails: str, place: LanePlaces) -> bool:
        """Whether the loop will find the tail once for a block, and not for each vector."""
        return False

    def _routine_call(self, tile: BlockCall, count: str, blocks: Sequence[str]) -> str:
        """The result takes the place of the first operand."""
        self.routines[tile.routine] = None
        call = f"{tile.caller}(borrowed_{tile.routine}, {count}, {blocks[0]}, {', '.join(blocks)});"
        if not tile.routine.startswith("vm"):
            return call
        self.routines[environment.MKL_THREADS] = None
        return f"{{ MklOnThisThread serial(borrowed_{environment.MKL_THREADS}); {call} }}"

    def call_routine(self, tile: BlockCall, operands: Sequence[Any]) -> str:
        blocks = [f"block{k}" for k in range(len(operands))]
        # In a loop over single elements, every lane must come out with the value.
        call = self._routine_call(tile, str(self.lanes), blocks)
        parameters = ", ".join(f"{lane_of(tile.dtype)}* {block}" for block in blocks)
        return f"on_one_vector([&]({parameters}) {{ {call} }}, {', '.join(map(str, operands))})"

    def reduction(self, dtype: torch.dtype, src_dtype: Any, kind: Any, value: Any) -> Any:
        assert isinstance(kind, Described), "only forms make reductions"
        reduce: Reduce = kind.detail
        if self.column:
            return self._go_down_columns(reduce, value)
        if (reduce.reducer, value) not in self._rows:
            self._rows[reduce.reducer, value] = self._collect_row(reduce, value)
        results = f"{self._rows[reduce.reducer, value]}_result{reduce.part}"
        line = f"splat<{self.lanes}>({results}.data[0])"
        return self.cse.generate(self.reduction_suffix, line, dtype=dtype)

    def _collect_row(self, reduce: Reduce, value: Any) -> str:
        self.is_reduction, row = True, f"row{len(self._rows)}"
        position, length = sympy.Integer(0), sympy.Integer(1)
        for variable, size in list(zip(self.itervars, self.ranges, strict=True))[
            self.reduction_depth :
        ]:
            position, length = position * size + variable, length * size
        elements = cexpr_index(length)
        if start := self._row_in_memory(value, position):
            data = row  # Inductor gives a reduction its own scope only if it has a prefix
            self.reduction_prefix.writeline(f"const auto {row} = {start};")
        else:
            data, room = f"{row}.data", _SHORT_ROW if len(self._rows) < _MOST_ROWS_ON_STACK else 0
            kind = f"Row<{lane_of(reduce.args[0].dtype)}, {room}>"
            self.reduction_prefix.writeline(f"{kind} {row}({elements});")
            self.stores.writeline(f"write_vector({data} + {cexpr_index(position)}, {value});")
        results = [f"{row}_result{part}" for part in range(reduce.parts)]
        for result in results:
            self.reduction_suffix.writeline(f"Scratch<{lane_of(reduce.dtype)}, 1> {result}(1);")
        arguments = f"{', '.join(f'{name}.data' for name in results)}, {data}, 1, {elements}"
        if reduce.parts > 1 or reduce.abreast > 1:
            self.reduction_suffix.writeline(f"{reduce.reducer}::of_rows({arguments});")
        else:
            call = f"reduce_rows<{reduce.reducer}>({arguments})"
            self.reduction_suffix.writeline(f"verdict.require({call});")
        return row

    def _row_in_memory(self, value: Any, position: sympy.Expr) -> str | None:
        """Where the row starts, if it lies in one piece and its loop overwrites nothing."""
        if value not in self._plain_loads or not self.only_reduces:
            return None
        buffer, index = self._plain_loads[value]
        start = sympy.expand(index - position)
        inner = self.itervars[self.reduction_depth :]
        if any(s in inner or symbol_is_type(s, SymT.TMP) for s in start.free_symbols):
            return None
        return f"{buffer} + {cexpr_index(start)}"

    @property
    def step(self) -> int:
        """How many elements one turn of Inductor's loop takes."""
        return 1

    def _add_to_strip(self, value: Any) -> None:
        self.stores.writelines([f"write_vector(strip.data, {value});", "strip.add();"])

    def _go_down_columns(self, reduce: Reduce, value: Any) -> Any:
        """Such a reduction has its loops to itself, so its names need no number."""
        self.is_reduction, shape = True, f"ColumnShape{{{', '.join(self.column_shape)}, threads}}"
        kind = f"Strip<Column{reduce.reducer}, {lane_of(reduce.args[0].dtype)}, {self.step}>"
        self.reduction_prefix.writeline(f"{kind} strip({shape}, {self.column});")
        self._add_to_strip(value)
        results = [f"result{part}" for part in range(reduce.parts)]
        room = f"Scratch<{lane_of(reduce.dtype)}, {self.step}>"
        self.reduction_suffix.writelines([f"{room} {result}(0);" for result in results])
        finish = f"strip.finish({', '.join(f'{result}.data' for result in results)})"
        self.reduction_suffix.writeline(f"verdict.require({finish});")
        line = f"{results[reduce.part]}.data"
        return self.cse.generate(self.reduction_suffix, line, dtype=reduce.dtype)

    def store_reduction(self, name: str, index: sympy.Expr, value: Any) -> None:
        place = f"own({self.args.output(name)}) + {cexpr_index(self.rename_indexing(index))}"
        store = "store_strip({}, {}, strip.width);" if self.column else "store_first({}, {});"
        self.reduction_suffix.writeline(DeferredLine(name, store.format(place, value)))


class ScalarLoop(_InVectors):
    """One element at a time, in every lane of a vector."""


class VectorLoop(_InVectors, CppVecKernel):
    """One vector at a time, or one block of vectors if the tiling factor is larger.

    A block is gone through once for each call of a math routine, to collect its operands, and
    then once more for the results. The C++ compiler drops what a pass does not use.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._declarations: dict[str, str] = {}
        self._before_tails: dict[str, None] = {}
        self._called: dict[tuple[Any, ...], str] = {}
        self._passes: list[tuple[IndentedBuffer, list[str], str]] = []
        self._current_pass = self.compute

    @property
    def has_blocks(self) -> bool:
        return self.tiling_factor > self.lanes

    @property
    def count(self) -> str:
        if self.on_results:
            return "1"
        if self.has_blocks:
            return "count"
        return (
            f"int({cexpr_index(self.tail_size)})" if self.tail_size else f"Full<{self.lanes}>{{}}"
        )

    @property
    def step(self) -> int:
        return self.tiling_factor

    def _add_to_strip(self, value: Any) -> None:
        self.stores.writeline(f"write_vector(strip.data + i, {value});")

    def _across_lanes(self, index: sympy.Expr) -> tuple[int | None, sympy.Expr]:
        variable = self.itervars[self.tiling_idx]
        block, self.tiling_factor = self.tiling_factor, self.lanes  # the step within one vector
        step = self._try_get_const_stride(index, variable)
        self.tiling_factor = block
        return step if step is None else int(step), index.xreplace({variable: variable + _LANE})

    def _get_vec_load_line(self, var: str, index: Any, dtype: Any, load_mask: Any = None) -> str:
        return f"load<{self.lanes}>(own({var}) + {cexpr_index(index)}, {self.count})"

    def kept_for_block(self, construction: str) -> str:
        if self.on_results or not self.has_blocks:
            return construction
        return self._declarations.setdefault(construction, f"kept{len(self._declarations)}")

    def finds_tail(self, tails: str, place: LanePlaces) -> bool:
        is_looked_up = "[" in place.first
        if self.on_results or not self.has_blocks or is_looked_up or not place.is_straight:
            return False
        search = f"before_tail({tails}, {place.first}, {place.step}, length)"
        self._before_tails[self.kept_for_block(search)] = None
        return True

    def call_routine(self, tile: BlockCall, operands: Sequence[Any]) -> str:
        key = (tile.routine, *operands)
        if key not in self._called and self.has_blocks and self.compute is self._current_pass:
            blocks = []
            for _ in operands:
                number, size = len(self._declarations), self.tiling_factor
                room = f"Scratch<{lane_of(tile.dtype)}, {size * (number < _MOST_BLOCKS_ON_STACK)}>"
                blocks.append(f"{self.kept_for_block(f'{room}({size} /* {number} */)')}.data")
            pairs = zip(blocks, operands, strict=True)
            spills = [f"write_vector({block} + i, {operand});" for block, operand in pairs]
            self._passes.append((self.compute, spills, self._routine_call(tile, "length", blocks)))
            self.compute = self._current_pass = IndentedBuffer()
            vector = f"Vec<{lane_of(tile.dtype)}, {self.lanes}>"
            self._called[key] = f"read_vector<{vector}>({blocks[0]} + i)"
        return self._called.get(key) or super().call_routine(tile, operands)

    def gen_body(self, code: Any = None) -> Any:
        if not self.has_blocks:
            return super().gen_body(code)
        code, computed = BracesBuffer(), [self.loads]
        variable = self.itervars[self.tiling_idx]
        code.writeline(f"const int64_t first = {variable}, length = {cexpr_index(self.num_elems)};")
        code.writelines([f"auto {name} = {made};" for made, name in self._declarations.items()])
        for compute, spills, call in self._passes:
            computed.append(compute)
            self._write_pass(code, computed, spills)
            code.writeline(call)
        self._write_pass(code, [*computed, self.compute, self.stores], [])
        code.writelines(["strip.add();"] if self.column else [])
        return code

    def _write_pass(self, code: Any, buffers: Sequence[Any], spills: list[str]) -> None:
        length = sympy.sympify(self.num_elems)
        is_whole = length.is_Integer and length % self.lanes == 0 and not self._before_tails
        if is_whole:
            code.writeline(f"for (int64_t i = 0; i < length; i += {self.lanes})")
        else:
            plain = f"std::min({{{', '.join(['length', *self._before_tails])}}})"
            opening = f"each_vector_of_block<{self.lanes}>(length, {plain}, "
            code.writeline(f"{opening}[&](int64_t i, auto count) SAFE_LAMBDA")
        with code.indent():
            code.writelines([f"constexpr Full<{self.lanes}> count;"] if is_whole else [])
            code.writeline(f"const int64_t {self.itervars[self.tiling_idx]} = first + i;")
            for buffer in buffers:
                code.splice(buffer)
            code.writelines(spills)
        code.writelines([] if is_whole else [");"])


class SquareLoop(CppTile2DKernel, VectorLoop):
    """Square tiles, which are turned where a tensor lies across the loop."""

    overrides = VectorForms  # type: ignore[assignment]

    def in_this_lane(self, index: sympy.Expr) -> sympy.Expr:
        return self.transform_indexing(self.rename_indexing(index))

    def store(self, name: str, index: sympy.Expr, value: Any, mode: Any = None) -> None:
        index = self.rename_indexing(index)
        if not self.need_vec_transpose(index):
            return VectorLoop.store(self, name, self.transform_indexing(index), value, mode)
        square = self.gen_transposed_tile_load_store(name, self.args.output(name), index, True)
        row = cexpr_index(self.inner_itervar() * self.num_elems)
        line = f"store(own({square}) + {row}, {value}, {self.count});"
        self.stores.writeline(DeferredLine(name, line))
