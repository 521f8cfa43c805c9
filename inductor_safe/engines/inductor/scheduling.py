"""Inductor's scheduler and `CppScheduling`, told to generate our loops."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from inductor_safe.build.templates import filled
from inductor_safe.compat.inductor import (
    CppKernelProxy,
    CppScheduling,
    KernelGroup,
    KernelOpStats,
    LocalBufferContext,
    ParallelDepth,
    Placeholder,
    Scheduler,
    TilingSelect,
    V,
    body_of,
    seeing,
)
from inductor_safe.compat.stock import inductor_config
from inductor_safe.engines.inductor.loops import ScalarLoop, SquareLoop, VectorLoop
from inductor_safe.engines.inductor.operations import TAKES_INDICES, OpKind
from inductor_safe.engines.inductor.segments import NOTHING_WRITTEN

# Elements per block: enough to repay a call of a math routine, few enough to stay in L1.
_BLOCK = 512
# Columns per strip: narrow enough that a few hundred columns occupy several threads.
_STRIP = 256
# Along a loop this short, vectors would be mostly empty.
_SHORT_LOOP = 4
_REGION_OPENS = re.compile(r"^( *)#pragma omp parallel\b.*\n *\{\n", re.MULTILINE)


def _operations(nodes: Sequence[Any]) -> Iterator[torch.fx.Node]:
    for body in map(body_of, nodes):
        for block in (body.root_block, *body.subblocks.values()):
            yield from block.graph.nodes


def _dtype_of(op: torch.fx.Node) -> Any:
    if op.target in ("load", "store", "store_reduction"):
        return V.graph.get_dtype(op.args[1])
    if op.target == "index_expr":
        is_vector = any(user.kwargs.get("constraints") not in TAKES_INDICES for user in op.users)
        return op.args[-1] if is_vector else None
    return op.kwargs.get("dtype")


def _goes_down_columns(node: Any) -> bool:
    parts = [part for part in node.get_nodes() if part.is_reduction()]
    return _column_loop(parts) is not None


def _column_loop(nodes: Sequence[Any]) -> int | None:
    """In a reduction down columns, the loop that goes across them."""
    for op in _operations(nodes):
        if op.kwargs.get("constraints") == OpKind.COLUMN.value:
            body, column = body_of(nodes[0]), op.all_input_nodes[2]
            return body.iter_vars.index(body.indexing_exprs[column.all_input_nodes[1].args[0]])
    return None


@dataclass
class Tiling(TilingSelect):
    """Inductor chooses the loops to vectorise. How many elements they take is up to us."""

    lanes: int
    in_blocks: bool
    shared_loops: int  # how many outer loops this nest shares with a reduction
    column_loop: int | None

    @classmethod
    def of(cls, nodes: Sequence[Any], register_bytes: int, shared_loops: int) -> Tiling:
        operations = list(_operations(nodes))
        sizes = [dtype.itemsize for op in operations if (dtype := _dtype_of(op))]
        kinds = {op.kwargs.get("constraints") for op in operations}
        in_blocks = bool(kinds & {OpKind.TILE.value, OpKind.IN_TAIL.value})
        return cls(register_bytes // max(4, *sizes), in_blocks, shared_loops, _column_loop(nodes))

    def select_tiling(self, functions: Any, sizes: Any) -> tuple[list[int], list[int], Any]:
        if self.column_loop is not None:
            return [_STRIP], [self.column_loop], KernelOpStats()
        kept, reduced = max(sizes, key=lambda pair: len(pair[1]))
        lengths = [*kept, *reduced]
        context = V.local_buffer_context
        if len(lengths) <= self.shared_loops:
            return [], [], KernelOpStats()  # tiled, these loops could no longer be shared
        if (
            reduced
            or self.shared_loops
            or (isinstance(context, LocalBufferContext) and context.local_buffers)
        ):
            loops = [len(lengths) - 1]  # a row is collected, or kept, one at a time
        else:
            loops = self._select_tiling_indices(functions, sizes, self.lanes)
            is_long = [not (n.is_Integer and n < _SHORT_LOOP) for n in lengths]
            if not all(is_long[loop] for loop in loops) and any(is_long):
                preferred = [loop for loop in loops if is_long[loop]]
                loops = preferred or [max(k for k, long in enumerate(is_long) if long)]
        if self.in_blocks:
            return [_BLOCK], loops[-1:], KernelOpStats()
        return [self.lanes] * len(loops), loops, KernelOpStats()


class LoopChooser(CppKernelProxy):
    kernel_cls, vec_kernel_cls, tile2d_kernel_cls = ScalarLoop, VectorLoop, SquareLoop

    def legalize_lowp_fp_dtype(self, nodes: Any) -> None:
        """Forms round to 16 bits wherever ATen does. Inductor would add and drop casts."""

    def codegen_nodes(self, nodes: Any) -> None:
        bits = self.picked_vec_isa.bit_width() if self.picked_vec_isa else 128
        self.tiling = Tiling.of(nodes, bits // 8, self.kernel_group.shared_loops)
        self.kernel_group.lanes = self.tiling.lanes
        self.kernel_group.only_reduces = all(node.is_reduction() for node in nodes)
        super().codegen_nodes(nodes)

    def codegen_functions(self, functions: Any, sizes: Any) -> None:
        stock = CppKernelProxy.codegen_functions
        # The last strip must be a strip too, however few columns it has.
        options = {} if self.tiling.column_loop is None else {"cpp.enable_loop_tail_vec": True}
        with inductor_config.patch(options):
            seeing(stock, TilingSelect=lambda: self.tiling)(self, functions, sizes)

    def decide_parallel_depth(self, max_parallel_depth: Any, threads: int) -> Any:
        """A row is never split between threads."""
        if max_parallel_depth.start_depth >= self.reduction_depth:
            outer = min(self.reduction_depth, 1)
            max_parallel_depth = ParallelDepth(parallel_depth=outer, start_depth=0)
        return super().decide_parallel_depth(max_parallel_depth, threads)


class ExactGroup(KernelGroup):
    """The loops that go into one C++ function."""

    def __init__(self) -> None:
        super().__init__()
        self.lanes = self.shared_loops = 0
        self.only_reduces = False
        self.routines: dict[str, None] = {}

    def new_kernel(self, kind: Any, *arguments: Any) -> Any:
        kernel = super().new_kernel(kind, *arguments)
        kernel.lanes, kernel.routines = self.lanes, self.routines
        kernel.only_reduces = self.only_reduces
        return kernel

    def codegen_group(self, name: str | None = None) -> str:
        self.stack.close()
        if not self.scheduled_nodes:
            return ""
        first_checks, loops = self._minding_denormals(self.loops_code.getvalue())
        lines = filled(
            "inductor/kernel",
            name=name or str(Placeholder.KERNEL_NAME),
            arguments=", ".join(self.args.cpp_argdefs()[0]),
            routines=[f'static void* const borrowed_{r} = borrow("{r}");' for r in self.routines],
            aliases=[f"auto {old} = {new};" for old, new in self.args.aliases()],
            first_checks=first_checks,
            loops=loops.splitlines(),
        )
        return "\n".join(lines) + "\n"

    def _minding_denormals(self, loops: str) -> tuple[list[str], str]:
        """A thread that was started while denormals were flushed goes on flushing them."""
        if not V.graph.segment.writes_to_inputs:
            return [], _REGION_OPENS.sub(
                r"\g<0>\1    verdict.require(!flushes_denormals());\n", loops
            )
        if V.graph.kernels:
            return [], loops  # the segment's first kernel has asked, while it still could decline
        more_follow = self.get_num_args() > CppScheduling.MAX_FUSED_KERNEL_ARGS_NUM
        who = "team_" if more_follow or _REGION_OPENS.search(loops) else ""
        return [f'if ({who}flushes_denormals()) decline_call("{NOTHING_WRITTEN}");'], loops


class ExactScheduling(CppScheduling):
    kernel_proxy_cls = LoopChooser

    def reset_kernel_group(self) -> None:
        self.kernel_group = ExactGroup()

    def can_fuse_horizontal(self, first: Any, second: Any) -> bool:
        is_alone = _goes_down_columns(first) or _goes_down_columns(second)
        return not is_alone and super().can_fuse_horizontal(first, second)

    def can_fuse_vertical(self, first: Any, second: Any) -> bool:
        is_alone = _goes_down_columns(first) or _goes_down_columns(second)
        return not is_alone and super().can_fuse_vertical(first, second)

    def codegen_outer_loop_node(self, node: Any) -> None:
        group = self.kernel_group
        has_rows = any(part.is_reduction() for part in node.get_nodes())
        group.shared_loops = node.outer_loop_fusion_depth if has_rows else 0
        super().codegen_outer_loop_node(node)
        group.shared_loops = 0

    def define_kernel(self, source: str, nodes: Any, kernel_args: Any = None) -> str:
        name = super().define_kernel(source, nodes, kernel_args)
        origins = {op for node in nodes for op in node.node.origins}
        V.graph.kernels.append((name, sorted(origins)))
        return name


class ExactScheduler(Scheduler):
    def create_backend(self, device: torch.device) -> ExactScheduling:
        V.graph.add_device_info(device)
        return ExactScheduling(self)
