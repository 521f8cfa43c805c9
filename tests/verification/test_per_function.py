import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import inductor_safe
from inductor_safe import verify
from inductor_safe.errors import SettingError
from inductor_safe.testing import assert_same_bits
from inductor_safe.verification.values.difference import Kind
from tests.verification.planted import (
    faulty,
    filling_anew,
    named,
    next_float,
    returned_second,
    wrong_gradient,
)


def wave(x, scale=3):
    return x.sin() * scale


def kinds(report):
    return {difference.kind for difference in report.differences}


def test_an_exact_backend_passes():
    report = verify(wave, (torch.randn(5, requires_grad=True),), {"scale": 2}, backend="aot_eager")
    assert report.ok
    assert str(report) == "Backend aot_eager agrees with eager, bit for bit (1 graph)."


def test_capturing_no_graph_is_not_a_pass():
    report = verify(torch.compiler.disable(wave), (torch.randn(5),), backend="eager")
    assert not report.ok
    assert "No graph was captured" in str(report)


@pytest.mark.parametrize(
    ("spoil", "kind"),
    [
        (lambda t: t.double(), Kind.STRUCTURE),
        (lambda t: t.T.contiguous().T, Kind.STRIDES),
        (lambda t: t.clone(), Kind.ALIASING),
        (lambda t: (torch.rand(1), t)[1], Kind.GENERATOR),
        (lambda t: t.add_(1), Kind.VALUE),
        (lambda t: t[99], Kind.ERROR),
    ],
)
def test_every_part_of_the_promise_is_compared(spoil, kind):
    x = torch.randn(6)
    saved = x.clone()
    report = verify(lambda x: x.view(2, 3), (x,), backend=faulty(spoil, named("view")))
    assert kind in kinds(report)
    assert report.graphs[0].culprits[0].ops == ("view",)
    assert_same_bits(x, saved)


def test_a_wrong_write_to_a_buffer_is_found():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(3))

        def forward(self, x):
            self.total += x.sin()
            return x + 1

    report = verify(Counter(), (torch.randn(3),), backend=faulty(next_float, named("sin")))
    assert [difference.where for difference in report.differences] == ["self.total"]


def test_gradients_and_order_are_checked_unless_turned_off():
    x = torch.randn(5, requires_grad=True)
    backend = faulty(wrong_gradient, named("sin"))
    assert not verify(wave, (x,), backend=backend).ok
    assert verify(wave, (x,), backend=backend, gradients=False).ok
    backend = faulty(next_float, returned_second("sin"))
    assert not verify(wave, (x,), backend=backend).ok
    assert verify(wave, (x,), backend=backend, order=False).ok


def test_a_backend_that_edits_the_graph_in_place_is_caught():
    def swaps(graph, inputs):
        for node in graph.graph.find_nodes(op="call_method", target="sin"):
            node.target = "cos"
        graph.recompile()
        return graph.forward

    assert verify(wave, (torch.randn(5),), backend=swaps).graphs[0].culprits[0].ops == ("sin",)


def test_a_difference_outside_every_graph_is_found():
    def fn(x):
        return x + torch.compiler.is_compiling()

    report = verify(fn, (torch.randn(5),), backend="eager")
    assert not report.ok
    assert "is_compiling" in str(report)


def test_eager_disagreeing_with_itself_is_unverified():
    backend = faulty(filling_anew(), named("empty_like"))
    report = verify(lambda x: torch.empty_like(x), (torch.randn(64),), backend=backend)
    assert report.status == "unverified"


def test_the_same_error_agrees_and_wrong_arguments_do_not():
    assert verify(lambda x, i: x[i], (torch.ones(2), torch.tensor([5])), backend="aot_eager").ok
    report = verify(lambda a, b: a @ b, (torch.ones(2), torch.ones(3)), backend="eager")
    assert report.status == "unverified"
    assert "Eager raised RuntimeError" in str(report)


CALLS = 0
TOTAL = torch.zeros(())


def test_a_training_step_leaves_no_trace():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    own_generator, history = torch.Generator().manual_seed(1), []
    new, legacy = np.random.default_rng(0), np.random.RandomState(0)

    def step(x):
        global CALLS
        CALLS += 1
        model.last = x.mul_(float(new.random() + legacy.randn()))
        loss = model(x + torch.rand(4, generator=own_generator) + random.random()).square().sum()
        loss.backward()
        optimiser.step()
        TOTAL.add_(loss.detach())
        history.append(loss.detach())
        return loss.detach()

    def everything():
        gradients = [parameter.grad for parameter in model.parameters()]
        generators = torch.get_rng_state(), own_generator.get_state(), random.getstate()
        generators += (new.bit_generator.state, repr(legacy.get_state()[2:]))
        state = model.state_dict(), optimiser.state_dict(), hasattr(model, "last")
        return copy.deepcopy((x, gradients, generators, state, history, CALLS, TOTAL))

    x = torch.randn(5, 4)
    model(x).sum().backward()
    pending = model[0](x.clone().requires_grad_()).sum()
    before = everything()
    assert verify(step, (x,), backend="eager").ok
    assert_same_bits(everything(), before)
    pending.backward()


def test_the_callers_autograd_graph_is_left_alone():
    fired, leaf = [], torch.randn(5, requires_grad=True)
    leaf.register_hook(fired.append)
    middle = leaf.exp()
    history = middle.grad_fn
    assert verify(lambda a, b: a.clone().mul_(b), (middle, leaf), backend="aot_eager").ok
    assert (fired, leaf.grad, middle.grad_fn) == ([], None, history)
    middle.sum().backward()


def test_compiled_functions_are_left_as_they_were():
    def broken_in_two(x):
        y = x + 1
        torch._dynamo.graph_break()
        return y * 2

    counter = CompileCounter()
    compiled = torch.compile(broken_in_two, backend=counter)
    compiled(torch.randn(3))
    for size in range(4, 6 + torch._dynamo.config.recompile_limit):
        report = verify(compiled, (torch.randn(size),), backend="eager", order=False)
        assert (report.ok, len(report.graphs)) == (True, 2)
    compiled(torch.randn(3))
    assert counter.frame_count == 2
    compiled(torch.randn(50))
    assert counter.frame_count == 4


def test_no_size_becomes_dynamic_through_verify():
    def fn(x):
        torch._dynamo.graph_break()
        return x * 2

    seen = []
    verify(fn, (torch.randn(3),), backend="eager")
    torch.compile(fn, backend=lambda g, inputs: seen.extend(inputs) or g.forward)(torch.randn(4))
    assert len(seen) == 1


def test_the_check_sees_through_our_own_fallback(monkeypatch):
    monkeypatch.setenv("INDUCTOR_SAFE_VERIFY", "first")
    monkeypatch.setenv("INDUCTOR_SAFE_ON_MISMATCH", "fallback")
    monkeypatch.setattr("inductor_safe.execution.compile_graph", faulty(next_float, named("sin")))
    assert not verify(wave, (torch.randn(5),)).ok


def test_bad_arguments_are_named():
    x = torch.randn(3)
    with pytest.raises(TypeError, match=r"such as \(x,\)"):
        verify(wave, x)
    with pytest.raises(TypeError, match="fn must be"):
        verify(x, (x,))
    with pytest.raises(SettingError, match="no backend named 'inducter'"):
        verify(wave, (x,), backend="inducter")
    with pytest.raises(SettingError, match="use_fast_math"):
        verify(wave, (x,), options={"use_fast_math": True})
    with pytest.raises(ValueError, match="not initialised"):
        verify(nn.LazyLinear(2), (x,))


@pytest.mark.parametrize(
    ("spoil", "kind"),
    [
        (lambda x, y: (x, y * 0), "type or shape"),
        (lambda x, y: (x.T.contiguous().T, None), "strides"),
    ],
    ids=["zeros for None", "strides"],
)
def test_gradients_with_equal_values_can_differ(spoil, kind):
    class Spoiled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            return x + y.detach()

        @staticmethod
        def backward(ctx, gradient):
            return spoil(gradient, gradient)

    def backend(graph, inputs):
        return lambda x, y: (Spoiled.apply(x, y),)

    args = [torch.ones(2, 3, requires_grad=True) for _ in range(2)]
    report = verify(lambda x, y: x * 1 + y.detach(), args, backend=backend, order=False)
    assert [difference.kind.value for difference in report.differences] == [kind]


class Packed(torch.Tensor):
    """Like torchao's quantised weights, it knows only the ops that a layer needs."""

    @staticmethod
    def __new__(cls, codes):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes):
        self.codes = codes

    def __repr__(self):
        return "Packed"

    def __tensor_flatten__(self):
        return ["codes"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Packed(inner["codes"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.detach.default:
            return Packed(args[0].codes)
        if func is torch.ops.aten.mm.default:
            return args[0] @ args[1].codes.float()
        raise NotImplementedError(func)


def test_a_quantised_weight_is_compared_by_its_parts_and_its_graph_counts_as_eager():
    weight = Packed(torch.ones(3, 3, dtype=torch.int8))

    def layer(x):
        y = x.mm(weight)
        torch._dynamo.graph_break()
        return y * 2 + 1

    report = inductor_safe.verify(layer, (torch.ones(2, 3),), order=False)
    assert (report.ok, report.counts) == (True, {"compared": 1, "eager": 1, "unchecked": 0})
    assert "1 compiled and compared, 1 ran eagerly" in str(report)
    alone = inductor_safe.verify(lambda x: x.mm(weight), (torch.ones(2, 3),))
    assert (alone.ok, alone.problem) == (False, "Every graph ran eagerly, so nothing was compiled.")
