"""A compiled step of `torch.optim` runs as kernels, and leaves what eager's step leaves."""

import functools
import sys

import pytest
import torch
from torch import nn, optim

from inductor_safe.decisions import CompiledGraph, listening
from inductor_safe.errors import InductorSafeError, MismatchWarning
from inductor_safe.execution.optimizers import updates
from inductor_safe.testing import assert_same_bits
from tests.fusing import values

OPTIMIZERS = {
    "SGD": (optim.SGD, {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
    "Adam": (optim.Adam, {"amsgrad": True, "maximize": True, "weight_decay": 0.1}),
    "AdamW": (optim.AdamW, {}),
    "RMSprop": (optim.RMSprop, {"centered": True, "momentum": 0.5}),
    "Adagrad": (optim.Adagrad, {"lr_decay": 0.1}),
}


def parameters(dtype=torch.float32):
    channels_last = values(8, 5, 3, 3, dtype=dtype).contiguous(memory_format=torch.channels_last)
    tensors = (values(301, 1003, dtype=dtype), channels_last, values(37), values(1), values())
    return [nn.Parameter(tensor) for tensor in tensors]


def trained(wrap, kind, options, make=parameters):
    """Four steps on a schedule. One parameter misses a step, so that the counts differ."""
    torch.manual_seed(0)
    weights = make()
    optimizer = kind(weights, **{"lr": 0.01} | options)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    step = wrap(lambda: optimizer.step(lambda: 7))
    for turn in range(4):
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        weights[1].grad = None if turn == 1 else weights[1].grad
        assert step() == 7
        schedule.step()
    seen = [(weight.detach(), weight.grad, weight._version > 0) for weight in weights]
    return seen, list(optimizer.state_dict()["state"].values())


def graphs_of_exact_run(*arguments, options=None):
    wrap = lambda f: torch.compile(f, backend="inductor_safe", options=options)  # noqa: E731
    with listening() as heard:
        actual = trained(wrap, *arguments)
    assert_same_bits(actual, trained(lambda f: f, *arguments))
    return [graph for graph in heard if isinstance(graph, CompiledGraph)]


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_is_one_kernel_that_a_schedule_does_not_recompile(name, foreach):
    kind, options = OPTIMIZERS[name]
    (graph,) = graphs_of_exact_run(kind, options | {"foreach": foreach})
    assert (len(graph.kernels), graph.aten_calls) == (1, ())


def test_bfloat16_and_a_tensor_for_the_rate():
    class Rated(optim.AdamW):
        def __init__(self, weights, lr):
            super().__init__(weights, torch.tensor(lr))

    assert graphs_of_exact_run(Rated, {}, lambda: parameters(torch.bfloat16))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_16_bits_with_foreach(name, dtype):
    kind, options = OPTIMIZERS[name]
    options = options | {"foreach": True, "lr": 0.3}
    strict = {"on_mismatch": "raise"}
    assert graphs_of_exact_run(kind, options, lambda: parameters(dtype), options=strict)


def scalar(value, dtype=torch.float32):
    return torch.tensor(value, dtype=dtype)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.Adam, {"betas": (scalar(0.9), scalar(0.999))}),
        (optim.AdamW, {"betas": (scalar([0.9], torch.double), scalar([0.99], torch.double))}),
        (optim.Adam, {"decoupled_weight_decay": True, "weight_decay": scalar(0.1), "eps": 1}),
        (optim.SGD, {"weight_decay": scalar(0.1), "momentum": 1, "dampening": 0.5}),
        (optim.RMSprop, {"maximize": True, "weight_decay": 1, "alpha": 0}),
        (optim.Adagrad, {"initial_accumulator_value": 1, "maximize": True, "weight_decay": 0.1}),
    ],
)
def test_tensors_and_integers_for_arguments(kind, options):
    assert graphs_of_exact_run(kind, options, lambda: parameters()[:2])


@pytest.mark.parametrize("name", ["sgd", "_single_tensor_sgd", "add_"])
def test_an_update_that_is_wrapped_anywhere_sees_the_real_tensors(monkeypatch, name):
    owner = torch.Tensor if name == "add_" else sys.modules["torch.optim.sgd"]
    original, sizes = getattr(owner, name), set()

    @functools.wraps(original)
    def wrapped(first, *args, **options):
        sizes.add((first[0] if isinstance(first, list) else first).numel())
        return original(first, *args, **options)

    monkeypatch.setattr(owner, name, wrapped, raising=False)
    assert not graphs_of_exact_run(optim.SGD, {})
    assert 2 not in sizes


def test_other_updates_stay_eager():
    def overlapping():
        memory = values(400_000)
        return [nn.Parameter(x) for x in (memory[:300_000], values(9), memory[100_000:])]

    assert not graphs_of_exact_run(optim.Adam, {}, overlapping)
    assert not graphs_of_exact_run(optim.Adam, {"fused": True})
    assert not graphs_of_exact_run(optim.Rprop, {})
    assert not graphs_of_exact_run(optim.Adam, {}, lambda: parameters()[1:])


def test_an_uncompiled_step_is_left_alone(monkeypatch):
    graphs_of_exact_run(optim.SGD, {})
    monkeypatch.setattr(updates.FusedUpdates, "run", None)
    trained(lambda f: f, optim.SGD, {})


def test_a_wrong_update_is_caught_before_it_touches_a_weight(monkeypatch):
    graph_of = updates.graph_of

    def planted(*arguments):
        module = graph_of(*arguments)
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
            node.target = torch.ops.aten.sub.Tensor
        return module

    monkeypatch.setattr(updates, "graph_of", planted)
    with pytest.raises(InductorSafeError, match="update of sgd differs"):
        graphs_of_exact_run(optim.SGD, {})
    with pytest.warns(MismatchWarning, match="runs eagerly"):
        graphs_of_exact_run(optim.SGD, {}, options={"on_mismatch": "fallback"})
