"""Takes nested results apart into labelled leaves."""

from __future__ import annotations

import collections
import enum
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

_OPAQUE = (type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)


@dataclass(frozen=True)
class Outline:
    """Stands for a container among the leaves, so that its type and size are compared too."""

    text: str

    def __repr__(self) -> str:
        return self.text


def leaves(label: str, value: Any, parents: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every leaf with its path. Objects such as a transformers cache are opened too."""
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        yield f"{label} (dtype)", Outline(f"numpy {value.dtype}{list(value.shape)}")
        yield from leaves(label, value.tolist(), parents)
    elif id(value) in parents:
        yield label, Outline("a reference to its own container")
    elif (children := _children(value)) is None:
        yield label, value
    else:
        yield f"{label} (type)", Outline(f"{type(value).__name__} of {len(children)}")
        for step, child in children:
            yield from leaves(label + step, child, (*parents, id(value)))


def attributes(value: Any) -> dict[str, Any]:
    """An object's own attributes, whether in `__dict__` or in slots."""
    slots = {
        name: getattr(value, name)
        for cls in type(value).__mro__
        if "__slots__" in vars(cls)
        for name, member in vars(cls).items()
        if isinstance(member, types.MemberDescriptorType) and hasattr(value, name)
    }
    return {**getattr(value, "__dict__", {}), **slots}


def _children(value: Any) -> list[tuple[str, Any]] | None:
    if isinstance(value, (torch.Tensor, *_OPAQUE)):
        return None
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", child) for key, child in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return [(f"[{i}]", child) for i, child in enumerate(value)]
    if hasattr(value, "__dict__") or attributes(value):
        return [(f".{name}", child) for name, child in attributes(value).items()]
    return None
