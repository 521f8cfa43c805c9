import pytest
import torch
import torch.nn.functional as F
from torch import nn

from inductor_safe import verify
from inductor_safe.verification.locate import locator
from inductor_safe.verification.values.difference import Kind
from tests.verification.planted import (
    chain,
    culprits,
    faulty,
    line_of,
    named,
    next_float,
    summary,
    wrong_gradient,
)


def pipeline(x):
    a = x.sin()
    b = a.exp()
    c = b.tanh()
    d = c.cos()
    e = d * x
    return e.cumsum(0)


LINES = {
    name: line_of(pipeline, text)
    for name, text in {"sin": "sin", "exp": "exp", "tanh": "tanh", "cos": "cos", "mul": "*"}.items()
}


def expected(*names, direction="forward"):
    return names, [LINES[name] for name in names], direction


def add_one(tensor):
    return tensor + 1


@pytest.mark.parametrize("name", LINES)
def test_one_wrong_op_is_named_and_none_that_inherits_from_it(name):
    report = verify(pipeline, (torch.randn(40),), backend=faulty(next_float, named(name)))
    assert summary(report) == [expected(name)]
    found = culprits(report)[0].difference
    assert (found.kind, found.count, found.total, found.ulps) == (Kind.ROUNDING, 40, 40, 1)


def test_every_wrong_op_is_named_and_gross_faults_come_first():
    def spoil(tensor):
        return next_float(tensor) if (tensor < 0).any() else tensor * torch.nan

    report = verify(pipeline, (torch.randn(40),), backend=faulty(spoil, named("sin", "cos")))
    assert summary(report) == [expected("cos"), expected("sin")]
    assert [c.difference.kind for c in culprits(report)] == [Kind.NAN, Kind.ROUNDING]


def test_a_wrong_backward_is_named():
    x = torch.randn(40, requires_grad=True)
    report = verify(pipeline, (x,), backend=faulty(wrong_gradient, named("tanh")))
    assert summary(report) == [expected("tanh", direction="backward")]


@pytest.mark.parametrize(
    "names", [("exp", "tanh"), ("exp", "tanh", "cos"), ("sin", "exp", "tanh", "cos", "mul")]
)
def test_a_fault_of_fused_ops_is_reported_as_the_smallest_group(names):
    report = verify(pipeline, (torch.randn(40),), backend=faulty(add_one, chain(*names)))
    assert summary(report) == [expected(*names)]


def test_a_fused_fault_is_found_behind_a_single_one():
    backend = faulty(add_one, lambda node: named("sin")(node) or chain("tanh", "cos")(node))
    report = verify(pipeline, (torch.randn(40),), backend=backend)
    assert sorted(summary(report)) == [expected("sin"), expected("tanh", "cos")]


def test_a_search_that_runs_out_says_so(monkeypatch):
    monkeypatch.setattr(locator, "_MOST_COMPILATIONS", 2)
    report = verify(pipeline, (torch.randn(40),), backend=faulty(add_one, chain("exp", "tanh")))
    assert "may be incomplete" in str(report)
    assert f"output 0 is made at {__file__}:{line_of(pipeline, 'cumsum')}" in str(report)


def test_repeated_layers_are_one_finding_with_their_module_paths():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.act = nn.Linear(8, 8), nn.Tanh()

        def forward(self, x):
            return self.act(self.linear(x))

    model = nn.Sequential(Block(), Block(), Block())
    report = verify(model, (torch.randn(2, 8),), backend=faulty(next_float, named("tanh")))
    (culprit,) = culprits(report)
    assert (culprit.occurrences, culprit.modules) == (3, ("0.act", "1.act", "2.act"))
    assert [(s.file, s.text) for s in culprit.sources] == [
        (__file__, "return self.act(self.linear(x))")
    ]


def test_in_place_ops_and_ops_with_several_results_are_fed_what_eager_fed_them():
    def fn(x):
        y = x.clone()
        y[0] = -5.0
        y.mul_(2)
        low, high = y.sort().values.chunk(2)
        y.zero_()
        return low.abs() + high

    def wrong_for_negative(tensor):
        return tensor + (tensor == 10)

    report = verify(fn, (torch.rand(8),), backend=faulty(wrong_for_negative, named("abs")))
    assert summary(report) == [(("abs",), [line_of(fn, "abs")], "forward")]


def test_an_op_is_tried_under_its_own_autocast():
    def fn(x):
        with torch.autocast("cpu", torch.bfloat16):
            low = x @ x
        return low + x @ x

    def spoil(tensor):
        return tensor * 2 if tensor.dtype == torch.bfloat16 else tensor

    report = verify(fn, (torch.randn(4, 4),), backend=faulty(spoil, named("matmul")))
    assert summary(report) == [(("matmul",), [line_of(fn, "low =")], "forward")]


def test_an_op_that_raises_is_named():
    def refuse(_):
        raise ArithmeticError("planted")

    report = verify(pipeline, (torch.randn(4),), backend=faulty(refuse, named("tanh")))
    assert summary(report) == [expected("tanh")]
    assert culprits(report)[0].difference.kind == Kind.ERROR


def test_symbolic_sizes_do_not_stop_the_search():
    def fn(x):
        return x.view(x.shape[0] // 2, -1).sin() / x.shape[0]

    report = verify(fn, (torch.randn(12),), backend=faulty(add_one, named("sin")), dynamic=True)
    assert summary(report) == [(("sin",), [line_of(fn, "sin")], "forward")]


def test_progress_goes_to_standard_error_unless_it_is_turned_off(capsys):
    backend = faulty(add_one, named("sin"))
    verify(pipeline, (torch.randn(4),), backend=backend)
    assert "trying 6 ops one by one" in capsys.readouterr().err
    verify(pipeline, (torch.randn(4),), backend=backend, progress=False)
    assert capsys.readouterr() == ("", "")


def padded_mean(x):
    padded = F.pad(x, (46, 0), value=1.1)
    mean = padded.mean(0)
    return padded.bool(), mean > padded


def test_stock_inductor_fails_the_padded_mean_at_the_mean_and_ours_passes():
    x = torch.randn(56, 1)
    report = verify(padded_mean, (x,), backend="inductor")
    assert summary(report) == [(("mean",), [line_of(padded_mean, ".mean")], "forward")]
    assert verify(padded_mean, (x,)).ok


def test_stock_inductor_skips_a_float16_rounding_between_two_ops():
    def fn(x, y):
        product = x * y
        return product + x

    report = verify(fn, tuple(torch.randn(2, 99).half()), backend="inductor")
    assert summary(report) == [(("mul", "add"), [line_of(fn, "*"), line_of(fn, "+")], "forward")]


@pytest.mark.models
def test_stock_inductor_on_a_language_model_layer():
    from transformers import AutoModel

    model = AutoModel.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", num_hidden_layers=1, dtype=torch.float32
    )
    report = verify(model, (torch.randint(1000, 20000, (1, 23)),), backend="inductor")
    modules = {module for culprit in culprits(report) for module in culprit.modules}
    assert {"layers.0.input_layernorm", "layers.0.mlp.act_fn"} <= modules


def test_an_op_that_dynamo_rewrites_is_named():
    def fn(x, y, z):
        x = x.sin()
        return torch.addcdiv(x, y, z, value=0.3)

    report = verify(fn, tuple(torch.randn(3, 999)), backend="eager")
    assert summary(report) == [(("addcdiv",), [line_of(fn, "addcdiv")], "forward")]
    assert "Dynamo makes this difference" in str(report)


def test_a_large_graph_says_what_was_not_tried(monkeypatch):
    monkeypatch.setattr(locator, "_LARGE_GRAPH", 3)
    x = torch.randn(40, requires_grad=True)
    report = verify(pipeline, (x,), backend=faulty(wrong_gradient, named("tanh")))
    assert summary(report) == [expected("tanh", direction="backward")]
    assert "not for fused groups" in str(report)
