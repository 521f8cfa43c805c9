"""Subclasses of `Tensor` and function modes, which put their own code in the place of torch's."""

from __future__ import annotations

import types
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from inductor_safe.compat.dynamo import (
    BuiltinVariable,
    OutputGraph,
    TensorVariable,
    count_function_modes,
    pop_function_mode,
    push_function_mode,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import (
    is_programs,
    type_of,
)
from inductor_safe.dynamo.patching import around, before
from inductor_safe.dynamo.remedies import (
    current_translator,
    leave_to_python,
)

_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}


def _overridden(variable: Any) -> set[str]:
    """The methods of `Tensor` that a subclass of the program's defines anew."""
    if not isinstance(variable, TensorVariable):
        return set()
    return {
        name
        for owner in type_of(variable).__mro__
        if is_programs(owner)
        for name, member in vars(owner).items()
        if isinstance(member, types.FunctionType | property) and hasattr(Tensor, name)
    }


def _refuse_operator(builtin: Any, translator: Any, args: Any, kwargs: Any) -> None:
    name = getattr(builtin.fn, "__name__", "").strip("_")
    name = {"truth": "bool", "not": "bool"}.get(name, name)
    plain = name[1:] if name.startswith("i") and hasattr(Tensor, f"__{name[1:]}__") else name
    methods = {f"__{name}__", f"__{plain}__", f"__r{plain}__"}
    if plain in _MIRRORED:
        methods.add(f"__{_MIRRORED[plain]}__")
    if any(_overridden(arg) & methods for arg in args[:2]):
        leave_to_python("an operator that a subclass of `Tensor` defines")


def _refuse_method(variable: Any, translator: Any, name: str, *_: Any, **__: Any) -> None:
    is_explicit = translator.f_code.co_name in (name, "__torch_function__")  # as through super()
    if name.startswith("__") and not is_explicit and name in _overridden(variable):
        leave_to_python("an operator that a subclass of `Tensor` defines")


@construct(
    "A subclass of `Tensor` defines an operator, such as `__add__`. Dynamo calls `Tensor`'s.",
    Remedy.BREAK,
    before(BuiltinVariable, "call_function", _refuse_operator),
    before(BuiltinVariable, "_handle_insert_op_in_graph", _refuse_operator),
    before(TensorVariable, "call_method", _refuse_method),
)
def subclass_operators(wrap: Any) -> Any:
    class Angle(Tensor):
        def __add__(self, other: Any) -> Any:
            return torch.add(self, other).remainder(6)

    return wrap(lambda x: x + 5)(torch.full((2,), 3).as_subclass(Angle)).tolist()


def _without_modes(compile_graph: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
    compiled = compile_graph(output, *args, **kwargs)
    if not output.torch_function_mode_stack:
        return compiled

    def run(*inputs: Any) -> Any:
        modes = [pop_function_mode() for _ in range(count_function_modes())]
        try:
            return compiled(*inputs)
        finally:
            for mode in reversed(modes):
                push_function_mode(mode)

    return run


def _keep_subclasses_out(output: Any, *_: Any, **__: Any) -> None:
    """Dynamo does so only if it has come here through the subclass, and not after a break."""
    if not current_translator().symbolic_torch_function_state.torch_function_subclass_enabled:
        output.torch_function_subclass_inlined = True


@construct(
    "A `__torch_function__` is traced into the graph, and then acts on it again.",
    Remedy.TRACE,
    before(OutputGraph, "create_proxy", _keep_subclasses_out),
    around(OutputGraph, "call_user_compiler", _without_modes),
)
def function_modes(wrap: Any) -> Any:
    class OneMore(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            return result + 1 if func is torch.mm else result

    x = torch.ones(1, 1)
    with OneMore():
        return wrap(lambda x: torch.mm(x, x))(x)
