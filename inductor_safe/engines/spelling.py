"""The C++ of constants and casts, in the vector types that both engines' kernels use."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from inductor_safe.ir.dtypes import CPP_TYPES, HALF_FLOATS, held
from inductor_safe.ir.expr import Apply, Cast, Constant, Expr, walk

# The steps from one lane to the next that `load_every` takes.
SHUFFLED_STEPS = (-1, 2, 3, 4)
# These make a NaN only from a NaN operand or as the default NaN.
_PLAIN_ARITHMETIC = {"{} + {}", "{} - {}", "{} * {}", "{} / {}", "-{}", "fma({}, {}, {})"}


def literal(number: Constant) -> str:
    value, lane = number.value, CPP_TYPES[held(number.dtype)]
    if number.dtype == torch.bool:
        return "-1" if value else "0"
    if isinstance(value, int):
        return "int64_t{INT64_MIN}" if value == -(2**63) else f"{lane}{{{value}}}"
    if math.isfinite(value):
        return repr(value) + ("f" if lane == "float" else "")
    special = '__builtin_nan("")' if math.isnan(value) else "__builtin_inf()"
    return f"{lane}({'-' if value < 0 else ''}{special})"


def cast(expr: Cast, operand: str) -> str:
    source = expr.args[0]
    if source.dtype != torch.bool and expr.dtype == held(source.dtype):
        return operand
    if expr.dtype in HALF_FLOATS and source.dtype.itemsize == 1:  # so there is nothing to round
        return f"cast<float, {CPP_TYPES[source.dtype]}>({operand})"
    if expr.dtype == torch.bfloat16 and _has_clean_nans(source):
        return f"round_clean_to_bfloat16({operand})"
    return f"cast<{CPP_TYPES[expr.dtype]}, {CPP_TYPES[source.dtype]}>({operand})"


def _has_clean_nans(expr: Expr) -> bool:
    """Whether any NaN in the float32 `expr` has its low 16 bits clear."""

    def operands(part: Expr) -> Sequence[Expr]:
        return part.args if isinstance(part, Apply) and part.template in _PLAIN_ARITHMETIC else ()

    def is_clean(part: Expr) -> bool:
        is_widened = isinstance(part, Cast) and part.args[0].dtype == torch.bfloat16
        return is_widened or isinstance(part, Constant) or bool(operands(part))

    return expr.dtype == torch.float32 and all(map(is_clean, walk([expr], operands)))
