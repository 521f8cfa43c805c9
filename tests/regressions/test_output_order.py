"""Programs whose values changed with the order or the number of their outputs."""

import torch
import torch.nn.functional as F

from tests.regressions.harness import case


def _either_order(body, *args):
    def fn(backwards, *args):
        results = body(*args)
        return results[::-1] if backwards else results

    return fn, [(False, *args), (True, *args)]


def _with_or_without_extra(body, *args):
    def fn(extra, *args):
        results = body(*args)
        return results if extra else results[:-1]

    return fn, [(False, *args), (True, *args)]


@case("pytorch#113015")
def test_integer_sum_beside_a_bool_cast():
    """A sum was overwritten by a bool output that reused its buffer."""

    def body(x):
        top = x.max(0).values
        return x * top, top.flatten().sum(0), top.flatten().bool()

    return _either_order(body, torch.randint(1, 9, (3, 37)))


@case("pytorch#113637")
def test_negated_uint8_maximum_beside_its_argmin():
    """A uint8 negation wrapped in only one order (also #113016)."""

    def body(x):
        top = x.max(1).values
        return top.argmin(1), top.neg().int()

    return _either_order(body, torch.randint(1, 9, (3, 4, 37), dtype=torch.uint8))


@case("pytorch#114222")
def test_sine_is_not_less_than_itself():
    """A half value compared below its own expansion (reported for GPUs)."""

    def body(x):
        s = (x * 9).round().sin()
        return s < s.expand(37, 37), s @ s.expand(37, 37)

    return _either_order(body, torch.randn(37).half())


@case("pytorch#114224")
def test_half_sum_plus_tangent_beside_a_product():
    """A half addition rounded differently in one order (reported for GPUs)."""

    def body(a, b):
        t, total = a.ceil().tan(), b.sum(1)
        return total + t, t @ total.clamp(-1.5, 1.5)

    return _either_order(body, (torch.randn(37) * 3).half(), torch.randn(37, 3).half())


@case("pytorch#114022")
def test_argmin_of_a_saturated_half_sigmoid():
    """An extra output changed an argmin over rounded ties."""

    def body(x):
        s = x.sigmoid()
        return F.leaky_relu(s).argmin(1), torch.cat((s,), 1)

    return _with_or_without_extra(body, (torch.rand(5, 37) + 6).half())


@case("pytorch#114225")
def test_ceiling_of_the_tangent_of_a_half_product():
    """An extra output changed whether a product was rounded (reported for GPUs)."""

    def body(a, b):
        product = a * b
        return product.tan().ceil(), torch.cat((a, product))

    return _with_or_without_extra(body, *(torch.rand(2, 137) * 4 + 3).half().unbind())
