"""Tuned products inside compiled programs. Timing is replaced, so that no test depends on it."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from inductor_safe import explain
from inductor_safe.decisions import ProductChoice, listening
from inductor_safe.engines.native.products import findings, frozen, tuner, tuning
from inductor_safe.engines.native.products.recipes import can_pack_linear
from inductor_safe.host import environment
from inductor_safe.testing import assert_same_bits
from tests.fusing import threads

pytestmark = [
    pytest.mark.skipif(environment.register_bytes() < 32, reason="the kernels need AVX2"),
    pytest.mark.usefixtures("tuned"),
]


def compiled(fn, **options):
    return torch.compile(fn, backend="inductor_safe", fullgraph=True, **options)


def methods(heard):
    return [one.method for one in heard if isinstance(one, ProductChoice)]


def layer():
    return nn.Linear(128, 192), torch.randn(48, 128)


@pytest.mark.quick
def test_a_layer_and_its_gradients_run_on_our_kernels():
    model, x = layer()

    def step(run):
        y = run(x.requires_grad_())
        return y, torch.autograd.grad((y * y).sum(), [x, model.weight])

    with listening() as heard:
        assert_same_bits(step(compiled(model)), step(model))
    assert len(methods(heard)) == 3
    assert any(methods(heard))


@torch.no_grad()
def test_a_padded_convolution_gives_way_to_aten_where_padding_could_show():
    model, x = nn.Conv2d(16, 32, 3, padding=1), torch.randn(2, 16, 12, 12)
    run = compiled(model)
    with listening() as heard:
        assert_same_bits(run(x), model(x))
    assert all(methods(heard))
    model.weight[0, 0, 0, 0] = torch.inf
    assert_same_bits(run(x), model(x))
    model.weight.fill_(1e-30), model.bias.fill_(-0.0)
    assert_same_bits(run(x * -0.0), model(x * -0.0))
    model.bias.zero_()
    assert_same_bits(run(x.abs() * -1e-30), model(x.abs() * -1e-30))


@torch.no_grad()
def test_frozen_weights_are_packed_once_and_again_after_a_change():
    model, x = layer()
    run = compiled(model, options={"freezing": True})
    assert_same_bits(run(x), model(x))
    (packed,) = frozen.copies_of(model.weight)
    run(x)
    assert frozen.copies_of(model.weight)[0] is packed
    model.weight.mul_(2)
    assert_same_bits(run(x), model(x))
    model.weight.data = torch.randn(192, 128)
    assert_same_bits(run(x), model(x))
    assert len(frozen.copies_of(model.weight)) == 1
    key = id(model.weight)
    del model, run
    torch.compiler.reset()
    gc.collect()
    assert key not in frozen._copies


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@torch.no_grad()
def test_torchs_packed_linear_is_a_candidate_with_freezing(dtype, monkeypatch):
    if not can_pack_linear(dtype):
        pytest.skip("torch packs no such weights on this CPU")
    timed = []

    def gains(bench, recipes):
        timed.extend(recipe.method.route for recipe in recipes)
        yield
        return {r: 0.5 if r.order else 3.0 for r in recipes}

    monkeypatch.setattr(tuning.ProductBench, "gains", gains)
    model, x = (one.to(dtype) for one in layer())
    run = compiled(model, options={"freezing": True})
    for _ in range(2):
        assert_same_bits(run(x), model(x))
        model.weight.mul_(2)
    assert "packed by torch" in timed


@torch.no_grad()
def test_a_frozen_weight_follows_a_step_that_counts_no_version():
    model, x = layer()
    run = compiled(model, options={"freezing": True})
    run(x)
    assert frozen.copies_of(model.weight)
    model.weight.grad = torch.ones_like(model.weight)
    torch.optim.Adam([model.weight], lr=0.5, fused=True).step()
    assert_same_bits(run(x), model(x))


def test_a_weight_has_room_for_only_a_few_copies():
    weight = nn.Parameter(torch.ones(4, 4))
    for rows in range(9):
        if frozen.has_room(weight, weight, rows):
            frozen.packed(weight, weight, rows, torch.clone)
    assert len(frozen.copies_of(weight)) == 4
    assert frozen.has_room(weight, weight, 0)
    assert frozen.has_room(weight, weight[2:], 8)


@torch.no_grad()
def test_a_frozen_weight_may_change_while_denormals_are_flushed():
    model, x = layer()
    run = compiled(model, options={"freezing": True})
    run(x)
    model.weight.mul_(2)
    torch.set_flush_denormal(True)
    try:
        assert_same_bits(run(x), model(x))
    finally:
        torch.set_flush_denormal(False)


@torch.no_grad()
def test_without_freezing_nothing_is_kept_of_a_weight():
    model, x = layer()
    run = compiled(model)
    run(x)
    model.weight.data.mul_(2)  # which no version counter shows
    assert_same_bits(run(x), model(x))
    assert not frozen.copies_of(model.weight)


@torch.no_grad()
def test_freezing_packs_neither_plain_inputs_nor_weights_that_the_graph_writes():
    weight, other, x = nn.Parameter(torch.randn(128, 192)), torch.randn(128, 192), layer()[1]

    def twice(x):
        first = x @ weight
        weight.neg_()
        return first, x @ weight, x @ other

    actual = compiled(twice, options={"freezing": True})(x)
    weight.neg_()
    assert_same_bits(actual, twice(x))
    assert not frozen.copies_of(weight) + frozen.copies_of(other)


@torch.no_grad()
def test_a_finding_is_read_from_disk_and_holds_only_for_its_settings(tuned, monkeypatch):
    model, x = layer()
    compiled(model)(x)
    torch.compiler.reset()
    findings._in_memory.clear()
    run = compiled(model)
    with listening() as heard:
        assert_same_bits(run(x), model(x))
    assert len(tuned) == 1
    assert methods(heard) != [None]
    monkeypatch.setattr(tuner.TUNER, "a_little", lambda problem, *_: tuned.append(problem))
    shifted = torch.randn(x.numel() + 1)[1:].view(x.shape)
    for _ in range(3):
        assert_same_bits(run(shifted), model(shifted))
    assert tuned[-1].left.misalignment == 4
    before, matmul = torch.backends.mkldnn.matmul.fp32_precision, torch.backends.mkldnn.matmul
    try:
        matmul.fp32_precision = "bf16"
        for _ in range(3):
            assert_same_bits(run(x), model(x))
    finally:
        matmul.fp32_precision = before
    assert "bf16" in tuned[-1].switches


@torch.no_grad()
def test_changing_sizes_use_aten_until_slices_of_tuning_have_finished(tuned, monkeypatch):
    model, x = layer()
    run = compiled(model, dynamic=True)
    for rows in range(49, 60):
        other = torch.randn(rows, 128)
        assert_same_bits(run(other), model(other))
    assert not tuned
    monkeypatch.setattr(tuner, "_SHARE", 1e12)
    monkeypatch.setattr(tuner, "_LONGEST_SLICE", 1e-9)  # one pause for each call
    with listening() as heard:
        calls = 0
        while not methods(heard) and (calls := calls + 1) < 2000:
            assert_same_bits(run(x), model(x))
    assert calls > 20
    assert methods(heard) not in ([], [None])


def test_many_threads_share_a_site_from_its_first_call(tuned):
    model, x = layer()
    run = compiled(model.requires_grad_(False))
    with threads(2), ThreadPoolExecutor(4) as pool:
        for actual, expected in pool.map(lambda k: (run(x * k), model(x * k)), range(16)):
            assert_same_bits(actual, expected)


def test_tiny_products_are_never_tuned(tuned):
    assert "left to ATen" in str(explain(torch.mm, (torch.randn(64, 64), torch.randn(64, 64))))
    assert not tuned


@torch.no_grad()
def test_explain_and_the_profiler_name_the_same_kernels():
    model, x = layer()
    fn = lambda x: (model(x) * 3).relu().logcumsumexp(0)  # noqa: E731
    explanation = explain(fn, (x,))
    graph, choice = explanation.decisions
    assert str(explanation).splitlines()[:5] == [
        "1 graph compiled, 0 left to eager",
        "1 kernel for 2 ops, 1 ATen call",
        "1 tuned product, 1 on a faster kernel",
        "The commonest reasons not to fuse:",
        "  1 because no form gives this op's bits: aten.logcumsumexp.default",
    ]
    assert f"{choice.name} runs on our tiles, adding in" in str(explanation)
    run = compiled(fn)
    run(x)
    with torch.profiler.profile() as profile:
        run(x)
    assert {graph.kernels[0].name, choice.name} <= {event.name for event in profile.events()}
