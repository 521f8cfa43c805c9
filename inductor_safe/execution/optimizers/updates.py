"""Sorts an update's parameters into sets that get the same arithmetic, and runs it on each."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from inductor_safe.capture.refusal import summary
from inductor_safe.compat.core import (
    function_mode_stack,
    get_current_dispatch_mode,
    in_function_transform,
    reinterpret_tensor,
)
from inductor_safe.decisions import Cause, log, record
from inductor_safe.engines.interface import Engine, Program
from inductor_safe.errors import InductorSafeError, MismatchWarning
from inductor_safe.execution.optimizers.update_graph import NotElementwise, UpdateRecorder, graph_of
from inductor_safe.fallback.fallback import Fallback, because
from inductor_safe.host import interruptions, jobs
from inductor_safe.host.plain_eager import plain_eager
from inductor_safe.tensors.bits import same_bits

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_OTHER_PATHS = ("fused", "capturable", "differentiable", "has_complex", "has_sparse_grad")
# In elements: what eager's calls cost for each parameter, and what it costs to record them once.
_COST_OF_A_PARAMETER, _COST_OF_RECORDING = 10_000, 250_000
_CHECKED_ELEMENTS = 40_003


@dataclass(frozen=True)
class Update:
    """One call of a function such as `torch.optim.adam.adam`, which takes lists in step."""

    function: Callable[..., None]
    lists: Sequence[list[Any]]
    options: dict[str, Any]
    counts_steps: bool  # the last list holds the counts

    def row(self, index: int) -> list[Any]:
        return [items[index] for items in self.lists if items]

    def run_on(self, rows: Sequence[Sequence[Tensor]]) -> None:
        columns = iter(zip(*rows, strict=True))
        lists = [list(next(columns)) if items else [] for items in self.lists]
        self.function(*lists, **self.options)


class FusedUpdates:
    def __init__(self, engine: Engine, on_mismatch: str, on_fallback: str) -> None:
        self._engine, self._on_mismatch, self._on_fallback = engine, on_mismatch, on_fallback
        self._programs: dict[Any, Program | None] = {}

    def run(self, update: Update) -> None:
        sets = _sets(update)
        if sets is None:
            update.function(*update.lists, **update.options)
            return
        for kind, rows in sets.items():
            saved = sum(row[0].numel() + _COST_OF_A_PARAMETER for row in rows)
            if kind is None or saved < _COST_OF_RECORDING or not self._fuse(update, rows):
                update.run_on(rows)

    def _fuse(self, update: Update, rows: list[list[Tensor]]) -> bool:
        count, dtype = len(rows[0]) - update.counts_steps, rows[0][0].dtype
        stand_ins = [torch.ones(2, dtype=dtype, device="cpu") for _ in range(count)]
        steps = [step.clone() for step in rows[0][count:]]
        try:
            with UpdateRecorder(stand_ins) as recorder:
                update.run_on([[*stand_ins, *steps]])
        except (NotElementwise, RuntimeError) as error:  # eager's own error is raised by its run
            if interruptions.comes_from_a_handler(error):
                raise
            log.debug("an optimizer's update runs eagerly: %s", error)
            return False
        key = (dtype, count, *recorder.calls)
        if key not in self._programs:
            with interruptions.delivered():
                self._programs[key] = self._build(update, recorder, rows, count)
        program = self._programs[key]
        if program is None:
            return False
        for row in rows:
            size = (row[0].numel(),)
            program([*recorder.given, *(reinterpret_tensor(x, size, (1,), 0) for x in row[:count])])
        written = {args[0].number for op, args, _ in recorder.calls if op._schema.is_mutable}
        written &= set(range(count))
        torch.autograd.graph.increment_version([row[k] for row in rows for k in written])
        for row in rows if steps else ():
            row[-1].copy_(steps[0])
        return True

    def _build(
        self, update: Update, recorder: UpdateRecorder, rows: list[list[Tensor]], count: int
    ) -> Program | None:
        def compile_update() -> Program:
            with plain_eager():
                graph = graph_of(recorder, rows[0][0].dtype, count)
            return self._engine.compile(graph, "inference")

        fallback = Fallback(GraphModule({}, Graph()), self._on_fallback)
        try:
            program = jobs.run(
                compile_update, f"compiling the update of {update.function.__name__}"
            )
        except Exception as error:
            if self._on_mismatch == "raise":
                raise
            fallback.announce(because(Cause.COMPILE_FAILED, summary(error)))
            return None
        record(program.decisions)
        row = max(rows, key=lambda row: row[0].numel())
        size = (min(row[0].numel(), _CHECKED_ELEMENTS),)
        ours, eager = (
            [reinterpret_tensor(x, size, (1,), 0).clone() for x in row[:count]] for _ in "ab"
        )
        program([*recorder.given, *ours])
        update.run_on([[*eager, *(step.clone() for step in row[count:])]])
        if all(map(same_bits, ours, eager)):
            return program
        message = f"the fused update of {update.function.__name__} differs from eager's"
        if self._on_mismatch == "raise":
            raise InductorSafeError(message)
        warning = MismatchWarning(f"{message}, so it runs eagerly")
        fallback.announce(because(Cause.MISMATCH, message), warning)
        return None


def _sets(update: Update) -> dict[Any, list[list[Tensor]]] | None:
    """The rows by dtype and count of steps, and under None those that only eager can update."""
    options = update.options
    if any(map(options.get, _OTHER_PATHS)) or options.get("grad_scale") is not None:
        return None
    is_watched = get_current_dispatch_mode() or _has_users_function_mode()
    if is_watched or in_function_transform() or torch.is_grad_enabled():
        return None
    sets: dict[Any, list[list[Tensor]]] = defaultdict(list)
    spans = []
    for index in range(len(update.lists[0])):
        row = update.row(index)
        # SGD's first step makes its momentum, and hands it back in the list.
        if not all(type(x) in (Tensor, torch.nn.Parameter) and _is_plain(x) for x in row):
            return None
        first, vectors = row[0], row[: len(row) - update.counts_steps]
        layout = (first.dtype, first.shape, first.stride())
        is_alike = all((x.dtype, x.shape, x.stride()) == layout for x in vectors)
        if not all(map(_is_dense, [first] if is_alike else vectors)):
            return None
        spans += [(x.data_ptr(), x.nbytes) for x in row]
        steps = tuple((step.dtype, step.shape, step.item()) for step in row[len(vectors) :])
        can_fuse = is_alike and first.dtype in _DTYPES and first.numel() > 1
        sets[(first.dtype, steps) if can_fuse else None].append(row)
    # With memory in common, the order of the parameters would matter.
    pairs = itertools.pairwise(sorted(spans))
    return None if any(start + size > after for (start, size), (after, _) in pairs) else sets


def _has_users_function_mode() -> bool:
    """`torch.set_default_device` is a mode too, which an update's calls pass through."""
    return any(type(mode).__module__ != "torch.utils._device" for mode in function_mode_stack())


def _is_plain(tensor: Tensor) -> bool:
    is_strided = tensor.layout == torch.strided and not tensor.is_nested
    return tensor.is_cpu and is_strided and not tensor.is_neg() and not tensor.is_inference()


def _is_dense(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return True
    inwards = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    return tensor.permute(inwards).is_contiguous()
