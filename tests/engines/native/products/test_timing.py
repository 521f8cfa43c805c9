"""How candidates are timed. The clock is made up, so no speed of this machine matters."""

from types import SimpleNamespace

import pytest
import torch

from inductor_safe.engines.native.products import frozen, tuning
from inductor_safe.engines.native.products.launch import Method
from inductor_safe.engines.native.products.problems import Placement, Problem
from inductor_safe.engines.native.products.recipes import Recipe
from inductor_safe.engines.native.products.summation import Order
from inductor_safe.host import environment
from tools.sweep_products import finished

pytestmark = pytest.mark.skipif(environment.register_bytes() < 32, reason="the kernels need AVX2")

OUT = Placement((5, 37), (37, 1), 0)
PLAIN, PACKED = (Recipe(OUT, Method(prepacked=packs), Order((64,))) for packs in (False, True))


def timed(monkeypatch, microseconds):
    """The gains, and for each run whether what it read had just been dropped from the caches."""
    clock, evicted, were_cold = [0.0], [], []

    def runner(_, recipe):
        def run(left, right, bias, owner):
            is_packing = recipe is PACKED and not frozen.copies_of(owner)
            read = frozen.packed(owner, right, "copy", torch.clone) if recipe is PACKED else right
            were_cold.append(is_packing or evicted == [read.data_ptr()])
            evicted.clear()
            clock[0] += (microseconds[recipe].pop(0) if microseconds.get(recipe) else 100) * 1e-6
            return OUT.new(torch.float32)

        return run

    left, right = Placement((5, 64), (64, 1), 0), Placement((64, 37), (1, 64), 0)
    bench = tuning.ProductBench(Problem(torch.float32, left, right, None, None, True, 1, ()), OUT)
    monkeypatch.setattr(tuning, "runner", runner)
    monkeypatch.setattr(tuning, "by_aten", lambda _, *given: runner(None, None)(*given, None))
    monkeypatch.setattr(tuning, "evict", lambda tensor, _: evicted.append(tensor.data_ptr()))
    monkeypatch.setattr(tuning, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    return finished(bench.gains([PLAIN, PACKED])), were_cold


def test_one_disturbed_timing_drops_no_candidate(monkeypatch):
    gains, _ = timed(monkeypatch, {PLAIN: [900, 47], PACKED: [5000, 900, 22]})
    assert gains == {PLAIN: pytest.approx(2), PACKED: pytest.approx(4)}


def test_each_run_follows_the_eviction_of_just_the_weights_that_it_reads(monkeypatch):
    _, were_cold = timed(monkeypatch, {})
    assert len(were_cold) > 6 and all(were_cold)
