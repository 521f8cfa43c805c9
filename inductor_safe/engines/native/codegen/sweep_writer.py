"""Puts a kernel's stages into the template for its kind of sweep."""

from __future__ import annotations

import collections

from inductor_safe.build.templates import filled
from inductor_safe.engines.native.codegen.addresses import Addresses
from inductor_safe.engines.native.codegen.blocks import Blocks
from inductor_safe.engines.native.codegen.frame import Frame, lane_type
from inductor_safe.engines.native.codegen.layer_passes import layer_passes
from inductor_safe.engines.native.codegen.stages import schedule
from inductor_safe.engines.native.codegen.transposes import Transposed
from inductor_safe.ir.expr import ColumnSum, Reduce, Scan, cost
from inductor_safe.ir.nest import Kernel, Level

# Elements per block: enough to repay a tile call, few enough that the scratch stays in L1.
_BLOCK = 1024
# A second thread pays from about this many vector instructions' worth of elements.
_WORK_PER_THREAD = 200_000
_MOST_REDUCERS_ON_STACK = 2


def sweep_lines(kernel: Kernel, frame: Frame) -> list[str]:
    return getattr(_Sweeps(kernel, frame), f"_{kernel.domain.sweep.value}")()


def _for_strip(kind: str, name: str, k: int) -> list[str]:
    """Each reducer or scanner takes up to tens of KiB, so only the first few go on the stack."""
    if k < _MOST_REDUCERS_ON_STACK:
        return [f"Column{kind} {name}{k}(shape, column, width);"]
    room = f"{name}_room{k}"
    return [
        f"Scratch<char, 0> {room}(sizeof(Column{kind}));",
        f"if (!{room}) return false;",
        f"auto& {name}{k} = *new ({room}.data) Column{kind}(shape, column, width);",
    ]


class _Sweeps:
    def __init__(self, kernel: Kernel, frame: Frame) -> None:
        self.kernel, self.domain, self.frame = kernel, kernel.domain, frame
        self.stages, self.blocks = schedule(kernel), Blocks(frame, kernel.domain)

    @property
    def _grain(self) -> int:
        work = cost([store.value for store in self.kernel.stores]) + len(self.kernel.stores)
        return max(2 * _BLOCK, min(32 * _BLOCK, _WORK_PER_THREAD // max(work, 1)))

    @property
    def _in_shares(self) -> str:
        if self.frame.producer:
            return f"AsEpilogue{{{self.frame.producer}}}"
        overwrites = any(store.in_place for store in self.kernel.stores)
        return "in_shares_or_not_at_all" if overwrites else "in_shares"

    def _transposed(self, transposed: Transposed) -> list[str]:
        frame, length = self.frame, self.frame.size(transposed.length)
        turn = []
        for load in transposed.turned:
            head: list[str] = [f"int64_t p = (top + row) * {length} + column, run = 1;"]
            offset = Addresses(frame, head, None).at_start(load.index)
            start = f"[&](int64_t row) SAFE_LAMBDA {{ {' '.join(head)} return {offset}; }}"
            tensor = f"{frame.buffers[load.buffer]}, {start}, {frame.size(load.index.step)}"
            turn.append(f"read_patch({frame.scratch(Level.ELEMENT, load)}, {tensor}, rows, width);")
        self.blocks.in_scratch[Level.ELEMENT].update(transposed.turned)
        return filled(
            "loops/transposed",
            rows=frame.size(transposed.rows),
            length=length,
            grain=str(self._grain),
            in_shares=self._in_shares,
            turn=turn,
            stages=self.blocks.stage_lines(self.stages),
            setup=self.blocks.setup({Level.ELEMENT: "patch_rows * patch_columns"}),
        )

    def _flat(self) -> list[str]:
        if self.frame.transposed:
            return self._transposed(self.frame.transposed)
        stages = self.blocks.stage_lines(self.stages)
        return filled(
            "loops/flat",
            elements=self.frame.size(self.domain.elements),
            grain=str(self._grain),
            in_shares=self._in_shares,
            block=str(_BLOCK) if self.frame.slots else "last - first",
            stages=stages,
            setup=self.blocks.setup({Level.ELEMENT: _BLOCK}),
        )

    def _block_of_rows(self) -> tuple[str, dict[Level, int | str]]:
        """How many rows go into a block, and the room that it needs."""
        length = self.domain.length
        calls = [call for stage in self.stages for call in stage.calls]
        fewest = max((x.abreast for x in calls if isinstance(x, (Reduce, Scan))), default=1)
        room: dict[Level, int | str]
        if isinstance(length, int):
            rows = max(fewest, 2 * _BLOCK // length)
            rows = 1 << rows.bit_length() - 1 if rows < 16 else rows - rows % 16  # whole groups
            block_rows, room = str(rows), {Level.ELEMENT: rows * length, Level.RESULT: rows}
        else:
            block_rows = f"greater_of<int64_t>({fewest}, {2 * _BLOCK} / length)"
            room = {Level.ELEMENT: "block_rows * length", Level.RESULT: _BLOCK}
        return block_rows, room

    def _rows(self) -> list[str]:
        stages, (block_rows, room) = self.blocks.stage_lines(self.stages), self._block_of_rows()
        column_sums = self._column_sum_fields()
        return filled(
            "loops/rows_with_column_sums" if column_sums else "loops/rows",
            rows=self.frame.size(self.domain.outer),
            length=self.frame.size(self.domain.length),
            block_rows=block_rows,
            grain=str(self._grain),
            in_shares=self._in_shares,
            stages=stages,
            setup=self.blocks.setup(room),
            **column_sums,
        )

    def _column_sum_fields(self) -> dict[str, list[str]]:
        length = self.frame.size(self.domain.length)
        fields: dict[str, list[str]] = collections.defaultdict(list)
        for store in self.kernel.stores:
            if isinstance(store.value, ColumnSum):
                out, lane = self.frame.buffers[store.buffer], lane_type(store.value)
                fields["begin_column_sums"] += [
                    f"Scratch<{lane}, 0> room_{out}(parts * ColumnSums<{lane}>::room({length}));",
                    f"if (!room_{out}) return false;",
                    f"const ColumnSums<{lane}> parts_{out}(room_{out}.data, parts, {length});",
                ]
                fields["begin_part"] += [f"{lane}* const sums_{out} = parts_{out}.of_part(part);"]
                fields["finish_column_sums"] += [f"parts_{out}.finish({out});"]
        return fields

    def _two_levels(self) -> tuple[list[str], list[str], list[tuple[int, Reduce, str, str]]]:
        """The element stages, the result stages, and each reduction with its input and output."""
        elements, results = (
            self.blocks.stage_lines([stage for stage in self.stages if stage.level == level])
            for level in (Level.ELEMENT, Level.RESULT)
        )
        ends = [
            (k, r, self.blocks.block_of(Level.ELEMENT, r.args[0]), self.blocks.results_of(r))
            for k, r in enumerate(self.blocks.reductions)
        ]
        return elements, results, ends

    def _total(self) -> list[str]:
        elements, results, ends = self._two_levels()
        return filled(
            "loops/total",
            elements=self.frame.size(self.domain.elements),
            block=str(_BLOCK),
            totals=[
                f"ThreadTotals<{r.reducer}> totals{k}(__builtin_alloca(8 * slots), slots);"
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
            element_setup=self.blocks.setup({Level.ELEMENT: _BLOCK}),
            result_setup=self.blocks.setup({Level.RESULT: 1}),
        )

    def _layers(self) -> list[str]:
        blocks, size, (block_rows, room) = self.blocks, self.frame.size, self._block_of_rows()
        counts = {"layers": size(self.domain.layers), "rows": size(self.domain.outer)}
        lines = []
        for each in layer_passes(self.kernel):
            lines += blocks.stage_lines(each.on_results)
            stages = blocks.stage_lines(each.on_elements)
            add = [self._add_layer(reduction) for reduction in each.reductions]
            lines += (
                filled("loops/layer_pass", **counts, stages=stages, add=add)
                if stages or add
                else []
            )
            blocks.in_scratch[Level.ELEMENT].clear()
            for call in each.reductions:
                blocks.in_scratch[Level.RESULT].update(map(call.with_part, range(call.parts)))
        return filled(
            "loops/layers",
            **counts,
            length=size(self.domain.length),
            block_rows=block_rows,
            grain=str(self._grain),
            passes=lines,
            setup=blocks.setup(room),
        )

    def _add_layer(self, call: Reduce) -> str:
        add = f"{call.reducer}::add_layer" if call.abreast > 1 else f"add_layer<{call.reducer}>"
        blocks = f"{self.blocks.results_of(call)}, {self.blocks.elements_of(call)}"
        return f"{add}({blocks}, last_result - first_result, length, layer);"

    def _column_fields(self) -> dict[str, str | list[str]]:
        """What both sweeps over columns need, once the stages are written."""
        domain = self.domain
        limits = (f"Column{call.reducer}::limit(shape, column)" for call in self.blocks.reductions)
        return {
            "shape": ", ".join(map(self.frame.size, (domain.outer, domain.length, domain.columns))),
            "grain": str(self._grain),
            "limits": [f"width = lesser(width, {limit} - column);" for limit in limits],
        }

    def _strips(self) -> list[str]:
        stages = self.blocks.stage_lines(self.stages)
        setup = self.blocks.setup({Level.ELEMENT: "shape.rows * widest", Level.RESULT: _BLOCK})
        return filled("loops/strips", **self._column_fields(), stages=stages, setup=setup)

    def _columns(self) -> list[str]:
        if self.frame.in_strips:
            return self._strips()
        elements, results, ends = self._two_levels()
        begun = [_for_strip(r.reducer, "reducer", k) for k, r, _, _ in ends]
        begun += [_for_strip(x.scanner, "scanner", k) for k, x in enumerate(self.blocks.scans)]
        return filled(
            "loops/columns",
            **self._column_fields(),
            begin_strips=[line for lines in begun for line in lines],
            element_stages=elements,
            add=[f"reducer{k}.add({source}, rows);" for k, _, source, _ in ends],
            finish=[f"declined |= !reducer{k}.finish({target});" for k, _, _, target in ends],
            result_stages=results,
            setup=self.blocks.setup(dict.fromkeys(Level, _BLOCK)),
        )
