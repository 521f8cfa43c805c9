"""Kernels fetch ahead in the large tensors that they sweep, and keep eager's bits."""

import re

from tests.fusing import Fused, values


def fetched_ahead(fn, *args, **options):
    program = Fused(fn, *args, **options)
    program.check(*args)
    (kernel,) = program.program.wrapper.kernels
    return set(re.findall(r"fetching_ahead\((\w+)", kernel.text))


def test_large_tensors_are_streams_and_a_bias_is_not():
    x, bias = values(301, 1003), values(1003)
    found = fetched_ahead(lambda x, bias: (x * 2).exp() + bias, x, bias, dynamic=True)
    assert found == {"in0", "out0"}


def test_one_short_loop_fetches_ahead_only_beyond_the_last_cache():
    assert fetched_ahead(lambda x: x * 2 + 1, values(301, 1003)) == set()
    assert fetched_ahead(lambda x: x * 2 + 1, values(3001, 1003)) == {"in0", "out0"}


def test_a_narrow_slice_of_a_large_tensor_is_no_stream():
    assert fetched_ahead(lambda x: x[:, :40].exp() + 1, values(301, 1003)) == set()
