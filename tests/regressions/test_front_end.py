"""Values that Dynamo, the Python dispatcher or AOTAutograd change before any code is generated."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.regressions.harness import case


def _three():
    return tuple(torch.randn(999) for _ in range(3))


@case(fullgraph=True)
def test_addcmul_in_place_with_a_value():
    return lambda a, b, c: a.addcmul_(b, c, value=0.3), _three()


@case(fullgraph=True)
def test_addcdiv_with_a_value():
    return lambda a, b, c: torch.addcdiv(a, b, c, value=0.3), _three()


@case(fullgraph=True)
def test_foreach_lerp_in_bfloat16():
    return lambda a, b, c: torch._foreach_lerp_([a], [b], 0.1), tuple(
        t.bfloat16() for t in _three()
    )


@case(only_aten=True)
def test_adam_steps():
    weight = nn.Parameter(torch.randn(999))
    optimizer = torch.optim.Adam([weight], lr=0.01)

    def step(gradient):
        weight.grad = gradient
        optimizer.step()
        return weight.detach().clone()

    return step, [(torch.randn(999),) for _ in range(4)]


@case(fullgraph=True)
def test_bicubic_resize():
    return lambda x: F.interpolate(x, size=(11, 23), mode="bicubic") * 2, (torch.randn(1, 3, 7, 9),)


@case(fullgraph=True)
def test_dropout_of_a_transposed_bfloat16_input():
    return lambda x: F.dropout(x.T * 3, 0.3), (torch.randn(30, 40).bfloat16().requires_grad_(),)


@case(fullgraph=True)
def test_ops_whose_fake_strides_are_wrong():
    def fn(a, b):
        return (
            torch.xlogy(b, a.T).sum(0),
            (b // a.T) + 1,
            F.batch_norm(a.T, None, None, training=True),
        )

    return fn, (torch.rand(37, 19) + 0.1, torch.rand(19, 37))


@case(fullgraph=True)
def test_sum_of_a_product_follows_eager_strides():
    return lambda a, b: (a.T * b.T).sum(1), (torch.randn(211, 300), torch.randn(211, 300))


@case(fullgraph=True)
def test_zeros_of_both_signs_stay_apart_in_training():
    return lambda x: (1 / (x * 0.0), 1 / (x * -0.0), x.exp()), (torch.rand(37).requires_grad_(),)


@case(fullgraph=True, only_aten=True)
def test_gradient_of_a_product_reduction():
    return lambda x: x.prod(1), ((torch.rand(20, 9) + 0.5).requires_grad_(),)


@case(fullgraph=True)
def test_gradient_of_a_tensor_fill_value():
    def fn(x, fill):
        return x.masked_fill(x > 0, fill)

    return fn, (torch.randn(50, 203).requires_grad_(), torch.tensor(0.5, requires_grad=True))


@case(fullgraph=True)
def test_weight_used_twice_under_autocast():
    def fn(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(F.linear(x, weight).relu(), weight)

    return fn, (torch.randn(8, 32), torch.randn(32, 32).requires_grad_())
