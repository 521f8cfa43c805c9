"""The pieces that forms are made of, beyond the operators of `Expr`."""

from __future__ import annotations

import torch

from inductor_safe.forms import estimates
from inductor_safe.forms.call import Call, require
from inductor_safe.host import environment
from inductor_safe.ir.expr import (
    Apply,
    BlockCall,
    Checked,
    Expr,
    Number,
    Parameter,
    constant,
    if_all_negative,
)
from inductor_safe.ir.index import Index
from inductor_safe.ir.sizes import Size

# The error bound in the names of the SLEEF routines that ATen calls, where it is not 1.0 ULP.
_SLEEF_BOUNDS = {
    "erfcf": "15",
    "erfcd": "15",
    "hypotf": "05",
    "hypotd": "05",
    **({} if environment.is_arm() else {"sinf": "35", "cosf": "35"}),
}


def where(mask: Expr, chosen: Expr | Number, otherwise: Expr | Number) -> Expr:
    typed = chosen if isinstance(chosen, Expr) else otherwise
    assert isinstance(typed, Expr), "one side must say what the dtype is"
    operands = (mask, typed.like(chosen), typed.like(otherwise))
    return Apply(typed.dtype, operands, "where({}, {}, {})")


def is_nan(x: Expr) -> Expr:
    return x.ne(x)


def _pick(template: str, a: Expr, b: Expr) -> Expr:
    if a.dtype == torch.bool:
        return a | b if "larger" in template else a & b
    return Apply(a.dtype, (a, a.like(b)), template)  # one of the two, so nothing to round


def larger_or_second(a: Expr, b: Expr) -> Expr:
    """A tie or a NaN gives `b`."""
    return _pick("larger_or_second({}, {})", a, b)


def smaller_or_second(a: Expr, b: Expr) -> Expr:
    return _pick("smaller_or_second({}, {})", a, b)


def ieee_sqrt(x: Expr) -> Expr:
    return x.apply("ieee_sqrt({})")


def rounded(x: Expr, direction: str) -> Expr:
    """A whole number, which any dtype that holds `x` holds too."""
    return Apply(x.dtype, (x,), f"rounded<{direction}>({{}})")


def checked(valid: Expr, value: Expr, harmless: Number) -> Expr:
    """`value`. Where it is not valid, the kernel goes on with `harmless`, and declines the call."""
    return where(Checked(torch.bool, (valid,)), value, harmless)


def within(reach: float, x: Expr) -> Expr:
    """`x`, for a routine that takes another path for a whole vector if one lane is large or NaN.

    An element's bits then depend on its neighbours in ATen's loop, so such a call is declined.
    """
    return checked(abs(x) < reach, x, 0)


def trigonometric_reach(dtype: torch.dtype) -> float:
    """Up to here SLEEF's sine, cosine and tangent have one way to reduce their argument."""
    return 15 if dtype == torch.float64 else 125


def size_value(size: Size) -> Expr:
    return constant(size) if isinstance(size, int) else Parameter(torch.int64, (), size)


def if_below(index: Index, bound: Size, below: Expr, otherwise: Expr) -> Expr:
    return if_all_negative([index - bound], below, otherwise)


def libm(name: str, x: Expr, *others: Expr) -> Expr:
    """The C library's function, which ATen's scalar loops call."""
    function = name + ("f" if x.wide.dtype == torch.float32 else "")
    return x.apply(f"each_lane(libm::{function}{', {}' * (1 + len(others))}, count)", *others)


def _sve_tanh(x: Expr) -> Expr:
    bounded = smaller_or_second(x.like(10), larger_or_second(x.like(-10), x))
    growth = (2 * bounded).apply("sve_exp({})")
    return (growth - 1) / (growth + 1)


def vector_math(call: Call, name: str, x: Expr, *others: Expr) -> Expr:
    """The function that ATen's vector loops call, on float32 or float64."""
    if call.variant.math == "libm":
        return libm(name, x, *others)
    if call.variant.math == "inline" and name == "exp" and x.dtype == torch.float32:
        return x.apply("inline_exp({})")
    if call.variant.vectors == "sve" and name == "tanh" and x.dtype == torch.float32:
        return _sve_tanh(x)
    if call.variant.vectors != "x86" and name in ("sin", "cos", "tan"):
        x = within(trigonometric_reach(x.dtype), x)
    letter = "f" if x.dtype == torch.float32 else "d"
    # SLEEF's routines for SVE take the same steps as those for NEON, which our kernels can call.
    vector_bytes = (
        environment.register_bytes() if environment.is_arm() else call.variant.vector_bytes
    )
    lanes = vector_bytes // x.dtype.itemsize
    routine = f"Sleef_{name}{letter}{lanes}_u{_SLEEF_BOUNDS.get(name + letter, 10)}"
    require(environment.has_routine(routine), f"this torch has no {routine}")
    require(vector_bytes <= environment.register_bytes(), "the vectors are too wide")
    return BlockCall(x.dtype, (x, *others), f"sleef_tile<{lanes}>", routine)


def mkl_math(name: str, x: Expr) -> Expr | None:
    """MKL's function, if this torch has MKL."""
    routine = ("vms" if x.dtype == torch.float32 else "vmd") + name
    if not all(map(environment.has_routine, (routine, environment.MKL_THREADS))):
        return None
    if x.dtype == torch.float32 and estimates.stands_in(name):
        return BlockCall(x.dtype, (x,), estimates.caller(name), routine, True)
    return BlockCall(x.dtype, (x,), "mkl_tile", routine)
