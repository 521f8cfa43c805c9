"""The engine that wraps Inductor: what it fuses, what Inductor sees, and when it gives way."""

import copy
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config, metrics
from torch._inductor.utils import run_and_get_code

import inductor_safe
from inductor_safe import settings
from inductor_safe.decisions import CompiledGraph, KernelDeclined, listening
from inductor_safe.engines.inductor import InductorEngine, build
from inductor_safe.errors import SettingError
from inductor_safe.host import overrides
from inductor_safe.testing import assert_same_bits
from tests.fusing import short_names, threads
from tools.comparison import compare


def ours(function, dynamic=None, **options):
    options = {"engine": "inductor", **options}
    return torch.compile(
        function, backend="inductor_safe", fullgraph=True, dynamic=dynamic, options=options
    )


def check(function, compiled, *args, declines=False):
    """Returns the decisions about the graphs that this call compiled."""
    eager_args, our_args = copy.deepcopy(args), copy.deepcopy(args)
    with listening() as heard:
        actual = compiled(*our_args)
    assert_same_bits((actual, our_args), (function(*eager_args), eager_args))
    assert any(isinstance(decision, KernelDeclined) for decision in heard) == declines
    return [decision for decision in heard if isinstance(decision, CompiledGraph)]


def left_to_aten(graph):
    return short_names(call.op for call in graph.aten_calls)


def chain(x, y):
    mixed = (x * 2 + y).relu()
    return mixed.bool(), mixed > y


def every_kind_of_loop(x, gain, picks):
    rows = F.layer_norm(x * 2, x.shape[-1:], gain).softmax(-1)
    turned = (x.t() + 1).contiguous()
    moved = torch.cat((-x[:, 3:], F.pad(x.flip(1), (2, 0), value=0.3)), 1)
    blocks = (x * 3).sigmoid() + (x * x).sqrt()
    columns = (x * 2).sum(0), (x - 1).amax(0)
    return rows, turned, moved, blocks, x[picks] + 1, (x + 1).sum(-1), columns, (x * 5).sum()


def test_every_kind_of_loop_at_changing_sizes_and_thread_counts():
    compiled = ours(every_kind_of_loop, dynamic=True)
    graphs = []
    for rows, length in ((301, 1203), (9, 37), (64, 512)):
        args = torch.randn(rows, length), torch.randn(length), torch.tensor([0, -1, 5])
        graphs += check(every_kind_of_loop, compiled, *args)
    with threads(3):
        args = torch.randn(301, 1203), torch.randn(1203), torch.tensor([0, -1, 5])
        graphs += check(every_kind_of_loop, compiled, *args)
    assert {tuple(left_to_aten(graph)) for graph in graphs} == {("sum",)}
    assert "this engine has no reductions that eager splits" in str(graphs[0].aten_calls[0].reason)


def test_rows_are_reduced_where_they_lie_and_borders_are_read_under_a_mask():
    def fn(x, y):
        padded = F.pad(y, (1, 2, 1, 1), value=0.3)
        gated = F.silu(x[:, 1:]) * 2
        return x[:, 2:].sum(1), x.amax(1), padded[2:, 3:] - padded[:-2, :-3], gated

    run, args = ours(fn, dynamic=True), (torch.randn(37, 1071), torch.randn(9, 71).double())
    with torch.compiler.config.patch(force_disable_caches=True):
        code = "".join(run_and_get_code(run, *args)[1])
    assert "reduce_rows<" in code and "Row<" not in code
    assert "load_where<" in code and "tail_lanes<" not in code
    for rows, length in ((37, 1071), (5, 48), (301, 545)):
        check(fn, run, torch.randn(rows, length), torch.randn(rows, length).double())


@pytest.mark.quick
def test_a_tail_is_found_where_a_view_jumps_between_vectors():
    def fn(x, y):
        return torch.sinh(x)[:, 17:].flatten() * y[:, :16].flatten()

    run = ours(fn)
    for _ in range(5):
        check(fn, run, torch.randn(15, 49) * 3, torch.randn(30, 17))


def test_several_reductions_in_one_loop_over_rows():
    def fn(x, y):
        return x.amax(1, keepdim=True) * y.sum(1, keepdim=True) + x, y - y.mean(1, keepdim=True)

    def twice(x):
        return (x - x.amax(1, keepdim=True)).sum(1) + x.sum(1)

    check(fn, ours(fn), torch.randn(9, 70), torch.randn(9, 33))
    check(twice, ours(twice), torch.randn(9, 70))


@pytest.mark.quick
def test_rolled_and_interleaved_elements_are_read_as_whole_vectors():
    def moves(grid):
        neighbours = grid.roll(1, 0).roll(-1, 1) + grid.roll(21, 1) + grid.roll(-5)
        return neighbours, grid[:, 2::3] * 0.5, grid.double()[:, 3::4] + 1, grid.repeat(1, 2) + 1

    run, grid = ours(moves, dynamic=True), torch.randint(99, (37, 71), dtype=torch.uint8)
    with torch.compiler.config.patch(force_disable_caches=True):
        code = "".join(run_and_get_code(run, grid)[1])
    assert "? load<" in code and "load_every<3" in code
    for rows, columns in ((37, 71), (5, 48), (9, 201)):
        check(moves, run, torch.randint(99, (rows, columns), dtype=torch.uint8))


def test_inductor_shows_and_counts_the_kernels_also_from_the_cache():
    for _ in range(2):
        metrics.reset()
        _, (code,) = run_and_get_code(ours(chain), *torch.randn(2, 999))
        assert (metrics.generated_kernel_count, metrics.generated_cpp_vec_kernel_count) == (1, 1)
        assert "async_compile.cpp_pybinding" in code
        assert "cast<Bool, float>(" in code and "less(" in code
        assert "at::vec" not in code


def test_options_that_tune_take_effect():
    args = torch.randn(2, 999)
    _, (usual,) = run_and_get_code(ours(chain), *args)
    metrics.reset()
    result, (tuned,) = run_and_get_code(ours(chain, **{"cpp.simdlen": 1}), *args)
    assert_same_bits(result, chain(*args))
    assert tuned != usual
    assert metrics.generated_cpp_vec_kernel_count == 0


def test_an_error_finds_earlier_writes_done_and_later_ones_not():
    def function(before, after, table, picks):
        before.mul_(2).add_(1)
        rows = table[picks] * 2
        after.add_(rows.sum(-1))
        return rows

    compiled = ours(function)
    args = [*torch.randn(2, 3).clone().unbind(), torch.randn(5, 37)]
    args = [x.clone() for x in args]
    (graph,) = check(function, compiled, *args, torch.tensor([0, 4, -1]))
    assert left_to_aten(graph) == []
    ours_, eagers = copy.deepcopy(args), copy.deepcopy(args)
    for run, given in ((compiled, ours_), (function, eagers)):
        with pytest.raises(IndexError, match="index 5 is out of bounds"):
            run(*given, torch.tensor([0, 5, -1]))
    assert_same_bits(ours_, eagers)


def test_a_write_does_not_reach_what_was_computed_before_it():
    def function(x, y):
        old = x * 2
        x[1:] = (x[:-1] + y[1:]) * 0.5
        return old + x

    check(function, ours(function), torch.randn(40_003), torch.randn(40_003))


def test_with_denormals_flushed_aten_runs_the_ops():
    compiled, args = ours(chain), torch.randn(2, 999) * 1e-39
    check(chain, compiled, *args)
    if torch.set_flush_denormal(True):
        try:
            check(chain, compiled, *args, declines=True)
        finally:
            torch.set_flush_denormal(False)


def test_so_it_does_where_only_the_pool_flushes_them():
    def writing(x, y):
        return x.add_(y * 2)

    def with_a_pool_of_its_own():
        torch.set_flush_denormal(True)
        torch.ones(10**5)  # the pool's threads inherit the mode, and keep it
        torch.set_flush_denormal(False)
        for function in (chain, writing):
            check(
                function, ours(function), *(torch.randn(9999) * 1e-39 for _ in "xy"), declines=True
            )

    with threads(2), ThreadPoolExecutor(1) as pool:
        pool.submit(with_a_pool_of_its_own).result()


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_build():
    with config.patch(compile_threads=2):
        for _ in range(3):  # until the pool counts on an idle thread
            build.ExactCompile.submit(int).result()
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            os._exit(build.ExactCompile.submit(int).result())
    assert os.waitpid(child, 0)[1] == 0


def test_a_library_that_is_evicted_as_it_loads_is_built_again(monkeypatch, tmp_path):
    monkeypatch.setattr(build, "_place_of", lambda _: tmp_path / "safe_gone.so")
    monkeypatch.setattr(build, "read_sealed", lambda _: b"")
    check(chain, ours(chain), *torch.randn(2, 999))


@pytest.mark.quick
def test_keys_follow_what_decides_bits_and_not_where_the_compiler_is(monkeypatch):
    usual = InductorEngine().key
    with config.patch({"cpp.cxx": ("",), "cpp.vec_isa_ok": True}):
        assert InductorEngine().key == usual
    monkeypatch.setenv("MKL_VML_DEBUG_CPU_TYPE", "3")
    assert overrides.variables() is None


@pytest.mark.quick
def test_a_library_asks_for_no_instructions_beyond_its_vectors():
    options = build.ExactOptions(device_type="cpu", extra_flags=["-mavx512vnni -mamx-tile -mfma"])
    flags = " ".join(options.get_passthrough_args())
    assert "-mfma" in flags and "vnni" not in flags and "amx" not in flags


def test_training_with_dropout_under_autocast():
    def build():
        model = torch.nn.Sequential(
            torch.nn.Linear(37, 37), torch.nn.ReLU(), torch.nn.Dropout(0.3), torch.nn.Linear(37, 5)
        )

        def loss(x):
            with torch.autocast("cpu"):
                return model(x) * 2 + 1

        return loss, (torch.randn(19, 37, requires_grad=True),)

    outcome = compare(build, engine="inductor")
    assert outcome.difference is None and not outcome.declined
    assert {graph.role for graph in outcome.compiled_graphs if graph.kernels} == {
        "forward",
        "backward",
    }


def test_the_order_of_outputs_does_not_matter():
    def founding(x):
        padded = F.pad(x, (46, 0), value=1.1)
        return padded.bool(), padded.mean(0) > padded

    x = torch.randn(56, 1)
    graphs = check(founding, ours(founding, verify="order"), x)
    assert len(graphs) > 1 and all(graph.kernels for graph in graphs)
    assert inductor_safe.verify(founding, (x,), options={"engine": "inductor"}).ok


def test_the_cpp_wrapper_calls_shims_and_the_dispatcher():
    def function(x, y):
        values, places = ((x * 2 + y) @ x.t()).sort(1)
        return torch.fmod(places, 3.5).cumsum(0) * 2 + values.relu(), torch.heaviside(x, y)

    compiled = torch.compile(function, backend="inductor_safe", options={"cpp_wrapper": True})
    args = torch.randn(9, 37), torch.randn(37)
    _, (code,) = run_and_get_code(compiled, *args)
    check(function, compiled, *args)
    assert "aoti_torch_cpu_mm_out(" in code and 'safe::Op("aten::heaviside", "")' in code


@pytest.mark.quick
def test_the_cpp_wrapper_chooses_the_engine(monkeypatch):
    monkeypatch.setenv("INDUCTOR_SAFE_ENGINE", "native")
    assert settings.read(options={"cpp_wrapper": True}).engine == "inductor"
    with pytest.raises(SettingError, match="needs the engine 'inductor'"):
        settings.read(options={"cpp_wrapper": True, "engine": "native"})


def test_the_native_engine_does_not_import_inductors_code_generator():
    script = (
        "import sys, torch\n"
        "ours = {'backend': 'inductor_safe', 'options': {'engine': 'native'}}\n"
        "torch.compile(lambda x: x * 2 + x, **ours)(torch.ones(9))\n"
        "assert 'torch._inductor.codegen.cpp' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
