"""Batch norm with the batch's statistics, and the backward ops of the norms."""

import copy

import pytest
import torch

from inductor_safe.decisions import CompiledGraph, listening
from inductor_safe.ir.dtypes import FULL_FLOATS, short_name
from inductor_safe.selfcheck.samples import cancelling
from inductor_safe.testing import assert_same_bits
from tests.fusing import Fused, fused, hard, short_names, skip_if_off, threads, values

aten = torch.ops.aten


@pytest.mark.parametrize("dtype", FULL_FLOATS, ids=short_name)
def test_layer_norm_backward_at_every_width_and_thread_count(dtype):
    skip_if_off("layer_norm_backward", dtype=dtype)

    def fn(grad, x, mean, scale, weight):
        def backward(grad, weight, bias, *wanted):
            found = aten.native_layer_norm_backward(
                grad, x, x.shape[1:], mean, scale, weight, bias, [True, *wanted]
            )
            return [part * 3 for part in found if part is not None]

        return (
            backward(grad * 2, weight, weight, True, True),
            backward(grad, weight, None, True, False),
            backward(grad, weight, weight, False, False),
            backward(grad, None, None, False, False),
        )

    def operands(rows, width, make=values):
        shapes = ((rows, width), (rows, 1), (rows, 1), (width,))
        return make(rows, width, dtype=dtype), *(values(*shape, dtype=dtype) for shape in shapes)

    program = Fused(fn, *operands(5, 77), dynamic=True)
    for width in (*range(2, 50), 768, 4099):
        for count in (1, 2, 3, 4):
            with threads(count):
                program.check(*operands(2 + width % 13, width))
    for count in (1, 2, 3, 4):
        with threads(count):
            program.check(*operands(1031, 67))
            program.check(*operands(7, 19, hard))


def batch_norms(x, weight, bias, mean, variance):
    tracked = aten._native_batch_norm_legit(x * 2, weight, bias, mean, variance, True, 0.1, 1e-5)
    untracked = aten.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-3)
    return tracked[0].relu(), tracked[1:], untracked


IMAGES = [(2 + n % 3, 2 + n % 11, n) for n in range(2, 40)] + [(3, 37, 1031), (67, 5, 64)]


def test_batch_norm_at_every_size():
    skip_if_off("batch_norm_tracked", "batch_norm_untracked")

    def vectors(channels):
        return [values(channels) for _ in range(4)]

    program = Fused(batch_norms, values(3, 5, 77), *vectors(5), dynamic=True)
    for k, shape in enumerate(IMAGES):
        with threads(1 + k % 4):
            for x in (values(*shape), cancelling(shape, 2, torch.float32), hard(*shape)):
                program.check(x, *vectors(shape[1]))


@pytest.mark.parametrize("dtype", FULL_FLOATS, ids=short_name)
def test_batch_norm_backward_at_every_size(dtype):
    skip_if_off("batch_norm_backward", dtype=dtype)

    def fn(grad, x, weight, mean, scale):
        def backward(grad, weight, *wanted):
            found = aten.native_batch_norm_backward(
                grad, x, weight, None, None, mean, scale, True, 1e-5, [True, *wanted]
            )
            return [part for part in found if part is not None]

        return (
            backward(aten.threshold_backward(grad, x, 0), weight, True, True),
            backward(grad, weight, False, False),
            backward(grad, None, False, False),
        )

    def operands(shape, make=values):
        shapes = (shape, *[shape[1:2]] * 3)
        return make(*shape, dtype=dtype), *(values(*shape, dtype=dtype) for shape in shapes)

    program = Fused(fn, *operands((3, 5, 77)), dynamic=True)
    for k, shape in enumerate(IMAGES):
        with threads(1 + k % 4):
            program.check(*operands(shape))
            program.check(*operands(shape, hard))


def test_a_refused_batch_norm_updates_its_statistics_itself():
    images = values(3, 5, 7, 9).contiguous(memory_format=torch.channels_last)
    calls = ["_native_batch_norm_legit", "native_batch_norm"]
    fused(batch_norms, images, *(values(5) for _ in range(4)), aten_calls=calls)


def test_training_steps_through_the_norms():
    skip_if_off("batch_norm_tracked", "batch_norm_backward", "layer_norm_backward")
    norm = torch.nn.BatchNorm2d(6)
    eager = torch.nn.Sequential(norm, torch.nn.ReLU(), norm, torch.nn.LayerNorm((7, 9)))
    ours = copy.deepcopy(eager)
    batches = values(2, 4, 6, 7, 9)

    def train(model, run):
        for batch in batches:
            x = batch.clone().requires_grad_()
            (run(x) + run(x * 2)).backward(batch)
        gradients = [x.grad, *(parameter.grad for parameter in model.parameters())]
        # Autograd does not see eager's write, so a graph that saved the statistics stays valid.
        return gradients, model.state_dict(), model[0].running_var._version

    with listening() as heard:
        actual = train(ours, torch.compile(ours, backend="inductor_safe", fullgraph=True))
    assert_same_bits(actual, train(eager, eager))
    assert heard and all(isinstance(graph, CompiledGraph) for graph in heard)
    calls = short_names(call.op for graph in heard for call in graph.aten_calls)
    assert not [name for name in calls if "norm" in name]
