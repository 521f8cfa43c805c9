import copy
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from inductor_safe import MismatchError, decisions, execution, explain
from inductor_safe.engines.inductor import InductorEngine
from inductor_safe.engines.native import NativeEngine
from inductor_safe.engines.native.codegen import comparison
from inductor_safe.errors import MismatchWarning
from inductor_safe.fallback.eager_graph import run_eagerly
from inductor_safe.host.generator import drawing_from
from inductor_safe.testing import assert_same_bits
from inductor_safe.verification import judge, per_graph
from inductor_safe.verification.replay import effects, saved_tensors, standins
from tests.verification.planted import (
    faulty,
    filling_anew,
    line_of,
    named,
    next_float,
    returned_second,
    wrong_gradient,
)


@pytest.fixture
def plant(monkeypatch):
    return lambda backend: monkeypatch.setattr(execution, "compile_graph", backend)


@pytest.fixture
def exact(plant):
    """Leaves only the check between Dynamo and the ops."""
    plant(lambda graph, inputs, **_: lambda *args: per_graph.run_eagerly(graph)(*args))


@pytest.fixture
def verdicts(monkeypatch):
    heard, settle = [], per_graph.CheckedGraph._settle

    def listen(self, report):
        heard.append(report)
        settle(self, report)

    monkeypatch.setattr(per_graph.CheckedGraph, "_settle", listen)
    return heard


def checked(fn, verify="first", on_mismatch="raise", **arguments):
    options = {"verify": verify, "on_mismatch": on_mismatch}
    return torch.compile(fn, backend="inductor_safe", options=options, **arguments)


def wave(x):
    y = x.sin()
    return y * 3


def gradient(fn, x, seed):
    leaf = x.clone().requires_grad_()
    fn(leaf).backward(seed)
    return leaf.grad


@pytest.mark.parametrize("verify", ["first", "order", "always"])
def test_a_wrong_op_falls_back_with_one_warning_at_its_line(plant, verify):
    plant(faulty(next_float, named("sin")))
    compiled = checked(wave, verify, "fallback")
    with pytest.warns(MismatchWarning) as warned, decisions.listening() as heard:
        for x in torch.randn(3, 50):
            assert_same_bits(compiled(x), wave(x))
    assert [(w.filename, w.lineno) for w in warned] == [(__file__, line_of(wave, "sin"))]
    assert [decision.reason.cause for decision in heard] == [decisions.Cause.MISMATCH]


def test_off_checks_nothing(plant):
    plant(faulty(next_float, named("sin")))
    x = torch.randn(50)
    assert not torch.equal(checked(wave, "off")(x), wave(x))


def test_raise_raises_on_every_call_and_writes_nothing(plant):
    plant(faulty(next_float, named("sin")))
    compiled, x = checked(lambda x: x.add_(1).sin()), torch.zeros(5)
    for _ in range(2):
        with pytest.raises(MismatchError, match="sin") as raised:
            compiled(x)
    assert not raised.value.report.ok
    assert not x.any()


def test_only_order_catches_an_order_dependent_kernel(plant):
    def both(x):
        return x.sin(), x.cos()

    plant(faulty(next_float, returned_second("sin")))
    x = torch.randn(50)
    checked(both, "always")(x)
    with pytest.raises(MismatchError, match="outputs reversed"):
        checked(both, "order")(x)


def test_order_catches_a_kernel_that_depends_on_what_is_returned(plant):
    plant(faulty(next_float, returned_second("sin")))
    with pytest.raises(MismatchError, match="intermediates returned"):
        checked(wave, "order")(torch.randn(50))


def test_only_always_catches_a_fault_that_needs_later_data(plant):
    plant(faulty(torch.abs, named("sin")))
    first, always = checked(wave), checked(wave, "always", "fallback")
    for compiled in (first, always):
        compiled(torch.rand(5))
    x = -torch.rand(5)
    assert not torch.equal(first(x), wave(x))
    with pytest.warns(MismatchWarning):
        assert_same_bits(always(x), wave(x))


def test_a_wrong_backward_gives_eagers_gradient(plant):
    plant(faulty(wrong_gradient, named("sin")))
    x, seed = torch.randn(2, 50)
    with pytest.warns(MismatchWarning, match=r"sin \(backward\)"):
        found = gradient(checked(wave, on_mismatch="fallback"), x, seed)
    assert_same_bits(found, gradient(wave, x, seed))


@pytest.mark.parametrize("finish", [lambda y: y, lambda y: y.view(-1)], ids=["direct", "view"])
def test_the_gradient_that_really_arrives_is_checked_and_replaced(plant, finish):
    class DropsInfinity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, again):
            return x * 3

        @staticmethod
        def backward(ctx, incoming):
            finite = incoming.nan_to_num(posinf=0)
            return finite, finite * 2

    plant(lambda graph, inputs, **_: lambda x: (finish(DropsInfinity.apply(x, x)),))
    compiled = checked(lambda x: x * 3, on_mismatch="fallback")
    seed = torch.tensor([1.0, torch.inf])
    with pytest.warns(MismatchWarning, match="infinity") as warned:
        for _ in range(2):
            assert_same_bits(gradient(compiled, torch.ones(2), seed), seed * 3)
    assert len(warned) == 1


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(6, 6), nn.BatchNorm1d(6)
        self.table = nn.Embedding(4, 6, max_norm=0.5)
        self.steps = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.mean = nn.Parameter(torch.zeros(6), requires_grad=False)
        self.variance = nn.Parameter(torch.ones(6), requires_grad=False)
        self.drift = nn.Parameter(torch.zeros(6))

    def forward(self, x, picks):
        self.steps += 1
        self.drift.data.add_(0.5)
        x.mul_(2)
        y = F.batch_norm(self.norm(self.linear(x)), self.mean, self.variance, training=True)
        return F.dropout(y * self.drift + self.table(picks)).sin()


@pytest.mark.parametrize("verify", ["first", "order", "always"])
@pytest.mark.parametrize("spoiled", [(), ("sin",)])
@pytest.mark.filterwarnings("ignore::inductor_safe.errors.MismatchWarning")
def test_the_check_is_invisible(plant, verdicts, verify, spoiled):
    def train(model, run):
        torch.manual_seed(1)
        fired, leaf = [], torch.randn(4, 6, requires_grad=True)
        leaf.register_hook(lambda _: fired.append("input"))
        model.linear.weight.register_hook(lambda _: fired.append("weight"))
        x = leaf * 1
        result = run(x, torch.arange(4))
        (result.sum() + x.sum()).backward()
        gradients = [p.grad for p in model.parameters()]
        return result, x, leaf.grad, gradients, model.state_dict(), fired, torch.get_rng_state()

    plant(faulty(next_float, named(*spoiled)))
    model = Stateful()
    twin = copy.deepcopy(model)
    assert_same_bits(train(twin, checked(twin, verify, "fallback")), train(model, model))
    assert verdicts[-1].status == ("differs" if spoiled else "agrees")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_parameters_that_are_only_read_are_not_copied(exact, verdicts, monkeypatch, mode):
    model, copied, real_copy = nn.Linear(64, 64), [], standins._copy
    monkeypatch.setattr(standins, "_copy", lambda s: copied.append(s.data_ptr()) or real_copy(s))
    x = torch.randn(2, 64)
    with mode():
        checked(lambda x: model(x).relu_())(x)
    assert [verdict.status for verdict in verdicts] == ["agrees"]
    assert x.data_ptr() in copied
    assert model.weight.data_ptr() not in copied


def test_a_parameter_is_written_once_under_inference_mode(exact):
    with torch.inference_mode():
        count = nn.Parameter(torch.zeros(3), requires_grad=False)

        def step(x):
            count[1:] += x
            return x + 1

        checked(step)(torch.ones(2))
    assert count.tolist() == [0, 1, 1]


def test_aliased_inputs_stay_aliased(exact, verdicts):
    def overlap(a, b):
        a.add_(1)
        return a * b

    base, twin = torch.arange(6.0), torch.arange(6.0)
    assert_same_bits(checked(overlap)(base[:4], base[2:]), overlap(twin[:4], twin[2:]))
    assert_same_bits(base, twin)
    assert [verdict.status for verdict in verdicts] == ["agrees"]


def test_a_custom_op_runs_once_and_is_unverified(exact, verdicts):
    calls = []

    @torch.library.custom_op("verification_test::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x + len(calls)

    counted.register_fake(torch.empty_like)
    assert checked(lambda x: counted(x) * 2, "always")(torch.zeros(1)).item() == 2
    assert [verdict.status for verdict in verdicts] == ["unverified"]
    assert "verification_test.counted" in verdicts[0].notes[0]


def test_an_untraced_function_is_unverified(exact, verdicts):
    opaque = torch._dynamo.nonstrict_trace(lambda x: x + 1)
    checked(lambda x: opaque(x) * 2)(torch.zeros(1))
    assert [verdict.status for verdict in verdicts] == ["unverified"]


def test_uninitialised_memory_is_no_alarm(plant, verdicts):
    plant(faulty(filling_anew(), named("empty_like")))
    checked(lambda x: (torch.empty_like(x), x + 1))(torch.randn(64))
    assert [verdict.status for verdict in verdicts] == ["unverified"]


def test_uninitialised_memory_does_not_hide_a_fault_beside_it(plant):
    plant(faulty(next_float, named("sin")))
    with pytest.raises(MismatchError, match="sin"):
        checked(lambda x: (torch.empty_like(x), x.sin()))(torch.randn(64))


def test_an_error_reaches_the_caller_and_the_next_call_is_checked(plant):
    plant(faulty(next_float, named("sin")))
    compiled, x = checked(lambda x, picks: x[picks].sin()), torch.randn(4)
    with pytest.raises(IndexError):
        compiled(x, torch.tensor([9]))
    with pytest.raises(MismatchError):
        compiled(x, torch.tensor([1]))


def test_a_checkpoint_around_the_graph_sees_no_rehearsal(exact, verdicts):
    x, seed = torch.randn(2, 9)
    compiled = checked(wave)
    found = gradient(lambda x: checkpoint(compiled, x, use_reentrant=False), x, seed)
    assert_same_bits(found, gradient(wave, x, seed))
    assert [verdict.status for verdict in verdicts] == ["agrees"]


def test_falling_back_keeps_the_dropout_mask_of_a_checkpoint(plant):
    def block(x):
        return checkpoint(lambda x: F.dropout(x).exp(), x, use_reentrant=False).sin()

    plant(faulty(next_float, named("sin")))
    x, seed = torch.randn(2, 99)
    torch.manual_seed(2)
    with pytest.warns(MismatchWarning):
        found = gradient(checked(block, on_mismatch="fallback"), x, seed)
    torch.manual_seed(2)
    assert_same_bits(found, gradient(block, x, seed))


def test_later_calls_go_straight_to_the_compiled_graph(exact, monkeypatch):
    compiled, x = checked(wave), torch.randn(5)
    compiled(x)
    monkeypatch.delattr(per_graph.CheckedGraph, "_check")
    assert_same_bits(compiled(x), wave(x))


def test_threads_share_one_check(plant):
    plant(faulty(next_float, named("sin")))
    compiled = checked(lambda x, picks: wave(x[picks]), on_mismatch="fallback")
    x, picks, results = torch.randn(50), torch.arange(50), []
    with pytest.raises(IndexError):  # compiles the graph and leaves it unchecked
        compiled(x, picks + 1)
    threads = [threading.Thread(target=lambda: results.append(compiled(x, picks))) for _ in "1234"]
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert_same_bits(results, [wave(x)] * 4)
    assert [w.category for w in warned].count(MismatchWarning) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_real_backend_passes_its_strictest_check(verdicts, dynamic):
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Dropout())
    loss = checked(lambda x: model(x).sum(), "order", dynamic=dynamic)(torch.randn(5, 6))
    loss.backward(retain_graph=True)
    loss.backward()
    assert [(verdict.status, verdict.notes) for verdict in verdicts] == [("agrees", ())]


def test_the_check_compiles_no_backward_graph_beyond_the_one_for_the_loss():
    def loss_and_scores(x):
        return (x * x).sum(), x * 3

    with decisions.listening() as heard:
        checked(loss_and_scores)(torch.randn(9, requires_grad=True))[0].backward()
    assert [decision.role for decision in heard] == ["forward", "backward"]


def test_another_threads_draws_are_no_alarm_and_are_never_repeated(plant, verdicts):
    drawn = []

    def draw_elsewhere(value):
        drawer = threading.Thread(target=lambda: drawn.append(int(torch.randint(2**62, ()))))
        drawer.start()
        drawer.join()
        return value

    def noisy(x):
        kept = checkpoint(lambda x: F.dropout(x).exp(), x, use_reentrant=False)
        return (kept + torch.randn_like(x) + torch.randperm(5) + F.rrelu(x, training=True)).sin()

    plant(faulty(draw_elsewhere, named("sin")))
    checked(noisy)(torch.randn(5))
    assert [verdict.status for verdict in verdicts] == ["agrees"]
    assert len(set(drawn)) == len(drawn) == 2


def test_a_rehearsal_draws_what_the_real_call_will_and_leaves_the_generator_alone():
    def draws():
        x = torch.ones(99, requires_grad=True)
        run_eagerly(graph)(x)[0].sum().backward()
        return x.grad, torch.rand(3), torch.multinomial(torch.ones(9), 2), torch.normal(x, x).data

    graphs = []
    block = lambda x: checkpoint(lambda x: F.dropout(x).exp(), x, use_reentrant=False)  # noqa: E731
    torch.compile(block, backend=lambda g, _: graphs.append(g) or g)(
        torch.ones(99).requires_grad_()
    )
    (graph,), before = graphs, torch.get_rng_state()
    with drawing_from(None):
        rehearsed = draws()
    assert_same_bits(torch.get_rng_state(), before)
    assert_same_bits(rehearsed, draws())


@torch.library.custom_op("verification_test::logged", mutates_args=())
def logged(x: torch.Tensor) -> torch.Tensor:
    LOG.append(1)
    return x + 1


LOG = []
logged.register_fake(torch.empty_like)
logged.register_autograd(lambda ctx, gradient: gradient)


def with_an_effect(x, total):
    gap = logged(x @ x) - x
    total += gap.detach() * 2
    return gap * x


@pytest.mark.parametrize("engine", [NativeEngine, InductorEngine])
@pytest.mark.parametrize("wrong_role", [None, "forward", "backward"])
def test_a_graph_that_cannot_run_twice_is_checked_kernel_by_kernel(monkeypatch, engine, wrong_role):
    """The fault is planted in the kernels alone, since their ops are the reference."""

    def step(run):
        torch.manual_seed(0)
        x, total = torch.randn(9, 9, requires_grad=True), torch.zeros(9, 9)
        for _ in range(2):
            run(x, total).square().sum().backward()
        return x.grad, total

    def planted(self, graph, role, real=engine.compile):
        program = real(self, graph, role)
        if role == wrong_role and engine is NativeEngine:
            for name, kernel in program._kernels.items():
                program._kernels[name] = lambda *args, kernel=kernel: (
                    kernel(*args)
                    and bool([x for x in args if torch.is_tensor(x)][-1].add_(1).dim())
                )
        elif role == wrong_role:
            for segment in (x for x in program.script.constants if hasattr(x, "_call")):
                segment._call = lambda args, call=segment._call: [x + 1 for x in call(args)]
        return program

    monkeypatch.setattr(engine, "compile", planted)
    monkeypatch.setattr(engine, "key", None)
    options = {"verify": "first", "engine": "native" if engine is NativeEngine else "inductor"}
    options["on_mismatch"] = "fallback"
    LOG.clear()
    with warnings.catch_warnings(record=True) as warned, decisions.listening() as heard:
        warnings.simplefilter("always", MismatchWarning)
        found = step(torch.compile(with_an_effect, backend="inductor_safe", options=options))
    assert len(LOG) == 2
    assert_same_bits(found, step(with_an_effect))
    messages = [str(w.message) for w in warned if w.category is MismatchWarning]
    assert [f"({wrong_role})" in text for text in messages] == [True] * bool(wrong_role)
    assert not any(isinstance(one, decisions.Unchecked | decisions.KernelDeclined) for one in heard)


def test_explain_lists_a_kernel_that_writes_to_too_much(monkeypatch):
    def update(cache, x):
        cache.mul_(x).add_(1)
        return (x * 2).exp()

    for module in (effects, comparison):
        monkeypatch.setattr(module, "MOST_COPIED_BYTES", 100)
    explanation = explain(update, (torch.ones(9, 9), torch.ones(9)), options={"verify": "first"})
    assert "was not wholly checked" in str(explanation)
    assert str(explanation).count("was not, since it writes to more than") == 1


def test_a_wrong_kernel_of_our_own_is_caught_and_named(monkeypatch, tmp_path):
    def subtracts_by_adding(engine, graph, role, real=NativeEngine.compile):
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.sub.Tensor):
            node.target = torch.ops.aten.add.Tensor
        graph.recompile()
        return real(engine, graph, role)

    def fn(x, y):
        gap = x - y
        return gap * y

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(NativeEngine, "compile", subtracts_by_adding)
    x, y = torch.randn(2, 777)
    with pytest.warns(MismatchWarning, match=r"sub \(forward\)") as warned:
        assert_same_bits(checked(fn, on_mismatch="fallback")(x, y), fn(x, y))
    assert [warning.lineno for warning in warned] == [line_of(fn, "gap =")]


def test_every_program_is_checked_on_the_first_call_that_runs_it(monkeypatch):
    calls = []

    def listen(run, call, real=per_graph.observe, **options):
        calls.append([seed is not None for seed in call.seeds.values()])
        return real(run, call, **options)

    monkeypatch.setattr(per_graph, "observe", listen)
    monkeypatch.setattr(judge, "observe", listen)
    step = checked(lambda w, total, x: (total.add_(x * 2), w.sin().sum(), w.cos().sum())[1:])
    weight, memory = torch.ones(4, requires_grad=True), torch.ones(5)
    step(weight, memory[:4], memory[1:])  # overlapping, so it runs eagerly
    assert calls == []
    for used in (0, 0, 1, 1):
        step(weight, torch.ones(4), torch.ones(4))[used].backward()
    assert calls == [[], [], [True, False], [False, True]]


def test_the_check_of_a_backward_pass_holds_no_second_set_of_tensors(monkeypatch):
    model = nn.Sequential(
        *(x for _ in range(3) for x in (nn.Linear(64, 64), nn.Dropout(), nn.Tanh()))
    )
    x, places, elsewhere = torch.randn(512, 64), [], saved_tensors._Keeper._elsewhere

    def listen(keeper, storage):
        places.append(type(fetch := elsewhere(keeper, storage)).__name__)
        return fetch

    monkeypatch.setattr(saved_tensors, "_MOST_OWN_BYTES", 0)
    monkeypatch.setattr(saved_tensors._Keeper, "_elsewhere", listen)
    monkeypatch.setattr(
        per_graph.CheckedGraph, "_judge_backward", None
    )  # which keeps whole results
    checked(model)(x).sum().backward()
    assert set(places) == {"function", "partial"}  # shared with the real pass, or in the file


def test_dynamo_does_not_trace_the_check():
    def step(x):
        x.sin().sum().backward()

    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    checked(step)(torch.ones(4, requires_grad=True))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 1
