"""Quantised weights: torchao's tensor subclasses, and the packed weights of `torch.ao`."""

import pytest
import torch
import torchao.quantization as ao
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

import inductor_safe
from inductor_safe.decisions import CompiledGraph, EagerGraph, listening
from inductor_safe.testing import assert_same_bits
from tests.capture.checks import compiled

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|quantize_per_tensor)")

STRICT = {"on_fallback": "raise", "verify": "first"}
CONFIGS = {
    "int8": ao.Int8DynamicActivationInt8WeightConfig,
    "int8 weights": ao.Int8WeightOnlyConfig,
    "int4 in groups": lambda: ao.Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4),
    "packed int4": PrototypeInt4WeightOnlyConfig,
}


def network(features=128):
    return nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, features)).eval()


def quantised(name):
    model = network().requires_grad_(False)
    ao.quantize_(model, CONFIGS[name]())
    return model


@pytest.mark.parametrize("name", CONFIGS)
def test_a_subclass_is_recorded_down_to_its_aten_calls(name):
    model = quantised(name)
    run = compiled(model, dynamic=True)
    with listening() as heard:
        for x in (torch.randn(2, rows, 128) for rows in (3, 7)):
            assert_same_bits(run(x), model(x))
    assert [type(decision) for decision in heard] == [CompiledGraph]


def test_the_arithmetic_around_int8_products_is_fused_and_checked_as_a_whole():
    models, x = [quantised("int8") for _ in range(2)], torch.randn(9, 128)
    with listening() as heard, torch.inference_mode():
        for model in models:
            run = torch.compile(model, backend="inductor_safe", fullgraph=True, options=STRICT)
            assert_same_bits(run(x), model(x))
    (graph,) = heard
    assert "aten.round.default" in {op.name for kernel in graph.kernels for op in kernel.ops}
    assert not any("sum" in call.op.name for call in graph.aten_calls)
    report = inductor_safe.verify(models[0], (x,), order=False)
    assert report.ok and not report.graphs[0].notes


def test_gradients_pass_through_frozen_quantised_weights():
    model, x = quantised("int8 weights"), torch.randn(9, 128, requires_grad=True)
    run = torch.compile(model, backend="inductor_safe", options=STRICT)
    assert_same_bits(*(torch.autograd.grad(f(x).square().sum(), x) for f in (run, model)))


class Counting(TwoTensor):
    """The program's own, and so free to have effects."""


@pytest.mark.parametrize(
    ("function", "kind", "reason"),
    [
        (lambda pair: pair * 2, TwoTensor, "it returns a TwoTensor"),
        (lambda pair: pair.mul_(2).a + 1, TwoTensor, "writes to a subclass"),
        (lambda pair: pair.sum().a, Counting, "an input is a Counting"),
    ],
)
def test_other_uses_of_a_subclass_run_eagerly(function, kind, reason):
    ours, eagers = (kind(torch.ones(3), torch.zeros(3)) for _ in range(2))
    with listening() as heard:
        assert_same_bits((compiled(function)(ours), ours), (function(eagers), eagers))
    assert [reason in str(one) for one in heard if isinstance(one, EagerGraph)] == [True]


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16], ids=str)
def test_dynamic_modules_are_calls_inside_one_graph_that_serves_other_weights(dtype):
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        pytest.skip("this torch has no fbgemm")
    models = [torch.ao.quantization.quantize_dynamic(network(n), dtype=dtype) for n in (8, 8, 9)]
    serve = lambda model, x: (model(x) * 2 + 1).softmax(-1)  # noqa: E731
    run = torch.compile(serve, backend="inductor_safe", fullgraph=True, options=STRICT)
    with listening() as heard:
        for model, x in zip(models, torch.randn(3, 2, 5, 128), strict=True):
            assert_same_bits(run(model, x), serve(model, x))
    assert [len(graph.kernels) > 0 for graph in heard] == [True, True]
