"""Views, concatenation, padding and gathers, read through by the kernels around them."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from inductor_safe.ir.dtypes import ALL, short_name
from tests.fusing import Fused, fused, threads

MOVES = [
    lambda x: x.transpose(0, -1),
    lambda x: x.reshape(-1, x.shape[0]),
    lambda x: x[..., 1:] if x.shape[-1] > 1 else x,
    lambda x: x[::2],
    lambda x: x[..., ::2],
    lambda x: x[None].expand(2, *x.shape),
    lambda x: x.flip(-1),
    lambda x: x.roll(3, -1),
    lambda x: x.roll(5),
    lambda x: F.pad(x, (1, 2, 1, 0), value=0.5),
    lambda x: torch.cat((x, -x), -1),
    lambda x: torch.cat((x * 2, x[:1]), 0),
    lambda x: torch.stack((x, x + 1), -1),
    lambda x: x.tril(1),
    lambda x: x.repeat(*[1] * (x.dim() - 1), 2),
    lambda x: x.exp(),
    lambda x: x + torch.arange(x.shape[-1]),
]


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.sampled_from(MOVES), min_size=2, max_size=5), min_size=6, max_size=6))
def test_chains_of_moves(chains):
    def fn(x):
        results = []
        for chain in chains:
            y = x * 3
            for move in chain:
                y = move(y) + 1
            results.append(y)
        return results

    fused(fn, torch.randn(3, 6, 20))


def test_moves_under_dynamic_shapes():
    def fn(x):
        low, high = x[..., :3], x[..., 3:]
        joined = torch.cat((-high, low), -1).transpose(0, 1).reshape(x.shape[1], -1)
        return F.pad(joined, (2, x.shape[0])) * x.shape[2], x.flip(0, 2).roll(2, 2) + 1

    program = Fused(fn, torch.randn(4, 5, 37), dynamic=True)
    for shape in ((2, 3, 5), (7, 2, 64), (3, 200, 129)):
        program.check(torch.randn(shape))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64], ids=str)
def test_a_short_last_axis_and_a_transposed_read(dtype):
    def fn(x, per_channel, square):
        pairs = torch.stack((x[..., 0] * 2, x[..., 2] + 1), -1)
        return x * per_channel, pairs, square + square.t()

    fused(fn, *((torch.rand(shape) * 99).to(dtype) for shape in ((9, 21, 3), (3,), (131, 131))))


def test_every_second_third_and_fourth_element():
    def strided(*tensors):
        return [x[step - 1 :: step] * 3 for x in tensors for step in (2, 3, 4)]

    dtypes = (torch.uint8, torch.bfloat16, torch.float32, torch.float64)
    fused(strided, *(torch.randint(80, (12 * 48,)).to(dtype) for dtype in dtypes))


def test_a_value_that_is_stored_whole_and_as_a_triangle():
    def fn(x, flag):
        whole = torch.addcmul(x, flag, x, value=-0.7)
        return whole, whole.tril()

    fused(fn, torch.randn(9, 4099, dtype=torch.float64), torch.tensor(True))


def gathers(table, rows):
    picked = table.gather(1, rows[:, :5] % 7)
    return F.embedding(rows, table) * 2, table[rows - 11, rows] + 1, picked - 1


def test_gathers_fuse_with_their_neighbours():
    assert len(fused(gathers, torch.randn(11, 37), torch.randint(11, (9, 19)))) == 3


@pytest.mark.parametrize("bad", [11, -1, 2**40])
def test_an_index_out_of_range_raises_eagers_error(bad):
    table, rows = torch.randn(11, 37), torch.randint(11, (9, 19))
    program = Fused(lambda table, rows: F.embedding(rows, table)[0] * 2, table, rows)
    rows[-1, -1] = bad  # in a row that the program slices away
    with pytest.raises(IndexError):
        program.program([table, rows])


def test_integer_division_by_zero_raises_eagers_error():
    a, b = torch.randint(-99, 99, (37,)), torch.randint(1, 9, (37,))
    program = Fused(lambda a, b: (a // b + 1, a % -b), a, b)
    program.check(a, b)
    b[-1] = 0
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        program.program([a, b])


@pytest.mark.parametrize("dtype", ALL, ids=short_name)
def test_transposed_reads_of_every_size(dtype):
    def fn(x, y):
        turned = x.transpose(1, 2)
        return torch.where(y.bool(), y, turned), turned.contiguous().double()

    def operands(batch, rows, columns):
        shapes = ((batch, rows, columns), (batch, columns, rows))
        return [
            torch.randint(0, 99, shape).to(dtype) * (torch.rand(shape) < 0.5) for shape in shapes
        ]

    program = Fused(fn, *operands(3, 70, 77), dynamic=True)
    assert all("read_patch" in kernel.text for kernel in program.program.wrapper.kernels)
    for count, rows in enumerate((2, 7, 8, 9, 17, 64, 1007, 1009, 2030)):
        with threads(1 + count % 4):
            for columns in (2, 7, 8, 9, 16, 67):
                program.check(*operands(3, rows, columns))


def test_transposed_reads_beside_tiles_tails_and_padding():
    def fn(x, y):
        padded = F.pad(x.T, (1, -1, -1, 1))
        return (y + x.T).exp().sigmoid() * x.T, y + padded, y + x.T.tanh(), y.copy_(y + x.T)

    fused(fn, torch.randn(1100, 37), torch.randn(37, 1100))
