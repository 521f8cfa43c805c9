"""Writes the structs that microkernels read. Their one declaration is the C++ header's."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Mapping
from typing import Any

from inductor_safe.host import environment

_STRUCT = re.compile(r"^struct (\w+) \{\n(.*?)^\};", re.MULTILINE | re.DOTALL)
_FIELDS = re.compile(r"^  (\w+) (\w+(?:, \w+)*);", re.MULTILINE)
_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
_WORD = struct.Struct("q")


@functools.cache
def _structs(header: str) -> dict[str, dict[str, str]]:
    """The type of each field, for every struct that `header` can see."""
    text = (environment.templates_dir() / header).read_text()
    seen = {name: x for other in _INCLUDE.findall(text) for name, x in _structs(other).items()}
    return seen | {
        name: {
            field: kind for kind, fields in _FIELDS.findall(body) for field in fields.split(", ")
        }
        for name, body in _STRUCT.findall(text)
    }


def encode(header: str, name: str, /, **values: Any) -> bytes:
    """A field that is a struct takes a mapping, or bytes that are encoded already."""
    fields = _structs(header)[name]
    if fields.keys() != values.keys():
        odd = ", ".join(sorted(fields.keys() ^ values.keys()))
        raise TypeError(f"{name} in {header} and its writer disagree about {odd}")
    parts = []
    for field, kind in fields.items():
        value = values[field]
        if kind == "int64_t":
            parts.append(_WORD.pack(value))
        else:
            parts.append(encode(header, kind, **value) if isinstance(value, Mapping) else value)
    return b"".join(parts)
