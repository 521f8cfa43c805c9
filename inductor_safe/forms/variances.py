"""`var` and `std`, alone and with the mean."""

from __future__ import annotations

from typing import Any

import torch

from inductor_safe.forms.call import Call, Operand, Scalar, require
from inductor_safe.forms.primitives import ieee_sqrt
from inductor_safe.forms.probes import Sample, hard, ordinary, probe
from inductor_safe.forms.reductions import reduction
from inductor_safe.forms.sweeps import Dims, Swept, cpp_bool
from inductor_safe.forms.table import aten
from inductor_safe.ir.dtypes import CPP_TYPES, FLOATS, HALF_FLOATS, held
from inductor_safe.ir.expr import Expr, Reduce

_PROBES = [
    probe(hard(301, 7), [1], correction=0),
    probe(ordinary(67, 301), [0]),
    # Every dtype accumulates in float64, and only a float64 result shows the last bits of that.
    probe(Sample((67, 301), torch.float64, "ordinary"), [1]),
    # So many results that a few would be rounded the other way after accumulating in float32.
    probe(ordinary(30_001, 11), [1], only=HALF_FLOATS),
]


def _variance(op: Any, *, root: bool, with_mean: bool) -> None:
    @reduction(op.correction, dtypes=FLOATS, probes=_PROBES, name=op.__name__)
    def variance(
        call: Call,
        x: Operand,
        dims: Dims = None,
        *,
        correction: Scalar | None = None,
        keepdim: bool = False,
    ) -> Expr | tuple[Expr, Expr]:
        swept = Swept(call, x, dims)
        require(swept.kept, "ATen has another algorithm for a single result")
        require(x.layout.is_dense or len(swept.reduced) == 1, "the order of elements is unsure")
        lost = 1 if correction is None else correction
        require(isinstance(lost, (int, float)), "the correction changes between calls")
        call.assume(swept.length > lost, "ATen warns that no degree of freedom is left")
        fused = call.variant.fused and not call.variant.loose_chains
        reducer = f"Welford<{CPP_TYPES[held(call.dtype)]}, {cpp_bool(fused)}>"
        mean, squares = (
            Reduce(torch.float64, (swept.read().wide,), reducer, part, 2, False, 16)
            for part in (0, 1)
        )
        result = squares / (swept.count(torch.float64) - call.read(lost, torch.float64))
        result = ieee_sqrt(result) if root else result
        return (result, mean) if with_mean else result


_variance(aten.var, root=False, with_mean=False)
_variance(aten.std, root=True, with_mean=False)
_variance(aten.var_mean, root=False, with_mean=True)
_variance(aten.std_mean, root=True, with_mean=True)
