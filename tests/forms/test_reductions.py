"""Reductions in ATen's order, across widths, layouts and threads."""

import math

import pytest
import torch
import torch.nn.functional as F

from inductor_safe.ir.dtypes import FLOATS, FULL_FLOATS, HALF_FLOATS, short_name
from inductor_safe.selfcheck.samples import cancelling, sample, tying
from tests.fusing import Fused, compiled, fused, threads, values

WIDTHS = [*range(2, 140), 255, 256, 511, 512, 513, 1023, 2047, 2048, 2049, 8191, 8193, 50257]


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_rows_of_every_width(dtype):
    def fn(x, gain):
        y = x * gain
        return (
            y.sum(1),
            y.mean(1),
            y.amax(1),
            y.argmin(1),
            y.softmax(1),
            F.layer_norm(y, y.shape[1:], gain),
        )

    program = Fused(fn, values(5, 77, dtype=dtype), values(77, dtype=dtype), dynamic=True)
    assert len(program.kernels) == 1
    for width in WIDTHS:
        program.check(values(19, width, dtype=dtype), values(width, dtype=dtype))
        program.check(cancelling((19, width), 1, dtype), torch.ones(width, dtype=dtype))
    for width in (5, 31, 197):  # enough elements that a wrong bit survives rounding to 16 bits
        program.check(values(2_000_000 // width, width, dtype=dtype), values(width, dtype=dtype))


@pytest.mark.parametrize("dtype", FULL_FLOATS, ids=short_name)
def test_norms_of_every_width(dtype):
    def fn(x):
        moments = (*torch.var_mean(x, 1), x.std(1, correction=0))
        return x.norm(dim=1), x.log_softmax(1), x.logsumexp(1), *moments

    program = Fused(fn, values(5, 77, dtype=dtype), dynamic=True)
    for width in WIDTHS:
        program.check(values(19, width, dtype=dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_columns_on_one_to_four_threads(dtype):
    def fn(x):
        return (x * 2).sum(1), x[0].sum(0), x[1].mean(0), x.amin(1), (x > 0).sum(1)

    program = Fused(fn, values(3, 5, 77, dtype=dtype), dynamic=True)
    for count in (1, 2, 3, 4):
        with threads(count):
            for columns in (2, 3, 4, 7, 8, 9, 15, 17, 31, 33, 64, 67, 97, 130, 1030, 2100):
                for outer, rows in ((2, 3), (2, 40000 // columns), (3, 70), (5, 259)):
                    program.check(cancelling((outer, rows, columns), 1, dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_totals_on_one_to_four_threads(dtype):
    def fn(x):
        return (x * 0.25).sum(), x.mean(), x.max(), (x > 9).any(), (x > 0).sum()

    program = Fused(fn, values(77, dtype=dtype), dynamic=True)
    for count in (1, 2, 3, 4):
        with threads(count):
            for length in (2, 7, 33, 1024, 1025, 32767, 32768, 32769, 65537, 200_003, 1_100_001):
                program.check(cancelling((length,), 0, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=short_name)
def test_short_rows_and_few_columns(dtype):
    def fn(x):
        rows = [x[:, :width].contiguous() for width in range(2, 9)]
        stacks = [row.view(3, 67, -1) for row in rows[:2]]
        return [(row.sum(1), row.mean(1), row.float().norm(dim=1)) for row in rows], [
            s.sum(1) for s in stacks
        ]

    fused(fn, values(201, 8, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=short_name)
def test_short_columns_are_written_out_where_aten_adds_them_in_order(dtype):
    shapes = [(3, 2, 77), (1, 4, 9001), (5, 3, 8), (1, 8, 4160), (3, 5, 96), (2, 7, 77), (1, 9, 64)]
    stacks = [cancelling(shape, 1, dtype) for shape in shapes]
    program = Fused(lambda *xs: [(x.sum(1), x.mean(1)) for x in xs], *stacks)
    by_column = ["ColumnShape" in kernel.text for kernel in program.program.wrapper.kernels]
    assert by_column[:3] == [False] * 3 and by_column[-2:] == [True] * 2
    for count in (1, 2, 3):
        with threads(count):
            program.check(*stacks)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32], ids=short_name)
def test_extremes_of_many_short_rows_with_ties_and_special_values(dtype):
    program = Fused(lambda x: (x.max(1), x.min(1)), torch.ones(5, 77, dtype=dtype), dynamic=True)
    for width in (*range(2, 36), 63, 64, 65, 128, 256):
        x = torch.randint(-3, 9, (107, width)).to(dtype)
        program.check(x)
        for special in (math.inf, -math.inf, math.nan) if dtype.is_floating_point else ():
            x[torch.randint(107, (3,)), torch.randint(width, (3,))] = special
            program.check(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=short_name)
def test_norms_with_and_without_each_parameter(dtype):
    def fn(x, gain, shift):
        pairs = ((None, None), (gain, None), (None, shift), (gain, shift))
        return [F.layer_norm(x, (37,), *pair) for pair in pairs]

    fused(fn, values(9001, 37, dtype=dtype), values(37, dtype=dtype), values(37, dtype=dtype))


def test_other_layouts_and_several_dimensions():
    def fn(x):
        turned = x.permute(2, 0, 1, 3)
        rows = (x.sum((2, 3)), turned.sum(-1), x[..., 1:].sum(-1), turned.softmax(-1))
        return (
            *rows,
            x.sum((0, 1)),
            x.sum((1, 2), keepdim=True),
            x.amax((0, 3)),
            x.argmax(1),
            x.var(1),
        )

    fused(fn, values(3, 5, 7, 37))


def test_a_sum_whose_order_is_not_known_is_left_to_aten():
    fused(lambda x: (x + 1).sum((0, 2)), values(9, 5, 7, 37), aten_calls=["sum"])


def test_an_intermediate_that_only_feeds_reductions_is_not_stored():
    def fn(x):
        centred = x - x.mean(1, keepdim=True)
        return centred.exp().sum(1) / centred.abs().amax(1)

    program = Fused(fn, x := values(50, 300))
    program.check(x)
    assert program.program.wrapper.source.count("_empty(") == 1


@pytest.mark.quick
def test_nans_and_infinities():
    x = values(64, 37)
    x[torch.rand(64, 37) < 0.02], x[3], x[4, 5] = math.nan, -math.inf, math.inf

    def fn(x):
        extremes = [(x.amax(d), x.amin(d)) for d in (0, 1)]
        return extremes, x.max(1), x.argmin(1), x.softmax(1), x.logsumexp(1), x.max()

    fused(fn, x)


@pytest.mark.parametrize("reduce", [lambda x: x.amax(1), lambda x: x.amin(0), torch.max])
def test_a_tie_between_the_two_zeros_is_left_to_aten(reduce):
    zeros = torch.zeros(960, 40)
    program = Fused(lambda x: reduce(x * 2), zeros)
    program.check(zeros)
    program.check(-zeros)
    program.check(values(960, 40) * 0, declines=True)


@pytest.mark.parametrize(
    ("shape", "strides"), [((3, 64, 1, 1), (64, 1, 64, 64)), ((3, 1, 9, 9), (81, 1, 9, 1))]
)
def test_group_norm_of_a_tensor_that_is_both_contiguous_and_channels_last(shape, strides):
    x = values(*shape).as_strided(shape, strides)
    compiled(lambda x: F.group_norm(x, 1) * 2, x)


def test_a_loss_whose_knee_has_no_exact_half_is_left_to_aten():
    def fn(x, y):
        return F.smooth_l1_loss(x * 1e-38, y * 1e-38, reduction="none", beta=1e-45)

    fused(fn, values(99), values(99), aten_calls=["smooth_l1_loss"])


def test_a_result_whose_size_the_trace_spells_in_another_way():
    def fn(x):
        return F.group_norm(x.view(-1, 2, x.shape[1]), 2) + 1

    program = Fused(fn, values(10, 77), dynamic=True, aten_calls=["native_group_norm"])
    program.check(values(100, 37))


@pytest.mark.parametrize("dtype", HALF_FLOATS, ids=short_name)
def test_16_bit_norms_and_logarithms_where_the_order_shows(dtype):
    def fn(x):
        return x.norm(dim=1), x.norm(1, 1), x.log_softmax(1), x.logsumexp(1)

    program = Fused(fn, values(5, 77, dtype=dtype), dynamic=True)
    for width in WIDTHS[:-1]:
        with threads(1 + width % 3):
            program.check(values(19, width, dtype=dtype))
            program.check(sample("faint", dtype, 301 * width, 0).view(301, width))
            for terms in ("magnitudes", "squares", "exponentials") if width > 7 else ():
                program.check(tying((67, width), terms, dtype))


@pytest.mark.parametrize("dtype", HALF_FLOATS, ids=short_name)
def test_tying_values_do_show_the_order(dtype):
    for terms, fn in (
        ("magnitudes", lambda x: x.norm(1, 1)),
        ("squares", lambda x: x.norm(2, 1)),
        ("exponentials", lambda x: x.log_softmax(1).amax(1)),
    ):
        x = tying((301, 63), terms, dtype)
        assert (fn(x) != fn(x.roll(5, 1))).sum() > 5, terms


@pytest.mark.parametrize("dtype", HALF_FLOATS, ids=short_name)
def test_16_bit_variances(dtype):
    def fn(x):
        return *torch.var_mean(x * 3, 1), *torch.std_mean(x, 0, correction=0)

    program = Fused(fn, values(5, 77, dtype=dtype), dynamic=True)
    for rows, width in ((2, 9), (19, 37), (301, 1003), (500_001, 8), (3, 500_001)):
        with threads(1 + width % 3):
            program.check(values(rows, width, dtype=dtype))
            program.check(cancelling((rows, width), 1, dtype))
