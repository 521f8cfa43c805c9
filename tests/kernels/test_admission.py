"""Only eager's order gets in. Where eager is planted, the CPU does not matter."""

import ctypes
import os
import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from inductor_safe.build import toolchain
from inductor_safe.host import environment
from inductor_safe.kernels import placement
from inductor_safe.kernels.attention.problem import Attention, Options
from inductor_safe.kernels.conv.problem import Convolution, Window
from inductor_safe.kernels.family import Stage
from inductor_safe.kernels.launch import Runner
from inductor_safe.kernels.matmul.problem import MatMul
from inductor_safe.kernels.orders.order import Blocking, Order
from inductor_safe.kernels.registry import MICROKERNELS
from inductor_safe.kernels.sums import Rectangle
from inductor_safe.tensors.bits import same_bits
from tests.fusing import threads
from tests.kernels.planting import (
    is_confirmed,
    linear,
    needs_avx2,
    plant_eager,
    problem_of,
    recipe_for,
    run,
)
from tools import sweep_products
from tools.sweep_products import launched, operands

pytestmark = needs_avx2

LANES = Order(lanes=8, fold=(2, 1, 0), bias="end")
RIVALS = {
    "tail in the lanes": replace(LANES, tail="lanes"),
    "tail in lane 0": replace(LANES, tail="lane 0"),
    "a second fold for the tail": replace(LANES, tail="again"),
    "a fold that starts as a chain": replace(LANES, chained=2),
    "a head": replace(LANES, head=1),
    "another fold": replace(LANES, fold=(2, 0, 1)),
    "the bias first": replace(LANES, bias="start"),
    "no FMA": replace(LANES, fused=False),
    "no FMA in the tail": replace(LANES, tail_fused=False),
}
SAME_IN_16_BITS = ("no FMA", "no FMA in the tail")  # no product of 16 bits is rounded
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize("dtype", DTYPES)
def test_another_order_is_refused_even_in_one_row_or_column(monkeypatch, dtype, rows):
    problem = linear(dtype, rows)
    plant_eager(monkeypatch, MatMul, lambda _: [LANES])
    assert is_confirmed(problem, LANES)
    for name, rival in RIVALS.items():
        if dtype.itemsize == 2 and name in SAME_IN_16_BITS:
            continue
        for region in (None, Rectangle(rows - 1, 1, 0, 37), Rectangle(0, rows, 36, 1)):
            stages = [LANES, Stage("gemm", rival, region)]
            plant_eager(monkeypatch, MatMul, lambda _, stages=stages: stages)
            assert not is_confirmed(problem, LANES), (name, region)


def test_a_large_operand_is_probed_piece_by_piece_to_its_last_column(monkeypatch):
    monkeypatch.setattr(placement, "LARGE_BYTES", 1 << 16)
    problem, edge = linear(rows=2, columns=301), Stage("gemm", RIVALS["a head"], (0, 2, 300, 1))
    assert problem.is_in_pieces and problem.obstacle() is None
    assert next(problem.probes(1))[1].any(0).sum() == 75
    plant_eager(monkeypatch, MatMul, lambda _: [LANES, edge])
    assert not is_confirmed(problem, LANES)
    recipe = problem.trial([]).confirm(MICROKERNELS["gemm"], LANES, mend=True)
    assert [stage.region for stage in recipe.stages] == [None, edge.region]


def test_a_large_result_is_compared_band_by_band_to_its_last_row(monkeypatch):
    monkeypatch.setattr(placement, "LARGE_BYTES", 1 << 18)
    problem, edge = linear(rows=301, columns=301), Stage("gemm", RIVALS["a head"], (300, 1, 0, 301))
    plant_eager(monkeypatch, MatMul, lambda _: [LANES, edge])
    assert problem.trial([]).results()[0].is_large and not problem.is_in_pieces
    recipe = problem.trial([]).confirm(MICROKERNELS["gemm"], LANES, mend=True)
    assert [stage.region for stage in recipe.stages] == [None, edge.region]


def test_all_probes_of_attention_share_one_set_of_operands():
    query, key = torch.ones(1, 1, 1, 16), torch.ones(1, 1, 99, 16)
    problem = problem_of(Attention, query, key, key, None, options=Options(False, None, False))
    keys = [given[1] for given, _ in problem.trial([])._sampled()]
    assert len(keys) > 1 and len({x.data_ptr() for x in keys}) == 1


def test_other_orders_at_the_edges_are_found_and_followed(monkeypatch):
    problem, blocks = linear(), Order(Blocking(parts=2), bias="first block")
    edges = [((0, 5, 34, 3), LANES), ((4, 1, 0, 34), RIVALS["tail in lane 0"])]
    stages = [blocks, *(Stage("gemm", order, region) for region, order in edges)]
    plant_eager(monkeypatch, MatMul, lambda _: stages)
    trial = problem.trial([])
    found = trial.confirm(MICROKERNELS["gemm"], trial.identify(), mend=True)
    given = operands(problem, "wide")
    assert same_bits(Runner(problem, found)(given)[0], run(problem, given, *stages))


def test_an_unknown_order_is_not_identified(monkeypatch):
    rounded_once = lambda _, a, b, bias: (a.double() @ b.double() + bias).float()  # noqa: E731
    monkeypatch.setattr(MatMul, "reference", staticmethod(rounded_once))
    assert linear().trial([]).identify() is None


@pytest.mark.parametrize("value", [torch.inf, torch.nan, 3e38, -0.0])
@pytest.mark.parametrize("name", ["gemm", "gemm_transposed", "gemv_dot", "gemm_packed"])
def test_results_that_an_order_does_not_settle_are_declined(name, value):
    for columns in (37, 64):
        problem = linear(rows=3, columns=columns)
        recipe = recipe_for(problem, Stage(name, LANES))
        left, right, bias = (x.abs_().add_(1) for x in operands(problem, "plain"))
        assert launched(problem, recipe, (left, right, bias)) is not None
        right[:, -1], bias[-1] = value, -0.0
        assert launched(problem, recipe, (left, right, bias)) is None


@pytest.mark.parametrize("name", ["gemm", "gemm_transposed", "gemv_dot"])
def test_a_zero_is_declined_where_skipping_zero_terms_would_keep_its_sign(name):
    problem = linear(rows=3)
    recipe = recipe_for(problem, Stage(name, LANES))
    left, right, bias = (x.abs_().add_(1) for x in operands(problem, "plain"))
    left[0, :], right[5], left[1], bias[:] = -1e-30, 1e-30, 0, 1
    assert launched(problem, recipe, (left, right, bias)) is not None, "an underflow alone is fine"
    bias[7] = 0
    assert launched(problem, recipe, (left, right, bias)) is None
    left[0] = 1
    assert launched(problem, recipe, (left, right, bias)) is not None
    bias[7] = -0.0
    assert launched(problem, recipe, (left, right, bias)) is None


@pytest.mark.parametrize("sizes", [(1e-30, 1e-30), (1e30, 1e30), (1e-39, 1e30), (2**-63, 2**-60)])
def test_bfloat16_products_out_of_range_are_declined(sizes):
    problem = linear(torch.bfloat16, rows=3)
    left, right, bias = operands(problem, "plain")
    for name in ("gemm", "gemv_dot"):
        recipe = recipe_for(problem, Stage(name, LANES))
        assert launched(problem, recipe, (left, right, bias)) is not None
        assert launched(problem, recipe, (left * sizes[0], right * sizes[1], bias)) is None
    assert torch.tensor(1e-38) / 4 > 0, "denormals are still being flushed"


def convolution(dtype, channels, kernel=3):
    images, weights = torch.ones(1, channels, 6, 7), torch.ones(14, channels, kernel, kernel)
    window = Window((1, 1), (kernel // 2,) * 2, (1, 1), 1)
    return problem_of(Convolution, images.to(dtype), weights.to(dtype), None, options=window)


@pytest.mark.parametrize(
    ("dtype", "channels"), [(torch.float32, 2), *((dtype, 17) for dtype in DTYPES)]
)
def test_another_order_shows_in_the_corner_of_a_convolution(monkeypatch, dtype, channels):
    problem, chain = convolution(dtype, channels), Order()
    plant_eager(monkeypatch, Convolution, lambda _: [chain])
    assert is_confirmed(problem, chain, "conv_direct")
    for rival in (Order(channels_at_once=8), Order(lanes=4), Order(Blocking(parts=2))):
        stages = [chain, Stage("conv_direct", rival, (0, 14, 41, 1))]
        plant_eager(monkeypatch, Convolution, lambda _, stages=stages: stages)
        assert not is_confirmed(problem, chain, "conv_direct"), rival


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_order_in_which_whole_taps_are_added_shows(monkeypatch, dtype):
    problem, by_tap = convolution(dtype, 20, kernel=2), Order(lanes=4)
    plant_eager(monkeypatch, Convolution, lambda _: [by_tap])
    assert is_confirmed(problem, by_tap, "conv_direct")
    for fold in ((1, 0), (0, 1)):
        assert not is_confirmed(problem, replace(by_tap, fold=fold), "conv_direct")


def test_a_16_bit_convolution_that_hides_its_order_is_left_to_aten():
    assert "so few channels" in convolution(torch.float16, 3).obstacle()
    assert convolution(torch.float32, 1).obstacle() is None


def test_a_zero_beside_padding_is_in_doubt_until_eager_is_known_to_give_plus_zero():
    problem = convolution(torch.float32, 4)
    recipe, (images, weights, _) = recipe_for(problem, Order()), operands(problem, "plain")
    assert launched(problem, recipe, (images * 0, weights, None)) is None
    recipe = replace(recipe, positive_zeros=True)
    (zeros,) = launched(problem, recipe, (images * 0, weights, None))
    assert not zeros.signbit().any()
    assert launched(problem, recipe, (images * 1e-30, weights * 1e-30, None)) is None


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_attention_in_another_order_or_arithmetic_is_refused(dtype):
    sizes = ((2, 3, 40, 24), (2, 3, 590, 24), (40, 590))
    query, key, mask = (torch.ones(size, dtype=dtype) for size in sizes)
    problem = problem_of(Attention, query, key, key, mask, options=Options(False, None, True))
    trial, kernel = problem.trial([]), MICROKERNELS["flash_attention"]
    if (order := trial.identify()) is None:
        pytest.skip("this build's attention has an arithmetic that we do not know")
    recipe = trial.confirm(kernel, order, mend=False)
    if recipe is None and dtype != torch.float32:
        pytest.skip("this CPU multiplies in 16 bits")
    given = operands(problem, "plain")
    expected = problem.reference(problem.options, *given)
    assert all(map(same_bits, launched(problem, recipe, given), expected))
    arithmetic, (first, middle, last) = order.arithmetic, order.after_edge
    odd = Order(lanes=2, head=1)
    rivals = [
        order._replace(arithmetic=arithmetic._replace(vector_lanes=24 - arithmetic.vector_lanes)),
        order._replace(after_edge=(first._replace(scores=odd, last_scores=odd), middle, last)),
        order._replace(after_edge=(first, middle, last._replace(last_scores=odd, key_unit=4))),
        order._replace(after_edge=(first._replace(output=odd), middle, last)),
    ]
    flag = "fuses_mask" if dtype == torch.float32 else "has_rough_exp"
    flipped = arithmetic._replace(**{flag: not getattr(arithmetic, flag)})
    for rival in (*rivals, order._replace(arithmetic=flipped)):
        assert not trial.confirm(kernel, rival, mend=False), rival


@pytest.mark.parametrize("keys", [64, 61, 62, 63, 1028])
def test_one_query_follows_the_buffer_of_the_thread_that_aten_gives_it(keys):
    sizes = ((1, 6, 1, 64), (1, 2, keys, 64))
    query, key = map(torch.ones, sizes)
    for count in (1, 4):
        with threads(count):
            options = Options(False, None, True)
            problem = problem_of(Attention, query, key, key, None, options=options)
            trial, kernel = problem.trial([]), MICROKERNELS["decode_attention"]
            if (order := trial.identify()) is None or not problem.peels(order):
                pytest.skip("this library multiplies one row in a way that we do not follow")
            recipe, given = trial.confirm(kernel, order, mend=False), operands(problem, "plain")
            expected = problem.reference(problem.options, *given)
            assert all(map(same_bits, launched(problem, recipe, given), expected))


def test_a_slice_of_the_sweep(capsys):
    counts = ["--products", "25", "--convolutions", "10", "--attentions", "8", "--quantized", "8"]
    counts += ["--transposed", "8", "--gradients", "8"]
    assert sweep_products.main([*counts, "--threads", "1", "2", "5"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "gemm" in lines[0] and "gemm" in lines[1] and "conv_" in lines[2]


def test_the_sweep_reports_a_fault(monkeypatch):
    backwards = recipe_for(linear(), Order(lanes=64, bias="end"))
    monkeypatch.setattr(sweep_products, "admitted", lambda *_: backwards)
    assert sweep_products.outcome(linear(), random.Random(0)) == "differs"


@pytest.mark.skipif(not environment.has_routine("mkl_serv_intel_cpu_true"), reason="no MKL")
def test_the_orders_of_mkl_on_intel(tmp_path):
    (tmp_path / "intel.cpp").write_text('extern "C" int mkl_serv_intel_cpu_true() { return 1; }')
    build = [toolchain.compiler(), "-shared", "-fPIC", "intel.cpp", "-o", "intel.so"]
    subprocess.run(build, cwd=tmp_path, check=True)
    assert ctypes.CDLL(str(tmp_path / "intel.so")).mkl_serv_intel_cpu_true()
    command = [sys.executable, sweep_products.__file__, "--products", "20", "--threads", "1", "2"]
    variables = os.environ | {"LD_PRELOAD": str(tmp_path / "intel.so")}
    ran = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert "0 of 20 products differ" in ran.stdout
    assert "gemm" in ran.stdout
