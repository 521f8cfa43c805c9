"""Large tables, long graphs and huge numbers."""

import resource

import pytest
import torch

from inductor_safe.capture import tracing
from inductor_safe.decisions import listening
from inductor_safe.tensors.dummy_tensors import dummy_tensor
from inductor_safe.testing import assert_same_bits
from tests.capture.checks import assert_left_to_eager
from tests.environment.runs import Run
from tests.fusing import compiled


def lookup(table, rows):
    return table[rows].float() * 0.5


def growth_in_mib_for_a_lookup():
    rows = torch.arange(64)
    function = torch.compile(
        lookup,
        backend="inductor_safe",
        dynamic=False,
        options={"verify": "first", "fx_graph_cache": False},
    )
    function(torch.ones(128, 256, dtype=torch.int8), rows)
    table = torch.ones(2**21, 256, dtype=torch.int8)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with listening() as heard:
        assert_same_bits(function(table, rows), lookup(table, rows))
    assert heard[0].kernels
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024


def test_a_table_of_512_mib_is_not_copied():
    assert Run({}, growth_in_mib_for_a_lookup, (), False).result() < 128


def test_a_large_divisor_is_never_zero():
    assert dummy_tensor([2**21], [1], torch.int32, is_divisor=True).all()


def test_a_chain_of_views_longer_than_the_recursion_limit():
    def turned(x):
        y = x * 3
        for _ in range(401):
            y = y.transpose(0, 1)[None][0]
        return y * 2 + 1, y

    assert compiled(turned, torch.randn(6, 8, 10)).kernels


def test_a_graph_past_the_limit_runs_eagerly(monkeypatch):
    monkeypatch.setattr(tracing, "MOST_CALLS", 3)
    assert_left_to_eager(
        lambda: (lambda x: x.sin().cos().exp() * 2, (torch.randn(3),)), "more than 3"
    )


@pytest.mark.quick
def test_integers_of_any_size():
    def function(x, n):
        return x.roll(n) + 1, x.view(10, 10).roll(n, 0) * 2, x * (n + n) + 1

    x, ours = torch.arange(100.0), torch.compile(function, backend="inductor_safe")
    with listening() as heard:
        for n in (3, 5, 2**41, -(2**62), 2**62, 2**63 - 1, 7):
            assert_same_bits(ours(x, n), function(x, n))
    assert heard[1].kernels
