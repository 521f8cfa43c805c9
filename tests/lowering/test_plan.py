"""What is fused, what is an ATen call and why, and whose memory is taken over."""

import torch
import torch.nn.functional as F

from inductor_safe.decisions import Cause, KernelDeclined, listening
from inductor_safe.testing import assert_same_bits
from tests.fusing import Fused, compiled, fused, short_names


def test_each_aten_call_has_its_reason():
    def fn(x):
        return (x @ x).exp() @ (x + 1).softmax(0) * 2

    graph = compiled(fn, torch.randn(20, 20))
    reasons = [(*short_names([call.op]), call.reason.cause) for call in graph.aten_calls]
    assert sorted(reasons, key=str) == [
        ("_softmax", Cause.OUTSIDE_FORM),
        ("exp", Cause.NOT_FASTER),
        ("mm", Cause.NO_FORM),
        ("mm", Cause.NO_FORM),
    ]


def test_a_norm_and_its_residual_are_one_kernel():
    def fn(x, update, gain):
        h = x + update
        return h, gain * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6))

    assert len(fused(fn, torch.randn(2, 9, 100), torch.randn(2, 9, 100), torch.randn(100))) == 1


def test_a_value_read_at_other_places_is_computed_first():
    def fn(x):
        y = x.exp() + 1
        return y + y.t() + y.roll(1, 0)

    assert fused(fn, torch.randn(20, 20)) == [["exp", "add"], ["add", "roll", "add"]]


def test_a_long_chain_compiles():
    def fn(x):
        for _ in range(400):
            x = x * 0.5 + 1
        return x

    assert sum(map(len, fused(fn, torch.randn(37)))) == 800


def test_a_dead_result_of_aten_is_written_over():
    program = Fused(lambda x: F.silu(x @ x) + 1, x := torch.randn(37, 37), aten_calls=["mm"])
    program.check(x)
    assert "_empty(" not in program.program.wrapper.source


def test_memory_that_is_still_needed_is_not_written_over():
    def fn(x):
        kept, viewed, crossed = x @ x, x @ x.t(), x.t() @ x
        return kept, kept + 1, viewed[1], viewed * 2, crossed + crossed.t(), x * 2

    fused(fn, torch.randn(37, 37), aten_calls=["mm"] * 3)


def test_strides_other_than_the_traced_ones_are_left_to_aten():
    def fn(x):
        return (x * 3).sum(1), x.reshape(-1)[1:] @ x.reshape(-1)[:-1]

    program = Fused(fn, torch.randn(45, 45), aten_calls=["dot"])
    program.check(torch.randn(45, 45).t(), declines=True)
    program.check(torch.randn(45, 45, dtype=torch.float64), declines=True)


def test_a_changing_size_that_becomes_one_is_left_to_aten():
    program = Fused(lambda x: (x[:, 1:] * 3).sum(0), torch.randn(99, 37), dynamic=True)
    program.check(torch.randn(99, 3))
    program.check(torch.randn(99, 2), declines=True)


def test_changing_numbers_are_passed_to_the_kernel():
    def fn(x, y, rate, count):
        return torch.add(x * rate, y, alpha=rate).clamp(max=count) + count

    run = torch.compile(fn, backend="inductor_safe", dynamic=True, fullgraph=True)
    x, y = torch.randn(2, 37)
    with listening() as heard:
        for rate, count in ((0.1, 3), (0.7, 4), (1e-40, 2**40)):
            assert_same_bits(run(x, y, rate, count), fn(x, y, rate, count))
    assert not any(isinstance(decision, KernelDeclined) for decision in heard)
    assert [(len(graph.kernels), graph.aten_calls) for graph in heard] == [(1, ())]
