"""The backward pass of attention."""

import pytest
import torch
import torch.nn.functional as F

from inductor_safe.kernels.attention.backward import AttentionBackward, Scaled
from inductor_safe.kernels.attention.problem import Attention, Options
from inductor_safe.kernels.orders.order import Order
from inductor_safe.kernels.registry import MICROKERNELS
from inductor_safe.tensors.bits import same_bits
from tests.kernels.planting import needs_avx2, problem_of
from tests.kernels.test_sites import ENGINES, check, compiled
from tests.tuning import counting_calls, never_wait
from tools.sweep_products import launched

pytestmark = needs_avx2

KERNEL = MICROKERNELS["flash_attention_backward"]


def backward(queries, keys, *, is_causal=False, mask=None, width=64):
    """A problem, its operands, and its order."""
    torch.manual_seed(0)
    query, gradient = torch.randn(2, 2, queries, 4, width).transpose(2, 3)
    key, value = torch.randn(2, 2, 2, keys, width)
    options = Options(is_causal, None, True)
    out, logs = Attention.reference(options, query, key, value, mask)
    given = (query, key, value, mask, gradient, out, logs)
    problem = problem_of(AttentionBackward, *given, options=options)
    if (order := problem.trial([]).identify()) is None:
        pytest.skip("this build's attention has an arithmetic that we do not know")
    return problem, given, order


def test_another_order_in_any_block_is_refused():
    problem, given, order = backward(40, 560, mask=torch.randn(40, 560))
    trial, odd = problem.trial([]), Order(lanes=2, head=1)
    recipe = trial.confirm(KERNEL, order, mend=False)
    expected = problem.reference(problem.options, *given)
    assert all(map(same_bits, launched(problem, recipe, given), expected))
    rivals = [order._replace(dot_lanes=24 - order.dot_lanes)]
    rivals += [order._replace(fuses_dot=not order.fuses_dot)]
    for k in (0, 3):
        own, adding = order.products[k], Order(lanes=2, head=1, bias="end")
        others = [
            own._replace(block=own.block._replace(scores=odd, last_scores=odd)),
            own._replace(block=own.block._replace(output=adding)),
            own._replace(of_keys=adding),
        ]
        for d, scaled in enumerate(own.scaled):  # the scale is a power of two
            moved = (*own.scaled[:d], Scaled(scaled % 3 + 1), *own.scaled[d + 1 :])
            others.append(own._replace(scaled=moved))
        before, after = order.products[:k], order.products[k + 1 :]
        rivals += [order._replace(products=(*before, other, *after)) for other in others]
    for rival in rivals:
        assert not trial.confirm(KERNEL, rival, mend=False), rival


def test_the_rounding_of_a_dot_with_one_term_beyond_its_lanes_shows():
    problem, _, order = backward(14, 40, width=17)
    rival = order._replace(fuses_dot=not order.fuses_dot)
    assert not problem.trial([]).confirm(KERNEL, rival, mend=False)


@pytest.mark.parametrize("is_causal", [False, True])
def test_masked_keys_are_left_out_only_while_all_is_finite(is_causal):
    mask = torch.zeros(32, 96).masked_fill_(torch.arange(96) >= 40, -torch.inf)
    mask[5] = -torch.inf
    problem, given, order = backward(32, 96, is_causal=is_causal, mask=None if is_causal else mask)
    recipe = problem.trial([]).confirm(KERNEL, order, mend=False)
    expected = problem.reference(problem.options, *given)
    assert all(map(same_bits, launched(problem, recipe, given), expected))
    for operand, value in ((1, torch.nan), (1, torch.inf), (2, torch.inf), (2, 3e38)):
        given[operand][1, 1, 95] = value
        assert problem.reference(problem.options, *given)[0].isnan().any()
        assert launched(problem, recipe, given) is None
        given[operand][1, 1, 95] = 1


@ENGINES
@pytest.mark.usefixtures("tuned")
def test_a_training_step_takes_it_while_sizes_change(engine, monkeypatch):
    never_wait(monkeypatch)
    backward(40, 40, width=32)

    def attend(x):
        query, key, value = x.unflatten(2, (3, 4, 32)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(query, key, value, is_causal=True).tanh()

    run = compiled(attend, dynamic=True, engine=engine)
    step = lambda run: torch.autograd.grad(run(x).square().sum(), x)  # noqa: E731
    for length in (40, 56):
        x = torch.randn(2, length, 384, requires_grad=True)
        for _ in range(2):
            assert not check(lambda: step(run), lambda: step(attend))[1]
        with counting_calls() as calls:
            step(run)
        assert ["backward" in name for name in calls.ours] == [False, True] and not calls.atens
