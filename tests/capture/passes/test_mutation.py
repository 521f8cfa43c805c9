"""Writes, views and shared memory."""

import pytest
import torch
from torch import nn

from inductor_safe.capture.aliasing import writes
from tests.capture.checks import (
    assert_compiled_exactly,
    assert_left_to_eager,
    assert_same_in_both,
    aten_graphs,
    calls,
    compiled,
    leaf,
)

pytestmark = pytest.mark.quick


def view_taken_before_a_write(x):
    y = x * 2
    row = y[1]
    y.add_(1).mul_(3)
    return row + 1


def read_between_two_writes(x):
    column = x[:, 0]
    x.mul_(2)
    between = column + 1
    x.add_(1)
    return between, x * 2


def write_through_a_detached_twin(x):
    y = x + 1
    y.detach().mul_(3)
    return y


def view_of_an_updated_value_is_updated(x):
    y = x.sin().add_(1)
    y[1:].mul_(2)
    return y, y.T


def shape_changes_in_place(x):
    y = x * 2
    old = y.view_as(y)
    y.t_().unsqueeze_(0).transpose_(0, 1).squeeze_(1).add_(1)
    return y, old


def write_in_a_narrower_dtype(x):
    return x.bfloat16().add_(x).mul_(0.3)


def write_through_windows(x):
    x.unfold(1, 2, 5).mul_(3)
    x[:1].expand(4, -1)[2, 3] = 7.0
    return x + 1


def out_argument(x):
    return torch.add(x, 1, out=torch.empty_like(x)) * 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "program",
    [
        view_taken_before_a_write,
        read_between_two_writes,
        write_through_a_detached_twin,
        view_of_an_updated_value_is_updated,
        shape_changes_in_place,
        write_in_a_narrower_dtype,
        write_through_windows,
        out_argument,
    ],
)
def test_writes_stay_compiled(program, dynamic):
    assert_compiled_exactly(
        lambda: (program, (torch.randn(5, 37),)), fullgraph=True, dynamic=dynamic
    )


def test_updates_of_a_temporary_become_functional():
    graph = aten_graphs(lambda x: x.sin().mul_(2).add_(1).relu_(), torch.randn(9))["inference"]
    assert calls(graph) == ["sin.default", "mul.Tensor", "add.Tensor", "relu.default"]


def test_a_chain_of_updates_writes_its_input_once():
    graph = aten_graphs(lambda v, g: v.mul_(0.9).addcmul_(g, g, value=0.1), *torch.randn(2, 9))
    assert calls(graph["inference"]) == ["mul.Tensor", "addcmul.default", "copy_.default"]


def test_fake_values_share_a_storage_where_real_ones_do():
    graph = aten_graphs(lambda x: x.sin().add_(1).T, torch.randn(3, 3))["inference"]
    _, sine, total, view = (node.meta["val"] for node in graph.nodes if node.op != "output")
    assert torch._C._is_alias_of(total, view)
    assert not torch._C._is_alias_of(sine, total)


def test_inputs_that_overlap_only_in_a_later_call():
    def build():
        memory = torch.randn(20)
        pairs = [(torch.randn(10), torch.randn(10)), (memory[:10], memory[5:15])]
        return lambda a, b: (a.mul_(2), b + 1, a.add_(1)), pairs

    assert_left_to_eager(build, "overlaps another", fullgraph=True)


def test_inputs_side_by_side_in_one_buffer_stay_compiled():
    assert_compiled_exactly(lambda: (lambda a, b: a.add_(b), tuple(torch.randn(2, 10))))


def test_a_write_that_overlaps_its_source_is_refused():
    assert_compiled_exactly(lambda: (lambda x: x[1:].add_(x[:-1]), (torch.randn(9),)), raises=True)


def test_version_counters_move_as_in_eager():
    loud, quiet = torch.ones(3), torch.ones(3)
    compiled(lambda a, b: (a.add_(1), b.data.add_(1)))(loud, quiet)
    assert loud._version > 0
    assert quiet._version == 0
    assert quiet.tolist() == [2, 2, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_running_statistics_are_updated_once(dtype):
    def build():
        model = nn.Sequential(nn.BatchNorm2d(3), nn.InstanceNorm2d(3, track_running_stats=True))
        return model.to(dtype), [(torch.randn(2, 3, n, 5, dtype=dtype),) for n in (4, 6, 8)]

    assert_compiled_exactly(build)


def test_the_recording_says_that_batch_norm_writes_its_statistics():
    def normalise(x, mean, variance):
        return torch.nn.functional.batch_norm(x, mean, variance, training=True)

    graph = aten_graphs(normalise, leaf(4, 3), torch.zeros(3), torch.ones(3))["forward"]
    written = [target.name for node in graph.nodes for target in writes(node)]
    assert written == ["input_1", "input_2"]


def test_a_write_that_fails_halfway_into_a_handler_is_made_once():
    def divide(x, divisor):
        try:
            return x[:, 1:].div_(divisor[:, 1:], rounding_mode="floor") + 1
        except RuntimeError:
            return x * 0

    def run(wrap):
        x = torch.full((2, 3), 8)
        return wrap(divide)(x, torch.tensor([[2, 2, 2], [2, 2, 0]])), x

    assert_same_in_both(run)


@pytest.mark.parametrize("start", [0, 1], ids=["dense", "with gaps"])
def test_a_division_by_zero_leaves_what_eager_had_written(start):
    def divide(x, divisor):
        return x[:, start:].div_(divisor[:, start:], rounding_mode="floor") + 1

    def run(wrap):
        x = torch.full((2, 3), 8)
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            wrap(divide)(x, torch.tensor([[2, 2, 2], [2, 2, 0]]))
        return x

    assert_same_in_both(run)


def test_a_differentiable_write_to_an_input_runs_eagerly():
    assert_left_to_eager(
        lambda: (lambda cache, x: cache.copy_(x * 2).sin(), (torch.zeros(9), leaf(9))),
        "autograd history",
        fullgraph=True,
    )


def test_reshaping_an_input_in_place_runs_eagerly():
    assert_left_to_eager(
        lambda: (lambda x: torch.ops.aten.t_.default(x) + 1, (torch.randn(3, 3),)),
        "cannot be traced",
    )
