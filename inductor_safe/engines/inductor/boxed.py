"""The C++ that calls any op through the dispatcher, as `dispatcher_calls.h` wants it written."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch

from inductor_safe.compat.inductor import cexpr
from inductor_safe.errors import BuildError

_PREFIXES = {torch.dtype: "dtype", torch.layout: "layout", torch.memory_format: "memory_format"}


def boxed_call(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], variable: Callable[[Any], str | None]
) -> str:
    """`variable` gives the C++ of an argument that is no constant, and None for any other."""
    schema = op._schema
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    arguments = (
        boxed(given[argument.name], variable) if argument.name in given else "safe::Default{}"
        for argument in schema.arguments
    )
    return f'safe::Op("{schema.name}", "{schema.overload_name}")({{{", ".join(arguments)}}})'


def boxed(value: Any, variable: Callable[[Any], str | None]) -> str:
    if isinstance(value, (list, tuple)):
        return f"safe::Items{{{{{', '.join(boxed(item, variable) for item in value)}}}}}"
    if text := variable(value):
        return text
    if value is None:
        return "safe::None{}"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return "int64_t{INT64_MIN}" if value == -(2**63) else f"int64_t{{{value}}}"
    if isinstance(value, float):
        return _double(value)
    if isinstance(value, complex):
        return f"safe::Complex{{{_double(value.real)}, {_double(value.imag)}}}"
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, torch.device) and value.type == "cpu":
        return "safe::Cpu{}"
    if type(value) in _PREFIXES:
        name = str(value).removeprefix("torch.")
        return f"int64_t{{aoti_torch_{_PREFIXES[type(value)]}_{name}()}}"
    raise BuildError(f"C++ cannot pass {value!r} to an op")


def _double(value: float) -> str:
    if math.isfinite(value):
        return value.hex()
    return '__builtin_nan("")' if math.isnan(value) else f"{'-' * (value < 0)}__builtin_inf()"


def all_hold(tests: Iterable[tuple[str, Any]]) -> str:
    """That each C++ expression has its value, which is text, a number or a truth value."""
    return " && ".join(f"{expression} == {json.dumps(value)}" for expression, value in tests)


def condition_text(expr: Any) -> str:
    """A size, or a condition on sizes."""
    if isinstance(expr, sympy.And | sympy.Or):
        joint = " && " if isinstance(expr, sympy.And) else " || "
        return f"({joint.join(map(condition_text, expr.args))})"
    if isinstance(expr, sympy.Not):
        return f"!{condition_text(expr.args[0])}"
    if isinstance(expr, sympy.Rel):
        return f"({condition_text(expr.lhs)} {expr.rel_op} {condition_text(expr.rhs)})"
    if expr is sympy.true or expr is sympy.false:
        return str(expr).lower()
    return f"({cexpr(expr)})".replace("_onednn_is_on", "safe::onednn_is_on")
