"""Copies of torch's `step` functions in which one global name, the update, stands for ours."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

from inductor_safe.execution.optimizers.updates import FusedUpdates, Update
from inductor_safe.host import overrides

# By module, the function that updates one group, and whether its last list counts steps.
_UPDATES = {
    "torch.optim.adagrad": ("adagrad", True),
    "torch.optim.adam": ("adam", True),  # AdamW too
    "torch.optim.rmsprop": ("rmsprop", True),
    "torch.optim.sgd": ("sgd", False),
}


def with_fused_update(step: Callable[..., Any], updates: FusedUpdates) -> Callable[..., Any]:
    """`step` itself, unless it is one of torch's. Nothing of torch is changed."""
    if not isinstance(step, types.FunctionType):
        return step
    if inner := getattr(step, "__wrapped__", None):
        replacement = with_fused_update(inner, updates)
        if replacement is inner:
            return step
        cells = (
            types.CellType(replacement) if cell.cell_contents is inner else cell
            for cell in step.__closure__ or ()
        )
        return _copied(step, step.__globals__, tuple(cells))
    name, counts_steps = _UPDATES.get(step.__globals__.get("__name__", ""), ("", False))
    if name not in step.__code__.co_names:
        return step
    names = step.__globals__

    def update(*lists: Any, **options: Any) -> None:
        function = names[name]
        # Anyone else's code could look at the stand-ins, or count its calls.
        if overrides.is_torchs_throughout(function) and all(type(x) is list for x in lists):
            updates.run(Update(function, lists, options, counts_steps))
        else:
            function(*lists, **options)

    return _copied(step, names | {name: update}, step.__closure__)


def _copied(function: types.FunctionType, names: dict[str, Any], cells: Any) -> Any:
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)
