"""Programs whose values, draws or errors change under an ordinary tracer."""

import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from inductor_safe.capture import interception
from inductor_safe.host import environment
from inductor_safe.testing import assert_same_bits
from tests.capture.checks import (
    assert_compiled_exactly,
    assert_left_to_eager,
    assert_same_in_both,
    aten_graphs,
    backend_with,
    compiled,
    leaf,
)
from tools.comparison import OpByOp

RATES = [0.1 * 0.93**step for step in range(8)]


@pytest.mark.parametrize(
    "update",
    [
        lambda p, g, rate: p.sub_(g * (rate * 0.1 * 3)),
        lambda p, g, rate: p.add_(g, alpha=-rate),
        lambda p, g, rate: p.mul_(1 - rate * 0.01).addcdiv_(g, g + 9, value=-rate / 0.3),
        lambda p, g, rate: p.lerp_(g, rate),
        lambda p, g, rate: torch._foreach_add_([p], [g], alpha=rate),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_changing_float_compiles_twice(update, dtype):
    def build():
        return update, [(*(torch.randn(99, dtype=dtype) for _ in "pg"), rate) for rate in RATES]

    assert len(assert_compiled_exactly(build).compiled_graphs) == 2


@pytest.mark.parametrize("program", [lambda x, t: (x / t).softmax(0), lambda x, t: x.abs() ** t])
def test_a_changing_float_in_a_derivative_compiles_twice(program):
    outcome = assert_compiled_exactly(lambda: (program, [(leaf(99), rate) for rate in RATES]))
    assert [graph.role for graph in outcome.compiled_graphs].count("forward") == 2


def test_a_changing_integer():
    def build():
        return lambda x, step: x * (1 - 0.9**step) + step, [(leaf(9), n) for n in range(-2, 6)]

    assert_compiled_exactly(build)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "program",
    [
        lambda x: F.dropout(x.bfloat16().mT, 0.3),
        lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
        lambda x: F.interpolate(x, size=(5, 13), mode="nearest"),
        lambda x: x.prod(1) + x.cumprod(1).sum(1),
        lambda x: x.max() + x.median(),
        lambda x: x.masked_fill(x > 0, x.mean()),
        lambda x: torch.linalg.matrix_norm(x.detach(), "nuc") + torch.norm(x[0, 0], "nuc"),
        lambda x: torch.linalg.eigvalsh((x @ x.mT).detach()),
        lambda x: torch.linalg.det(x @ x.mT),
        lambda x: torch.xlogy(x.mT.contiguous(), x.mT.abs()).reshape(-1).sum(),
        lambda x: (x.mT.contiguous().detach() // x.mT.detach()).contiguous(),
        lambda x: x.mT.clone().bernoulli_(0.3) + torch.bernoulli(x.mT.detach(), 0.3),
        lambda x: torch.full((3,), x.long().sum()) + x[0, 0, 0, :3].long(),
    ],
)
def test_what_tracers_rewrite(program, dynamic):
    assert_compiled_exactly(lambda: (program, (leaf(2, 3, 7, 9),)), dynamic=dynamic)


@pytest.mark.quick
def test_fake_strides_are_the_real_ones():
    x = torch.rand(37, 19)
    graph = aten_graphs(lambda x: F.batch_norm(x.T, None, None, training=True), x)["inference"]
    (result,) = graph.output_node().args[0]
    assert result.meta["val"].stride() == F.batch_norm(x.T, None, None, training=True).stride()


def test_backward_calls_name_the_line_of_the_program():
    def program(x):
        hidden = x.sin()
        return hidden.exp()

    graph = aten_graphs(program, leaf(3))["backward"]
    (cosine,) = graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default)
    assert "hidden = x.sin()" in cosine.stack_trace


def _asserts(x):
    assert (x > 0).all()
    return x + 1


@pytest.mark.parametrize(
    "program",
    [
        lambda x: (x + 1).sum(5),
        lambda x: (x + 1)[50],
        lambda x: x + x[1:],
        lambda x: x.long().add_(x),
        lambda x: (x.gather(0, x.long() + 50), x + 1)[1],
        lambda x: torch.quantile(x, x[0].abs() + 2),
        lambda x: torch.linalg.cholesky(-x.view(3, 3).abs()),
        _asserts,
    ],
)
def test_errors_keep_their_class(program):
    assert_compiled_exactly(lambda: (program, (torch.randn(9),)), raises=True)


def test_numpy_stays_numpy():
    values = np.random.default_rng(0).standard_normal((99, 999), dtype=np.float32)
    assert_compiled_exactly(
        lambda: (lambda x, a: x * torch.from_numpy(a.sum(0)), (torch.randn(999), values))
    )


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].sigmoid()


@torch.library.custom_op("capture_tests::triple", mutates_args=["x"])
def _triple(x: torch.Tensor) -> None:
    x.mul_(3)


def _calls_a_custom_op(x):
    y = x.detach() + 1
    before = y * 2
    _triple(y)
    return before + y


@torch.inference_mode()
def _enters_inference_mode(x):
    return (x * 2).relu_()


@pytest.mark.parametrize(
    "program",
    [
        lambda x: _StraightThrough.apply(x * 2) * x,
        lambda x: torch.cond(x.sum() > 0, lambda x: x.sin() * x, torch.cos, (x,)) * x,
        lambda x: torch.vmap(lambda row: row.sin().sum() * row)(x),
        lambda x: torch.func.grad(lambda x: (x.view(2, 2, 9) * x[None, :2]).sum())(x),
        lambda x: torch.func.jacrev(lambda row: row.sin() * row)(x[0]),
        lambda x: x[x > 0].sum() * x[x < 0],
        lambda x: x * (x.detach().sum().item() * 0.1 * 3),
        lambda x: (torch.complex(x, x.flip(0)).conj() * x).abs(),
        _calls_a_custom_op,
        _enters_inference_mode,
    ],
)
def test_features_in_one_graph(program):
    assert_compiled_exactly(lambda: (program, [(leaf(4, 9),) for _ in range(4)]), fullgraph=True)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_an_encoder_layer_takes_the_path_that_eager_takes(mode):
    def build():
        layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
        return layer, [(torch.randn(2, length, 32),) for length in (5, 7, 1)]

    with mode():
        assert_compiled_exactly(build)


def test_the_choice_of_attention_kernel_is_followed_from_call_to_call():
    def run(wrap):
        attend, q = (
            wrap(lambda q: F.scaled_dot_product_attention(q, q, q)),
            torch.randn(1, 2, 33, 8),
        )
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            by_math = attend(q)
        return by_math, attend(q)

    assert_same_in_both(run)


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="Dynamo may break the graph there itself")
def test_a_split_into_as_many_pieces_as_a_tensor_says_runs_eagerly():
    assert_left_to_eager(
        lambda: (lambda x, n: torch.tensor_split(x * 2, n), (torch.randn(6), torch.tensor(2))),
        "a tensor's values",
    )


def test_a_sparse_gradient_runs_eagerly():
    assert_left_to_eager(
        lambda: (nn.Embedding(9, 3, sparse=True), (torch.tensor([1, 2]),)), "dense"
    )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_matmul_folds_its_batch_where_eager_does(mode, dynamic):
    weight = nn.Parameter(torch.randn(65, 301))
    with mode():
        assert_compiled_exactly(
            lambda: (lambda x: F.linear(x.transpose(0, 1), weight), (torch.randn(7, 3, 301),)),
            dynamic=dynamic,
        )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("batch", [1, 3])
def test_matmul_takes_eagers_route_for_any_layout(batch, dynamic):
    def program(x, by_term, heads, vector, matrix):
        batches = (
            *(x, x[:, -1:], x[:, :1] * 2, x[:, 1:], x.transpose(0, 1), x[:, None], x[..., None, :]),
            *(by_term.permute(1, 2, 0), by_term.permute(2, 1, 0), by_term.permute(1, 2, 0) + 1),
            *(heads.transpose(1, 2).flatten(2), heads.transpose(1, 2).contiguous().flatten(2)),
        )
        broadcast = x @ matrix[None], matrix.T[None] @ x.mT
        broadcast += (F.scaled_dot_product_attention(x, x[:1], x[:1]),)
        return broadcast, [
            (y @ vector, vector @ y.mT, y @ matrix, matrix.T @ y.mT) for y in batches
        ]

    def routes(function):
        with torch.profiler.profile() as profile:
            results = function(*args)
        kinds = ("aten::mm", "aten::mv", "aten::bmm")
        return [event.name for event in profile.events() if event.name in kinds], results

    shapes = ((batch, 19, 35), (35, batch, 19), (batch, 5, 1, 7), (35,), (35, 11))
    args = [torch.randn(shape) for shape in shapes]
    ours = compiled(program, dynamic=dynamic, fullgraph=True)
    ours(*args)
    (actual_routes, actual), (expected_routes, expected) = routes(ours), routes(program)
    assert actual_routes == expected_routes
    assert_same_bits(actual, expected)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "program",
    [
        lambda x, one: torch.func.vjp(lambda x: x @ one, x[0])[0],
        lambda x, one: torch.func.grad(lambda x: (x @ one).sin().sum())(x[0]),
        lambda x, one: torch.vmap(lambda x: x @ one)(x),
    ],
)
def test_a_product_with_a_batch_of_one_inside_a_transform_runs_eagerly(program, dynamic):
    assert_left_to_eager(
        lambda: (program, (torch.randn(2, 3, 5, 9), torch.randn(1, 9, 7))),
        "function transform",
        dynamic=dynamic,
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_pooling_along_one_dimension_has_eagers_layout(dynamic):
    def program(x, tracked):
        pooled = [F.max_pool1d(y, 3, 1, 1) for y in (x, x.mT, x[0].T, x.mT[:, :1], tracked.mT)]
        pooled.append(torch.max_pool1d(x.mT, 2).flatten(1))
        return *pooled, *F.max_pool1d(x.mT, 2, return_indices=True)

    assert_compiled_exactly(
        lambda: (program, [(torch.randn(2, n, 9), leaf(2, n, 9)) for n in (7, 12)]),
        dynamic=dynamic,
        fullgraph=True,
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_random_results_have_eagers_layout(dynamic):
    def program(x):
        drawn = [torch.rand_like(x), torch.randn_like(x), torch.randint_like(x, 2, 9)]
        drawn += [torch.poisson(x), torch.normal(x, 2.0), torch.normal(1.0, x), torch.normal(x, x)]
        drawn += [torch.bernoulli(x), torch.native_dropout(x, 0.3, True)[0]]
        return [y * 3 for y in drawn], [y.reshape(-1) * 3 for y in drawn]

    def run(wrap):
        torch.manual_seed(0)
        operands = (torch.rand(130, 1).T, torch.rand(9, 7).T, torch.rand(2, 1, 1, 3).movedim(3, 1))
        function = wrap(program, dynamic=dynamic, fullgraph=True)
        results = [y for x in operands for part in function(x) for y in part]
        return results, [torch.tensor(y.stride()) for y in results], torch.get_rng_state()

    assert_same_bits(run(partial(torch.compile, backend="inductor_safe")), run(lambda f, **_: f))


def test_the_gradient_of_masked_select_has_eagers_layout():
    def run(wrap):
        x = leaf(9, 7).T * 2
        selected = wrap(lambda x: x.masked_select(x > 0), fullgraph=True)(x)
        return torch.tensor(torch.autograd.grad(selected.sum(), x)[0].stride())

    assert_same_in_both(run)


def test_a_float64_scalar_that_is_read_after_a_write():
    def build():
        calls = [(torch.randn(9), torch.tensor(rate, dtype=torch.float64)) for rate in RATES]
        return lambda x, step: (step.add_(1), x * step.item()), calls

    assert_compiled_exactly(build, fullgraph=True)


def test_a_function_that_needs_concrete_sizes_compiles_once_for_all_of_them():
    def program(x):
        return torch.stft(x * 2, 8, window=torch.hann_window(8), return_complex=True).abs()

    def build():
        return program, [(torch.randn(length),) for length in (32, 40, 48, 56)]

    assert len(assert_compiled_exactly(build, dynamic=True).compiled_graphs) == 1


def test_a_literal_tensor_is_new_in_every_call():
    def counted(x):
        return torch.tensor([1.0, 2.0]).add_(x), torch.tensor([3.0])

    function = compiled(counted)
    for _ in range(2):
        results = function(torch.ones(2))
        assert_same_bits(results, counted(torch.ones(2)))
        results[1].zero_()


def test_a_changing_size_that_becomes_one_gets_a_trace_of_its_own():
    """Dynamo does not guard on a size that is marked unbacked, or on an integer used as a size."""

    def spread(x, n):
        return x[:, :n].t().contiguous(), x.new_ones(n, 3) + x[:n, :3]

    assert_compiled_exactly(lambda: (spread, [(torch.randn(6, 6), n) for n in (3, 4, 1, 0)]))

    def unbacked(rows):
        x = torch.randn(rows, 4)
        torch._dynamo.decorators.mark_unbacked(x, 0)
        return (x,)

    def turned(x):
        return x.t().contiguous(), x * 2 + 1  # With one row, the first is the input itself.

    assert_compiled_exactly(lambda: (turned, [unbacked(rows) for rows in (3, 1)]))


@pytest.mark.parametrize("is_a_mac", [False, True])
def test_a_depthwise_convolution_keeps_its_gradients_on_where_that_chooses_its_kernel(
    monkeypatch, is_a_mac
):
    assert interception._picks_winograd_without_gradients() == (
        sys.platform == "darwin" and environment.is_arm()
    )
    monkeypatch.setattr(interception, "_picks_winograd_without_gradients", lambda: is_a_mac)
    layer, x = torch.nn.Conv2d(4, 4, 3, groups=4), torch.randn(1, 4, 9, 9)
    graphs = []
    run = torch.compile(
        layer, backend=backend_with(lambda g, role: graphs.append(g) or OpByOp(g, role))
    )
    assert_same_bits(*(torch.autograd.grad(f(x).sum(), layer.weight) for f in (run, layer)))
    assert ("eager_conv2d" in graphs[0].code) == is_a_mac
