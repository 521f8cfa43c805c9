"""ATen calls write over an operand only if nothing can tell."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from inductor_safe.engines.native import SELF_CHECK
from inductor_safe.engines.native.codegen.program import build_program
from inductor_safe.engines.native.lowering.plan import plan_graph
from inductor_safe.engines.native.lowering.reuse import IN_PLACE_OPS
from inductor_safe.host.plain_eager import plain_eager
from inductor_safe.ir.dtypes import FLOATS, short_name
from inductor_safe.selfcheck.samples import sample
from inductor_safe.testing import assert_same_bits
from tests.fusing import threads

pytestmark = pytest.mark.quick


def overwriting(fn, *args):
    """Checks the program against eager, and returns the ops that it runs in place."""
    module = make_fx(lambda *xs: fn(*xs), tracing_mode="fake")(*args)
    expected, before = fn(*args), [x.clone() for x in args]
    with plain_eager():
        plan = plan_graph(module.graph, SELF_CHECK.variants)
        program = build_program(plan, module, "inference")
    actual = program(list(args))
    assert_same_bits((list(actual), list(args)), (list(expected), before))
    for ours, eagers in zip(actual, expected, strict=True):
        assert (ours.stride(), ours._is_view()) == (eagers.stride(), eagers._is_view())
    return sorted(node.target.overloadpacket.__name__ for node in plan.in_place)


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_each_twin_gives_the_bits_of_its_op(dtype):
    values = sample("hard", dtype, 77 * 1001, 0)
    for count in (1, 3):
        for x in (values, values[:37], values.view(77, -1).t()):
            for op, twin in IN_PLACE_OPS.items():
                with threads(count):
                    assert_same_bits(twin(x.clone()), op(x))


def test_an_activation_takes_over_the_product_before_it():
    def fn(x, w):
        return F.gelu(F.linear(x, w)), (x[0] @ w).t().tan(), F.gelu(x[1] @ w, approximate="tanh")

    assert overwriting(fn, torch.randn(3, 19, 33), torch.randn(33, 33)) == ["gelu", "gelu", "tan"]


@pytest.mark.parametrize(
    "fn",
    [
        pytest.param(lambda x: (F.gelu(x),), id="an input"),
        pytest.param(lambda x: (y := x @ x, F.gelu(y)), id="an output"),
        pytest.param(lambda x: ((y := x @ x)[1], F.gelu(y)), id="viewed by an output"),
        pytest.param(lambda x: (F.gelu(y := x @ x) @ y.t(),), id="read later"),
        pytest.param(lambda x: ((y := x @ x) * 2 + F.gelu(y),), id="read by a later kernel"),
        pytest.param(lambda x: (F.gelu((x @ x)[:5]),), id="a part"),
        pytest.param(lambda x: (F.gelu((x @ x)[0].expand(9, 9)),), id="expanded"),
        pytest.param(lambda x: (x.argsort().cumsum(0).exp(),), id="of another dtype"),
    ],
)
def test_an_operand_is_left_alone_if_it_is(fn):
    assert overwriting(fn, torch.randn(9, 9)) == []
