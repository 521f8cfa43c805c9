"""float16, bfloat16 and autocast."""

import torch
import torch.nn.functional as F

from tests.regressions.harness import case


@case("pytorch#185337")
def test_round_trip_through_half_rounds():
    """A cast to float16 and back was dropped (also #176565)."""
    return lambda x: (x.half().float(), x.bfloat16().float()), (torch.randn(37),)


@case("pytorch#183607")
def test_cast_to_half_overflows_before_widening():
    """Overflow in a cast to float16 vanished when a float32 op followed."""
    return lambda x, y: x.half() * y, (torch.linspace(6e4, 9e4, 37), torch.ones(37))


@case("pytorch#183605")
def test_epsilon_underflows_in_half():
    """A normalisation gave zeros where eager gives NaN."""

    def fn(x):
        return x * (x.var(1, keepdim=True) + 1e-10).rsqrt()

    return fn, (torch.zeros(3, 37).half(),)


@case("pytorch#186875", only_aten=True)
def test_remainder_rounds_its_scalar_to_bfloat16():
    """fmod and remainder used an unrounded scalar and jumped a period (also #183083)."""
    x = torch.tensor(1.3).bfloat16() * torch.tensor([1, -1, 2, -4]).repeat(10)[:37]
    return lambda x: (x % 1.3, x.fmod(1.3)), (x,)


@case("pytorch#173987")
def test_equality_rounds_its_scalar_to_bfloat16():
    """eq compared against an unrounded scalar (reported for GPUs)."""
    return lambda x: (x == 2.7, x > 2.7), (torch.linspace(2.6, 2.8, 37).bfloat16(),)


@case("pytorch#145466")
def test_floor_sees_a_cosine_rounded_to_half():
    """floor saw the unrounded cosine."""
    return lambda x: x.cos().floor(), (torch.linspace(-0.05, 0.05, 37).half(),)


@case("pytorch#168186")
def test_gated_linear_under_autocast():
    """Halves of a gated product summed differently under autocast (reported for GPUs)."""

    def fn(x, w, g):
        with torch.autocast("cpu", torch.bfloat16):
            first, second = (F.linear(x, w) * F.linear(x, g)).chunk(2, -1)
            return first + second

    return fn, (torch.randn(5, 16), torch.randn(74, 16), torch.randn(74, 16))
