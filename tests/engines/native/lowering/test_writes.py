"""In-place code: fused where that is safe, and always in the program's order."""

import pytest
import torch
import torch.nn.functional as F

from inductor_safe.testing import assert_same_bits
from tests.fusing import Fused, compiled, fused, short_names, threads


def test_an_optimizer_step_is_one_pass_that_writes_each_tensor_once():
    def step(p, g, m):
        p.mul_(0.99)
        m.lerp_(g, 0.1)
        p.addcdiv_(m, g.abs().sqrt().add_(1e-8), value=-0.1)

    graph = compiled(step, *(torch.randn(70_001) for _ in range(3)))
    (kernel,) = graph.kernels
    assert short_names(kernel.ops).count("copy_") == 2
    assert not graph.aten_calls


def test_foreach_ops_fuse_per_tensor():
    def step(params, grads):
        torch._foreach_mul_(params, 0.9)
        roots = torch._foreach_sqrt(torch._foreach_abs(grads))
        torch._foreach_addcdiv_(params, grads, roots, [0.1, 0.3])
        torch._foreach_lerp_(params, grads, 0.2)
        return torch._foreach_add(params, grads, alpha=0.3)

    graph = compiled(step, *([torch.randn(37), torch.randn(5, 99)] for _ in range(2)))
    assert (len(graph.kernels), graph.aten_calls) == (2, ())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("factor", [0.9, [0.9, 1.1]], ids=str)
def test_foreach_mul_in_place_rounds_its_number_as_eager_does(dtype, factor):
    def scaled(x, y):
        tensors = [x + 1, y + 1]
        torch._foreach_mul_(tensors, factor)
        return tensors, torch.ops.aten.mul_.Scalar(x - 1, 0.9)

    inputs = torch.randn(2, 999).to(dtype).unbind()
    assert_same_bits(torch.compile(scaled, backend="inductor_safe")(*inputs), scaled(*inputs))


def test_a_foreach_write_shows_in_the_version_where_eagers_does():
    def scale(counted, quiet):
        torch._foreach_mul_([counted, quiet.data], 0.9)

    counted, quiet = torch.ones(37), torch.ones(37)
    torch.compile(scale, backend="inductor_safe", fullgraph=True)(counted, quiet)
    assert (counted._version, quiet._version) == (1, 0)


def test_a_write_into_most_of_a_new_tensor_needs_no_pass_of_its_own():
    def fn(u):
        new = u.clone()
        new[1:-1, 1:] = u[2:, :-1] * 2
        return new - u

    assert len(compiled(fn, torch.randn(20, 37)).kernels) == 1


def shifted(x, y):
    x[1:].copy_(x[:-1] * 2)


def swapped(x, y):
    old = x.clone()
    x.copy_(y + 1)
    y.copy_(old)


def read_before_and_after(x, y):
    before = x.flip(0) + 1
    x.copy_(y * 2)
    return before * x, x.roll(1, 0) + y


def read_between_two_writes(x, y):
    x.copy_(y * 2)
    seen = x[1:] + 1
    x.copy_(y * 3)
    return seen


def source_overwritten(x, y):
    x.copy_(y)
    y.copy_(y * 2)
    return x + 1


def through_an_earlier_view(x, y):
    new = x * 2
    row = new[3]
    new[1:].copy_(y[1:] + 1)
    return row + 1, new


def gaps_and_fills(x, y):
    x[:, ::3].copy_(y[:, ::3] * 2)
    x[2].fill_(0.1)
    y.t()[1:].zero_()
    return x + y


def reduced_then_overwritten(x, y):
    x.copy_(x / x.sum(0))
    y.copy_(y - y.amax(1, keepdim=True))


def value_of_an_overwritten_temporary(x, y):
    new = x * 2
    early = new + 1
    new[0].copy_(y[0] * 3)
    return early * new


@pytest.mark.parametrize(
    "fn",
    [
        shifted,
        swapped,
        read_before_and_after,
        read_between_two_writes,
        source_overwritten,
        through_an_earlier_view,
        gaps_and_fills,
        reduced_then_overwritten,
        value_of_an_overwritten_temporary,
    ],
)
def test_reads_and_writes_keep_their_order(fn):
    fused(
        lambda x, y: (fn(x, y), x * 1)[fn in (shifted, swapped, reduced_then_overwritten)],
        *(torch.randn(45, 37) for _ in range(2)),
    )


def test_inputs_that_overlap_only_at_run_time_are_left_to_aten():
    def fn(x, y):
        return [x.copy_(y * 2)]

    program = Fused(fn, torch.randn(99), torch.randn(99))
    ours, theirs = torch.arange(100.0), torch.arange(100.0)
    program.program([ours[1:], ours[:-1]])
    fn(theirs[1:], theirs[:-1])
    assert_same_bits(ours, theirs)


def test_a_write_before_an_error_has_happened_and_one_after_has_not():
    def fn(first, second, rows):
        first.copy_(first + 1)
        picked = second[rows] * 2
        second.copy_(second + 1)
        return picked

    first, second, rows = torch.zeros(9), torch.zeros(9), torch.full((9,), 99)
    with pytest.raises(IndexError):
        Fused(fn, first, second, rows).program([first, second, rows])
    assert (first.sum(), second.sum()) == (9, 0)


def test_a_write_that_only_an_error_leaves_standing_is_kept():
    def fn(x, y, rows):
        x.copy_(y + 1)
        picked = y[rows] * 2
        x.copy_(y + 2)
        return picked

    x, y, rows = torch.zeros(9), torch.zeros(9), torch.full((9,), 99)
    with pytest.raises(IndexError):
        Fused(fn, x, y, rows).program([x, y, rows])
    assert x.sum() == 9


def test_copying_a_number():
    compiled(lambda x: x.copy_(2.0) + 1, torch.randn(9))


def test_a_number_written_under_a_mask_fuses():
    def fn(x, mask):
        y = x * 2
        y[mask] = 0.5
        x[y > 1] = -0.0
        return y + 1

    graph = compiled(fn, torch.randn(37, 61), torch.rand(37, 61) < 0.3)
    assert len(graph.kernels) == 1
    assert set(short_names(call.op for call in graph.aten_calls)) <= {"clone"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("count", [1, 3])
def test_an_update_of_a_slice_fuses_with_its_operand(dtype, count):
    def fn(x, y):
        inner = x[1:, 2:-1].add_(y.tanh() * 3, alpha=0.3)
        total = inner.sum()
        x[::2, ::3].mul_(0.7).clamp_(-1, 1)
        return total, inner.sigmoid()

    with threads(count):
        graph = compiled(fn, torch.randn(901, 80).to(dtype), torch.randn(900, 77).to(dtype))
    assert short_names(call.op for call in graph.aten_calls) == ["sum"]
    assert short_names(graph.kernels[0].ops) == ["tanh", "mul", "add", "copy_"]


def test_pieces_that_a_cat_cannot_take_in_are_computed_into_its_result():
    def fn(x):
        waves = torch.cat([(x * 2).sin(), x[:, 3:].sigmoid().cos()], -1)
        return waves + 1, torch.cat([F.silu(x + k) for k in range(9)])

    graph = compiled(fn, torch.randn(37, 61))
    assert short_names(call.op for call in graph.aten_calls) == ["empty", "empty"]
    assert sum(short_names(kernel.ops).count("copy_") for kernel in graph.kernels) == 11
