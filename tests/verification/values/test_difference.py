import pytest
import torch

from inductor_safe.verification.values.difference import Kind, compare_values

pytestmark = pytest.mark.quick

TINY, HUGE = 5e-324, torch.finfo(torch.float64).max


@pytest.mark.parametrize(
    ("actual", "expected", "kind", "count", "index", "ulps"),
    [
        ([1.0, 1 + 2**-51], [1.0, 1.0], Kind.ROUNDING, 1, (1,), 2),
        ([1.0, TINY], [1.0, -TINY], Kind.ROUNDING, 1, (1,), 2),
        ([1.0, -0.0], [1.0, 0.0], Kind.SIGN_OF_ZERO, 1, (1,), 0),
        ([1.0, 2.0], [1.0, 1.0], Kind.VALUE, 1, (1,), 2**52),
        ([HUGE], [-HUGE], Kind.VALUE, 1, (0,), 2 * (0x7FF0 << 48) - 2),
        ([1 + 2**-52, torch.inf], [1.0, 2.0], Kind.INFINITY, 2, (1,), 1),
        ([[torch.inf], [torch.nan]], [[1.0], [2.0]], Kind.NAN, 2, (1, 0), None),
    ],
)
def test_floats(actual, expected, kind, count, index, ulps):
    found = compare_values("x", *(torch.tensor(v, dtype=torch.float64) for v in (actual, expected)))
    assert (found.kind, found.count, found.index, found.ulps) == (kind, count, index, ulps)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_ulps_are_those_of_the_tensors_dtype(dtype):
    one = torch.ones((), dtype=dtype)
    assert compare_values("x", one + 3 * torch.finfo(dtype).eps, one).ulps == 3


def test_bools_and_integers():
    picks = torch.tensor([3, 0])
    assert compare_values("x", picks, picks.flip(0)).kind == Kind.INDEX
    assert str(compare_values("x", picks > 0, picks >= 0)) == (
        "x: flipped bool, 1 of 2 elements differ; at [1] expected True, got False"
    )


def test_strides_count_only_where_they_matter():
    x = torch.zeros(2, 3)
    assert compare_values("x", x.T.contiguous().T, x, strides=True).kind == Kind.STRIDES
    assert (
        compare_values("x", x[:1], x[0].expand(1, 3).as_strided((1, 3), (0, 1)), strides=True)
        is None
    )
