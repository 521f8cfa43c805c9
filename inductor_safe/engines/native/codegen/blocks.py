"""The C++ that takes one block through its stages, and the scratch that this needs."""

from __future__ import annotations

from collections.abc import Sequence

from inductor_safe.engines.native.codegen.frame import BOUNDS, Frame, indented, lane_type
from inductor_safe.engines.native.codegen.loop import Loop
from inductor_safe.engines.native.codegen.stages import Stage, in_memory, is_same_row
from inductor_safe.host import environment
from inductor_safe.ir.dtypes import held
from inductor_safe.ir.expr import BlockCall, Expr, Load, OnBlock, Reduce, Scan
from inductor_safe.ir.nest import Domain, Level, LoopKind

_MOST_STACK_ELEMENTS = 8192
# Scratch beyond this comes from the heap, so that a kernel fits a thread with a small stack.
_MOST_STACK_BYTES = 64 * 1024


class Blocks:
    def __init__(self, frame: Frame, domain: Domain) -> None:
        self.frame, self.domain = frame, domain
        self.in_scratch: dict[Level, set[Expr]] = {level: set() for level in Level}
        self.reductions: list[Reduce] = []  # those that take their elements block by block
        self.scans: list[Scan] = []  # the same

    def stage_lines(self, stages: Sequence[Stage]) -> list[str]:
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

    def block_of(self, level: Level, expr: Expr) -> str:
        if in_memory(expr):
            assert isinstance(expr, Load)
            start = f"{self.frame.buffers[expr.buffer]} + {BOUNDS[level][0]}"
            return f"{start} + {self.frame.size(expr.index.constant)}"
        return self.frame.slot(level, expr)

    def elements_of(self, call: OnBlock) -> str:
        def operand(arg: Expr) -> str:
            if not is_same_row(call, arg, self.domain):
                return self.block_of(Level.ELEMENT, arg)
            assert isinstance(arg, Load)
            start = self.frame.size(arg.index.constant)
            return f"same_row({self.frame.buffers[arg.buffer]} + {start})"

        return ", ".join(map(operand, call.args))

    def _call(self, call: OnBlock, level: Level) -> list[str]:
        frame, (begin, end) = self.frame, BOUNDS[level]
        if isinstance(call, Scan):
            return self._scan(call)
        if isinstance(call, BlockCall):
            blocks = ", ".join(self.block_of(level, arg) for arg in call.args)
            routine, target = frame.routine(call.routine), frame.slot(level, call)
            line = f"{call.caller}({routine}, {end} - {begin}, {target}, {blocks});"
            return self._on_each_block(level, [line])
        assert isinstance(call, Reduce)
        self.in_scratch[level].update(map(call.with_part, range(call.parts)))
        if self.domain.sweep != LoopKind.ROWS:
            self.reductions.append(call)
            return self._down_the_strip(call) if frame.in_strips else []
        arguments = f"{self.results_of(call)}, {self.elements_of(call)}, {end} - {begin}, length"
        if call.parts > 1 or call.abreast > 1:
            return [f"{call.reducer}::of_rows({arguments});"]
        return [f"declined |= !reduce_rows<{call.reducer}>({arguments});"]

    def _scan(self, call: Scan) -> list[str]:
        blocks = f"{self.frame.slot(Level.ELEMENT, call)}, {self.elements_of(call)}"
        if self.domain.sweep == LoopKind.ROWS:
            return [f"{call.scanner}::along_rows({blocks}, last_result - first_result, length);"]
        if not self.frame.in_strips:
            self.scans.append(call)
            return [f"scanner{len(self.scans) - 1}.add({blocks}, rows);"]
        lines = [
            f"Column{call.scanner} scanner(shape, column, width);",
            *self._on_each_block(Level.ELEMENT, [f"scanner.add({blocks}, 1);"]),
        ]
        return ["{", *indented(lines), "}"]

    def _down_the_strip(self, call: Reduce) -> list[str]:
        add = f"reducer.add({self.block_of(Level.ELEMENT, call.args[0])}, 1);"
        lines = [
            f"Column{call.reducer} reducer(shape, column, width);",
            *self._on_each_block(Level.ELEMENT, [add]),
            f"declined |= !reducer.finish({self.results_of(call)});",
        ]
        return ["{", *indented(lines), "}"]

    def results_of(self, call: Reduce) -> str:
        parts = map(call.with_part, range(call.parts))
        return ", ".join(self.frame.slot(Level.RESULT, part) for part in parts)

    def setup(self, room: dict[Level, int | str]) -> list[str]:
        """Declares what the stages named, so it is asked for after them."""
        lines, free = [], _MOST_STACK_BYTES
        for (level, expr), name in self.frame.slots.items():
            if level in room:
                size = room[level]
                on_stack = size if isinstance(size, int) and size <= _MOST_STACK_ELEMENTS else 0
                on_stack = on_stack if on_stack * held(expr.dtype).itemsize <= free else 0
                free -= on_stack * held(expr.dtype).itemsize
                lines.append(f"Scratch<{lane_type(expr)}, {on_stack}> {name}({size});")
                lines += [] if on_stack else [f"if (!{name}) return false;"]
        lines += [f"Tails {name}({arguments});" for arguments, name in self.frame.tails.items()]
        if any(name.startswith("vm") for name in self.frame.routines):
            lines.append(f"MklOnThisThread serial({self.frame.routine(environment.MKL_THREADS)});")
        return lines
