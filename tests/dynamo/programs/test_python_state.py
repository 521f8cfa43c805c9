"""Python state that a function reads or changes, and that changes between its calls."""

import functools
import itertools
import os
import random
from collections import OrderedDict
from unittest import mock

import torch

from tests.dynamo.programs.harness import scenario
from tests.regressions.harness import case


@scenario("pytorch#145445")
def test_private_random_generator_advances_on_every_call(wrap):
    source, x = random.Random(11), torch.randn(9)
    jitter = wrap(lambda x: x * source.uniform(0.5, 1.5))
    return [jitter(x) for _ in range(4)], source.random()


@case("pytorch#152994")
def test_cached_random_projection_is_drawn_once():
    @functools.lru_cache
    def projection(width):
        return torch.randn(width, 4)

    x = torch.randn(3, 8)
    return lambda x: (x @ projection(8)).relu(), [(x,), (x,)]


@scenario("pytorch#189027")
def test_getenv_sees_a_variable_that_changed(wrap):
    run = wrap(lambda x: x / float(os.getenv("PARITY_TEMPERATURE", "1")))
    x, results = torch.randn(9), []
    for value in ("2", "5"):
        with mock.patch.dict(os.environ, PARITY_TEMPERATURE=value):
            results.append(run(x))
    return results


@scenario()
def test_environ_sees_a_variable_that_was_unset_at_first(wrap):
    run, x = wrap(lambda x: x * int(os.environ.get("PARITY_GAIN", "2"))), torch.randn(5)
    before = run(x)
    with mock.patch.dict(os.environ, PARITY_GAIN="5"):
        return before, run(x)


@scenario("pytorch#198189")
def test_entry_moved_to_the_end_stays_there(wrap):
    def look_up(recent, name, x):
        recent.move_to_end(name)
        return x + recent[name]

    recent = OrderedDict((name, torch.randn(5)) for name in ("red", "green", "blue"))
    result = wrap(look_up)(recent, "red", torch.randn(5))
    return result, list(recent)


@scenario("pytorch#111562")
def test_one_list_passed_as_two_arguments_is_one_list(wrap):
    def record_and_average(written, read, x):
        written.append(x * 2)
        return x / (1 + len(read))

    run, x, both = wrap(record_and_average), torch.randn(5), []
    return run([], [], x), run(both, both, x)


@scenario("pytorch#196173")
def test_identity_test_follows_a_rebound_attribute(wrap):
    class Phase:
        pass

    class Schedule:
        def __init__(self):
            self.frozen, self.now = Phase(), Phase()

    plan, x = Schedule(), torch.randn(5)
    run = wrap(lambda x: x * 0.1 if plan.now is plan.frozen else x * 3)
    first = run(x)
    plan.now = plan.frozen
    return first, run(x)


@scenario()
def test_closures_that_share_a_cell_see_each_others_writes(wrap):
    def counter():
        count = 0

        def bump():
            nonlocal count
            count += 1

        return bump, lambda: count

    def step(bump, read, x):
        bump()
        return x + read()

    run, x = wrap(step), torch.randn(5)
    return run(counter()[0], counter()[1], x), run(*counter(), x)


def new_counter():
    count = 0

    def bump():
        nonlocal count
        count += 1
        return count

    return bump


@scenario()
def test_one_closure_under_two_names_becomes_two(wrap):
    class Twice:
        def __init__(self, bump):
            self.bump = bump

    run, x = wrap(lambda a, b, x: x * a.bump() + b.bump()), torch.randn(5)
    one, other = new_counter(), new_counter()
    pairs = [
        (one, one),
        (other, new_counter()),
        (new_counter(), new_counter()),
        (new_counter(),) * 2,
    ]
    return [run(*map(Twice, pair), x) for pair in pairs], one(), other()


@scenario()
def test_a_value_that_an_optimizer_holds_too_becomes_two(wrap):
    def by_closure(optimizer, bump, x):
        return x * optimizer.param_groups[0]["own"]() + bump()

    def by_list(optimizer, log, x):
        optimizer.param_groups[0]["own"].append(1)
        return x + len(log)

    optimizer, x, results = torch.optim.SGD([torch.ones(1)]), torch.randn(5), []
    for run, make in ((wrap(by_closure), new_counter), (wrap(by_list), list)):
        for is_same in (True, False):
            own = optimizer.param_groups[0]["own"] = make()
            results.append(run(optimizer, own if is_same else make(), x))
    return results


@scenario()
def test_a_dict_that_is_tested_or_shown_gains_and_loses_keys(wrap):
    readings = (
        lambda x, held: x + bool(held[0]),
        lambda x, held: x + (not held[0]),
        lambda x, held: x + (not held[0].keys()),
        lambda x, held: x + 1 if held[0] else x - 1,
        lambda x, held: x + len(str(held)),
        lambda x, held: x + len(repr(held[0])),
        lambda x, held: x + len(held[0].__repr__()),
        lambda x, held: x + len(f"{held[0]}"),
        lambda x, held: x + len("%s" % (held[0],)),  # noqa: UP031
    )
    results = []
    for kind, reading in itertools.product((dict, OrderedDict), readings):
        run = wrap(reading)
        results += [run(torch.ones(2), [kind(entries)]) for entries in ({}, {"a": 5}, {})]
    return results


@scenario("pytorch#197811")
def test_closures_over_different_tensor_methods_stay_different(wrap):
    def merger(how):
        return lambda a, b: how(a, b).relu()

    a, b = torch.randn(9), torch.randn(9)
    return [wrap(merger(how))(a, b) for how in (torch.Tensor.__sub__, torch.Tensor.__truediv__)]


@scenario("pytorch#197896")
def test_helper_object_made_in_the_call_writes_to_its_closure(wrap):
    widths = []

    class Recorder:
        def note(self, x):
            widths.append(x.shape[-1])

    def double(x):
        Recorder().note(x)
        return x * 2

    return wrap(double)(torch.randn(5)), widths


@scenario("pytorch#197860")
def test_method_whose_code_was_replaced_runs_the_new_code(wrap):
    """This is how a notebook's automatic reload updates a class."""

    class Loss:
        def of(self, error):
            return error.abs().mean()

    def edited(self, error):
        return error.square().mean()

    loss, x = Loss(), torch.randn(9)
    run = wrap(lambda x: loss.of(x - 1))
    before = run(x)
    Loss.of.__code__ = edited.__code__
    return before, run(x)
