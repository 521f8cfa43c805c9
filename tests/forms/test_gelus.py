"""The erf form of GELU, which goes to oneDNN or to ATen's own kernel by dtype and layout."""

import pytest
import torch
import torch.nn.functional as F

from inductor_safe.host import environment
from inductor_safe.ir.dtypes import FLOATS, short_name
from tests.fusing import Fused, fused, threads, values

with_onednn = pytest.mark.skipif(not environment.onednn_register_bytes(), reason="needs oneDNN")


def forward_and_backward(x, grad):
    return F.gelu(x * 2), torch.ops.aten.gelu_backward(grad * 3, x)


@with_onednn
def test_contiguous_float32_at_every_width():
    program = Fused(forward_and_backward, values(5, 77), values(5, 77), dynamic=True)
    for width in (*range(2, 70), 1023, 20_001):
        with threads(1 + width % 4):
            program.check(values(3, width), values(3, width))


@with_onednn
def test_floats_of_every_size():
    x = torch.arange(-(2**31), 2**31, 2039).int().view(torch.float32)
    fused(forward_and_backward, x, values(len(x)))


@with_onednn
def test_the_kernel_declines_once_onednn_is_off():
    args = values(9, 101), values(9, 101)
    program = Fused(forward_and_backward, *args)
    program.check(*args)
    torch.backends.mkldnn.enabled = False
    try:
        program.check(*args, declines=True)
    finally:
        torch.backends.mkldnn.enabled = True


def test_a_dimension_of_size_one_is_left_to_aten():
    odd, plain = values(1237).as_strided((1, 1237), (0, 1)), values(1, 1237)
    F.gelu(odd)  # from here on, oneDNN takes its scalar loop for this shape
    fused(forward_and_backward, plain, plain + 1, aten_calls=["gelu", "gelu_backward"])


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_tensors_that_onednn_does_not_take(dtype):
    def fn(turned, wide):
        dense = () if environment.onednn_takes(dtype) else (F.gelu(wide * 2),)
        return F.gelu(turned * 2), F.gelu(wide[:, 3:]) * 2, *dense

    def draw(width):
        return values(width, 19, dtype=dtype).t(), values(19, width + 5, dtype=dtype)

    program = Fused(fn, *draw(77), dynamic=True)
    for width in (*range(2, 70, 3), 1023, 5001):
        with threads(1 + width % 4):
            program.check(*draw(width))
