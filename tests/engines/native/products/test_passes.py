"""Products that share a pass, and the kernel that runs inside it."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from inductor_safe.decisions import KernelDeclined, listening
from inductor_safe.engines.native.products import passes, tuning
from inductor_safe.engines.native.products.recipes import OwnKernels
from inductor_safe.host import environment
from inductor_safe.testing import assert_same_bits
from tests.fusing import threads

pytestmark = [
    pytest.mark.skipif(environment.register_bytes() < 32, reason="the kernels need AVX2"),
    pytest.mark.usefixtures("tuned"),
]


class Seen(list):
    """For each pass: how many products it has, and whether a kernel is to follow them."""

    all_ran = True
    redone = 0

    def skip_unless_all_ran(self):
        if not self.all_ran:
            pytest.skip("on this CPU, eager adds one of these products in several orders or none")


@pytest.fixture
def seen(monkeypatch):
    calls, begin, finish = Seen(), passes.Pass.begin, passes.Begun.finish

    def watched(self, settings, operands, is_followed=True):
        results, address, begun = begin(self, settings, operands, is_followed)
        keys = tuple(passes.key_of(settings, *each) for each in operands)
        runners = [site.runner_for(key) for site, key in zip(self._sites, keys, strict=True)]
        if all(isinstance(x, OwnKernels) and not x.patches for x in runners):
            assert self._known[keys]
            assert bool(address) == is_followed
            for result in results if address else ():
                result.fill_(torch.nan)
        else:
            calls.all_ran = False
        calls.append((len(operands), is_followed))
        return results, address, begun

    def redo(self):
        calls.redone += 1
        finish(self)

    monkeypatch.setattr(passes, "_SHORTEST_STRETCH", 1)
    monkeypatch.setattr(passes.Pass, "begin", watched)
    monkeypatch.setattr(passes.Begun, "finish", redo)
    return calls


def compiled(fn, **options):
    return torch.compile(fn, backend="inductor_safe", fullgraph=True, options=options)


class Layers(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(width, n) for n in (width, 200, 200))
        self.gate, self.up = (nn.Linear(width, 712, bias=False) for _ in range(2))
        self.down = nn.Linear(712, width)

    def forward(self, x):
        heads = self.query(x), self.key(x), self.value(x)
        hidden = x.flip(-1)
        return heads, x + self.down(F.silu(self.gate(hidden)) * self.up(hidden))


@pytest.mark.parametrize(
    ("rows", "dtype", "freezing", "thread_count"),
    [
        (2, torch.float32, False, 2),
        (13, torch.float32, True, 3),
        (13, torch.bfloat16, False, 2),
        (150, torch.float32, False, 4),
    ],
    ids=str,
)
@torch.no_grad()
def test_a_pass_gives_eagers_bits_on_every_route(
    rows, dtype, freezing, thread_count, seen, monkeypatch
):
    rng = random.Random(rows)

    def gains(bench, recipes):
        yield
        return {r: 3 + rng.random() + r.method.prepacked if r.order else 0.5 for r in recipes}

    monkeypatch.setattr(tuning.ProductBench, "gains", gains)
    model = Layers(136 if rows > 100 else 1032).to(dtype)
    run = compiled(model, freezing=freezing)
    with threads(thread_count), listening() as heard:
        for _ in range(2):
            x = torch.randn(rows, model.query.in_features).to(dtype)
            assert_same_bits(run(x), model(x))
    assert seen == [(3, False), (2, True), (1, True)] * 2
    assert not any(isinstance(decision, KernelDeclined) for decision in heard)
    assert not seen.redone
    seen.skip_unless_all_ran()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@torch.no_grad()
def test_a_convolution_that_declines_halfway_is_computed_again(layout, seen):
    first, second = nn.Conv2d(16, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1, groups=32)
    model = nn.Sequential(first, nn.BatchNorm2d(32), nn.SiLU(), second, nn.Hardswish())
    model = model.eval().to(memory_format=layout)
    x, run = torch.randn(3, 16, 47, 45).contiguous(memory_format=layout), compiled(model)
    assert_same_bits(run(x), model(x))
    assert seen == [(1, True)] * 2
    assert not seen.redone
    first.weight[-1, 0, 0, 0] = torch.inf
    assert_same_bits(run(x), model(x))
    seen.skip_unless_all_ran()
    assert seen.redone


@torch.no_grad()
def test_products_still_run_if_the_kernel_after_them_declines(seen):
    def layer(x, weight):
        return torch.sigmoid(x @ weight) * 3

    run, x, weight = compiled(layer), torch.randn(48, 128), torch.randn(128, 192)
    assert_same_bits(run(x, weight), layer(x, weight))
    assert seen == [(1, True)]
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush denormals")
    try:
        assert_same_bits(run(x, weight), layer(x, weight))
    finally:
        torch.set_flush_denormal(False)
    seen.skip_unless_all_ran()
    assert seen.redone == 1


def test_a_gradient_that_has_no_memory_goes_to_aten(seen):
    def layer(x, weight):
        return x.tanh() @ weight

    def gradients(run, loss):
        return torch.autograd.grad(loss(run(*inputs)).sum(), inputs)

    inputs = torch.randn(48, 128, requires_grad=True), torch.randn(128, 192, requires_grad=True)
    run = compiled(layer)
    for loss in (torch.square, torch.sgn):
        assert_same_bits(gradients(run, loss), gradients(layer, loss))
    assert seen == [(2, False)] * 2
    seen.skip_unless_all_ran()
    assert seen.redone == 1


@torch.no_grad()
def test_no_kernel_follows_that_needs_other_results_or_writes_elsewhere(seen):
    def layers(x, weight, total):
        square = x @ weight
        turned = (square + square.mT).relu()
        chained = turned @ weight
        total += chained @ weight
        kept = total @ weight
        return kept, kept.relu(), (x.relu() @ weight).softmax(-1)

    x, weight, total = (torch.randn(128, 128) for _ in range(3))
    ours = total.clone()
    assert_same_bits((compiled(layers)(x, weight, ours), ours), (layers(x, weight, total), total))
    assert seen == []
