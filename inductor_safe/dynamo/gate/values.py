"""Which values Dynamo may model. Any other is handed on untouched, and Python does all with it."""

from __future__ import annotations

import array
import sys
from typing import Any, NoReturn

import torch

from inductor_safe.compat.dynamo import VariableBuilder, VariableTracker
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import guard
from inductor_safe.dynamo.patching import before
from inductor_safe.dynamo.remedies import break_graph, may_break_graph


class OpaqueVariable(VariableTracker):
    """A value of which only the type and the identity are known."""

    def __init__(self, value: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.value = value

    def python_type(self) -> type:
        return type(self.value)

    def get_real_python_backed_value(self) -> Any:
        return self.value

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        break_graph(f"the use of a `{type(self.value).__qualname__}`")


# These are Dynamo's models of the slots of a type, whose names differ between releases.
for _name in dir(VariableTracker):
    if _name.endswith(("_impl", "_getattr")) or _name.startswith(("sq_", "mp_", "call_", "unpack")):
        setattr(OpaqueVariable, _name, OpaqueVariable.refuse)


def _admit(builder: Any, value: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | array.array) and may_break_graph():
        guard(builder.source, "TYPE_MATCH")
        return OpaqueVariable(value, source=builder.source)
    return None


@construct(
    "A value has a type that is not listed.",
    Remedy.BREAK,
    before(VariableBuilder, "_wrap", _admit),
)
def unlisted_values(wrap: Any) -> Any:
    import numpy as np

    return wrap(lambda x, rows: x * float(rows.sum(0)[0]))(
        torch.ones(1), np.random.default_rng(0).standard_normal((999, 2), dtype=np.float32)
    )
