import pytest
import torch

from inductor_safe import explain, explanation
from inductor_safe.errors import SettingError
from inductor_safe.explanation.timing import Timing
from tests.verification.planted import line_of


def mixed(x, counts):
    counts += 1
    scaled = x * 3 + x
    return torch.linalg.inv(scaled)


@pytest.mark.quick
def test_kernels_and_aten_calls_are_listed_by_line_and_nothing_is_written():
    x, counts = torch.randn(64, 64, requires_grad=True), torch.zeros(64)
    text = str(explain(mixed, (x, counts)))
    fused, _, left = text.partition("backward graph")[0].partition("left to ATen because")
    assert f"{__file__}:{line_of(mixed, '* 3')}: scaled = x * 3 + x" in fused.partition("fuses")[2]
    assert f"{__file__}:{line_of(mixed, 'inv')}" in left
    assert "backward graph" in text
    assert (x.grad, counts.any()) == (None, False)


@pytest.mark.filterwarnings("ignore:.*not on the CPU")
def test_a_graph_that_runs_eagerly_says_why():
    text = str(explain(lambda x: x + 1, (torch.ones(2, device="meta"),)))
    assert "runs eagerly: a tensor is not on the CPU" in text


def test_it_says_where_the_time_goes_and_what_follows(monkeypatch):
    timing = explain(mixed, (torch.randn(64, 64), torch.zeros(64))).timing
    assert min(timing.in_kernels, timing.in_aten, timing.eager) > 0
    assert timing.in_kernels + timing.in_aten + timing.in_python == pytest.approx(timing.compiled)
    monkeypatch.setattr(
        explanation, "measure", lambda *_: Timing(0.001, 0.002, 5e-4, 5e-4, 1e-3, False)
    )
    for on_mismatch in ("fallback", "raise"):
        text = str(explain(torch.sin, (torch.ones(3),), options={"on_mismatch": on_mismatch}))
        assert "2 ms, against 1 ms in eager: 25% in our kernels, 25% in ATen, 50% in Python" in text
        assert ("will soon run uncompiled" in text) == (on_mismatch == "fallback")


def test_a_function_that_can_be_called_only_once_is_explained_without_its_time():
    batches = iter([torch.ones(3)])
    text = str(explain(lambda: mixed_up(next(batches)), ()))
    assert "1 kernel for 2 ops" in text
    assert "It was not timed, since a further call raised StopIteration" in text


def mixed_up(x):
    return x * 3 + x


def by_length(x):
    return x * torch._shape_as_tensor(x)


def with_breaks(x):
    y = by_length(x.sin())
    torch._dynamo.graph_break()
    return y.cos()


def test_each_graph_break_is_listed_once_with_its_line_and_a_way_round():
    found = explain(with_breaks, (torch.ones(3),))
    places = [(one.is_ours, one.source.line) for one in found.graph_breaks]
    assert places == [
        (True, line_of(by_length, "_shape_as")),
        (False, line_of(with_breaks, "graph_break()")),
    ]
    assert "2 graph breaks:\n  inductor_safe leaves" in str(found)
    assert all(one.way_round in str(found) for one in found.graph_breaks)


def test_no_graph():
    assert "No graph was captured" in str(explain(len, ("text",)))


def test_errors_reach_the_caller(monkeypatch):
    with pytest.raises(IndexError):
        explain(lambda x, i: x[i], (torch.ones(2), torch.tensor([5])))
    monkeypatch.setenv("INDUCTOR_SAFE", "0")
    with pytest.raises(SettingError, match="turns the backend off"):
        explain(mixed, ())


def test_options_reach_the_backend():
    def total(x):
        return (x * 2).sum((0, 2))

    text = str(explain(total, (torch.ones(3, 4, 50),), options={"engine": "inductor"}))
    assert "this engine has no sums over layers" in text
    with pytest.raises(SettingError, match="native, inductor"):
        explain(total, (torch.ones(3, 4, 50),), options={"engine": "other"})
