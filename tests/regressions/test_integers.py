"""Integer wrap-around, shifts, and casts to and from integers and bool."""

import torch

from tests.regressions.harness import case


def _both(low, high, dtype):
    """One element for the scalar code, then enough for the vector loop and its tail."""
    return [(torch.randint(low, high, (n,), dtype=dtype),) for n in (1, 67)]


@case("pytorch#105264", dynamic=False)
def test_uint8_sum_wraps_before_widening():
    """A uint8 sum did not wrap before a cast to int16."""
    return lambda x: (x + x).short(), _both(130, 250, torch.uint8)


@case()
def test_floor_division_rounds_down():
    """C++ rounds a quotient towards zero, and Python and ATen round it down."""
    divisors = torch.randint(1, 9, (67,)) * (torch.randint(0, 2, (67,)) * 2 - 1)
    return lambda a, b: a // b + 1, (torch.randint(-99, 99, (67,)), divisors)


@case("pytorch#108520", dynamic=False)
def test_int32_sum_wraps_before_widening():
    """An int32 sum did not wrap before a cast to int64 (also #190764)."""
    return lambda x: ((x + x).long(), x + 9 > x), _both(2**31 - 8, 2**31 - 1, torch.int32)


@case("pytorch#98149", dynamic=False)
def test_uint8_power_wraps_before_a_float_op():
    """A uint8 power did not wrap before becoming a float."""
    return lambda x: x.pow(5) * 0.5, _both(4, 9, torch.uint8)


@case("pytorch#143566", dynamic=False)
def test_shifts_by_the_full_width_or_more():
    """A shift by 64 left the value unchanged."""
    return lambda by: ((by + 900) << by, (-by - 900) >> by), _both(64, 70, torch.int64)


@case("pytorch#156788")
def test_negative_float_to_uint8_wraps():
    """The cast clamped; eager goes through int64, so its result is defined."""
    return lambda x: x.to(torch.uint8), (torch.linspace(-100, 100, 67),)


@case("pytorch#194062", dynamic=True)
def test_full_casts_a_symbolic_fill_to_bool():
    """A symbolic fill value skipped its cast to bool."""
    return lambda x: torch.full((37,), x.shape[0], dtype=torch.bool).sum(), (torch.zeros(5),)


@case("pytorch#197091", only_aten=True)
def test_ldexp_promotes_both_operands():
    """ldexp chose another result dtype."""
    return lambda m, e: torch.ldexp(m, e), (torch.randn(37).half(), torch.arange(37.0) % 4)


@case("pytorch#197106")
def test_sum_and_product_into_bool():
    """Reductions with dtype=bool failed to compile."""
    return lambda x: (x.half().sum(dtype=torch.bool), x.prod(dtype=torch.bool)), (torch.randn(37),)
