import pytest
import torch

from inductor_safe import explain
from inductor_safe.errors import SettingError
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
