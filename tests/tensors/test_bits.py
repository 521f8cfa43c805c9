import pytest
import torch

from inductor_safe.tensors.bits import same_bits

pytestmark = pytest.mark.quick

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2]


@pytest.mark.parametrize("dtype", FLOATS)
def test_all_nans_are_one_value_and_the_zeros_differ(dtype):
    def of(*values):
        return torch.tensor(values).to(dtype)

    assert same_bits(of(torch.nan, 1.0), of(-torch.nan, 1.0))
    assert not same_bits(of(torch.nan, 0.0), of(torch.nan, -0.0))
    assert not same_bits(of(torch.nan), of(torch.inf))


def test_dtype_and_shape_count_and_strides_do_not():
    x = torch.arange(6).view(2, 3)
    assert same_bits(x, x.T.contiguous().T)
    assert not same_bits(x, x.int())
    assert not same_bits(x[:1], x[0])
    assert not same_bits(torch.empty(0, 2), torch.empty(2, 0))


def test_each_part_of_a_complex_number_is_compared():
    z = torch.tensor([complex(torch.nan, 1)])
    assert same_bits(z.conj(), torch.tensor([complex(torch.nan, -1)]))
    assert not same_bits(z, z.conj())


def test_large_integers_are_not_rounded():
    assert not same_bits(torch.tensor(2**62), torch.tensor(2**62 + 1))


def test_sparse_tensors():
    x = torch.eye(3)
    assert same_bits(x.to_sparse(), x.to_sparse())
    assert not same_bits(x.to_sparse(), (x * 2).to_sparse())
    assert not same_bits(x.to_sparse(), x)
