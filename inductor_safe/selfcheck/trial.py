"""One form, in one dtype and variant, on all of its probes."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate

from inductor_safe.decisions import KernelDeclined, listening
from inductor_safe.forms import Access, Form
from inductor_safe.forms.probes import Probe, Sample, TestedDtype
from inductor_safe.forms.variants import Variant
from inductor_safe.host.plain_eager import on_one_thread
from inductor_safe.ir.dtypes import HALF_FLOATS
from inductor_safe.selection.choices import Selection
from inductor_safe.selection.tensors import Tensors, tensors_in
from inductor_safe.selfcheck.bench import Bench
from inductor_safe.selfcheck.operands import (
    GAPPED_ROWS,
    filling_rows,
    folded_below,
    probe_tensor,
    strided,
)
from inductor_safe.selfcheck.samples import POINTWISE_LENGTH, sample, specials
from inductor_safe.tensors.bits import differing

MakeTensor = Callable[[Sample, torch.dtype, int, bool], torch.Tensor]

# Rounding to 16 bits hides a wrong last bit of float32 in all but one element in 65,536. So a
# form that does more than load two values, combine them and round, is run on many draws.
_DRAWS = 12
_ONE_STEP = 6
_WITNESSES = 64


class Trial:
    def __init__(
        self,
        bench: Bench,
        form: Form,
        dtype: torch.dtype,
        variant: Variant,
        make_tensor: MakeTensor = probe_tensor,
    ) -> None:
        self._make_tensor = make_tensor
        self.form, self.dtype, self.variant = form, dtype, variant
        self.graph = Graph()
        self._inputs: dict[tuple[Any, ...], Node] = {}
        self._calls: dict[Node, Probe] = {}
        for probe in form.probes:
            if probe.only is None or dtype in probe.only:
                self._add(probe, gapped=False)
        choices = Selection(self.graph, Tensors(self.graph), self._judge, variant).choices
        self._has_several_steps = any(choice.cost > _ONE_STEP for choice in choices.values())
        self._by_value = {node for node, choice in choices.items() if not choice.has_tails}
        for node in [node for node in choices if node not in self._by_value]:
            self._add(self._calls[node], gapped=True)
        self.graph.output([self._unpacked(node) for node in self._calls])
        self.draft = bench.draft(self.graph, variant)

    def _judge(self, keys: Any) -> dict[Any, Variant]:
        return dict.fromkeys(keys, self.variant)

    def _add(self, probe: Probe, *, gapped: bool) -> Node:
        operands = itertools.count()

        def argument(given: Any) -> Any:
            if not isinstance(given, Sample):
                return self.dtype if isinstance(given, TestedDtype) else given
            key = (given, given.dtype or self.dtype, next(operands), gapped)
            if key not in self._inputs:
                with self.graph.inserting_before():
                    self._inputs[key] = self.graph.placeholder(f"x{len(self._inputs)}")
                value = self._make_tensor(*key)
                is_written = self.form.access == Access.WRITE
                self._inputs[key].meta["val"] = copy.deepcopy(value) if is_written else value
            return self._inputs[key]

        args, kwargs = map_aggregate((probe.args, dict(probe.kwargs)), argument)
        node = self.graph.call_function(probe.op or self.form.ops[0], args, kwargs)
        node.meta["val"] = _eagerly(node, lambda x: x.meta["val"])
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

    def difference(self) -> str | None:
        """How the kernels depart from ATen, if they do."""
        if not self.draft.kernel_names:
            return f"it covers none of its probes: {self.draft.refusals[0]}"
        found = self._difference_over_draws()
        # A kernel that splits its own work has a second copy of its loops for when it does not,
        # and ATen's compiler may have fused other multiply-adds in that one.
        splits_own_work = any(
            isinstance(x, Sample) and x.shape for probe in self.form.probes for x in probe.args
        )
        if not found and splits_own_work and torch.get_num_threads() > 1:
            with on_one_thread():
                found = self._difference_over_draws()
            return found and f"{found}, on one thread"
        return found

    def _difference_over_draws(self) -> str | None:
        program = self.draft.program()
        inputs = {node: self._make_tensor(*key) for key, node in self._inputs.items()}
        # The scalar loop is reached with other strides, which a form for some calls may not take.
        found = self._difference_on(program, inputs, and_scalar_loop=not self.form.when)
        hides = self.dtype in HALF_FLOATS and self._has_several_steps
        for draw in range(1, _DRAWS if hides and self._make_tensor is probe_tensor else 0):
            for (spec, dtype, operand, gapped), node in self._inputs.items():
                finite = dataclasses.replace(spec, values="ordinary")
                is_hard = spec.values == "hard"
                inputs[node] = probe_tensor(
                    finite if is_hard else spec, dtype, 8 * draw + operand, gapped
                )
            found = found or self._difference_on(program, inputs, and_scalar_loop=False)
        if self._make_tensor is probe_tensor:
            found = found or self._difference_by_place(program, inputs)
        return found

    def _difference_by_place(
        self, program: Callable[..., Any], inputs: dict[Node, torch.Tensor]
    ) -> str | None:
        """Tells the variant from every other width of vector, and its tail from its body.

        Only a value on which ATen's vector loop and scalar loop disagree can show where the one
        ends. If there is none, all widths are the same function.
        """
        keys = {node: key for key, node in self._inputs.items() if key[0].shape is None and key[3]}
        calls = [node for node in self._calls if keys.keys() & node.all_input_nodes]
        if not calls:
            return None
        long = {x: sample(k[0].values, k[1], POINTWISE_LENGTH, k[2]) for x, k in keys.items()}
        hard = len(specials(self.dtype)) ** min(1 + max(key[2] for key in keys.values()), 2)
        places = [torch.arange(hard, device="cpu")]
        for node in calls:
            by_vector = _results(_eagerly(node, lambda x: long.get(x, inputs[x]).clone()))
            by_scalar = _results(_eagerly(node, lambda x: strided(long.get(x, inputs[x]))))
            for pair in zip(by_vector, by_scalar, strict=True):
                if pair[0].shape == (POINTWISE_LENGTH,):
                    places.append(differing(*pair).nonzero()[:_WITNESSES, 0])
        for picks in torch.cat(places).split(GAPPED_ROWS):
            filled = inputs | {x: filling_rows(values, picks) for x, values in long.items()}
            if found := self._difference_on(program, filled, and_scalar_loop=False, only=calls):
                return found
        return None

    def _difference_on(
        self,
        program: Callable[..., Any],
        inputs: dict[Node, torch.Tensor],
        *,
        and_scalar_loop: bool,
        only: Collection[Node] | None = None,
        is_within_reach: bool = False,
    ) -> str | None:
        own = copy.deepcopy if self.form.access == Access.WRITE else lambda tensor: tensor
        with listening() as heard:
            results = program([own(inputs[x]) for x in self.graph.find_nodes(op="placeholder")])
        if any(isinstance(decision, KernelDeclined) for decision in heard):
            if is_within_reach or not self.form.reach:
                return "a kernel declined its probe"
            # That kernel has yet to show what it computes. The others' results still count.
            reach = self.form.reach(self.dtype)
            folded = {node: folded_below(reach, values) for node, values in inputs.items()}
            if found := self._difference_on(
                program, folded, and_scalar_loop=and_scalar_loop, only=only, is_within_reach=True
            ):
                return found
            and_scalar_loop = False  # beyond the reach, ATen's own bits depend on the layout
        for (node, probe), actual in zip(self._calls.items(), results, strict=True):
            if only is not None and node not in only:
                continue
            expected = [_eagerly(node, lambda x: own(inputs[x]))]
            shapes = [x.shape for x in probe.args if isinstance(x, Sample)]
            if and_scalar_loop and node in self._by_value and shapes and not any(shapes):
                # The form takes no notice of position, so it must match the scalar loop too.
                expected.append(_eagerly(node, lambda x: strided(inputs[x])))
            for wanted in expected:
                for ours, theirs in zip(actual, _results(wanted), strict=True):
                    if found := _first_difference(ours, theirs):
                        return f"{found} in probe {self.form.probes.index(probe)}"
        return None


def _eagerly(node: Node, value_of: Callable[[Node], torch.Tensor]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), value_of)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def _results(value: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.numel()]


def _first_difference(ours: torch.Tensor, theirs: torch.Tensor) -> str | None:
    differs = differing(ours, theirs)
    if not differs.any():
        return None
    place = int(differs.flatten().nonzero()[0])
    pair = " for ".join(repr(side.flatten()[place].item()) for side in (ours, theirs))
    return f"{int(differs.sum())} of {differs.numel()} differ, first {pair} at {place}"
