"""Torch's calls and assignments that Python makes, since Dynamo's models of them are wrong."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin

from inductor_safe.compat.dynamo import (
    InstructionTranslatorBase,
    SetAttrBuiltinVariable,
    TensorVariable,
    UnspecializedNNModuleVariable,
    shape_as_tensor,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import fakes_of, function_of
from inductor_safe.dynamo.patching import before
from inductor_safe.dynamo.remedies import leave_to_python, may_break_graph

_FUNCTIONS = (
    *(torch.set_default_dtype, torch.set_default_tensor_type),
    *(shape_as_tensor, torch.nn.Buffer),
)


def _refuse_function(translator: Any, function: Any, *_: Any) -> None:
    if any((called := function_of(function)) is known for known in _FUNCTIONS):
        leave_to_python(f"`{called.__name__}`")


def _refuse_hook(variable: Any, translator: Any, name: str, *_: Any, **__: Any) -> None:
    """Dynamo would trace the hook at once, with the Python state of this moment."""
    if name in ("register_hook", "register_post_accumulate_grad_hook"):
        leave_to_python("a tensor's hook")


def _refuse_lazy_module(variable: Any, *_: Any) -> None:
    """It would draw its weights while it is traced, before the draws of the graph."""
    if isinstance(variable.value, LazyModuleMixin) and hasattr(variable.value, "_initialize_hook"):
        leave_to_python("the first call of a lazy module")


def _refuse_assignment(builtin: Any, translator: Any, args: Any, kwargs: Any) -> None:
    name = args[1].as_python_constant() if len(args) == 3 and args[1].is_python_constant() else None
    if name == "data" and isinstance(args[0], TensorVariable):  # Dynamo would keep the old shape.
        leave_to_python("an assignment to a tensor's `data`")
    if name == "grad" and may_break_graph():
        tensors = [arg for arg in args[::2] if isinstance(arg, TensorVariable)]
        if len({(t.dtype, str(fakes_of(t.as_proxy().node)[0].shape)) for t in tensors}) > 1:
            leave_to_python("a `grad` that may not fit its tensor")


@construct(
    "The function sets a default dtype, a tensor's `data` or a hook, or makes a buffer or weights.",
    Remedy.BREAK,
    before(InstructionTranslatorBase, "call_function", _refuse_function),
    before(TensorVariable, "call_method", _refuse_hook),
    before(UnspecializedNNModuleVariable, "call_function", _refuse_lazy_module),
    before(SetAttrBuiltinVariable, "call_function", _refuse_assignment),
)
def refused_calls_of_torch(wrap: Any) -> Any:
    layer = torch.nn.LazyLinear(2)
    return wrap(lambda x: layer(x + torch.rand(2)))(torch.ones(2))
