"""Which torch functions are not traced into, and why."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from inductor_safe.capture.eager_calls import record_eager_call
from inductor_safe.capture.layouts import SYMBOLIC, is_symbolic
from inductor_safe.capture.recorder import Recorder

Condition = Callable[[list[Any]], bool]


def _always(arguments: list[Any]) -> bool:
    return True


def _differentiated(arguments: list[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in arguments)


def _last_is_differentiated(arguments: list[Any]) -> bool:
    return _differentiated(arguments[2:])


def _sizes_vary(arguments: list[Any]) -> bool:
    return any(is_symbolic(a) if isinstance(a, Tensor) else isinstance(a, SYMBOLIC) for a in arguments)


@dataclass(frozen=True)
class Rule:
    names: tuple[str, ...]
    applies: Condition
    one_node: bool  # eager's autograd gives each operand a single addend


RULES = (
    # Traced, their derivatives assume that there are zeros and avoid the division.
    Rule(("prod", "cumprod", "cumprod_"), _differentiated, one_node=True),
    # Traced, the gradient of the fill value sums zeros too, and so in another order.
    Rule(("masked_fill", "masked_fill_"), _last_is_differentiated, one_node=True),
    # Traced, it skips the range check.
    Rule(("one_hot",), _always, one_node=True),
    # Traced, they compute the vectors as well, with another LAPACK routine.
    Rule(("linalg_svdvals", "linalg_eigvalsh", "linalg_eigvals"), _always, one_node=True),
    Rule(("linalg_cond", "linalg_matrix_rank", "nuclear_norm"), _always, one_node=False),
    # The C++ needs concrete sizes.
    Rule(("interpolate",), _sizes_vary, one_node=True),
    # They choose between oneDNN and native cells, and keep a workspace that is no tensor.
    Rule(("lstm", "gru", "rnn_tanh", "rnn_relu"), _always, one_node=False),
)
_RULE_FOR = {name: rule for rule in RULES for name in rule.names}


def _name_of(function: Any) -> str:
    # `aten.prod.dim_int` is named "prod.dim_int".
    return getattr(function, "__name__", type(function).__name__).partition(".")[0]


class Interceptor(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.recorder.is_paused:
            return func(*args, **kwargs)
        name = _name_of(func)
        if isinstance(func, HigherOrderOperator):
            return record_eager_call(self.recorder, name, func, args, kwargs, one_node=True)
        rule = _RULE_FOR.get(name)
        if rule and rule.applies(tree_leaves((args, kwargs))):
            return record_eager_call(self.recorder, name, func, args, kwargs, one_node=rule.one_node)
        last = self.recorder.last_node()
        try:
            return func(*args, **kwargs)
        except Exception:
            # Its C++ reads data, or needs concrete sizes. An error of the program's own is raised
            # again, by the second attempt or by eager at run time.
            self.recorder.forget_after(last)
            return record_eager_call(self.recorder, name, func, args, kwargs, one_node=False)
