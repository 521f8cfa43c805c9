"""Python constructs whose meaning must not change when they are traced."""

import torch

from tests.dynamo.programs.harness import scenario
from tests.regressions.harness import case


@scenario("pytorch#198190")
def test_returned_generator_accepts_send(wrap):
    def start(x):
        def running_total(total):
            while total.shape[0] < 8:
                extra = yield total
                total = torch.cat([total, total if extra is None else extra])

        return x.tanh(), running_total(x * 2)

    squashed, totals = wrap(start)(torch.randn(2))
    return squashed, next(totals), totals.send(torch.ones(2))


# From torch 2.14 on, Dynamo does not resume a function that holds a running generator.
@scenario("pytorch#146628", may_skip_capture=torch.__version__ >= "2.14")
def test_generator_stays_lazy_across_a_graph_break(wrap):
    def halvings(state):
        for _ in range(3):
            yield state.mul_(0.5).sum()

    def fn(state):
        steps = halvings(state)
        first = next(steps)
        if first > 100:
            return next(steps)
        return first

    state = torch.randn(5)
    return wrap(fn)(state), state


@scenario("pytorch#188834")
def test_abandoned_generator_runs_its_finally_block(wrap):
    log = []

    def stream(x):
        try:
            yield x * 2
            yield x * 3
        finally:
            log.append("closed")

    def fn(x):
        for item in stream(x):
            return item + 1

    return wrap(fn)(torch.randn(5)), log


@case("pytorch#198064", dynamic=True)
def test_size_rounded_to_tens_is_rounded():
    def fn(x):
        return x.relu() * 2 / round(len(x), -1)

    return fn, [(torch.randn(n),) for n in (17, 32)]


@case("pytorch#197093", dynamic=True)
def test_size_takes_a_format_specification():
    def fn(x):
        return x.relu() * 2, f"batch of {len(x):03d}"

    return fn, [(torch.randn(n, 3),) for n in (7, 12)]


@case("pytorch#189830", dynamic=True)
def test_f_string_joins_a_changing_int_and_an_item():
    def fn(x, epoch):
        loss = x.square().mean()
        return loss, f"epoch {epoch}: {loss.item()}"

    return fn, [(torch.randn(5), n) for n in (7, 12)]
