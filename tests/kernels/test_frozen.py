"""With freezing, a weight is packed once for all sizes, and again after any usual change."""

import gc

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from inductor_safe.kernels import frozen
from inductor_safe.testing import assert_same_bits
from tests.kernels.planting import needs_avx2
from tests.kernels.test_sites import ENGINES, check, compiled, layer
from tests.tuning import never_wait

pytestmark = [needs_avx2, pytest.mark.usefixtures("tuned")]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@ENGINES
def test_one_copy_serves_every_size_and_goes_with_its_weight(engine, monkeypatch):
    never_wait(monkeypatch)
    model = nn.Linear(256, 256)
    run = compiled(model, dynamic=True, freezing=True, engine=engine)
    copies = []
    for rows in (9, 14, 50, 200):
        ([method], declines) = check(run, model, torch.randn(rows, 256))
        assert "packed" in method and not declines
        copies += frozen.copies_of(model.weight)
    assert len(copies) == 4 and len(set(map(id, copies))) == 1
    key = id(model.weight)
    del model, run
    torch.compiler.reset()
    gc.collect()
    assert key not in frozen._by_weight


def test_a_changed_weight_is_packed_again():
    model, x = layer()
    weight, flat = model.weight, parameters_to_vector(model.parameters()).clone()
    vector_to_parameters(flat, model.parameters())
    weight.grad = torch.zeros_like(weight)
    weight.grad[5, 77] = 1
    run = compiled(model, freezing=True)
    for change in (
        lambda: None,
        lambda: weight[7, 70].add_(1),
        lambda: weight.data.add_(torch.randn(192, 4) @ torch.randn(4, 128)),  # a LoRA merge
        lambda: weight.data[64:128].mul_(2),  # the same, into one of three fused projections
        lambda: weight.data[:, 40:80].zero_(),  # pruning
        lambda: weight.data.copy_(weight.data * 0.5),  # an average of weights
        lambda: flat.mul_(0.5),
        lambda: setattr(weight, "data", torch.randn(192, 128)),
        torch.optim.Adam([weight], lr=0.5, fused=True).step,  # it counts no version
    ):
        change()
        assert not check(run, model, x)[1]
        assert len(frozen.copies_of(weight)) == 1


def test_a_frozen_weight_may_change_while_denormals_are_flushed():
    model, x = layer()
    run = compiled(model, freezing=True)
    run(x)
    model.weight.mul_(2)
    torch.set_flush_denormal(True)
    try:
        assert_same_bits(run(x), model(x))
    finally:
        torch.set_flush_denormal(False)
    assert not check(run, model, x)[1]
    assert frozen.copies_of(model.weight)


def test_without_freezing_nothing_is_kept_of_a_weight():
    model, x = layer()
    run = compiled(model)
    assert all(check(run, model, x)[0])
    model.weight.data[7, 70] += 1  # which neither a version nor a sample shows
    assert check(run, model, x) == ([], [])
    assert not frozen.copies_of(model.weight)


def test_freezing_packs_neither_plain_inputs_nor_weights_that_the_graph_writes(tuned):
    weight, other, x = nn.Parameter(torch.randn(128, 192)), torch.randn(128, 192), layer()[1]

    def twice(x):
        first = x @ weight
        weight.neg_()
        return first, x @ weight, x @ other

    actual = compiled(twice, freezing=True)(x)
    weight.neg_()
    assert_same_bits(actual, twice(x))
    assert tuned and not frozen.copies_of(weight) + frozen.copies_of(other)
