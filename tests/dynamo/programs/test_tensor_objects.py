"""A tensor's class, constructor, strides and `data` attribute, as Python code sees them."""

import operator

import pytest
import torch

from tests.dynamo.programs.harness import scenario
from tests.regressions.harness import case


@case("pytorch#196467")
def test_legacy_constructor_takes_a_size_as_a_shape():
    def fn(x):
        return torch.Tensor(x.shape).fill_(0.25), x * 2

    return fn, (torch.randn(3, 5),)


@case("pytorch#198364")
def test_branch_on_contiguity_sees_the_real_layout():
    def fn(a, b):
        buckets = torch.floor_divide(a, b)
        return buckets.sum(1) if buckets.is_contiguous() else buckets.sum(0)

    return fn, (torch.randn(4, 4).T * 9, torch.rand(4, 4) + 1)


@scenario()
def test_subclass_operator_method_is_called(wrap):
    class Angle(torch.Tensor):
        def __add__(self, other):
            return torch.add(self, other).remainder(6.0)

    x = (torch.rand(9) * 6).as_subclass(Angle)
    return wrap(lambda x: x + 3)(x).as_subclass(torch.Tensor)


@case()
def test_shape_follows_an_assignment_to_data():
    def grow(table, row):
        table.data = torch.cat([table, row])
        return table.sum(0) / table.shape[0]

    return grow, (torch.randn(3, 4), torch.randn(1, 4))


@scenario()
def test_data_kept_before_an_assignment_has_the_old_values(wrap):
    def binarise(weight):
        full = weight.data
        weight.data = full.sign()
        return full

    weight = torch.randn(9, requires_grad=True)
    return wrap(binarise)(weight), weight


@scenario()
def test_data_can_be_assigned_in_inference_mode(wrap):
    def decay(state, x):
        state.data = state.data * 0.9 + x
        return state * 2

    with torch.inference_mode():
        state = torch.randn(9)
        return wrap(decay)(state, torch.randn(9)), state


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@scenario()
def test_identity_of_attributes_that_dynamo_leaves_unread(wrap):
    def asks_twice(x):
        doubled = x * 2
        is_missing = doubled.grad is None
        return doubled + is_missing + (10 if doubled[:1].grad is not None else 20)

    functions = (
        asks_twice,
        lambda x: x + 1 if (x * 2).grad is None else x - 1,
        lambda x: x + operator.is_((x * 2).grad, None),
        lambda x: x + ((row for row in x).gi_running is False),
    )
    return [wrap(function)(torch.ones(2, requires_grad=True)) for function in functions]
