"""What is learnt once for a range, what is confirmed for each size, and when. No clock is read."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from inductor_safe.kernels.family import Stage
from inductor_safe.kernels.launch import Runner
from inductor_safe.kernels.matmul.problem import MatMul
from inductor_safe.kernels.orders.order import Blocking, Order
from inductor_safe.kernels.sums import SumsTrial
from inductor_safe.kernels.tuning import findings, timing, tuner
from tests.kernels.planting import linear, needs_avx2, plant_eager, recipe_for
from tests.kernels.test_sites import check, compiled, layer
from tests.tuning import never_wait
from tools.sweep_products import operands

pytestmark = needs_avx2

USUAL, ODD = Order(Blocking(64), bias="end"), Order(Blocking(64), bias="first block")


@pytest.fixture
def confirmed(monkeypatch):
    """The row counts at which a microkernel was compared with eager."""
    rows, confirm = [], SumsTrial.confirm

    def counting(trial, *args, **kwargs):
        rows.append(trial.problem.rows)
        return confirm(trial, *args, **kwargs)

    monkeypatch.setattr(SumsTrial, "confirm", counting)
    return rows


@torch.no_grad()
def test_an_order_that_changes_at_one_size_inside_a_range_is_caught(tuned, confirmed, monkeypatch):
    never_wait(monkeypatch)
    plant_eager(monkeypatch, MatMul, lambda problem: [ODD if problem.rows == 45 else USUAL])
    model = nn.Linear(256, 256)
    run = compiled(model, dynamic=True)
    eager = lambda x: MatMul.reference(None, x, model.weight.t(), model.bias)  # noqa: E731
    for rows in [*range(40, 50)] * 2:
        methods, declines = check(run, eager, torch.randn(rows, 256))
        assert all(methods) and not declines
    assert len(tuned) == 1
    assert sorted(set(confirmed)) == [*range(40, 50)] and len(confirmed) == 12


@torch.no_grad()
def test_layers_graphs_and_later_processes_share_what_is_learnt(tuned, confirmed):
    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(3))), torch.randn(48, 256)
    assert len([*filter(None, check(compiled(model), model, x)[0])]) == 3
    assert all(check(compiled(model[0]), model[0], x)[0])
    torch.compiler.reset()
    findings._by_machine.clear()
    assert check(compiled(model), model, x)[0][0]
    assert len(tuned) == 1 and confirmed == [48]


def learnt(tmp_path, gain=2.0):
    """A range in which ATen takes a millisecond for 100 rows."""
    known, problem = findings.Findings(tmp_path, "a machine"), linear(rows=100)
    sizes = known.range(problem)
    sizes.order, sizes.confirmed, sizes.seconds_per_multiplication = USUAL, 1, 1e-3 / problem.work
    sizes.choices[problem.arithmetic(USUAL)] = findings.Choice("gemm", gain)
    return known


def test_a_size_is_confirmed_once_that_pays(tmp_path):
    def wait(uses, gain=2.0):
        return tuner.visits_to_wait(linear(rows=101), learnt(tmp_path, gain), uses, is_fixed=False)

    assert 1 <= wait(uses=1) <= 3, "a size that comes once is left alone"
    assert wait(uses=6) == 0, "layers that share it pay within one call"
    assert wait(uses=1, gain=1.05) > 15


def test_a_size_that_failed_waits_until_aten_has_taken_far_longer(tmp_path):
    known, problem = learnt(tmp_path), linear(rows=101)
    known.size(problem).wasted_seconds = 0.1
    for is_fixed in (False, True):
        assert tuner.visits_to_wait(problem, known, 6, is_fixed=is_fixed) > 1000


def test_findings_are_bounded_in_memory_and_on_disk(tmp_path):
    known, recipe = learnt(tmp_path), recipe_for(linear(), USUAL)
    for rows in range(4097, 4097 + findings.MOST_SIZES + 100):
        known.size(linear(rows=rows))
    for rows in range(4097, 4197):
        known.save(linear(rows=rows), recipe)
    assert len(known._sizes) <= findings.MOST_SIZES
    (file,) = tmp_path.iterdir()
    assert file.stat().st_size < 4000


@torch.no_grad()
def test_a_slower_microkernel_is_not_used(tuned, monkeypatch):
    monkeypatch.setattr(timing, "least_seconds", lambda _, ours, __: [*[2.0] * len(ours), 1.0])
    model, x = layer()
    assert check(compiled(model), model, x)[0] == [None]


def test_a_close_loss_is_timed_again(tuned, monkeypatch):
    seconds = iter([1.1, 0.9])
    monkeypatch.setattr(timing, "least_seconds", lambda _, x, __: [next(seconds)] * len(x) + [1.0])
    problem = linear()
    choice = tuner.fastest(problem, problem.trial([]), Order(), findings.Range(), [])
    assert choice.gain == 1.0 / 0.9


def test_timings_find_cold_weights_and_survive_one_disturbance(monkeypatch):
    problem, clock, evicted, were_cold = linear(), [0.0], [], []
    given = operands(problem, "plain")
    names = {"gemm": [900, 47], "gemm_packed": [5000, 22]}
    runners = [Runner(problem, recipe_for(problem, Stage(name, USUAL))) for name in names]

    def run(runner, operands, packed):
        were_cold.append(evicted[-1] is (operands[1] if packed is None else packed))
        times = names[runner.kernels[0].name]
        clock[0] += (times.pop(0) if times else 100) * 1e-6

    monkeypatch.setattr(Runner, "__call__", run)
    monkeypatch.setattr(MatMul, "reference", lambda *_: clock.append(clock.pop() + 94e-6))
    monkeypatch.setattr(timing, "_evict", evicted.append)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    assert timing.least_seconds(problem, runners, given) == pytest.approx([47e-6, 22e-6, 94e-6])
    assert len(were_cold) > 4 and all(were_cold)
