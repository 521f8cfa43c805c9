"""The C++ of one kernel: its stages, inside the template for its kind of sweep."""

from __future__ import annotations

import functools
import hashlib
import itertools
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import sympy

from inductor_safe import environment
from inductor_safe.codegen.addresses import Addresses
from inductor_safe.codegen.frame import BOUNDS, Frame, indented, lane_type
from inductor_safe.codegen.loop import Loop
from inductor_safe.codegen.patches import Patches
from inductor_safe.codegen.stages import Stage, in_memory, schedule
from inductor_safe.ir.dtypes import CPP_TYPES, short_name
from inductor_safe.ir.expr import Expr, Load, Reduce, Tile, cost
from inductor_safe.ir.layout import Layout
from inductor_safe.ir.nest import Kernel, Level, Sweep
from inductor_safe.ir.sizes import Hints

# Elements per block: enough to repay a tile call, few enough that the scratch stays in L1.
_BLOCK = 1024
_MOST_STACK_ELEMENTS = 8192
# A second thread pays from about this many vector instructions' worth of elements.
_WORK_PER_THREAD = 200_000
_NAME = "KERNEL_NAME"


@dataclass(frozen=True)
class KernelSource:
    name: str
    text: str
    routines: tuple[str, ...]
    # The call is `kernel(*inputs, *outputs, *numbers)`.
    numbers: tuple[sympy.Expr, ...]


@functools.cache
def template(name: str) -> list[str]:
    """A template's lines, without its opening comment."""
    lines = (environment.templates_dir() / f"{name}.cpp.in").read_text().splitlines()
    return list(itertools.dropwhile(lambda line: line.startswith("//"), lines))


def filled(name: str, /, **fields: str | Sequence[str]) -> list[str]:
    """A field that stands alone on its line takes a list of lines, indented as it is."""
    texts = {key: value for key, value in fields.items() if isinstance(value, str)}
    lines = []
    for line in template(name):
        block = fields.get(line.strip().removeprefix("$"))
        if block is None or isinstance(block, str):
            lines.append(string.Template(line).substitute(texts))
        else:
            lines += [line[: line.index("$")] + part for part in block]
    return lines


def generate(kernel: Kernel, hints: Hints) -> KernelSource:
    writer = _Writer(kernel, hints)
    text = "\n".join(writer.lines()) + "\n"
    name = f"kernel_{hashlib.sha256(text.encode()).hexdigest()[:10]}"
    frame = writer.frame
    return KernelSource(name, text.replace(_NAME, name), (*frame.routines,), (*frame.numbers,))


class _Writer:
    def __init__(self, kernel: Kernel, hints: Hints) -> None:
        self.kernel, self.domain, self.frame = kernel, kernel.domain, Frame(kernel, hints)
        self.stages = schedule(kernel)
        self.in_scratch: dict[Level, set[Expr]] = {level: set() for level in Level}
        self.reductions: list[Reduce] = []  # those that take their elements block by block

    def lines(self) -> list[str]:
        frame, kernel = self.frame, self.kernel
        sweep = getattr(self, f"_{self.domain.sweep.value}")()
        tensors = [*self._inputs(), *self._outputs(), *self._overlap_checks()]
        elements = frame.size(self.domain.elements)
        first_number = len(kernel.inputs) + len(kernel.outputs)
        numbers = [
            f"const double {name} = PyFloat_AsDouble(arguments[{k}]);"
            if number.is_integer is False
            else f"const int64_t {name} = PyLong_AsLongLong(arguments[{k}]);"
            for k, (number, name) in enumerate(frame.numbers.items(), first_number)
        ]
        numbers += ["if (!numbers_fit()) return false;"] if numbers else []
        return filled(
            "kernel", name=_NAME, numbers=numbers, tensors=tensors, elements=elements, sweep=sweep
        )

    def _inputs(self) -> Iterator[str]:
        written = {store.buffer for store in self.kernel.stores}
        for k, (name, layout) in enumerate(self.kernel.inputs.items()):
            pairs = zip(layout.sizes, layout.strides, strict=True)
            traced = ", ".join(self.frame.size(number) for pair in pairs for number in pair)
            data = f"data_if(arguments[{k}], {_dtype_code(layout)}, {{{traced}}})"
            yield from self._pointer(name, layout, data, "" if name in written else "const ")

    def _outputs(self) -> Iterator[str]:
        for k, (name, layout) in enumerate(self.kernel.outputs.items(), len(self.kernel.inputs)):
            yield from self._pointer(name, layout, f"data_of(arguments[{k}])", "")

    def _pointer(self, name: str, layout: Layout, data: str, const: str) -> Iterator[str]:
        pointer = self.frame.buffers[name]
        yield f"const auto {pointer} = static_cast<{const}{CPP_TYPES[layout.dtype]}*>({data});"
        yield f"if (!{pointer}) return false;"

    def _overlap_checks(self) -> Iterator[str]:
        def extent(name: str) -> str:
            layout = self.kernel.inputs[name]
            return f"{self.frame.buffers[name]}, {self.frame.size(layout.span)}"

        for store in self.kernel.stores:
            for other in self.kernel.inputs if store.in_place else ():
                if other != store.buffer:
                    yield f"if (!apart({extent(store.buffer)}, {extent(other)})) return false;"

    def _stage_lines(self, stages: Sequence[Stage]) -> list[str]:
        lines = []
        for stage in stages:
            there = self.in_scratch[stage.level]
            for call in stage.calls:
                if call not in there:
                    lines += self._call(call, stage.level)
                    there.add(call)
            if stage.roots:
                loop = Loop(self.frame, stage, frozenset(there))
                lines += self._on_each_block(stage.level, loop.lines())
            there.update(stage.spills)
        return lines

    def _on_each_block(self, level: Level, lines: list[str]) -> list[str]:
        if not self.frame.goes_by_row(level):
            return lines
        opening = "each_row([&](int64_t begin, int64_t end, int64_t above) SAFE_LAMBDA {"
        return [opening, *indented(lines), "});"]

    def _block_of(self, level: Level, expr: Expr) -> str:
        if in_memory(expr):
            assert isinstance(expr, Load)
            start = f"{self.frame.buffers[expr.buffer]} + {BOUNDS[level][0]}"
            return f"{start} + {self.frame.size(expr.index.constant)}"
        return self.frame.slot(level, expr)

    def _call(self, call: Tile | Reduce, level: Level) -> list[str]:
        frame, (begin, end) = self.frame, BOUNDS[level]
        if isinstance(call, Tile):
            blocks = ", ".join(self._block_of(level, arg) for arg in call.args)
            routine, target = frame.routine(call.routine), frame.slot(level, call)
            line = f"{call.caller}({routine}, {end} - {begin}, {target}, {blocks});"
            return self._on_each_block(level, [line])
        self.in_scratch[level].update(map(call.with_part, range(call.parts)))
        if self.domain.sweep != Sweep.ROWS:
            self.reductions.append(call)
            return self._down_the_strip(call) if frame.in_strips else []
        source = self._block_of(Level.ELEMENT, call.args[0])
        arguments = f"{self._results_of(call)}, {source}, {end} - {begin}, length"
        if call.parts > 1 or call.abreast > 1:
            return [f"{call.reducer}::of_rows({arguments});"]
        return [f"declined |= !reduce_rows<{call.reducer}>({arguments});"]

    def _down_the_strip(self, call: Reduce) -> list[str]:
        add = f"reducer.add({self._block_of(Level.ELEMENT, call.args[0])}, 1);"
        lines = [
            f"Column{call.reducer} reducer(shape, column, width);",
            *self._on_each_block(Level.ELEMENT, [add]),
            f"declined |= !reducer.finish({self._results_of(call)});",
        ]
        return ["{", *indented(lines), "}"]

    def _results_of(self, call: Reduce) -> str:
        parts = map(call.with_part, range(call.parts))
        return ", ".join(self.frame.slot(Level.RESULT, part) for part in parts)

    def _setup(self, room: dict[Level, int | str]) -> list[str]:
        """Declares what the stages named, so it is asked for after them."""
        lines = []
        for (level, expr), name in self.frame.slots.items():
            if level in room:
                size = room[level]
                on_stack = size if isinstance(size, int) and size <= _MOST_STACK_ELEMENTS else 0
                lines.append(f"Scratch<{lane_type(expr)}, {on_stack}> {name}({size});")
                lines += [] if on_stack else [f"if (!{name}) return false;"]
        lines += [f"Tails {name}({arguments});" for arguments, name in self.frame.tails.items()]
        if any(name.startswith("vm") for name in self.frame.routines):
            lines.append(f"MklOnThisThread serial({self.frame.routine(environment.MKL_THREADS)});")
        return lines

    @property
    def _grain(self) -> int:
        work = cost([store.value for store in self.kernel.stores]) + len(self.kernel.stores)
        return max(2 * _BLOCK, min(32 * _BLOCK, _WORK_PER_THREAD // max(work, 1)))

    @property
    def _in_shares(self) -> str:
        overwrites = any(store.in_place for store in self.kernel.stores)
        return "in_shares_or_not_at_all" if overwrites else "in_shares"

    def _patches(self, patches: Patches) -> list[str]:
        frame, length = self.frame, self.frame.size(patches.length)
        turn = []
        for load in patches.turned:
            head: list[str] = [f"int64_t p = (top + row) * {length} + column, run = 1;"]
            offset = Addresses(frame, head, None).at_start(load.index)
            start = f"[&](int64_t row) SAFE_LAMBDA {{ {' '.join(head)} return {offset}; }}"
            tensor = f"{frame.buffers[load.buffer]}, {start}, {frame.size(load.index.step)}"
            turn.append(f"read_patch({frame.scratch(Level.ELEMENT, load)}, {tensor}, rows, width);")
        self.in_scratch[Level.ELEMENT].update(patches.turned)
        return filled(
            "patches",
            rows=frame.size(patches.rows),
            length=length,
            grain=str(self._grain),
            in_shares=self._in_shares,
            turn=turn,
            stages=self._stage_lines(self.stages),
            setup=self._setup({Level.ELEMENT: "patch_rows * patch_columns"}),
        )

    def _flat(self) -> list[str]:
        if self.frame.patches:
            return self._patches(self.frame.patches)
        stages = self._stage_lines(self.stages)
        return filled(
            "flat",
            elements=self.frame.size(self.domain.elements),
            grain=str(self._grain),
            in_shares=self._in_shares,
            block=str(_BLOCK) if self.frame.slots else "last - first",
            stages=stages,
            setup=self._setup({Level.ELEMENT: _BLOCK}),
        )

    def _block_of_rows(self) -> tuple[str, dict[Level, int | str]]:
        """How many rows go into a block, and the room that it needs."""
        length = self.domain.length
        calls = [call for stage in self.stages for call in stage.calls]
        fewest = max((call.abreast for call in calls if isinstance(call, Reduce)), default=1)
        room: dict[Level, int | str]
        if isinstance(length, int):
            rows = max(fewest, 2 * _BLOCK // length)
            rows -= rows % max(8, fewest) if rows > 8 else 0
            block_rows, room = str(rows), {Level.ELEMENT: rows * length, Level.RESULT: rows}
        else:
            block_rows = f"greater_of<int64_t>({fewest}, {2 * _BLOCK} / length)"
            room = {Level.ELEMENT: "block_rows * length", Level.RESULT: _BLOCK}
        return block_rows, room

    def _rows(self) -> list[str]:
        stages, (block_rows, room) = self._stage_lines(self.stages), self._block_of_rows()
        return filled(
            "rows",
            rows=self.frame.size(self.domain.outer),
            length=self.frame.size(self.domain.length),
            block_rows=block_rows,
            grain=str(self._grain),
            in_shares=self._in_shares,
            stages=stages,
            setup=self._setup(room),
        )

    def _two_levels(self) -> tuple[list[str], list[str], list[tuple[int, Reduce, str, str]]]:
        """The element stages, the result stages, and each reduction with its input and output."""
        elements, results = (
            self._stage_lines([stage for stage in self.stages if stage.level == level])
            for level in (Level.ELEMENT, Level.RESULT)
        )
        ends = [
            (k, r, self._block_of(Level.ELEMENT, r.args[0]), self._results_of(r))
            for k, r in enumerate(self.reductions)
        ]
        return elements, results, ends

    def _total(self) -> list[str]:
        elements, results, ends = self._two_levels()
        return filled(
            "total",
            elements=self.frame.size(self.domain.elements),
            block=str(_BLOCK),
            totals=[
                f"ThreadTotals<{r.reducer}> totals{k}(__builtin_alloca(8 * threads), threads);"
                for k, r, _, _ in ends
            ],
            begin_shares=[f"{r.reducer} reducer{k}(last - first);" for k, r, _, _ in ends],
            element_stages=elements,
            add=[f"reducer{k}.add({source}, end - begin);" for k, _, source, _ in ends],
            end_shares=[
                f"declined |= !totals{k}.keep(first / share, reducer{k});" for k, *_ in ends
            ],
            combine=[
                f"declined |= !totals{k}.combine({target}, shares);" for k, _, _, target in ends
            ],
            result_stages=results,
            element_setup=self._setup({Level.ELEMENT: _BLOCK}),
            result_setup=self._setup({Level.RESULT: 1}),
        )

    def _layers(self) -> list[str]:
        (elements, results, ends), (block_rows, room) = self._two_levels(), self._block_of_rows()
        block = "last_result - first_result, length, layer"
        return filled(
            "layers",
            layers=self.frame.size(self.domain.layers),
            rows=self.frame.size(self.domain.outer),
            length=self.frame.size(self.domain.length),
            block_rows=block_rows,
            grain=str(self._grain),
            element_stages=elements,
            add=[f"add_layer<{r.reducer}>({to}, {source}, {block});" for _, r, source, to in ends],
            result_stages=results,
            setup=self._setup(room),
        )

    def _column_fields(self) -> dict[str, str | list[str]]:
        """What both sweeps over columns need, once the stages are written."""
        domain = self.domain
        limits = (f"Column{call.reducer}::limit(shape, column)" for call in self.reductions)
        return {
            "shape": ", ".join(map(self.frame.size, (domain.outer, domain.length, domain.columns))),
            "grain": str(self._grain),
            "limits": [f"width = lesser(width, {limit} - column);" for limit in limits],
        }

    def _strips(self) -> list[str]:
        stages = self._stage_lines(self.stages)
        setup = self._setup({Level.ELEMENT: "shape.rows * widest", Level.RESULT: _BLOCK})
        return filled("strips", **self._column_fields(), stages=stages, setup=setup)

    def _columns(self) -> list[str]:
        if self.frame.in_strips:
            return self._strips()
        elements, results, ends = self._two_levels()
        return filled(
            "columns",
            **self._column_fields(),
            begin_strips=[
                f"Column{r.reducer} reducer{k}(shape, column, width);" for k, r, _, _ in ends
            ],
            element_stages=elements,
            add=[f"reducer{k}.add({source}, rows);" for k, _, source, _ in ends],
            finish=[f"declined |= !reducer{k}.finish({target});" for k, _, _, target in ends],
            result_stages=results,
            setup=self._setup(dict.fromkeys(Level, _BLOCK)),
        )


def _dtype_code(layout: Layout) -> int:
    return getattr(environment.libtorch(), f"aoti_torch_dtype_{short_name(layout.dtype)}")()
