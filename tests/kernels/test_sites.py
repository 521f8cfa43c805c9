"""Tuned calls inside compiled programs. Timing is replaced, so that no test depends on it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from inductor_safe import explain
from inductor_safe.decisions import KernelDeclined, ProductChoice, listening
from inductor_safe.kernels import sites
from inductor_safe.testing import assert_same_bits
from tests.fusing import threads
from tests.kernels.planting import needs_avx2
from tests.tuning import counting_calls, never_wait

pytestmark = [needs_avx2, pytest.mark.usefixtures("tuned")]
ENGINES = pytest.mark.parametrize("engine", ["native", "inductor"])


def compiled(fn, dynamic=None, **options):
    return torch.compile(
        fn, backend="inductor_safe", fullgraph=True, dynamic=dynamic, options=options
    )


def layer():
    return nn.Linear(128, 192), torch.randn(48, 128)


def check(run, reference, *args):
    """Returns what was heard of tuned calls: the methods that were chosen, and the declines."""
    with listening() as heard:
        assert_same_bits(run(*args), reference(*args))
    methods = [one.method for one in heard if isinstance(one, ProductChoice)]
    return methods, [one.kernel for one in heard if isinstance(one, KernelDeclined)]


@pytest.mark.quick
def test_a_layer_and_its_gradients_run_on_our_kernels():
    model, x = layer()
    run = compiled(model)

    def step(run):
        y = run(x.requires_grad_())
        return y, torch.autograd.grad((y * y).sum(), [x, model.weight])

    methods, declines = check(lambda: step(run), lambda: step(model))
    assert len(methods) == 3 and all(methods) and not declines
    with counting_calls() as calls:
        step(run)
    assert len(calls.ours) == 3 and not calls.atens


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(16, 16, 3, padding=1, bias=False) for _ in "ab")
        self.norm, self.up = nn.BatchNorm2d(16).eval(), nn.Linear(16, 512)
        self.norm.running_mean.normal_()

    def forward(self, x):
        y = self.norm(self.convolutions[0](x)).relu()
        y = (self.norm(self.convolutions[1](y)) + x).relu().flatten(2).mT.contiguous()
        heads = (self.up(y) * 0.3).relu().unflatten(2, (16, 32)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads + 1, is_causal=True)


@ENGINES
@torch.no_grad()
def test_every_family_runs_on_both_engines_while_sizes_change(engine, monkeypatch):
    never_wait(monkeypatch)
    model = Residual()
    run = compiled(model, dynamic=True, engine=engine)
    for sizes in ((2, 16, 16, 18), (3, 16, 12, 16)):
        x = torch.randn(sizes)
        for _ in range(2):  # the second call has its epilogues
            assert not check(run, model, x)[1]
        with counting_calls() as calls:
            run(x)
        assert [name.split("_")[0] for name in calls.ours][:3] == ["conv", "conv", "matmul"]
        assert len(calls.ours) + len(calls.atens) == 4


@torch.no_grad()
def test_a_kernel_runs_as_an_epilogue_and_again_if_the_call_declines(caplog):
    model, x = layer()
    fn = lambda x: (model(x) * 3 + 1).relu()  # noqa: E731
    run = compiled(fn)
    with (
        caplog.at_level("DEBUG", "inductor_safe"),
        torch.compiler.config.patch(force_disable_caches=True),
    ):
        run(x)
    assert "_tuned_later(" in caplog.text
    assert check(run, fn, x) == ([], [])
    x[3, 5] = torch.nan
    assert check(run, fn, x)[1] == ["matmul_48x128_128x192_float32"]
    assert not check(run, fn, torch.randn(48, 128))[1]


@torch.no_grad()
def test_a_padded_convolution_gives_way_to_aten_where_padding_could_show():
    model, x = nn.Conv2d(16, 32, 3, padding=1, bias=False), torch.randn(2, 16, 12, 12)
    run = compiled(model)
    ([method], declines) = check(run, model, x)
    assert "our conv_" in method and not declines
    assert check(run, model, x * -0.0)[1]
    assert not check(run, model, x * -0.0)[1], "eager's zeros have been looked at"
    model.weight.fill_(1e-30)
    assert check(run, model, x.abs() * -1e-30)[1]
    model.weight[0, 0, 0, 0] = torch.inf
    assert check(run, model, x)[1]


@torch.no_grad()
def test_values_that_are_always_declined_are_seldom_tried():
    model, x = layer()
    run = compiled(model)
    model.bias[0] = -torch.inf
    assert 4 < sum(len(check(run, model, x)[1]) for _ in range(100)) < 25


@torch.no_grad()
def test_a_launch_holds_only_for_its_alignment_and_settings(monkeypatch):
    never_wait(monkeypatch)
    model, x = layer()
    run = compiled(model)
    assert check(run, model, x)[0] and not check(run, model, x)[0]
    assert check(run, model, torch.randn(x.numel() + 1)[1:].view(x.shape))[0]
    before, matmul = torch.backends.mkldnn.matmul.fp32_precision, torch.backends.mkldnn.matmul
    try:
        matmul.fp32_precision = "bf16"
        assert check(run, model, x)[0]
    finally:
        matmul.fp32_precision = before


@torch.no_grad()
def test_views_of_one_tensor_are_told_apart_by_the_sizes_that_cut_them(monkeypatch):
    never_wait(monkeypatch)
    weights, x = torch.randn(400, 256), torch.randn(90, 256)

    def fn(x, other):
        return x[len(other) : len(other) + 40] @ weights.t(), x[2:42] @ weights.t()

    run = compiled(fn, dynamic=True)
    for start in (3, 7, 3, 7):
        assert not check(run, fn, x, torch.ones(start))[1]
    with counting_calls() as calls:
        run(x, torch.ones(7))
    assert len(calls.ours) == 2


@torch.no_grad()
def test_what_a_site_keeps_is_bounded(monkeypatch):
    never_wait(monkeypatch)
    monkeypatch.setattr(sites, "MOST_KEYS", 8)
    seen = []
    meet = sites.Site._meet
    monkeypatch.setattr(sites.Site, "_meet", lambda site, *x: seen.append(site) or meet(site, *x))
    model = nn.Linear(256, 256)
    run = compiled(model, dynamic=True)
    for rows in range(20, 60):
        assert all(check(run, model, torch.randn(rows, 256))[0])
    (site,) = set(seen)
    assert 0 < len(site.launches) <= 8


def test_many_threads_share_a_site_from_its_first_call(tuned):
    model, x = layer()
    run = compiled(model.requires_grad_(False))
    with threads(2), ThreadPoolExecutor(4) as pool, listening(all_threads=True) as heard:
        for actual, expected in pool.map(lambda k: (run(x * k), model(x * k)), range(1, 17)):
            assert_same_bits(actual, expected)
    assert len(tuned) == 1
    assert {bool(one.method) for one in heard if isinstance(one, ProductChoice)} == {True}
    assert not any(isinstance(one, KernelDeclined) for one in heard)


def test_tiny_products_are_never_tuned(tuned):
    assert "left to ATen" in str(explain(torch.mm, (torch.randn(64, 64), torch.randn(64, 64))))
    assert not tuned


@torch.no_grad()
def test_explain_and_the_profiler_name_the_same_kernels():
    model, x = layer()
    fn = lambda x: (model(x) * 3).relu().logcumsumexp(0)  # noqa: E731
    explanation = explain(fn, (x,))
    graph, choice = explanation.decisions
    assert "1 tuned product, 1 on a faster kernel" in str(explanation)
    assert f"{choice.name} runs on our gemm_transposed, adding in" in str(explanation)
    run = compiled(fn)
    run(x)
    with torch.profiler.profile() as profile:
        run(x)
    assert {graph.kernels[0].name, choice.name} <= {event.name for event in profile.events()}
