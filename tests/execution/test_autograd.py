"""Gradients where a compiled graph meets the autograd graph around it."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from inductor_safe.decisions import EagerGraph
from inductor_safe.testing import assert_same_bits
from tests.capture.checks import (
    assert_compiled_exactly,
    assert_left_to_eager,
    assert_same_in_both,
    aten_graphs,
    calls,
    compiled,
    leaf,
)
from tools.fuzz import make


def test_a_returned_transpose_of_an_input_keeps_its_place_among_the_addends():
    def run(wrap):
        torch.manual_seed(0)
        x = leaf(33, 37)
        outputs = wrap(lambda x: (x.mT, x * 0.3, x.sin()))(x)
        torch.autograd.backward(outputs, [output.detach().cos() for output in outputs])
        return x.grad

    assert_same_bits(run(compiled), run(lambda function: function))


@pytest.mark.quick
def test_addends_from_before_inside_and_after_the_graph_add_in_eager_order():
    def run(wrap):
        x = leaf(999)
        before = x.sin()
        inside = wrap(lambda x, y: x * 0.3 + x * x + F.normalize(x, dim=0) * y)(x, before)
        (inside * x + x.exp()).sum().backward()
        return x.grad

    assert_same_in_both(run)


def test_a_cell_compiled_once_and_called_many_times():
    def run(wrap):
        weight, state = leaf(33, 33), torch.randn(7, 33)
        cell = wrap(lambda h, w: (h @ w).tanh() @ w.T + h)
        for _ in range(5):
            state = cell(state, weight)
        state.sum().backward()
        return weight.grad

    assert_same_in_both(run)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", ["dense", "transposed", "gapped", "expanded"])
@pytest.mark.quick
def test_incoming_gradients_keep_their_strides(layout, dynamic):
    def program(x, weight, bias):
        return F.linear(x * 2 + bias, weight, bias).view(x.shape)

    assert_compiled_exactly(
        lambda: (program, [(leaf(3, n, 64), leaf(64, 64), leaf(64)) for n in (101, 57)]),
        seed=lambda _, output: make(output.shape, output.dtype, layout),
        dynamic=dynamic,
    )


def test_one_forward_program_serves_every_set_of_gradients():
    def run(wrap):
        program = wrap(lambda x, y: (x * 2, x.log(), y.exp()))
        found = []
        for used in ([0], [1], [0, 2], [0, 1, 2], [0]):
            x, y = torch.zeros(9, requires_grad=True), leaf(9)
            outputs = program(x, y)
            sum(outputs[index].sum() for index in used).backward()
            found += [x.grad, y.grad]
        return found

    roles = [decision.role for decision in assert_same_in_both(run)]
    assert roles == ["forward"] + ["backward"] * 4


def test_backward_with_changing_sizes_compiles_once():
    def run(wrap):
        weight = leaf(8, 8)
        program = wrap(lambda x, w: (x @ w).softmax(-1))
        for rows in (3, 4, 5, 6, 7):
            program(torch.randn(rows, 8), weight).T.cumsum(0).square().sum().backward()
        return weight.grad

    assert len(assert_same_in_both(run)) == 4  # static and then symbolic, each with a backward


def test_views_among_the_outputs_stay_views():
    def run(wrap):
        x = leaf(6, 37)
        whole, row = wrap(lambda x: ((y := x.sin() + 1), y[1:3]))(x)
        row.mul_(3)
        (whole * whole).sum().backward()
        return x.grad

    assert not any(isinstance(decision, EagerGraph) for decision in assert_same_in_both(run))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("trains", [True, False], ids=["with a gradient", "without"])
@pytest.mark.parametrize(
    "view", [lambda y: y.unfold(1, 3, 2), lambda y: y.expand(2, -1, -1)], ids=["unfold", "expand"]
)
def test_a_write_to_an_output_that_overlaps_itself(view, trains, dynamic):
    def run(wrap):
        x, new = leaf(6, 37), leaf()
        fn = wrap(lambda x, y: (view(y * 2), x.sin()), dynamic=dynamic)
        windows, other = fn(x, x * 3 if trains else torch.randn(6, 37))
        windows[0, 0, 2].fill_(new)
        windows[1, :, 0].fill_(new)
        ((windows * torch.randn(windows.shape)).sum() + other.sum()).backward()
        return x.grad, new.grad

    assert not any(isinstance(decision, EagerGraph) for decision in assert_same_in_both(run))


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_returned_view_whose_size_depends_on_data():
    assert_compiled_exactly(lambda: (lambda x: x[:, x[0] > 0].T, (leaf(6, 37),)))


def test_views_of_an_input_and_pieces_of_a_split():
    def program(x):
        low, high = (x * 2).chunk(2)
        return low * high, low, high, x.T[1:]

    assert_compiled_exactly(lambda: (program, (leaf(6, 37),)))


def test_a_returned_view_that_is_also_used_sends_the_graph_to_eager():
    def program(x):
        base = x * 2
        view = base.T
        return base, view, view.sin() * base.T

    assert_left_to_eager(lambda: (program, (leaf(6, 37),)), "uses that view or its base later")


def test_an_output_can_be_written_to():
    def run(wrap):
        x, weight = leaf(2, 3, 8), leaf(8, 8)
        wrap(lambda x, w: F.linear(x, w, w[0]))(x, weight).relu_().sum().backward()
        return x.grad, weight.grad

    assert_same_in_both(run)


def test_writing_to_a_saved_output_is_refused_as_in_eager():
    result = compiled(lambda x: x.exp())(leaf(9))
    result.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_graph_is_freed_unless_retained():
    loss = compiled(lambda x: x.sin().sum())(leaf(9))
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_backward_releases_the_inputs():
    hidden = leaf(9) * 2
    loss = compiled(lambda x: x.sin().sum())(hidden)
    alive = weakref.ref(hidden)
    loss.backward()
    del hidden
    gc.collect()
    assert alive() is None


def test_two_forward_passes_of_batch_norm_before_one_backward():
    def run(wrap):
        model = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5))
        forward = wrap(model)
        (forward(torch.randn(9, 5)) * forward(torch.randn(9, 5))).sum().backward()
        return [p.grad for p in model.parameters()], list(model.buffers())

    assert_same_in_both(run)


def test_first_derivative_with_create_graph_repeats_the_same_draws():
    def run(wrap):
        x = leaf(99)
        loss = wrap(lambda x: (F.dropout(x, 0.3) * x).sin().sum())(x)
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        assert gradient.requires_grad
        return gradient, torch.get_rng_state()

    assert_same_in_both(run)


def test_batched_gradients():
    def run(wrap):
        x = leaf(5)
        y = wrap(lambda x: x.sin() * x.flip(0))(x)
        return torch.autograd.grad(y, x, torch.eye(5), is_grads_batched=True)

    assert_same_in_both(run)


def _block(x, weight):
    return F.dropout((x @ weight).tanh() * x, 0.3).sin()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_checkpointing_with_dropout(reentrant, inside):
    def run(wrap):
        x, weight = leaf(9, 9), leaf(9, 9)
        block = _block if inside else wrap(_block)

        def program(x, weight):
            return checkpoint(block, x * 2, weight, use_reentrant=reentrant) * x

        (wrap(program) if inside else program)(x, weight).sum().backward()
        return x.grad, weight.grad, torch.get_rng_state()

    assert_same_in_both(run)


def test_checkpointing_recomputes_and_does_not_save():
    def program(x):
        return checkpoint(lambda x: x.sin().exp().cos(), x, use_reentrant=False)

    graphs = aten_graphs(program, leaf(9))
    assert len(graphs["forward"].output_node().args[0]) == 2  # the result and x
    assert "exp.default" in calls(graphs["backward"])


def test_calls_in_one_autocast_region_share_the_cast_of_a_weight():
    def run(wrap):
        weight = leaf(32, 32)
        layer = wrap(lambda x, w: F.linear(x, w).relu())
        with torch.autocast("cpu", torch.bfloat16):
            hidden = layer(layer(torch.randn(8, 32).bfloat16(), weight), weight)
            loss = F.linear(hidden, weight).float().square().sum()
        loss.backward()
        return weight.grad

    assert_same_in_both(run)


def test_backward_inside_autocast():
    def run(wrap):
        x, weight = leaf(8, 32), leaf(32, 32)
        loss = wrap(lambda x, w: (x @ w).square().sum())(x, weight)
        with torch.autocast("cpu", torch.bfloat16):
            loss.backward()
        return x.grad, weight.grad

    assert_same_in_both(run)


def test_a_new_autocast_region_casts_the_updated_weight():
    def run(wrap):
        weight, x, results = leaf(8, 8), torch.randn(8, 8), []
        layer = wrap(lambda x, w: F.linear(x, w))
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                results += [
                    layer(x, weight),
                    layer(x, weight),
                    layer(x, leaf(8, 8)),
                    layer(x, weight),
                ]
            weight.data.mul_(3)
        return results

    assert_same_in_both(run)


def test_a_graph_that_turns_gradients_on():
    def run(wrap):
        x = leaf(9)
        with torch.no_grad():
            loss = wrap(torch.enable_grad()(lambda x: x.sin().sum()))(x)
        loss.backward()
        return x.grad

    assert_same_in_both(run)


def test_a_view_of_a_detached_input_needs_no_gradient():
    assert_compiled_exactly(lambda: (lambda x: x.detach().T[1:], (leaf(3, 3),)))


def test_a_write_to_a_saved_tensor_raises_only_in_the_branch_that_saved_it():
    def run(wrap):
        x = leaf(9)
        used, overwritten = wrap(lambda x: (x.sin(), x.exp()))(x)
        overwritten.detach().zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            overwritten.sum().backward(retain_graph=True)
        used.sum().backward()
        return x.grad

    assert_same_in_both(run)
