"""One form, in one dtype and variant, on all of its probes."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

from inductor_safe.codegen.kernel import KernelSource
from inductor_safe.codegen.program import Program
from inductor_safe.codegen.wrapper import write_wrapper
from inductor_safe.decisions import CompiledGraph, KernelDeclined, listening
from inductor_safe.forms import Access, Form
from inductor_safe.forms.probes import Probe, Sample, TestedDtype
from inductor_safe.forms.variants import Variant
from inductor_safe.lowering.plan import plan_graph
from inductor_safe.lowering.selection import Selection
from inductor_safe.lowering.tensors import Tensors, tensors_in
from inductor_safe.selfcheck.samples import POINTWISE_LENGTH, sample

Arrange = Callable[[torch.Tensor], torch.Tensor]

# Rows with gaps between them have a long tail at every width of vector that ATen has.
_ROW = 128 + 63


def _in_gapped_rows(values: torch.Tensor) -> torch.Tensor:
    rows = len(values) // _ROW
    gapped = values.new_zeros(rows, _ROW + 1)[:, :_ROW]
    return gapped.copy_(values[: rows * _ROW].view(rows, _ROW))


def _strided(values: torch.Tensor) -> torch.Tensor:
    return values.new_zeros(2 * len(values))[::2].copy_(values)


@functools.lru_cache(maxsize=64)
def _tensor(spec: Sample, dtype: torch.dtype, operand: int, gapped: bool) -> torch.Tensor:
    if spec.shape is not None:
        return sample(spec.values, dtype, math.prod(spec.shape), operand).view(spec.shape)
    values = sample(spec.values, dtype, POINTWISE_LENGTH, operand)
    return _in_gapped_rows(values) if gapped or spec.gapped else values


class Trial:
    def __init__(self, form: Form, dtype: torch.dtype, variant: Variant) -> None:
        self.form, self.dtype, self.variant = form, dtype, variant
        self.graph = Graph()
        self._inputs: dict[tuple[Any, ...], Node] = {}
        self._calls: dict[Node, Probe] = {}
        for probe in form.probes:
            if probe.only is None or dtype in probe.only:
                self._add(probe, gapped=False)
        choices = Selection(self.graph, Tensors(self.graph), self._judge, variant).choices
        self._by_value = {node for node, choice in choices.items() if not choice.has_tails}
        for node in [node for node in choices if node not in self._by_value]:
            self._add(self._calls[node], gapped=True)
        self.graph.output([self._unpacked(node) for node in self._calls])
        plan = plan_graph(self.graph, self._judge, first_guess=variant, fuse_lone_ops=True)
        self.refusals = [str(reason) for reason in plan.reasons.values()]
        self.wrapper = write_wrapper(plan, GraphModule({}, Graph()))

    def _judge(self, keys: Any) -> dict[Any, Variant]:
        return dict.fromkeys(keys, self.variant)

    @property
    def kernels(self) -> list[KernelSource]:
        return self.wrapper.kernels

    def _add(self, probe: Probe, *, gapped: bool) -> Node:
        operands = itertools.count()

        def argument(given: Any) -> Any:
            if not isinstance(given, Sample):
                return self.dtype if isinstance(given, TestedDtype) else given
            key = (given, given.dtype or self.dtype, next(operands), gapped)
            if key not in self._inputs:
                with self.graph.inserting_before():
                    self._inputs[key] = self.graph.placeholder(f"x{len(self._inputs)}")
                value = _tensor(*key)
                is_written = self.form.access == Access.WRITE
                self._inputs[key].meta["val"] = value.clone() if is_written else value
            return self._inputs[key]

        args, kwargs = map_aggregate((probe.args, dict(probe.kwargs)), argument)
        node = self.graph.call_function(probe.op or self.form.ops[0], args, kwargs)
        node.meta["val"] = self._eagerly(node, lambda value: value)
        self._calls[node] = probe
        return node

    def _unpacked(self, node: Node) -> list[Node]:
        if isinstance(node.meta["val"], torch.Tensor):
            return [node]
        parts = []
        for k, value in enumerate(_results(node.meta["val"])):
            parts.append(self.graph.call_function(operator.getitem, (node, k)))
            parts[-1].meta["val"] = value
        return parts

    def _eagerly(self, node: Node, arrange: Arrange) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: arrange(x.meta["val"]))
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def difference(self) -> str | None:
        """How the kernels depart from ATen, if they do."""
        if not self.kernels:
            return f"it covers none of its probes: {self.refusals[0]}"
        inputs = [node.meta["val"] for node in self.graph.find_nodes(op="placeholder")]
        if self.form.access == Access.WRITE:  # eager has left its result in the target
            targets = {node.args[0].meta["val"] for node in self._calls}  # type: ignore[union-attr]
            inputs = [torch.zeros_like(x) if x in targets else x for x in inputs]
        with listening() as heard:
            results = Program(self.wrapper, CompiledGraph("inference", (), ()))(inputs)
        if any(isinstance(decision, KernelDeclined) for decision in heard):
            return "a kernel declined its probe"
        for (node, probe), actual in zip(self._calls.items(), results, strict=True):
            expected = [node.meta["val"]]
            shapes = [x.shape for x in probe.args if isinstance(x, Sample)]
            if node in self._by_value and shapes and not any(shapes):
                # The form takes no notice of position, so it must match the scalar loop too.
                expected.append(self._eagerly(node, _strided))
            for wanted in expected:
                for ours, theirs in zip(actual, _results(wanted), strict=True):
                    if found := _first_difference(ours, theirs):
                        return f"{found} in probe {self.form.probes.index(probe)}"
        return None


def _results(value: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.numel()]


def _first_difference(ours: torch.Tensor, theirs: torch.Tensor) -> str | None:
    if ours.dtype.is_floating_point:
        as_bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[ours.dtype.itemsize]
        differs = (ours.view(as_bits) != theirs.view(as_bits)) & ~(ours.isnan() & theirs.isnan())
    else:
        differs = ours != theirs
    if not differs.any():
        return None
    place = int(differs.flatten().nonzero()[0])
    pair = " for ".join(repr(side.flatten()[place].item()) for side in (ours, theirs))
    return f"{int(differs.sum())} of {differs.numel()} differ, first {pair} at {place}"
