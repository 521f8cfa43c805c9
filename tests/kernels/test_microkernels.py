"""Each microkernel follows the order that it is given. The references are written out here."""

import functools
import itertools
import operator
import shutil
from dataclasses import replace

import pytest
import torch

from inductor_safe.build import toolchain
from inductor_safe.host import environment
from inductor_safe.kernels import native_code, plans
from inductor_safe.kernels.conv.problem import Convolution, Window
from inductor_safe.kernels.family import Stage
from inductor_safe.kernels.matmul.problem import MatMul
from inductor_safe.kernels.orders.order import Blocking, Order
from inductor_safe.kernels.registry import MICROKERNELS, Microkernel, microkernels
from inductor_safe.tensors.bits import same_bits
from tests.fusing import threads
from tests.kernels.planting import TERMS, linear, needs_avx2, plant_eager, problem_of, run
from tests.kernels.test_sparse_convolutions import check_sparse_convolutions
from tests.kernels.test_transposed_convolutions import check_transposed_convolutions
from tests.test_docs import ROOT, blocks
from tools.sweep_products import operands

pytestmark = pytest.mark.skipif(not microkernels("matmul", torch.float32), reason="has none")

SHAPES = [
    (1, 70, True),
    (3, 37, False),
    (14, 64, True),
    (3, 37, True),
    (20, 101, True),
    (101, 9, False),
]
SHAPES += [(70, 1, True), (43, 80, False)]


def check_each_microkernel(dtype, order, reference, terms=TERMS, kind="wide"):
    """Returns the names of those that ran."""
    names = set()
    for rows, columns, is_linear in SHAPES:
        problem = linear(dtype, rows, columns, is_linear, terms)
        if (rows, columns) == (101, 9):  # as in a backward pass
            left = problem.first._replace(strides=(1, rows))
            problem = replace(problem, operands=(left, *problem.operands[1:]))
        given = operands(problem, kind)
        for kernel in microkernels("matmul", dtype):
            if kernel.applies(problem, order):
                actual = run(problem, given, Stage(kernel.name, order))
                assert same_bits(actual, reference(problem, *given)), (kernel.name, rows, columns)
                names.add(kernel.name)
    return names


def written_out(_, left, right, bias):
    """Three terms, then four lanes folded in halves, no FMA, and the bias last."""
    terms = list((left.float().t()[:, :, None] * right.float()[:, None]).unbind())
    lanes = [sum(terms[:3]), 0, 0, 0]
    for k, term in enumerate(terms[3:]):
        lanes[k % 4] = lanes[k % 4] + term
    return (((lanes[0] + lanes[2]) + (lanes[1] + lanes[3])) + bias.float()).to(left.dtype)


FOUR_LANES = Order(lanes=4, head=3, fold=(1, 0), fused=False, tail_fused=False, bias="end")


@needs_avx2
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_an_order_in_lanes(dtype):
    names = check_each_microkernel(dtype, FOUR_LANES, written_out)
    assert names >= {"gemm", "gemm_transposed", "gemv_dot", "gemv_dot_transposed", "gemv_axpy"}
    assert "gemm_skinny_lanes" in names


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
        (Order(lanes=16, fold=(2, 3, 0, 1), tail="lanes", chained=2), in_quarters),
        (Order(lanes=8, head=1, fold=(2, 1, 0), tail="again"), folded_twice),
        (Order(Blocking(parts=2), shares=2), in_two_shares),
        (
            Order(Blocking(192, unit=0, evens="two")),
            lambda terms: chain(terms[:101]) + chain(terms[101:202]) + terms[202],
        ),
    ],
)
def test_the_orders_that_libraries_take(order, add_up):
    def reference(_, left, right, bias):
        return add_up(list((left.t()[:, :, None] * right[:, None]).unbind())) + bias

    order = replace(order, fused=False, tail_fused=False, bias="end")
    assert check_each_microkernel(torch.float32, order, reference)


def in_two_blocks_with_fma(_, left, right, bias):
    """In doubles a product is exact, and these sums are too short to show the second rounding."""
    sums = [bias.expand(len(left), -1), torch.zeros(len(left), len(bias))]
    for k in range(len(right)):
        term = left[:, k, None].double() * right[k].double()
        sums[k // 24] = (sums[k // 24].double() + term).float()
    return sums[0] + sums[1]


def check_fused_chains():
    order = Order(Blocking(24), bias="start")
    return check_each_microkernel(torch.float32, order, in_two_blocks_with_fma, terms=41)


def test_chains_with_fma():
    offered = {x.name for x in microkernels("matmul", torch.float32) if "dot" not in x.name}
    assert check_fused_chains() == offered - {"gemm_skinny_lanes"}


@pytest.mark.parametrize(
    ("name", "variants"),
    [("gemm_bf16_dot", ("transposed", "packed")), ("gemm_swapped", ("transposed", "skinny"))],
)
def test_kernels_for_pairs_add_the_second_term_first(name, variants):
    if not MICROKERNELS[name].takes(torch.bfloat16):
        pytest.skip("it is for another CPU")

    def reference(_, left, right, bias):
        terms = (left.float().t()[:, :, None] * right.float()[:, None]).unbind()
        swapped = [terms[k ^ 1] for k in range(len(terms))]
        return (chain([bias.float(), *swapped[:128]]) + chain(swapped[128:])).bfloat16()

    order = Order(Blocking(128), bias="start", swaps_pairs=True)
    names = check_each_microkernel(torch.bfloat16, order, reference, terms=202, kind="spiky")
    assert names >= {name, *(f"{name}_{variant}" for variant in variants)}
    for blocking, terms in ((Blocking(101), 202), (Blocking(), 203)):  # a pair would be split
        problem = linear(torch.bfloat16, terms=terms)
        assert not MICROKERNELS[name].applies(problem, replace(order, blocking=blocking))


PAIRS_IN_LANES = Order(
    lanes=16, fold=(3, 0, 1, 2), tail="lanes", bias="first block", swaps_pairs=True
)


@needs_avx2
@pytest.mark.parametrize("terms", [192, 203])
def test_lanes_that_take_whole_pairs(terms):
    def reference(_, left, right, bias):
        products = (left.float().t()[:, :, None] * right.float()[:, None]).unbind()
        turns = sorted(range(terms), key=lambda k: k ^ 1)
        lanes = [chain([products[k] for k in turns if k // 2 % 16 == lane]) for lane in range(16)]
        a, b, c, d, e, f, g, h = map(operator.add, lanes[:8], lanes[8:])
        return ((((a + b) + (c + d)) + ((e + f) + (g + h))) + bias.float()).bfloat16()

    names = check_each_microkernel(torch.bfloat16, PAIRS_IN_LANES, reference, terms, "spiky")
    assert "gemv_axpy" in names
    assert ("gemv_swapped" in names) == MICROKERNELS["gemv_swapped"].takes(torch.bfloat16)


@needs_avx2
@pytest.mark.parametrize("rows", [5, 33])
def test_a_row_that_two_threads_share_keeps_its_own_order(monkeypatch, rows):
    in_a_chain = Order(bias="end", swaps_pairs=True)
    stages = (Stage("gemm", in_a_chain), Stage("gemm", PAIRS_IN_LANES, (rows // 2, 1, 0, 37)))
    with threads(2):
        plant_eager(monkeypatch, MatMul, lambda _: stages)
        trial = linear(torch.bfloat16, rows, terms=202).trial([])
        order = trial.identify()
        assert trial.confirm(MICROKERNELS["gemm"], order, mend=False) is None
        _, edge = trial.confirm(MICROKERNELS["gemm"], order, mend=True).stages
    assert (edge.order, edge.region) == (PAIRS_IN_LANES, stages[1].region)


def check_convolutions():
    """Small integers have one sum in any order."""
    windows = [((1, 1), (1, 2), (1, 1)), ((2, 2), (1, 1), (1, 1)), ((3, 2), (4, 0), (2, 3))]
    windows += [((2,), (1,), (1,)), ((1, 2, 1), (1, 1, 0), (2, 1, 1))]
    kinds = [(10, 7, 2, "conv_direct"), (3, 20, 1, "conv_direct"), (1, 1, 6, "dwconv")]
    for window, (channels, rows, groups, name) in itertools.product(windows, kinds):
        sizes = [(300,), (37, 45), (5, 6, 7)][len(window[0]) - 1]
        shapes = [(2, groups * channels, *sizes), (groups * rows, channels, *[3] * len(sizes))]
        given = [torch.randint(1, 9, shape).float() for shape in (*shapes, (groups * rows,))]
        if len(sizes) == 2 and groups == 1:
            given[:2] = (x.contiguous(memory_format=torch.channels_last) for x in given[:2])
        problem = problem_of(Convolution, *given, options=Window(*window, groups))
        order = Order(channels_at_once=8, bias="start")
        actual = run(problem, given, Stage(name, order))
        assert same_bits(actual, problem.reference(problem.options, *given)), (window, name)


@needs_avx2
@pytest.mark.parametrize("count", [1, 5])
def test_convolutions_read_the_right_places(count):
    with threads(count):
        check_convolutions()


@pytest.mark.skipif(environment.register_bytes() < 64, reason="this machine runs that logic anyway")
def test_the_logic_of_avx2(monkeypatch, request):
    def forget():
        for function in (native_code.entry_address, native_code.entry, native_code.packer):
            function.cache_clear()

    flags = [flag for flag in toolchain.flags() if "avx512" not in flag]
    monkeypatch.setattr(toolchain, "flags", lambda: flags)
    monkeypatch.setattr(environment, "instruction_sets", lambda: frozenset({"avx2"}))
    request.addfinalizer(forget)
    forget()
    assert check_each_microkernel(torch.float32, FOUR_LANES, written_out)
    assert check_fused_chains()
    check_convolutions()
    check_sparse_convolutions()
    check_transposed_convolutions()


@pytest.mark.quick
def test_a_plan_is_written_by_the_names_that_its_header_declares():
    assert plans.encode("tuned/call.h", "View", offset=2, argument=1)[::8] == b"\1\2"
    with pytest.raises(TypeError, match="disagree about offset, shift"):
        plans.encode("tuned/call.h", "View", argument=1, shift=2)


def test_the_manuals_example_is_one_record_and_one_header(monkeypatch, tmp_path):
    page = ROOT / "docs/adding-a-microkernel.md"
    (header,), (record,) = blocks(page, "cpp"), blocks(page, "python")
    kernel = eval(record, {"Microkernel": Microkernel, "Order": Order, "torch": torch})
    templates = shutil.copytree(environment.templates_dir(), tmp_path / "templates")
    (templates / kernel.header).write_text(header)
    monkeypatch.setattr(environment, "templates_dir", lambda: templates)
    problem = problem_of(MatMul, *(given := (torch.randn(20, 33), torch.randn(33, 9), None)))
    expected = run(problem, given, Order())
    monkeypatch.setitem(MICROKERNELS, kernel.name, kernel)
    monkeypatch.setattr(native_code, "microkernels", lambda *_: [kernel])
    assert kernel.applies(problem, Order())
    assert same_bits(run(problem, given, Stage(kernel.name, Order())), expected)
