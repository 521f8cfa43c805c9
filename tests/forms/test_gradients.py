"""The backward ops of softmax and of a classifier's loss."""

import pytest
import torch

from inductor_safe.ir.dtypes import FULL_FLOATS, short_name
from tests.fusing import Fused, threads, values

aten = torch.ops.aten


@pytest.mark.parametrize("dtype", FULL_FLOATS, ids=short_name)
def test_log_softmax_backward_at_every_width(dtype):
    def fn(grad, x):
        return aten._log_softmax_backward_data(grad * 2, x.log_softmax(1), -1, dtype) / 3

    program = Fused(fn, values(5, 77, dtype=dtype), values(5, 77, dtype=dtype), dynamic=True)
    assert len(program.kernels) == 1
    for width in (*range(2, 70), 511, 2049, 50257):
        for count in (1, 3):
            with threads(count):
                program.check(values(19, width, dtype=dtype), values(19, width, dtype=dtype))


@pytest.mark.parametrize("dtype", FULL_FLOATS, ids=short_name)
def test_softmax_backward_of_whole_vectors(dtype):
    def fn(*rows):
        return [aten._softmax_backward_data(x * 2, x.softmax(1), 1, dtype) for x in rows]

    rows = [values(*shape, dtype=dtype) for shape in ((301, 16), (1, 48), (19, 4096), (301, 63))]
    program = Fused(fn, *rows, aten_calls=["_softmax_backward_data"])
    for count in (1, 2, 3, 4):
        with threads(count):
            program.check(*rows)


def loss_gradient(grad, logs, target, weight, total):
    slopes = aten.nll_loss_backward(grad, logs, target, weight, 1, -100, total)
    return aten._log_softmax_backward_data(slopes, logs, 1, logs.dtype)


def test_the_gradient_of_cross_entropy_is_one_kernel():
    grad, total, logs, weight = values(), values(), values(19, 37).log_softmax(1), values(37)
    target = torch.randint(37, (19,))
    target[::3] = -100
    program = Fused(loss_gradient, grad, logs, target, weight, total)
    assert len(program.kernels) == 1
    program.check(grad, logs, target, weight, total)
    program.check(grad, logs, target, weight, total * 0)
    program.check(grad, logs, torch.full((19,), -100), weight, total * 0)
    for unknown in (37, -1, 2**32 + 3):
        target[4] = unknown
        with pytest.raises(IndexError, match="out of bounds"):
            program.program([grad, logs, target, weight, total])
