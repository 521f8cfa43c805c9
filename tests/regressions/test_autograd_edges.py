"""Gradients that differ because a compiled graph is one autograd node where eager has many."""

import torch

from tests.regressions.harness import case


@case()
def test_tensor_used_on_both_sides_of_a_graph_break():
    def fn(x):
        early = x * 0.3 + x * x
        torch._dynamo.graph_break()
        return early * x + x * 1.7

    return fn, (torch.randn(999).requires_grad_(),)


@case()
def test_incoming_gradient_is_transposed():
    def fn(x, bias):
        y = x * 2 + bias
        torch._dynamo.graph_break()
        return y.T * 3

    return fn, (torch.randn(301, 64), torch.randn(64).requires_grad_())


@case()
def test_unused_output_adds_nothing_to_the_gradient():
    def fn(x):
        used, unused = x * 2, x.log()
        torch._dynamo.graph_break()
        return used + 1, unused.detach()

    return fn, (torch.zeros(37).requires_grad_(),)
