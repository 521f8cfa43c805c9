"""Which values Dynamo may model. Any other is handed on untouched, and Python does all with it."""

from __future__ import annotations

import array
import inspect
import sys
import types
from typing import Any, NoReturn

import torch

from inductor_safe.compat.dynamo import (
    AttrSource,
    GetAttrVariable,
    VariableBuilder,
    VariableTracker,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import guard, is_immutable
from inductor_safe.dynamo.patching import GETATTR, before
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

    def attribute(self, translator: Any, name: str) -> Any:
        """A method is looked up where it is called, since a graph can break at a call."""
        found = inspect.getattr_static(self.value, name, None)
        source = self.source and AttrSource(self.source, name)
        if isinstance(found, types.MethodDescriptorType | types.FunctionType):
            return GetAttrVariable(self, name, source=source)
        is_field = isinstance(found, types.GetSetDescriptorType | types.MemberDescriptorType)
        if is_field and source and is_immutable(value := getattr(self.value, name, self)):
            return VariableTracker.build(translator, value, source)
        return self.refuse()


# These are Dynamo's models of the slots of a type, whose names differ between releases.
for _name in dir(VariableTracker):
    if _name.endswith("_impl") or _name.startswith(("sq_", "mp_", "call_", "unpack")):
        setattr(OpaqueVariable, _name, OpaqueVariable.refuse)
for _name in GETATTR.split("|"):
    setattr(OpaqueVariable, _name, OpaqueVariable.attribute)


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
