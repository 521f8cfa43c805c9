"""NaN, infinities, signed zeros and the ends of the float range."""

import torch
import torch.nn.functional as F

from tests.regressions.harness import case

NAN, INF = float("nan"), float("inf")


def _cycle(*values, dtype=torch.float32, n=37):
    return torch.tensor(values, dtype=dtype).repeat(n)[:n].clone()


@case("pytorch#186281")
def test_times_zero_keeps_nan():
    """A product with the integer 0 was folded to zeros."""
    return lambda x: x * 0, (_cycle(NAN, INF, -INF, 2.0, -2.0),)


@case("pytorch#189799")
def test_adding_zeros_clears_the_sign_of_zero():
    """Adding a tensor of zeros was dropped, so a reciprocal flipped from inf to -inf."""
    return lambda x: 1 / (x.ceil() + torch.zeros_like(x)), (_cycle(-0.25, -0.75, 1.5),)


@case("pytorch#194347")
def test_minimum_and_maximum_break_zero_ties_as_eager_does():
    """Ties between 0.0 and -0.0 went to the other operand."""
    return lambda a, b: (a.minimum(b), a.maximum(b)), (_cycle(-0.0, 0.0), _cycle(0.0, -0.0))


@case("pytorch#196039")
def test_relu_keeps_negative_zero():
    """relu turned -0.0 into 0.0 (reported for GPUs)."""
    return lambda x: x.relu(), (_cycle(-0.0, NAN, -1.0, 1.0),)


@case("pytorch#174172", only_aten=True)
def test_copysign_reads_a_negative_zero_scalar():
    """The scalar -0.0 was taken for 0.0 (reported for GPUs)."""
    return lambda x: (x.copysign(0.0), x.copysign(-0.0)), (torch.randn(37),)


@case("pytorch#189808", only_aten=True)
def test_sqrt_of_a_negative_has_the_same_nan_sign():
    """The NaN from sqrt had another sign bit, which copysign makes visible."""
    return lambda x: torch.ones_like(x).copysign(x.sqrt()), (_cycle(-1.0, -7.5, 4.0),)


@case("pytorch#189801")
def test_elu_of_a_tiny_negative_stays_negative():
    """elu flushed tiny negative inputs to zero."""
    return lambda x: F.elu(x, 0.4).sign(), (_cycle(-2e-9, -1e-15, -3e-33),)


@case("pytorch#189804")
def test_gelu_far_left_has_the_same_sign():
    """gelu was slightly negative where eager gives zero."""
    return lambda x: F.gelu(x).sign(), (torch.linspace(-5.7, -5.3, 67),)


@case("pytorch#183768", only_aten=True)
def test_acosh_of_a_huge_float_is_finite():
    """acosh overflowed on large finite float32 inputs."""
    return lambda x: x.acosh(), (_cycle(4e21, 6e27, 1e35),)


@case("pytorch#198134", only_aten=True)
def test_acosh_of_a_huge_double_is_finite():
    """acosh overflowed on large float64 inputs in the vector loop."""
    return lambda x: x.acosh(), (_cycle(2e160, 1e250, dtype=torch.float64),)


@case("pytorch#197895", only_aten=True)
def test_float_floor_division_rounds_down_exactly():
    """Floor division of floats came out one too high."""
    return lambda a, b: a // b, (_cycle(1.0, 2.0, 3.0), _cycle(0.1, 0.2, 0.05, 0.4))


@case("pytorch#188048", only_aten=True)
def test_floor_division_with_infinities():
    """Floor division classed infinite operands differently (reported for GPUs)."""
    return lambda a, b: a.div(b, rounding_mode="floor"), (
        _cycle(INF, -INF, -2.0),
        _cycle(2.0, 3.0, INF),
    )


@case("pytorch#126848")
def test_subnormal_products_survive():
    """Subnormal results were flushed to zero."""
    return lambda x: x * 2.0**-126, (torch.rand(37),)


@case("pytorch#188225")
def test_softmax_of_a_constant_nan_compiles():
    """A constant that folds to NaN broke compilation."""
    return lambda x: x + torch.full((2, 2), -0.5).acosh().softmax(1), (torch.randn(2, 2),)


@case("pytorch#171850", only_aten=True)
def test_conjugate_feeds_a_complex_linear():
    """A lazily conjugated tensor broke compilation."""

    def fn(z, w, b):
        return F.linear(z.conj(), w, b).conj() + b

    return fn, tuple(torch.randn(*s, dtype=torch.complex64) for s in ((3, 37), (4, 37), (4,)))
