"""The quickest Python function that reaches a given ATen op.

Calling `torch.ops.aten.mm.default` costs about twice as much as calling `torch.mm`, which eager
programs do. A function is used in an op's place only once it is seen to dispatch to that op.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.node import map_aggregate

from inductor_safe.compat.core import BINDINGS, TorchDispatchMode
from inductor_safe.decisions import log

_found: dict[tuple[Any, str], str] = {}


class _Dispatched(Exception):
    pass


class _StopAtDispatch(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Dispatched(func, _described((args, kwargs or {})))


def _described(arguments: Any) -> str:
    return repr(map_aggregate(arguments, lambda x: id(x) if isinstance(x, torch.Tensor) else x))


def _first_dispatch(function: Any, args: Any, kwargs: Any) -> tuple[Any, ...] | None:
    try:
        with _StopAtDispatch():
            function(*args, **kwargs)
    except _Dispatched as dispatched:
        return dispatched.args
    except (TypeError, RuntimeError, ValueError, IndexError) as error:
        log.debug("%s does not take the op's arguments: %s", function, error)
    return None


def _kind(argument: Node) -> Any:
    value = argument.meta.get("val")
    if isinstance(value, torch.Tensor):
        return value.dtype, min(value.dim(), 1)
    return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(
        type(value), type(value)
    )


def _stand_in(argument: Node) -> Any:
    kind = _kind(argument)
    if isinstance(kind, tuple):
        return torch.zeros((2,) * kind[1], dtype=kind[0], device="cpu")
    return kind(2)


def function_for(op: Any, node: Node) -> str:
    """Python source that names the function which calls an ATen op with this node's arguments."""
    general = f"torch.ops.{op}"
    is_plain = lambda kind: isinstance(kind, tuple) or kind in (int, float, bool)  # noqa: E731
    if not all(is_plain(_kind(argument)) for argument in node.all_input_nodes):
        return general
    arguments: Any = (node.args, node.kwargs)
    kinds = map_aggregate(arguments, lambda x: str(_kind(x) if isinstance(x, Node) else type(x)))
    key = (op, repr(kinds))
    if key not in _found:
        _found[key] = _quickest(op, *map_arg(arguments, _stand_in)) or general
    return _found[key]


def _quickest(op: Any, args: Any, kwargs: Any) -> str | None:
    name = op.overloadpacket.__name__
    expected = _first_dispatch(op, args, kwargs)
    if expected is None or expected[0] is not op:
        return None
    for home, namespace in BINDINGS.items():
        function = getattr(namespace, name, None)
        if callable(function) and _first_dispatch(function, args, kwargs) == expected:
            return f"{home}.{name}"
    return None
