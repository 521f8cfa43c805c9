"""Decides for each op whether a form may stand in for ATen, and if not, why."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from inductor_safe.decisions import Cause, Reason
from inductor_safe.forms import BY_NAME, BY_OP, Access, Form
from inductor_safe.forms.call import Operand, Refusal, require
from inductor_safe.forms.needs import EVERY_NEED, Need, needs_of
from inductor_safe.forms.table import aten, form_for
from inductor_safe.forms.variants import Variant
from inductor_safe.ir.dtypes import short_name
from inductor_safe.ir.expr import BlockCall, ColumnSum, Load, cost, may_decline, walk
from inductor_safe.ir.layout import Layout
from inductor_safe.selection import calls
from inductor_safe.selection.dry_run import dry_run
from inductor_safe.selection.tensors import Tensors, tensors_in
from inductor_safe.selection.tuned_calls import TunedCall, tuned_call

Key = tuple[Form, torch.dtype]
# Gives, for each form and dtype, the variant that matches ATen here, or how they all differ.
VariantFinder = Callable[[Collection[Key]], Mapping[Key, Variant | str]]

# These ops can tell the sign or payload of one NaN from another's, which no form promises.
_SEE_NAN_BITS = (aten.signbit, aten.copysign, aten.copysign_, aten.view.dtype, aten.view_copy.dtype)


@dataclass(frozen=True)
class Choice:
    form: Form
    dtype: torch.dtype
    variant: Variant
    outputs: tuple[Layout, ...]
    cast_from: frozenset[torch.dtype]
    assumptions: tuple[Any, ...]
    # Of this op alone, with its operands read from memory:
    cost: int
    shuffles: tuple[bool, ...]  # for each tensor argument: is it read out of step with the result?
    needs: frozenset[Need]
    has_tiles: bool
    has_tails: bool
    may_decline: bool
    pays_alone: bool

    @property
    def keys(self) -> list[Key]:
        casts = ((BY_NAME["cast"], dtype) for dtype in sorted(self.cast_from, key=str))
        return [(self.form, self.dtype), *casts]


class Selection:
    """After this, every node is a form, a view, a number, a tuned call or an ATen call."""

    def __init__(
        self,
        graph: Graph,
        tensors: Tensors,
        find_variants: VariantFinder,
        first_guess: Variant,
        offers: frozenset[Need] = EVERY_NEED,
    ) -> None:
        self.tensors, self._offers = tensors, offers
        self.choices: dict[Node, Choice] = {}
        self.reasons: dict[Node, Reason] = {}
        self._tried: dict[Any, Choice | Reason] = {}
        watched = _seen_bit_for_bit(graph, tensors)
        for node in graph.nodes:
            if node.op != "call_function" or node.target is operator.getitem:
                continue
            if tensors.is_view(node) or tensors.is_number(node):
                continue
            if node.target not in BY_OP:
                self.reasons[node] = Reason(Cause.NO_FORM)
            elif node in watched:
                self.reasons[node] = Reason(Cause.OUTSIDE_FORM, "a later op sees its NaNs' bits")
            else:
                self._choose(node, first_guess)
        self._apply(
            find_variants({key: None for c in self.choices.values() for key in c.keys}.keys())
        )

    @functools.cached_property
    def tuned(self) -> dict[Node, TunedCall]:
        """The ATen calls that a tuned kernel may take, once the graph has its final shape."""
        calls = ((node, tuned_call(node, self.tensors)) for node in self.reasons)
        return {node: call for node, call in calls if call}

    def source(self, node: Node) -> tuple[Node, int] | None:
        """The fused op that makes the tensor `node`, and which of its outputs that is."""
        if node.target is operator.getitem and node.args[0] in self.choices:
            return node.args  # type: ignore[return-value]
        is_single = node in self.choices and isinstance(node.meta["val"], torch.Tensor)
        return (node, 0) if is_single else None

    def _apply(self, verdicts: Mapping[Key, Variant | str]) -> None:
        for node, choice in list(self.choices.items()):
            failed = next((key for key in choice.keys if isinstance(verdicts[key], str)), None)
            variant = verdicts[choice.keys[0]]
            if failed:
                del self.choices[node]
                detail = f"{failed[0].name} in {short_name(failed[1])}: {verdicts[failed]}"
                self.reasons[node] = Reason(Cause.SELF_CHECK, detail)
            elif isinstance(variant, Variant) and variant != choice.variant:
                del self.choices[node]
                self._choose(node, variant)
        for node, choice in self.choices.items():
            if torch.is_tensor(node.meta["val"]) and choice.form.access != Access.WRITE:
                self.tensors.correct_layout(node, choice.outputs[0])

    def _choose(self, node: Node, variant: Variant) -> None:
        tensors = self.tensors
        outputs: tuple[Layout, ...]
        try:
            require(tensors.keeps_metadata, "the graph changes a tensor's shape in place")
            arguments = calls.arguments(tensors, node, lambda x, at: calls.load(tensors, x, at))
            if BY_OP[node.target].access == Access.WRITE:
                target, *sources = map(tensors.storages, node.all_input_nodes)
                is_own_source = target in sources or node.args[0] in node.args[1:2]
                require(not is_own_source, "the source and the target share memory")
                outputs = (arguments[0][0].layout,)
            else:
                outputs = calls.output_layouts(tensors, node)
            unpacked = all(user.target is operator.getitem for user in node.users)
            require(
                torch.is_tensor(node.meta["val"]) or unpacked, "its outputs are used as a whole"
            )
        except Refusal as refusal:
            self.reasons[node] = Reason(Cause.OUTSIDE_FORM, str(refusal))
            return
        # Layers repeat, so most calls have been tried before.
        signature = (node.target, variant, outputs, repr(map_aggregate(arguments, _described)))
        if signature not in self._tried:
            try:
                self._tried[signature] = self._try(node.target, variant, arguments, outputs)
            except Refusal as refusal:
                self._tried[signature] = Reason(Cause.OUTSIDE_FORM, str(refusal))
        outcome = self._tried[signature]
        if isinstance(outcome, Choice):
            self.choices[node] = outcome
        else:
            self.reasons[node] = outcome

    def _try(
        self, op: Any, variant: Variant, arguments: tuple[Any, Any], outputs: tuple[Layout, ...]
    ) -> Choice:
        calls.check_signature(BY_OP[op], *arguments)
        form, hints = form_for(op, *arguments), self.tensors.hints
        operands: list[Operand] = []
        map_aggregate(arguments, lambda x: operands.append(x) if isinstance(x, Operand) else None)
        outputs = dry_run(op, form, arguments, outputs, hints)
        dtype = calls.working_dtype(form, arguments[0], outputs[0])
        require(dtype in form.dtypes, f"the dtype is {short_name(dtype)}")
        if form.access == Access.REDUCTION:
            require(all(out.is_contiguous for out in outputs), "the result is not contiguous")
        elif form.access != Access.WRITE:
            require(all(out.is_dense for out in outputs), "the result has gaps")

        call = calls.new_call(self.tensors, outputs, dtype, variant)
        # ATen lays out and loops over a dimension differently when it is 0 or 1 long.
        for layout in (*outputs, *(operand.layout for operand in operands)):
            for size in layout.sizes:
                if not isinstance(size, int):
                    call.assume(sympy.Ge(size, 2), "a changing size is 0 or 1")
        lowered = calls.run_form(form, call, *arguments)
        if domain := lowered.domain:
            # An output's level is told by its size, and a trace may spell one size in two ways.
            is_told = all(
                out.numel in (domain.elements, domain.results) or isinstance(value, ColumnSum)
                for out, value in zip(outputs, lowered.values, strict=True)
            )
            require(is_told, "the trace gives the result another size than the operand")
        parts = list(walk(lowered.values))
        needs = needs_of(parts, lowered.domain)
        lacking = sorted(need.value for need in needs - self._offers)
        require(not lacking, f"this engine has no {' and no '.join(lacking)}")
        shuffled = {p.buffer for p in parts if isinstance(p, Load) and p.index.has_quotient}
        is_cast = lambda x: x.dtype not in (dtype, torch.bool) and form.access != Access.GATHER  # noqa: E731
        return Choice(
            form,
            dtype,
            variant,
            outputs,
            cast_from=frozenset(operand.dtype for operand in operands if is_cast(operand)),
            assumptions=lowered.assumptions,
            cost=cost(lowered.values),
            shuffles=tuple(operand.buffer in shuffled for operand in operands),
            needs=needs,
            has_tiles=Need.TILES in needs,
            has_tails=Need.POSITION in needs,
            may_decline=any(map(may_decline, parts)),
            pays_alone=form.pays_alone
            or any(isinstance(p, BlockCall) and p.is_faster for p in parts),
        )


def _described(argument: Any) -> Any:
    return argument.layout if isinstance(argument, Operand) else argument


def _has_floats(node: Node) -> bool:
    values = tensors_in(node.meta.get("val"))
    return any(value.is_floating_point() or value.is_complex() for value in values)


def _seen_bit_for_bit(graph: Graph, tensors: Tensors) -> set[Node]:
    """The nodes whose floating-point results may reach an op that sees the bits of a NaN."""
    found: set[Node] = set()
    # Through a view as another dtype, later writes are seen too.
    views = graph.find_nodes(op="call_function", target=aten.view.dtype)
    watched: set[int] = set().union(*map(tensors.storages, views))
    for node in reversed(graph.nodes):
        packet = getattr(node.target, "overloadpacket", None)
        sees_bits = any(op is node.target or op is packet for op in _SEE_NAN_BITS)
        if watched and watched & tensors.storages(node) and _has_floats(node):
            found.add(node)
        if sees_bits or node in found:
            for operand in node.all_input_nodes:
                if _has_floats(operand):
                    watched |= tensors.storages(operand)
    return found
