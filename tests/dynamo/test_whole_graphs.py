"""Branches on values, handlers and sets, in one graph and with eager's result on every path."""

import contextlib
import os
import warnings

import pytest
import torch
from torch._dynamo.utils import counters

from inductor_safe import LimitWarning
from inductor_safe.decisions import Cause, EagerGraph, listening
from inductor_safe.errors import FallbackError
from inductor_safe.testing import assert_same_bits
from tests.dynamo.programs.harness import scenario
from tools.comparison import without_kernels

GOOD, BAD = torch.tensor([1, 0]), torch.tensor([1, 7])


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return repr(error), type(error.__context__).__name__


@scenario(fullgraph=True)
def test_a_mask_picks_between_graphs_at_any_size(wrap):
    def attend(x, mask):
        hidden = x @ x.T
        is_whole = mask[: len(hidden)].sum() == len(hidden)
        kept = mask.any() and mask[:1] or mask[-1:]  # noqa: RUF021
        return hidden if is_whole else hidden * mask, kept, not mask[0], bool(mask[1]), 0 in mask

    run = wrap(attend)
    masks = [1, 1], [1, 0], [1, 1, 1], [0, 1, 1], [0, 0, 0, 0], [1, 1, 1, 1]
    return [run(torch.randn(len(mask), 3), torch.tensor(mask)) for mask in masks]


@scenario()
def test_a_test_after_a_write_through_another_name(wrap):
    def step(written, read):
        written.add_(1)
        return read * 2 if read.sum() > 3 else read - 1

    run, shared = wrap(step), torch.ones(3)
    return run(torch.ones(2), torch.ones(2)), run(shared[:2], shared[1:][:2].view(2))


@scenario(fullgraph=True)
def test_an_error_takes_its_handler_and_keeps_what_came_before(wrap):
    log, norm, count = [], torch.nn.BatchNorm1d(3), torch.zeros(1)

    @contextlib.contextmanager
    def noted():
        try:
            yield
        finally:
            log.append("left")

    def pick(x, /, at, *more, strict, **named):
        nonlocal calls
        calls += 1
        count.add_(1)
        hidden = norm(x) + torch.rand(3)
        try:
            with noted(), torch.no_grad():
                return (lambda: hidden[at] * len(more) * named["gain"])()
        except IndexError as error:
            if strict:
                raise KeyError("no such row") from error
            return hidden

    run, calls = wrap(pick), 0
    results = [
        outcome(run, torch.randn(2, 3), at, 1, 2, strict=strict, gain=3)
        for at, strict in ((GOOD, False), (BAD, False), (BAD, True), (GOOD, True))
    ]
    return results, log, calls, count, norm.state_dict(), torch.is_grad_enabled()


@scenario()
def test_an_error_after_a_graph_break_or_a_large_write(wrap):
    log, table = [], torch.zeros(1 << 17)

    def pick(x, at):
        log.append("before")
        torch._dynamo.graph_break()
        log.append("after")
        hidden = x[at]
        table.add_(1)
        log.append("written")
        return hidden + x[at + 1]

    run = wrap(pick)
    results = [outcome(run, torch.ones(3), at) for at in (GOOD, BAD, GOOD + 1)]
    return results, log, table


@scenario(fullgraph=True)
def test_checks_of_computed_values_raise_as_in_eager(wrap):
    space = {"torch": torch}  # pytest would rewrite the assertion
    exec("def positive(x):\n assert (x > 0).all(), 'not positive'\n return x", space)

    def score(x):
        hidden = x @ x
        if hidden.isnan().any():
            raise ValueError("NaN")
        normal = torch.distributions.Normal(hidden, x.tanh(), validate_args=True)
        choice = torch.distributions.Categorical(logits=hidden, validate_args=True)
        return normal.log_prob(space["positive"](x.sin())), choice.entropy()

    run = wrap(score)
    return [outcome(run, torch.full((2, 2), value)) for value in (1.0, torch.nan, -1.0, 4.0, 2.0)]


def test_a_failure_of_the_backend_is_not_hidden_by_a_handler():
    def failing(graph, inputs):
        return lambda *_: 1 / 0

    def careful(x):
        try:
            return x + 1
        except ZeroDivisionError:
            return x

    failing.keeps_eager_bits = True
    with pytest.raises(ZeroDivisionError):
        torch.compile(careful, backend=failing)(torch.ones(2))


@scenario(fullgraph=True)
def test_a_loop_over_a_set_has_pythons_order(wrap):
    def mix(x, kinds):
        for kind in set(kinds):
            x = x * 2 + len(str(kind))
        return x, [*{kind for kind in kinds}], {*()} | {1}, set(kinds)  # noqa: C416

    run = wrap(mix, dynamic=False)
    results = [run(torch.ones(2), kinds) for kinds in (["full", "sliding", "a"], [8, 0, 16, 3])]
    return [(x, order, list(kept)) for x, order, _, kept in results]


def test_variants_of_our_guards_do_not_use_up_the_limit():
    def gate(x, flags):
        for flag in flags:
            x = x * 2 if flag else x + 1
        return x

    run, x = torch.compile(gate, backend=without_kernels), torch.ones(2)
    counters.clear()
    with listening() as heard:
        for number in [*range(16)] * 2:
            flags = torch.tensor([number >> bit & 1 for bit in range(4)])
            assert_same_bits(run(x, flags), gate(x, flags))
    assert counters["stats"]["unique_graphs"] == 16
    assert not any(isinstance(decision, EagerGraph) for decision in heard)


def test_the_recompile_limit_is_a_fallback():
    def tagged(x, tag):
        return x.view(len(tag), -1)

    run, x = torch.compile(tagged, backend="inductor_safe"), torch.ones(6)
    strict = torch.compile(tagged, backend="inductor_safe", options={"on_fallback": "raise"})
    with torch._dynamo.config.patch(recompile_limit=1), listening() as heard:
        assert [len(run(x, tag)) for tag in ("a", "bb", "ccc")] == [1, 2, 3]
        with pytest.raises(FallbackError, match="recompile limit"):
            strict(x, "bb")
    assert heard[-1].reason.cause is Cause.RECOMPILE_LIMIT


def test_one_lookup_in_a_dict_guards_on_none_of_its_other_entries():
    class Config:
        def __getattribute__(self, name):
            renamed = super().__getattribute__("__dict__").get("renamed", {})
            return super().__getattribute__(renamed.get(name, name))

    config = Config()
    config.gain, config.labels = 2, {0: "cat"}
    run = torch.compile(lambda x: x * config.gain, backend=without_kernels, fullgraph=True)
    run(GOOD)
    config.labels[1] = "dog"
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_bits(run(GOOD), GOOD * 2)
    config.renamed, config.other = {"gain": "other"}, 3
    assert_same_bits(run(GOOD), GOOD * 3)


def test_a_variable_of_the_environment_is_read_in_one_graph(monkeypatch):
    run = torch.compile(
        lambda x: x * int(os.getenv("WHOLE_GAIN", "1")), backend=without_kernels, fullgraph=True
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", LimitWarning)
        for gain in (2, 5):
            monkeypatch.setenv("WHOLE_GAIN", str(gain))
            assert run(torch.ones(1)).item() == gain
