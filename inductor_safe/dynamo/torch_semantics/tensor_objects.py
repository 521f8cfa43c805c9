"""A tensor's constructor, attributes, strides and `data`, as Python code sees them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from inductor_safe.compat.core import CreationMeta, get_creation_meta, storage_address
from inductor_safe.compat.dynamo import (
    BuiltinVariable,
    ConstantVariable,
    InstructionTranslatorBase,
    SideEffects,
    TensorVariable,
    UserDefinedClassVariable,
    is_contiguous_or_false,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import (
    fakes_of,
    guard,
    guard_that,
    is_in_program,
    next_opname,
    type_of,
    value_at,
)
from inductor_safe.dynamo.patching import GETATTR, around, before
from inductor_safe.dynamo.remedies import (
    current_translator,
    leave_to_python,
    may_break_graph,
    notes,
)

_LAYOUT_QUESTIONS = ("is_contiguous", "stride", "dim_order")
# Dynamo's guard on a tensor covers none of these.
_HISTORY = ("is_leaf", "retains_grad", "output_nr", "grad_fn", "_base")


def _shape_from_size(variable: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    is_legacy = variable.value is Tensor or type(variable.value) is type(torch.FloatTensor)
    if is_legacy and len(args) == 1 and type_of(args[0]) is torch.Size:
        if sizes := list(args[0].items):
            return variable.call_function(translator, sizes, kwargs)
        leave_to_python("a legacy constructor that is given an empty `torch.Size`")
    return None


@construct(
    "`torch.Tensor(size)` and its kin take a `torch.Size` as a shape. Dynamo passes a tuple.",
    Remedy.TRACE,
    before(UserDefinedClassVariable, "call_function", _shape_from_size),
    report="pytorch#196467",
)
def legacy_constructors(wrap: Any) -> Any:
    return wrap(lambda x: torch.Tensor(x.shape).fill_(1))(torch.ones(3, 2))


def _ancestry(node: Node) -> Iterator[Node]:
    seen, pending = {node}, [node]
    while pending:
        yield (current := pending.pop())
        pending += (new := [n for n in current.all_input_nodes if n not in seen])
        seen.update(new)


def _has_known_layout(node: Node) -> bool:
    """Inputs' strides are guarded, and those of views follow from their bases'."""
    operands = [operand for operand in node.all_input_nodes if fakes_of(operand)]
    if node.op == "placeholder" or node.target == "contiguous" or not operands:
        return True
    homes = {storage_address(fake) for fake in (*fakes_of(node), *fakes_of(operands[0]))}
    return len(homes) == 1 and _has_known_layout(operands[0])


def _refuse_layout(variable: Any, translator: Any, name: str, *_: Any, **__: Any) -> None:
    if name not in _LAYOUT_QUESTIONS or _has_known_layout(node := variable.as_proxy().node):
        return
    # Fake kernels go wrong where operands' layouts compete. Nothing less is worth a warning.
    fakes = (fake for earlier in _ancestry(node) for fake in fakes_of(earlier))
    if may_break_graph() or not all(map(is_contiguous_or_false, fakes)):
        leave_to_python("the strides of a tensor that the function has computed")


def _refuse_sameness(translator: Any) -> None:
    """`y.contiguous() is y` is one more such question."""
    operands = translator.stack[-2:] if next_opname(translator) == "IS_OP" else []
    if operands and all(type(operand) is TensorVariable for operand in operands):
        for result, base in (operands, operands[::-1]):
            if result.as_proxy().node.target == "contiguous":
                _refuse_layout(base, translator, "is_contiguous")


@construct(
    "The function asks for the strides of a result, which a fake kernel may have guessed wrong.",
    Remedy.BREAK,
    before(TensorVariable, "call_method", _refuse_layout),
    before(InstructionTranslatorBase, "step", _refuse_sameness),
    report="pytorch#198364",
)
def guessed_strides(wrap: Any) -> Any:
    run = wrap(lambda a, b: (c := torch.floor_divide(a, b)) + c.is_contiguous())
    return run(torch.ones(4, 4).T, torch.ones(4, 4))


def _refresh(variable: Any, *_: Any, **__: Any) -> None:
    fake = variable.as_proxy().node.meta.get("example_value")
    if not isinstance(fake, Tensor) or fake.layout != torch.strided or fake.is_nested:
        return
    variable.requires_grad, variable.ndim = fake.requires_grad, fake.ndim
    # The question raises for a view that was taken with gradients off, once it has been written to.
    if not (fake._is_view() and get_creation_meta(fake) == CreationMeta.NO_GRAD_MODE):
        variable.has_grad_fn |= fake.requires_grad and not fake.is_leaf
    if variable.valid_size():
        layout = (*fake.shape, *fake.stride())
        if str(layout) != str((*variable.size, *variable.stride)):  # `==` would guard symbols
            now = TensorVariable.specialize(fake)
            vars(variable).update(
                {key: now.get(key) for key in ("_size", "stride", "is_contiguous")}
            )


def _refresh_arguments(translator: Any, function: Any, args: Any, kwargs: Any) -> None:
    for arg in [*args, *kwargs.values()]:
        if type(arg) is TensorVariable:
            _refresh(arg)


@construct(
    "An op such as `unsqueeze_`, or a write through a view, changes a tensor's shape or "
    "`requires_grad`. Dynamo answers as before.",
    Remedy.TRACE,
    before(TensorVariable, GETATTR, _refresh),
    before(TensorVariable, "call_method", _refresh),
    before(TensorVariable, "unpack_var_sequence", _refresh),
    before(InstructionTranslatorBase, "call_function", _refresh_arguments),
)
def stale_properties(wrap: Any) -> Any:
    return wrap(lambda x: (y := x + 1, y.unsqueeze_(0), y.dim()))(torch.ones(2))


def _unbind(variable: Any, translator: Any, *_: Any, **__: Any) -> Any:
    if type(variable) is TensorVariable and variable.requires_grad and variable.ndim:
        rows: Any = variable.call_method(translator, "unbind", [], {})
        return list(rows.items)
    return None


@construct(
    "A tensor is unpacked or looped over. Dynamo indexes each row, so their gradients are added.",
    Remedy.TRACE,
    before(TensorVariable, "unpack_var_sequence", _unbind),
)
def rows_of_tensors(wrap: Any) -> Any:
    x = torch.ones(2, requires_grad=True)
    return torch.autograd.grad(wrap(lambda x: sum(row * -0.0 for row in x))(x), x)


def _guard_method(variable: Any, translator: Any, name: str, *_: Any, **__: Any) -> None:
    real = value_at(variable.source) if callable(getattr(Tensor, name, None)) else None
    if type(real) in (Tensor, nn.Parameter) and name in vars(real):
        leave_to_python("a method that is set on one tensor")
    elif type(real) in (Tensor, nn.Parameter):
        guard(variable.source, "NOT_PRESENT_IN_GENERIC_DICT", attr=name)


def _guard_history(variable: Any, translator: Any, name: str, *_: Any, **__: Any) -> Any:
    if name not in _HISTORY or type(real := value_at(variable.source)) not in (
        Tensor,
        nn.Parameter,
    ):
        return None

    def answer(tensor: Any) -> Any:
        found = getattr(tensor, name)
        return found if isinstance(found, int) else found is None

    expected = answer(real)
    text = f"{variable.source.name}.{name} is as it was"
    guard_that(
        variable.source, lambda found: isinstance(found, Tensor) and answer(found) == expected, text
    )
    return ConstantVariable.create(expected) if name == "retains_grad" else None


@construct(
    "The function asks whether an input is a leaf, is a view, or has a method of its own.",
    Remedy.GUARD,
    before(TensorVariable, GETATTR, _guard_method),
    before(TensorVariable, GETATTR, _guard_history),
)
def history_of_inputs(wrap: Any) -> Any:
    run, leaf = wrap(lambda x: x + x.is_leaf), torch.ones(2, requires_grad=True)
    return run(leaf), run(leaf * 1)


def _same_tensor(result: Any, operand: Any) -> Any:
    """An in-place op gives back its operand. Dynamo would give a second model of it."""
    are_tensors = type(result) is TensorVariable and type(operand.realize()) is TensorVariable
    if are_tensors and fakes_of(result.as_proxy().node)[0] is fakes_of(operand.as_proxy().node)[0]:
        return operand.realize()
    return result


def _after_operator(call: Any, builtin: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    operands, result = list(args), call(builtin, translator, args, kwargs)
    is_in_place = getattr(
        builtin.fn, "__module__", None
    ) == "_operator" and builtin.fn.__name__.startswith("i")
    return _same_tensor(result, operands[0]) if is_in_place else result


def _after_method(
    call: Any, variable: Any, translator: Any, name: str, *args: Any, **kwargs: Any
) -> Any:
    result = call(variable, translator, name, *args, **kwargs)
    return _same_tensor(result, variable) if name.endswith("_") else result


def _is_second_name(node: Node) -> bool:
    """As that of `x.to(...)`, where it has nothing to do."""
    fake = node.meta.get("example_value")
    return any(earlier.meta.get("example_value") is fake for earlier in node.all_input_nodes)


def _refuse_second_name(variable: Any, translator: Any, name: str, *_: Any, **__: Any) -> None:
    node = variable.as_proxy().node
    fake = node.meta.get("example_value")
    if name == "grad" and _is_second_name(node) and is_in_program(translator):
        leave_to_python("an attribute of a tensor that has two names")
    for other in notes("tensors with attributes", dict).get(name, ()):
        if other is not variable and other.as_proxy().node.meta.get("example_value") is fake:
            leave_to_python("an attribute of a tensor that has two names")


def _note_attribute(effects: Any, item: Any, name: str, *_: Any, **__: Any) -> None:
    if isinstance(item, TensorVariable):
        is_plain = type_of(item) in (Tensor, nn.Parameter)
        if (
            is_plain
            and _is_second_name(item.as_proxy().node)
            and is_in_program(current_translator())
        ):
            leave_to_python("an attribute of a tensor that has two names")
        notes("tensors with attributes", dict).setdefault(name, []).append(item.realize())


@construct(
    "An attribute is set on a tensor, and read from what an op such as `add_` gave back.",
    Remedy.BREAK,
    around(BuiltinVariable, "call_function", _after_operator),
    around(TensorVariable, "call_method", _after_method),
    before(SideEffects, "store_attr", _note_attribute),
    before(TensorVariable, GETATTR, _refuse_second_name),
)
def attributes_of_tensors(wrap: Any) -> Any:
    def tag(x: Any) -> Any:
        y = x + 1
        y.add_(1).gain = 3
        return y * getattr(y, "gain", 1)

    return wrap(tag)(torch.ones(2))
