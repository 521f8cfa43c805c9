"""Products with int8 and int4 weights."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from inductor_safe.kernels.family import Stage
from inductor_safe.kernels.matmul.int4 import Int4MatMul, Int4Order
from inductor_safe.kernels.matmul.quantized import Int8MatMul, WidenedMatMul
from inductor_safe.kernels.orders.order import Blocking, Order
from inductor_safe.kernels.registry import microkernels
from inductor_safe.kernels.sums import Rectangle
from inductor_safe.tensors.bits import same_bits
from tests.kernels.planting import is_confirmed, needs_avx2, plant_eager, problem_of, run
from tests.kernels.test_admission import DTYPES, LANES, RIVALS, SAME_IN_16_BITS
from tests.kernels.test_microkernels import PAIRS_IN_LANES
from tests.kernels.test_sites import ENGINES, check, compiled
from tests.tuning import counting_calls, never_wait

pytestmark = needs_avx2

SWAPPING = [x for x in microkernels("widened", torch.bfloat16) if "swapped" in x.name]


def int8(*sizes):
    return torch.randint(-128, 128, sizes, dtype=torch.int8)


@pytest.mark.parametrize("kernel", microkernels("int8", torch.int8), ids=lambda x: x.name)
def test_integer_sums_are_exact_at_the_largest_values(kernel):
    for rows, terms, columns in ((1, 4, 70), (13, 260, 37), (70, 4100, 9)):
        left, right = int8(rows, terms), int8(columns, terms).t()
        left[0], right[:, 0], right[:, 1] = -128, -128, 127
        for given in ((left, right), (left.t().contiguous().t(), right.contiguous())):
            problem = problem_of(Int8MatMul, *given, None)
            actual = run(problem, (*given, None), Stage(kernel.name, Order()))
            assert torch.equal(actual.long(), left.long() @ right.long())


def test_an_eager_that_saturates_is_not_replaced(monkeypatch):
    def saturating(_, left, right, bias=None):
        products = (left.int() + 128)[:, :, None] * right.int()
        pairs = products.unflatten(1, (-1, 2)).sum(2).clamp(-(2**15), 2**15 - 1)
        return (pairs.sum(1) - 128 * right.int().sum(0)).int()

    problem = problem_of(Int8MatMul, int8(5, 64), int8(64, 37), None)
    assert is_confirmed(problem, Order(), "gemm_int16")
    monkeypatch.setattr(Int8MatMul, "reference", staticmethod(saturating))
    assert not is_confirmed(problem, Order(), "gemm_int16")


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_another_order_is_refused_with_widened_weights(monkeypatch, dtype):
    x, bias = torch.ones(5, 203, dtype=dtype), torch.ones(37, dtype=dtype)
    problem, ours = problem_of(WidenedMatMul, x, int8(37, 203).t(), bias), "widened_gemm"
    plant_eager(monkeypatch, WidenedMatMul, lambda _: [Stage(ours, LANES)])
    assert is_confirmed(problem, LANES, ours)
    for name, rival in RIVALS.items():
        for region in (Rectangle(4, 1, 0, 37), Rectangle(0, 5, 36, 1)):
            stages = [Stage(ours, LANES), Stage(ours, rival, region)]
            plant_eager(monkeypatch, WidenedMatMul, lambda _, stages=stages: stages)
            is_same = dtype.itemsize == 2 and name in SAME_IN_16_BITS
            assert is_confirmed(problem, LANES, ours) == is_same, (name, region)


@pytest.mark.skipif(not SWAPPING, reason="they are for AVX-512 without bfloat16 instructions")
def test_widened_weights_change_places_within_pairs_too():
    orders = (Order(Blocking(128), bias="end", swaps_pairs=True), PAIRS_IN_LANES)
    names = set()
    x, bias = torch.ones(5, 202).bfloat16(), torch.ones(37).bfloat16()
    for weights, order in itertools.product((int8(37, 202).t(), int8(202, 37)), orders):
        problem = problem_of(WidenedMatMul, x, weights, bias)
        given = next(problem.probes(0))
        expected = run(problem, given, Stage("widened_gemm", order))
        in_turn = run(problem, given, Stage("widened_gemm", replace(order, swaps_pairs=False)))
        assert not same_bits(expected, in_turn)
        for name in (kernel.name for kernel in SWAPPING if kernel.applies(problem, order)):
            assert same_bits(run(problem, given, Stage(name, order)), expected), name
            names.add(name)
    assert len(names) == len(SWAPPING)


@ENGINES
@pytest.mark.usefixtures("tuned")
def test_both_families_run_while_sizes_change(engine, monkeypatch):
    never_wait(monkeypatch)
    weights, scales, bias = int8(320, 256), torch.rand(320), torch.randn(320)

    def layers(x):
        rounded = (x * 40).clamp(-128, 127).to(torch.int8)
        by_floats = x @ weights.t().to(x.dtype) * scales, F.linear(x, weights.float(), bias)
        return *by_floats, torch._int_mm(rounded, weights.t()) * scales

    run = compiled(layers, dynamic=True, engine=engine)
    for rows in (24, 40):
        x = torch.randn(rows, 256)
        for _ in range(2):
            assert not check(run, layers, x)[1]
        with counting_calls() as calls:
            run(x)
        assert sorted(name.split("_")[0] for name in calls.ours) == ["int8", "widened", "widened"]
        assert not calls.atens
    x[3, 5] = torch.inf
    assert len(check(run, layers, x)[1]) == 2


@pytest.mark.usefixtures("tuned")
def test_weights_are_converted_first_if_they_change_or_are_used_again():
    def layers(x, changing, shared):
        before, again = changing.float(), shared.float()
        changing.neg_()
        return x @ before, x @ again, again.amax()

    x, weights = torch.randn(24, 256), int8(256, 320)
    run = compiled(layers)
    check(lambda: run(x, weights.clone(), weights), lambda: layers(x, weights.clone(), weights))
    with counting_calls() as calls:
        run(x, weights.clone(), weights)
    assert [name.split("_")[0] for name in calls.ours] == ["matmul"] * 2


def int4(dtype, rows, columns, terms=192, group=32):
    left, pairs = torch.randn(rows, terms), torch.randn(terms // group, columns, 2)
    weights = torch.randint(256, (columns, terms // 2), dtype=torch.uint8)
    return left.to(dtype), weights, None, pairs.to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_way_to_read_and_add_int4_weights_is_told_from_the_others(monkeypatch, dtype):
    problem = problem_of(Int4MatMul, *int4(dtype, 1, 80), options=32)
    for order in itertools.starmap(Int4Order, itertools.product((32, 64), *[(False, True)] * 2)):
        plant_eager(monkeypatch, Int4MatMul, lambda _, order=order: [Stage("gemm_int4", order)])
        assert problem.trial([]).identify() == order


@ENGINES
@pytest.mark.usefixtures("tuned")
def test_int4_weights_run_while_sizes_change(engine, monkeypatch):
    never_wait(monkeypatch)
    layers = [int4(dtype, 1, 272, 512, 128) for dtype in DTYPES]

    def fn(x):
        product = torch.ops.aten._weight_int4pack_mm_for_cpu
        return [product(x.to(pairs.dtype), weights, 128, pairs) for _, weights, _, pairs in layers]

    run = compiled(fn, dynamic=True, engine=engine)
    for rows in (3, 14):
        x = torch.randn(rows, 512)
        for _ in range(2):
            assert not check(run, fn, x)[1]
        with counting_calls() as calls:
            run(x)
        assert [name.split("_")[0] for name in calls.ours] == ["int4"] * 3
    layers[0][3][1, 5, 0] = torch.inf
    assert len(check(run, fn, x)[1]) == 1
