"""Only a candidate with eager's order gets in. Where eager is planted, the CPU does not matter."""

import ctypes
import functools
import itertools
import operator
import os
import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from inductor_safe.build import toolchain
from inductor_safe.engines.native.products import launch, summation, tuning
from inductor_safe.engines.native.products.launch import Method
from inductor_safe.engines.native.products.problems import (
    Placement,
    Problem,
    Rectangle,
    Window,
    by_aten,
)
from inductor_safe.engines.native.products.recipes import Recipe, candidates, runner
from inductor_safe.engines.native.products.summation import FROM_MINUS_ZERO, Order
from inductor_safe.engines.native.products.telling import Telling
from inductor_safe.host import environment
from inductor_safe.tensors.bits import same_bits
from tests.engines.native.products.planting import plant_eager
from tools import sweep_products
from tools.sweep_products import finished, operands

pytestmark = pytest.mark.skipif(environment.register_bytes() < 32, reason="the kernels need AVX2")

TERMS = 203
LANES = Order((TERMS,), lanes=8, fold=(2, 1, 0), bias="end")
RIVALS = {
    "tail in the lanes": replace(LANES, tail="lanes"),
    "tail in lane 0": replace(LANES, tail="lane 0"),
    "a second fold for the tail": replace(LANES, tail="again"),
    "a fold that starts as a chain": replace(LANES, chained=2),
    "a head": replace(LANES, head=1),
    "another fold": replace(LANES, fold=(2, 0, 1)),
    "the bias first": replace(LANES, bias="start"),
    "a start from -0": replace(LANES, start=FROM_MINUS_ZERO),
    "a last +0": replace(LANES, ends_with_zero=True),
    "no FMA": replace(LANES, fused=False),
    "no FMA in the tail": replace(LANES, tail_fused=False),
}
# No product of 16 bits is rounded, and a kernel declines a call on which one underflows.
SAME_IN_16_BITS = ("no FMA", "no FMA in the tail", "a last +0")


def linear(dtype, rows=5, columns=37, is_linear=True, terms=TERMS):
    right = Placement((terms, columns), (1, terms) if is_linear else (columns, 1), 0)
    left, bias = Placement((rows, terms), (terms, 1), 0), Placement((columns,), (1,), 0)
    problem = Problem(dtype, left, right, bias, None, True, torch.get_num_threads(), ())
    return problem, Placement((rows, columns), (columns, 1), 0)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_candidate_with_another_order_is_refused(monkeypatch, dtype, rows):
    problem, out = linear(dtype, rows)
    plant_eager(monkeypatch, problem, Recipe(out, Method(), LANES))
    bench = tuning.ProductBench(problem, out)

    def wrong(recipe):
        return finished(bench.wrong_results(runner(problem, recipe)))

    assert not wrong(Recipe(out, Method("dots"), LANES)).any()
    last = Rectangle(rows - 1, 1, 36, 1)
    for name, rival in RIVALS.items():
        if dtype.itemsize == 2 and name in SAME_IN_16_BITS:
            continue
        assert wrong(Recipe(out, Method(), rival)).any(), name
        in_one_result = wrong(Recipe(out, Method(), LANES, ((last, rival),)))
        assert in_one_result.nonzero().tolist() == [[rows - 1, 36]], name


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("terms", [3, 9, 34])
def test_orders_that_agree_on_the_samples_agree_on_the_sign_of_every_zero(terms, has_bias):
    def sized(rows):
        problem, out = linear(torch.float32, rows, 2, terms=terms)
        return problem if has_bias else replace(problem, bias=None), out

    def spelled(problem, out, order, *given):
        return repr(runner(problem, Recipe(out, Method(), order))(*given, None).tolist())

    shapes = itertools.islice(summation.shapes_of_sums(terms, 1, 3, True), 40)
    answers = {order: [] for shape in shapes for order in summation.finishes(shape, has_bias)}
    problem, out = sized(1)
    telling = Telling(problem, problem.geometry(out))
    for index in range(len(telling.samples)):
        with telling.filled(index) as given:
            for order, answer in answers.items():
                answer.append(spelled(problem, out, order, *given))

    seeded = torch.Generator().manual_seed(terms)
    odds = torch.rand(1000, 4, generator=seeded) ** 3 * torch.tensor([4, 4, 1, 1])
    left = torch.tensor([-1e-30, -0.0, 0, 1e-30])[odds.multinomial(terms, True, generator=seeded)]
    right = torch.full((2, terms), 1e-30).t()
    bias = torch.tensor([0, -0.0]) if has_bias else None
    zeros_by_answer = {}
    for order, answer in answers.items():
        zeros = spelled(*sized(1000), order, left, right, bias)
        is_alike = zeros_by_answer.setdefault(tuple(answer), zeros) == zeros
        assert is_alike, repr(order)
    assert len(set(zeros_by_answer.values())) > 3


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_library_that_multiplies_the_last_term_by_zero_is_not_followed(monkeypatch, dtype, side):
    problem, out = linear(dtype)
    recipe = Recipe(out, Method(), LANES)
    plant_eager(monkeypatch, problem, recipe)
    plain = tuning.by_aten

    def padded(window, left, right, bias):
        last = (left[:, -1:], right[-1:])[side]
        return torch.where(last.isinf(), torch.nan, plain(window, left, right, bias))

    monkeypatch.setattr(tuning, "by_aten", padded)
    assert finished(tuning.ProductBench(problem, out).wrong_results(runner(problem, recipe))).any()


@pytest.mark.parametrize("sizes", [(1e-30, 1e-30), (1e30, 1e30), (1e-39, 1e30), (2**-63, 2**-60)])
def test_bfloat16_products_out_of_range_are_declined(sizes):
    problem, out = linear(torch.bfloat16)
    left, right, bias = operands(problem, "plain")
    for route in ("tiles", "dots"):
        run = runner(problem, Recipe(out, Method(route), LANES))
        assert run(left, right, bias, None) is not None
        assert run(left * sizes[0], right * sizes[1], bias, None) is None
    assert torch.tensor(1e-38) / 4 > 0, "denormals are still being flushed"


def written_out(left, right, bias):
    """Three terms, then four lanes folded in halves, no FMA, and the bias last."""
    terms = list((left.float().t()[:, :, None] * right.float()[:, None]).unbind())
    lanes = [sum(terms[:3]), 0, 0, 0]
    for k, term in enumerate(terms[3:]):
        lanes[k % 4] = lanes[k % 4] + term
    return (((lanes[0] + lanes[2]) + (lanes[1] + lanes[3])) + bias.float()).to(left.dtype)


def check_every_route(dtype):
    order = Order((TERMS,), 4, 3, (1, 0), fused=False, tail_fused=False, bias="end")
    routes = set()
    for rows, columns, is_linear in [
        (1, 70, True),
        (3, 37, False),
        (20, 101, True),
        (101, 9, False),
    ]:
        problem, out = linear(dtype, rows, columns, is_linear)
        given = operands(problem, "wide")
        for recipe in (recipe for recipe in candidates(problem, out, order) if recipe.order):
            assert same_bits(runner(problem, recipe)(*given, given[1]), written_out(*given)), recipe
            routes.add(recipe.method.route)
    assert routes == {"tiles", "dots", "sweeps"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_route_follows_its_order(dtype):
    check_every_route(dtype)


def chain(terms):
    return functools.reduce(operator.add, terms)


def halved(lanes):
    middle = len(lanes) // 2
    return halved([*map(operator.add, lanes[:middle], lanes[middle:])]) if middle else lanes[0]


def in_quarters(terms):
    lanes = [chain(terms[lane::16]) for lane in range(16)]
    a, b, c, d = (chain(lanes[quarter::4]) for quarter in range(4))
    return (a + b) + (c + d)


def folded_twice(terms):
    body, tail = terms[1:201], [*terms[201:], *[0] * 6]
    first = halved([chain([terms[0] if lane == 0 else 0, *body[lane::8]]) for lane in range(8)])
    return halved([first + tail[0], *tail[1:]])


def in_two_shares(terms):
    a, b, c, d = (chain(terms[start : start + 51]) for start in range(0, TERMS, 51))
    return (a + b) + (c + d)


@pytest.mark.parametrize(
    ("order", "add_up"),
    [
        (Order((TERMS,), 16, 0, (2, 3, 0, 1), "lanes", chained=2), in_quarters),
        (Order((TERMS,), 8, 1, (2, 1, 0), "again"), folded_twice),
        (Order((51, 51, 51, 50), shares=(2, 2)), in_two_shares),
        (
            Order((TERMS,), swaps_pairs=True),
            lambda terms: chain(terms[min(k ^ 1, TERMS - 1)] for k in range(TERMS)),
        ),
    ],
)
def test_the_orders_that_intels_libraries_take(order, add_up):
    order = replace(order, fused=False, tail_fused=False, bias="end")
    for rows, is_linear in ((1, True), (3, False), (9, True)):
        problem, out = linear(torch.float32, rows, 70, is_linear)
        left, right, bias = operands(problem, "wide")
        expected = add_up(list((left.t()[:, :, None] * right[:, None]).unbind())) + bias
        for recipe in (recipe for recipe in candidates(problem, out, order) if recipe.order):
            assert same_bits(runner(problem, recipe)(left, right, bias, right), expected), recipe


def check_ribbons():
    """They take only fused orders, so tiles, which were checked above, are the reference."""
    for rows, columns, is_linear in [(1, 70, True), (9, 37, False), (14, 64, True), (45, 9, True)]:
        problem, out = linear(torch.float32, rows, columns, is_linear)
        given = operands(problem, "wide")
        for order in (LANES, Order((100, 103), bias="start")):
            methods = (Method("ribbons", prepacked=True), Method())
            runs = (runner(problem, Recipe(out, method, order)) for method in methods)
            assert same_bits(*(run(*given, given[1]) for run in runs)), (rows, order)


needs_pairs = pytest.mark.skipif(
    not environment.has_bfloat16_pairs(), reason="the CPU has no instruction for bfloat16 pairs"
)


@needs_pairs
@pytest.mark.parametrize(
    "order",
    [
        Order((202,), bias="end", swaps_pairs=True),
        Order((128, 68, 6), bias="start", swaps_pairs=True),
    ],
)
def test_pairs_give_the_bits_of_tiles(order):
    turns = set()
    for rows, columns, is_linear in [(1, 70, True), (3, 37, False), (20, 301, True), (99, 9, True)]:
        problem, out = linear(torch.bfloat16, rows, columns, is_linear, terms=202)
        given = (*operands(problem, "spiky"), None)
        expected = runner(problem, Recipe(out, Method(), order))(*given)
        for recipe in candidates(problem, out, order):
            if recipe.method.route == "pairs":
                assert same_bits(runner(problem, recipe)(*given), expected), recipe
                turns.add(recipe.method.turned)
    assert turns == {False, True}


def test_pairs_are_no_candidate_where_a_pair_would_be_split(monkeypatch):
    monkeypatch.setattr(environment, "has_bfloat16_pairs", lambda: True)
    problem, out = linear(torch.bfloat16, is_linear=False, terms=202)

    def has_pairs(problem, *blocks):
        recipes = candidates(problem, out, Order(blocks, swaps_pairs=True))
        return any(recipe.method.route == "pairs" for recipe in recipes)

    assert has_pairs(problem, 102, 100)
    assert not has_pairs(problem, 101, 101)
    for strides in ((203, 1), (404, 2)):
        assert not has_pairs(replace(problem, left=Placement((5, 202), strides, 0)), 202)


@needs_pairs
@pytest.mark.parametrize("habit", ["none", "keeps operands", "keeps sums", "adds a last zero"])
def test_pairs_give_way_to_tiles_if_eager_treats_denormals_otherwise(monkeypatch, habit):
    def flushed(values, kind=None):
        is_denormal = values.abs() < torch.finfo(torch.float32).smallest_normal
        return values if habit == f"keeps {kind}" else torch.where(is_denormal, values * 0, values)

    def planted(window, left, right, bias):
        left, right = (flushed(side.double(), "operands") for side in (left, right))
        total = torch.zeros(len(left), len(bias))
        for k in range(len(right)):
            total = flushed((total + left[:, k ^ 1, None] * right[k ^ 1]).float(), "sums")
        total = flushed(total + bias)
        return (total + 0.0 if habit == "adds a last zero" else total).bfloat16()

    def gains(bench, recipes):
        yield
        return {r: {"pairs": 3, "tiles": 2}.get(r.method.route, 0.5) for r in recipes}

    monkeypatch.setattr(tuning, "by_aten", planted)
    monkeypatch.setattr(tuning.ProductBench, "gains", gains)
    recipe = finished(tuning.tune(*linear(torch.bfloat16, terms=40))).recipe
    assert recipe.method.route == ("pairs" if habit == "none" else "tiles")
    assert not recipe.patches


def check_convolutions():
    """Small integers have one sum in any order."""
    for channels, groups, stride, route in [
        (10, 2, 1, "tiles"),
        (3, 1, 2, "tiles"),
        (1, 6, 1, "planes"),
    ]:
        shapes = [(groups * 7, channels, 3, 3), (2, groups * channels, 11, 13), (groups * 7,)]
        given = [torch.randint(1, 9, shape).float() for shape in shapes]
        window = Window((stride, stride), (1, 2), (1, 1), groups)
        problem = Problem(torch.float32, *map(Placement.of, given), window, False, 2, ())
        expected = by_aten(window, *given)
        order = Order((channels * 9,), channels_at_once=8 * (channels > 1), bias="start")
        recipe = Recipe(Placement.of(expected), Method(route), order)
        assert same_bits(runner(problem, recipe)(*given, None), expected)


def test_convolutions_read_the_right_places():
    check_convolutions()


def test_the_logic_of_the_widest_vectors(monkeypatch):
    if environment.register_bytes() < 64:
        flags = toolchain.flags()
        monkeypatch.setattr(toolchain, "flags", lambda: [*flags, "-DSAFE_VECTOR_BYTES=64", "-O1"])
    monkeypatch.setattr(launch, "vector_lanes", lambda: 16)
    check_every_route(torch.float32)
    check_ribbons()
    check_convolutions()


def test_other_orders_at_the_edges_are_found_and_followed(monkeypatch):
    problem, out = linear(torch.float32)
    blocks = Order((100, 103), bias="first block")
    edges = ((Rectangle(0, 5, 34, 3), LANES), (Rectangle(4, 1, 0, 34), RIVALS["tail in lane 0"]))
    eager = Recipe(out, Method(), replace(blocks, blocks=(102, 101)), edges)
    plant_eager(monkeypatch, problem, eager)
    found = finished(tuning.ProductBench(problem, out).made_exact(Recipe(out, Method(), blocks)))
    given = operands(problem, "wide")
    assert same_bits(runner(problem, found)(*given, None), runner(problem, eager)(*given, None))


def test_an_unknown_order_is_left_to_aten(monkeypatch):
    problem, out = linear(torch.float32)
    rounded_once = lambda _, a, b, bias: (a.double() @ b.double() + bias).float()  # noqa: E731
    monkeypatch.setattr(tuning, "by_aten", rounded_once)
    finding = finished(tuning.tune(problem, out))
    assert finding == tuning.Finding(None, "no order that we know gives eager's bits")


def test_a_slice_of_the_sweep(capsys):
    assert sweep_products.main(["--products", "25", "--convolutions", "8"]) == 0
    assert all("our " in line for line in capsys.readouterr().out.splitlines())


def test_the_sweep_reports_a_fault(monkeypatch):
    problem, out = linear(torch.float32)
    backwards = Recipe(out, Method(), Order((TERMS,), lanes=64, bias="end"))
    monkeypatch.setattr(sweep_products, "admitted", lambda *_: backwards)
    assert sweep_products.outcome(problem, random.Random(0)) == "differs"


@pytest.mark.skipif(not environment.has_routine("mkl_serv_intel_cpu_true"), reason="no MKL")
def test_the_orders_of_mkl_on_intel(tmp_path):
    (tmp_path / "intel.cpp").write_text('extern "C" int mkl_serv_intel_cpu_true() { return 1; }')
    build = [toolchain.compiler(), "-shared", "-fPIC", "intel.cpp", "-o", "intel.so"]
    subprocess.run(build, cwd=tmp_path, check=True)
    assert ctypes.CDLL(str(tmp_path / "intel.so")).mkl_serv_intel_cpu_true()
    command = [sys.executable, sweep_products.__file__, "--products", "20", "--convolutions", "0"]
    variables = os.environ | {"LD_PRELOAD": str(tmp_path / "intel.so")}
    ran = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert "0 of 20 products differ" in ran.stdout
    assert "our " in ran.stdout
