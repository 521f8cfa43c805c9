"""Runs a form on one node of a graph."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node, map_arg

from inductor_safe.forms import Form
from inductor_safe.forms.call import Call, Operand, Refusal, Symbolic, converted, require
from inductor_safe.forms.variants import Variant
from inductor_safe.ir.expr import Expr, Load
from inductor_safe.ir.index import Index
from inductor_safe.ir.layout import Layout
from inductor_safe.ir.nest import Domain
from inductor_safe.selection.tensors import Tensors, tensors_in

Reader = Callable[[Node, Sequence[Index]], Expr]


@dataclass(frozen=True)
class Lowered:
    values: tuple[Expr, ...]  # one for each output
    assumptions: tuple[Any, ...]
    domain: Domain | None


def number_symbol(node: Node) -> sympy.Symbol:
    """Stands for a number that is no function of the inputs' sizes. It is named after its node."""
    is_float = isinstance(node.meta["val"], (float, torch.SymFloat))
    return sympy.Symbol(node.name, real=True, integer=not is_float)


def load(tensors: Tensors, node: Node, index: Sequence[Index]) -> Expr:
    layout = tensors.known_layout(node)
    return Load(layout.dtype, (), tensors.root(node).name, layout.offset_of(index), ())


def arguments(tensors: Tensors, node: Node, read: Reader) -> tuple[Any, Any]:
    def convert(argument: Node) -> Operand | Symbolic | int:
        value = argument.meta.get("val")
        if isinstance(value, torch.Tensor):
            layout, root = tensors.layout(argument), tensors.root(argument)
            if layout is None or tensors.layout(root) is None:
                raise Refusal("a tensor is empty, of a data-dependent size or of another kind")
            return Operand(layout, root.name, lambda index: read(argument, index))
        size = tensors.size(value) if isinstance(value, torch.SymInt) else None
        if size is not None:
            return size if isinstance(size, int) else Symbolic(size, torch.int64, True)
        is_number = type(value) in (int, float, torch.SymInt, torch.SymFloat)
        require(is_number, f"an argument is a {type(value).__name__}")
        symbol = number_symbol(argument)
        return Symbolic(symbol, torch.int64 if symbol.is_integer else torch.float64, False)

    return map_arg(node.args, convert), map_arg(node.kwargs, convert)  # type: ignore[arg-type]


def output_layouts(tensors: Tensors, node: Node) -> tuple[Layout, ...]:
    value = node.meta.get("val")
    if isinstance(value, (list, tuple)):
        layouts = [tensors.layout_of(item) for item in value]
        used = {user.args[1] for user in node.users if user.target is operator.getitem}
        while len(layouts) > 1 and not layouts[-1] and len(layouts) - 1 not in used:
            layouts.pop()  # an empty placeholder that nothing takes
    else:
        layouts = [tensors.layout(node)]
    require(all(layouts), "the result is empty, of a data-dependent size or of another kind")
    # A scatter op copies the whole storage of its base, which `as_strided` can then reach.
    offsets = (tensors.size(result.storage_offset()) for result in tensors_in(value))
    require(all(offset == 0 for offset in offsets), "the result starts inside its storage")
    return tuple(filter(None, layouts))


def working_dtype(form: Form, args: Sequence[Any], output: Layout) -> torch.dtype:
    if form.works_in == "output":
        return output.dtype
    if form.works_in == "first":
        return args[0].dtype

    def stand_in(argument: Any) -> Any:
        if isinstance(argument, Operand):
            return torch.empty((1,) * argument.layout.rank, dtype=argument.dtype, device="cpu")
        if isinstance(argument, Symbolic):
            return 1.0 if argument.dtype.is_floating_point else 1
        return argument

    return torch.result_type(*map(stand_in, args[:2]))


def check_signature(form: Form, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    try:
        inspect.signature(form.arithmetic).bind(None, *args, **kwargs)
    except TypeError as error:
        raise Refusal(f"the form does not know these arguments: {error}") from None


def run_form(form: Form, call: Call, args: Sequence[Any], kwargs: dict[str, Any]) -> Lowered:
    result = form.arithmetic(call, *args, **kwargs)
    values = result if isinstance(result, tuple) else (result,)
    rounded = tuple(converted(v, out.dtype) for v, out in zip(values, call.outputs, strict=True))
    return Lowered(rounded, tuple(call.assumptions), call.domain)


def new_call(
    tensors: Tensors,
    outputs: tuple[Layout, ...],
    dtype: torch.dtype,
    variant: Variant,
    index: Sequence[Index] | None = None,
) -> Call:
    index = outputs[0].own_index if index is None else index
    return Call(outputs, dtype, variant, tuple(index), tensors.hints)
