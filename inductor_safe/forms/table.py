"""What a form is, and the table of them all."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch

from inductor_safe.forms.probes import Probe
from inductor_safe.ir.expr import Expr

aten = torch.ops.aten

Arithmetic = TypeVar("Arithmetic", bound=Callable[..., Expr | tuple[Expr, ...]])
WorksIn = Literal["output", "first", "promoted"]


class Access(enum.Enum):
    """How a form reads its operands, which decides what may be computed in their place."""

    POINTWISE = enum.auto()
    PIECEWISE = enum.auto()  # each operand for only some of the elements
    GATHER = enum.auto()  # the first operand at places that other tensors name, or in windows
    REDUCTION = enum.auto()
    WRITE = enum.auto()  # the result goes into the first operand


@dataclass(frozen=True, eq=False)
class Form:
    name: str
    ops: tuple[Any, ...]
    arithmetic: Callable[..., Expr | tuple[Expr, ...]]
    dtypes: tuple[torch.dtype, ...]
    probes: tuple[Probe, ...]
    works_in: WorksIn
    access: Access
    pays_alone: bool
    when: Callable[..., bool] | None
    reach: Callable[[torch.dtype], float] | None = None


BY_OP: dict[Any, Form] = {}
BY_NAME: dict[str, Form] = {}
_FOR_SOME_CALLS: dict[Any, Form] = {}


def form_for(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Form:
    special = _FOR_SOME_CALLS.get(op)
    return special if special and special.when and special.when(*args, **kwargs) else BY_OP[op]


def form(
    *ops: Any,
    dtypes: tuple[torch.dtype, ...],
    probes: Sequence[Probe],
    works_in: WorksIn = "output",
    access: Access = Access.POINTWISE,
    pays_alone: bool = True,
    name: str | None = None,
    when: Callable[..., bool] | None = None,
    reach: Callable[[torch.dtype], float] | None = None,
) -> Callable[[Arithmetic], Arithmetic]:
    """Enter the arithmetic of `ops` in the table.

    The function takes a `Call` and then the op's own arguments. `dtypes` are the allowed values
    of `call.dtype`, which is the dtype of the output, of the first tensor, or of the first two
    arguments promoted, as `works_in` says. `probes` are the calls on which the self-check and the
    tests compare the form with ATen. Without `pays_alone`, this op alone is left to ATen.

    Where ATen has a second kernel for an op, a second form takes the calls for whose arguments
    `when` is true. It has a verdict of its own.

    A form that declines large operands in some variant gives its `reach` in each dtype: the
    magnitude below which it never does.
    """

    def enter(arithmetic: Arithmetic) -> Arithmetic:
        title = name or arithmetic.__name__.rstrip("_")
        entry = Form(
            title, ops, arithmetic, dtypes, tuple(probes), works_in, access, pays_alone, when, reach
        )
        by_op = _FOR_SOME_CALLS if when else BY_OP
        if title in BY_NAME or any(op in by_op for op in ops):
            raise ValueError(f"two forms claim {title} or one of its ops")
        if when and any(op not in BY_OP or BY_OP[op].access != access for op in ops):
            raise ValueError(f"{title} must follow a form of the same access for its ops")
        BY_NAME[title] = entry
        by_op.update(dict.fromkeys(ops, entry))
        return arithmetic

    return enter
