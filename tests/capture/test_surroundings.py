"""What the code around a graph does with its inputs and outputs."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from inductor_safe.decisions import EagerGraph, listening
from inductor_safe.testing import assert_same_bits
from tests.capture.checks import assert_same_in_both, compiled, leaf

pytestmark = pytest.mark.quick


def the_other_zero(wrap):
    scale = wrap(lambda x, factor: x * factor)
    fill = wrap(lambda x, pair: x * pair[1])
    ones = torch.ones(3)
    return [(scale(ones, zero), fill(ones, (1, zero))) for zero in (0.0, -0.0, 0.0)]


def floats_that_are_equal_only_on_paper(wrap):
    program = wrap(lambda x, a, b: (x * (a + b - a), x * (a + 1e16 - 1e16)), dynamic=True)
    return program(torch.ones(1, dtype=torch.float64), 0.3, 1e-9)


def builtin_min_and_max(wrap):
    a, b = (torch.ones((), requires_grad=True) for _ in range(2))
    program = wrap(lambda a, b, nan: (max(a, b) * 2, min(a * 2, nan), max(a + b, 3.5)))
    results = program(a, b, torch.tensor(torch.nan))
    return results, torch.autograd.grad(results[0], (a, b), allow_unused=True)


def builtin_min_of_a_float_and_an_int(wrap):
    program = wrap(lambda x, factor: x * min(factor, 2), dynamic=True)
    return [program(torch.arange(3), factor) for factor in (0.5, 3.5)]


def radians_of_a_tensor(wrap):
    return wrap(lambda x: x.double() * math.radians(x[0]))(torch.rand(3))


def write_through_a_view_of_another_output(wrap):
    weight = leaf(3)
    table, row, value = wrap(lambda w: ((t := torch.zeros(2, 3)), t[0], w.sin()))(weight)
    row += value
    return table, torch.autograd.grad(table.sum(), weight)


def write_through_a_view_of_an_input(wrap):
    table, weight = torch.zeros(2, 3), leaf(3)
    row, _ = wrap(lambda t, w: (t[0], w.detach() * 2))(table, weight)
    row += weight
    return table, torch.autograd.grad(table.sum(), weight)


def write_to_a_lone_view(wrap):
    weight = leaf(3)
    table, value = wrap(lambda w: (torch.zeros(6).view(2, 3), w * 2))(weight)
    table += value
    return table, torch.autograd.grad(table.sum(), weight)


def write_before_an_error(wrap):
    count = torch.zeros(3)
    with pytest.raises(IndexError):
        wrap(lambda c, at: (c.add_(1)[at], c.add_(1)))(count, torch.tensor([9]))
    return count


def reentrant_checkpoint_with_no_differentiable_argument(wrap):
    body, head = nn.Linear(4, 4), nn.Linear(4, 1)
    program = wrap(lambda x: head(checkpoint(body, x, use_reentrant=True)))
    program(torch.randn(3, 4)).sum().backward()
    return body.weight.grad, head.weight.grad


def lossless_saved_tensor_hooks(wrap):
    x = leaf(9)
    with torch.autograd.graph.save_on_cpu():
        return torch.autograd.grad(wrap(lambda x: x.sin().sum())(x), x)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    "run",
    [
        the_other_zero,
        floats_that_are_equal_only_on_paper,
        builtin_min_and_max,
        builtin_min_of_a_float_and_an_int,
        radians_of_a_tensor,
        write_through_a_view_of_another_output,
        write_through_a_view_of_an_input,
        write_to_a_lone_view,
        write_before_an_error,
        reentrant_checkpoint_with_no_differentiable_argument,
        lossless_saved_tensor_hooks,
    ],
)
def test_compiled(run):
    assert not any(isinstance(heard, EagerGraph) for heard in assert_same_in_both(run))


def checkpoint_that_draws_again(wrap):
    def body(x):
        return F.dropout(x).sin()

    x = leaf(30)
    program = wrap(lambda x: checkpoint(body, x, use_reentrant=False, preserve_rng_state=False))
    return torch.autograd.grad(program(x).sum(), x), torch.get_rng_state()


def checkpoint_that_updates_statistics(wrap):
    def norm(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)

    given = leaf(5, 4), torch.zeros(4), torch.ones(4)
    wrap(lambda *given: checkpoint(norm, *given, use_reentrant=False).sin())(
        *given
    ).sum().backward()
    return given[0].grad, given[1:]


def as_strided_of_an_input_with_an_offset(wrap):
    base = leaf(20)
    return torch.autograd.grad(wrap(lambda x: x.as_strided((3,), (2,), 6).sum())(base[4:]), base)


def as_strided_copy_of_an_input_with_an_offset(wrap):
    base = leaf(20)
    picked = wrap(lambda x: torch.as_strided_copy(x, (3,), (2,), 6))(base[4:])
    return torch.autograd.grad(picked.sum(), base)


def lossy_saved_tensor_hooks(wrap):
    x = leaf(99)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.bfloat16(), lambda t: t.float()):
        return torch.autograd.grad(wrap(lambda x: (x * x * x).sum())(x), x)


def overlap_by_way_of_numpy(wrap):
    x = torch.arange(8.0)
    return wrap(lambda a, b: (a.add_(1), b * 2))(x, torch.from_numpy(x.numpy()[1:]))


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (checkpoint_that_draws_again, "draws other random numbers"),
        (checkpoint_that_updates_statistics, "writes to a tensor again"),
        (as_strided_of_an_input_with_an_offset, "storage offset"),
        (as_strided_copy_of_an_input_with_an_offset, "storage offset"),
        (lossy_saved_tensor_hooks, "saved-tensor hook"),
        (overlap_by_way_of_numpy, "overlaps another"),
    ],
)
def test_left_to_eager(run, reason):
    torch.manual_seed(0)
    expected = run(lambda function: function)
    torch.manual_seed(0)
    with listening() as heard:
        assert_same_bits(run(compiled), expected)
    assert [reason in str(d) for d in heard if isinstance(d, EagerGraph)] == [True]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_leaves_out_padding_as_in_eager():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])

    def program(x):
        return encoder(x * 2, src_key_padding_mask=padding) + 1

    with torch.no_grad():
        assert_same_bits(compiled(program)(x), program(x))
