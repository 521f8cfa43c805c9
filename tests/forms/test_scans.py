"""Running sums and products."""

import pytest
import torch

from inductor_safe.ir.dtypes import short_name
from inductor_safe.selfcheck.samples import cancelling
from tests.fusing import Fused, fused, hard, threads, values


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=short_name)
def test_scans_at_every_size(dtype):
    def fn(rows, columns):
        return (-rows).cumsum(-1) * 3, rows.cumprod(2), columns.cumsum(1) * 3, columns.cumprod(1)

    example = hard(3, 5, 37, dtype=dtype)
    along_rows = [] if dtype.is_floating_point else ["cumsum", "cumprod"]
    program = Fused(fn, example, example.clone(), dynamic=True, aten_calls=along_rows)
    shapes = [(2, 2 + n % 11, n) for n in range(2, 36)] + [(3, 67, 1031), (2, 601, 19)]
    for k, shape in enumerate(shapes):
        with threads(1 + k % 4):
            program.check(cancelling(shape, 2, dtype), cancelling(shape, 1, dtype))
            program.check(hard(*shape, dtype=dtype), hard(*shape, dtype=dtype))


def test_scans_beside_reductions_and_casts():
    def fn(x, y, mask):
        sorted_out = x.softmax(1).cumsum(1) > 0.9
        shares = y.cumsum(0) / y.sum(0)
        return sorted_out, shares, mask.cumsum(0) * mask, mask.cumsum(1, dtype=torch.float64)

    kernels = fused(fn, values(19, 301), values(67, 45), values(5, 77) > 0)
    assert ["_softmax", "cumsum", "gt"] in kernels


def test_scans_that_aten_runs_faster_stay_its_own():
    def fn(long, single, narrow):
        return long.cumsum(1) * 2, single.cumsum(0), narrow.cumsum(0), narrow.T.cumsum(1)

    fused(fn, values(3, 20_001), values(301), values(301, 5), aten_calls=["cumsum"] * 4)
