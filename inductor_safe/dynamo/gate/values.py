"""Which values Dynamo may model. Any other is handed on untouched, and Python does all with it."""

from __future__ import annotations

import enum
import inspect
import random
import types
from typing import Any, NoReturn

import torch

from inductor_safe.compat.dynamo import (
    AttrSource,
    GetAttrVariable,
    VariableBuilder,
    VariableTracker,
    trace_rules,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import defines, guard, is_immutable, is_programs, package_of
from inductor_safe.dynamo.patching import GETATTR, before
from inductor_safe.dynamo.remedies import attempt, attempts, break_graph, may_break_graph

NUMPY_LIMIT = "Dynamo turns NumPy calls into torch calls"
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_NATIVE_FUNCTIONS = (
    *(*_DESCRIPTORS, types.ClassMethodDescriptorType),
    *(types.BuiltinFunctionType, types.MethodWrapperType),
)
# A class that is written in Python may be built on these.
_BASES = {
    *("object", "type", "module", "list", "tuple", "dict", "OrderedDict", "defaultdict"),
    *("SimpleNamespace", "property", "staticmethod", "classmethod", "Generic"),
}
# These are modelled, and their subclasses are not.
_EXACT = {
    *("NoneType", "ellipsis", "NotImplementedType", "bool", "int", "float", "complex", "str"),
    *("bytes", "range", "slice", "set", "frozenset", "mappingproxy", "odict_values", "Pattern"),
    *("function", "method", "code", "cell", "partial", "_lru_cache_wrapper", "_tuplegetter"),
    *("getset_descriptor", "member_descriptor", "ContextVar", "ReferenceType", "version_info"),
    *(
        "GenericAlias",
        "UnionType",
        "TypeVar",
        "_local",
        *(cls.__name__ for cls in _NATIVE_FUNCTIONS),
    ),
}


def is_native(cls: type) -> bool:
    """Whether C code defines the class, so that its state and behaviour are hidden."""
    own = (getattr(v, "__objclass__", None) for v in vars(cls).values() if type(v) in _DESCRIPTORS)
    return bool(cls.__flags__ & (1 << 8)) or any(owner is cls for owner in own)


def is_of_torch(value: Any) -> bool:
    """`torch_semantics` looks after these. optree is one of torch's two kinds of pytrees."""
    owner = getattr(value, "__objclass__", value) if type(value) in _NATIVE_FUNCTIONS else value
    if type(owner) is types.BuiltinFunctionType and not owner.__module__:
        owner = owner.__self__ if isinstance(owner.__self__, type) else type(owner.__self__)
    return package_of(owner) in ("torch", "optree")


def has_listed_bases(cls: type) -> bool:
    natives = [base for base in cls.__mro__ if is_native(base)]
    if is_of_torch(cls) or any(map(is_of_torch, natives)) or issubclass(cls, enum.Enum):
        return True
    if issubclass(cls, tuple) and is_programs(cls) and cls.__getitem__ is not tuple.__getitem__:
        return False  # Dynamo would read the members through it.
    if issubclass(cls, list | tuple) and defines(cls, "__iter__"):
        return False  # Python reads them past it in some places, and Dynamo in others.
    names = _BASES | _EXACT if cls is natives[0] else _BASES
    return all(base.__name__ in names and not is_programs(base) for base in natives)


def native_name(callee: Any, *, is_native_anyway: bool = False) -> str | None:
    """The name under which a native function or class is listed. None for anything else."""
    is_class = isinstance(callee, type) and is_native(callee)
    if not (is_class or is_native_anyway or type(callee) in _NATIVE_FUNCTIONS):
        return None
    home = getattr(callee, "__module__", None)
    return callee.__qualname__ if home in (None, "builtins") else f"{home}.{callee.__qualname__}"


class OpaqueVariable(VariableTracker):
    """A value of which only the type and the identity are known."""

    def __init__(self, value: Any, attempt: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.value, self.attempt = value, attempt

    def python_type(self) -> type:
        return type(self.value)

    def get_real_python_backed_value(self) -> Any:
        return self.value

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        if self.attempt:  # The graph may not break, so the next pass takes Dynamo's own model.
            attempts().append(self.attempt)
        break_graph(_use_of(self.value))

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


def _use_of(value: Any) -> str:
    name = native_name(value)
    return f"`{name}`" if name else f"the use of a `{type(value).__qualname__}`"


def _is_listed(value: Any) -> bool:
    owner = value.__self__ if type(value) in (types.MethodType, types.BuiltinMethodType) else None
    is_marked = callable(value) and (is_of_torch(value) or trace_rules.is_callable_allowed(value))
    return is_marked or all(has_listed_bases(type(part)) for part in (value, owner))


def _admit(builder: Any, value: Any) -> Any:
    if _is_listed(value):
        return None
    site = None
    if not may_break_graph():
        is_numpy = package_of(type(value)) == "numpy"
        if not attempt(NUMPY_LIMIT if is_numpy else f"Dynamo only approximates {_use_of(value)}"):
            return None
        site = attempts().pop()
        attempts().insert(0, site)  # Any other attempt is likelier to be the one that fails.
    guard(builder.source, "TYPE_MATCH")
    return OpaqueVariable(value, site, source=builder.source)


@construct(
    "A value has a type that is not listed.",
    Remedy.BREAK,
    before(VariableBuilder, "_wrap", _admit),
    report="pytorch#145445",
)
def unlisted_values(wrap: Any) -> Any:
    source = random.Random(1)
    jitter = wrap(lambda x: x * source.random())
    return [jitter(torch.ones(2)) for _ in range(3)]
