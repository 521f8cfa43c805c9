"""What is fused, what is an ATen call and why, and whose memory is taken over."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from inductor_safe.decisions import Cause, KernelDeclined, listening
from inductor_safe.engines.native.codegen.wrapper import write_wrapper
from inductor_safe.engines.native.lowering.plan import plan_graph
from inductor_safe.forms.variants import candidates
from inductor_safe.testing import assert_same_bits
from tests.fusing import Fused, compiled, fused, short_names


def test_each_aten_call_has_its_reason():
    def fn(x):
        return (x @ x).atan() @ (x + 1).norm(3, 0) * 2

    graph = compiled(fn, torch.randn(20, 20))
    reasons = [(*short_names([call.op]), call.reason.cause) for call in graph.aten_calls]
    assert sorted(reasons, key=str) == [
        ("atan", Cause.NOT_FASTER),
        ("linalg_vector_norm", Cause.OUTSIDE_FORM),
        ("mm", Cause.NO_FORM),
        ("mv", Cause.NO_FORM),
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


def at_least_one(x):
    n = x.size(0)
    least = max(1, n - 5)
    return x / least + 1, x[least:] * 2 + 1, x[:least].cumsum(0), x[:: max(1, n // 5)] * 2 + 1


def regrouped_by_sympy(x):
    count = int(x.size(0) * 0.7 * 10)
    return x * count + 1, torch.zeros(count) + 1, x.repeat(8)[:count] * 2 + 1


@pytest.mark.parametrize("fn", [at_least_one, regrouped_by_sympy])
def test_arithmetic_on_changing_sizes_is_pythons(fn):
    run = torch.compile(fn, backend="inductor_safe", dynamic=True, fullgraph=True)
    for x in map(torch.randn, (14, 3, 6, 20)):
        assert_same_bits(run(x), fn(x))


def test_views_of_a_result_with_a_derived_size_still_fuse():
    def fn(x):
        return (x[:, 1:] * 2)[1:].t() + 1

    assert len(fused(fn, torch.randn(9, 37), dynamic=True)) == 1


def test_of_two_errors_the_first_is_raised():
    def fn(table, rows, a, b):
        shifted = rows + 1
        quotient = a // b
        return shifted, table[shifted] + 1, quotient + 1

    args = [torch.randn(5), torch.tensor([1, 9]), torch.tensor([1, 2, 3]), torch.tensor([1, 0, 1])]
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        Fused(fn, *args).program(args)


def test_a_result_that_starts_inside_its_storage_is_left_to_aten():
    def fn(x):
        return x[1:].slice_scatter(x[:3], 0, 0, 3).as_strided((5,), (1,), 40) + 1

    fused(fn, torch.randn(9, 37), aten_calls=["slice_scatter", "as_strided"])


def test_a_write_that_an_earlier_view_sees_bit_for_bit_is_left_to_aten():
    def fn(x, y):
        bits = x.view(torch.int16)
        x.copy_(y * 2)
        return bits + 1

    nans = torch.full((37,), torch.nan, dtype=torch.bfloat16)
    fused(fn, torch.zeros_like(nans), nans, aten_calls=["view", "mul", "copy_"])


@pytest.mark.parametrize(
    "step",
    [
        lambda x: torch.cat([x, x]),
        lambda x: x.view(6, 5, 7).permute(2, 0, 1).reshape(3, 10, 7).transpose(0, 1).flatten(),
        lambda x: x.view(6, 5, 7).flip(1).view(7, 3, 10).flip(1).flatten(),
    ],
    ids=["cat", "permute", "flip"],
)
def test_repeated_shuffles_keep_the_source_small(step):
    def fn(x):
        for _ in range(8):
            x = step(x)
        return [x + 1]

    module = make_fx(fn, tracing_mode="fake")(torch.randn(210))
    plan = plan_graph(module.graph, lambda keys: dict.fromkeys(keys, candidates()[0]))
    assert sum(len(kernel.text) for kernel in write_wrapper(plan, module).kernels) < 30_000


def test_the_wrappers_names_for_ops_are_not_those_of_their_results():
    def fn(x):
        for _ in range(4):
            x = (x * 2).softmax(0)
        return x

    fused(fn, torch.randn(2000, 9), aten_calls=["_softmax"] * 4)


def test_pointwise_readers_of_a_padded_tensor_share_a_kernel_that_sums_no_columns():
    def fn(x):
        padded = torch.nn.functional.pad(x, (3, 0))
        return padded.bool(), padded.mean(0) > padded

    summing, comparing = fused(fn, torch.randn(2000, 61))
    assert "mean" in summing and {"_to_copy", "gt"} <= set(comparing)
