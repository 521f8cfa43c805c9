"""Other threads, forks, OpenMP's limits and small stacks."""

import ctypes
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from inductor_safe import decisions
from inductor_safe.build import library
from inductor_safe.capture import tracing
from inductor_safe.engines.inductor import build
from inductor_safe.host import environment, jobs
from inductor_safe.host.plain_eager import plain_eager
from inductor_safe.testing import assert_same_bits
from inductor_safe.verification import per_graph
from tests.environment.runs import PATIENCE, Run, program
from tests.fusing import Fused, threads, values

needs_openmp = pytest.mark.skipif(
    not environment.has_routine("omp_set_num_threads"), reason="this torch has its own pool"
)


def in_a_process(scenario, reimport=False, **variables):
    return Run(variables, scenario, (), reimport).result()


def in_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def checked(function):
    return torch.compile(function, backend="inductor_safe", options={"verify": "first"})


def test_compiling_leaves_another_threads_autocast_alone():
    x, weight = torch.randn(32, 64), torch.randn(64, 64, requires_grad=True)

    def gradient(meanwhile):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = x @ weight
            in_a_thread(meanwhile)
            loss = (hidden @ weight).float().square().sum()
        return torch.autograd.grad(loss, weight)

    def train():
        checked(lambda y: y * 2 + y * y)(torch.randn(9, requires_grad=True)).sum().backward()

    assert_same_bits(gradient(train), gradient(lambda: None))


@pytest.mark.quick
def test_many_threads_make_the_first_call_at_once():
    def layer(x):
        return F.softmax(x * 3 + 1, -1) * x

    compiled, start = checked(layer), threading.Barrier(4)

    def call(seed):
        x = torch.randn(40, 300, generator=torch.Generator().manual_seed(seed), requires_grad=True)
        start.wait(PATIENCE)
        for _ in range(3):
            results = [function(x) for function in (compiled, layer)]
            assert_same_bits(*((y, torch.autograd.grad(y, x, x)) for y in results))

    with decisions.listening(all_threads=True) as heard, ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(4)))
    assert all(graph.kernels for graph in heard)
    assert {graph.role for graph in heard} == {"forward", "backward"}


def light(x):
    return F.softplus(x * 2 + 1) * x


@needs_openmp
@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="it counts threads in /proc")
def test_a_kernel_starts_threads_only_where_aten_would():
    def started(size):
        x, before = torch.rand(size), set(os.listdir("/proc/self/task"))
        program.program([x])
        return bool(set(os.listdir("/proc/self/task")) - before)

    with threads(2):
        program = Fused(light, torch.rand(99), dynamic=True)
        # Each thread has a pool of its own, which a new one has yet to start.
        assert in_a_thread(lambda: [started(32768), started(32769)]) == [False, True]


def forks_after_compiling():
    torch.set_num_threads(2)
    compiled = checked(light)
    compiled(torch.rand(70_000))
    if (child := os.fork()) == 0:
        signal.alarm(PATIENCE // 2)
        x = torch.rand(70_000)
        os._exit(0 if torch.equal(compiled(x), light(x)) else 1)
    return os.waitpid(child, 0)[1]


@needs_openmp
def test_a_forked_child_can_use_threads():
    assert in_a_process(forks_after_compiling) == 0


def split_by_threads(x):
    return (x * 2).sum(), (x * 3).sum(0), x.view(-1)[3:].sigmoid() * 2, (x * 5).softmax(0)


def with_fewer_threads_than_asked_for():
    torch.set_num_threads(5)
    program = Fused(split_by_threads, values(211, 1003))
    for _ in range(5):
        program.check(values(211, 1003))
    environment.libtorch().omp_set_max_active_levels(0)
    program.check(values(211, 1003))
    return True


@needs_openmp
def test_kernels_follow_the_team_that_openmp_grants():
    assert in_a_process(with_fewer_threads_than_asked_for, reimport=True, OMP_THREAD_LIMIT="3")


def many_stages(x, y):
    for _ in range(8):
        x = torch.tanh(x - x.mean(-1, keepdim=True))
    return x, [(y * k).sum(0) for k in range(2, 14)]


def on_a_small_stack():
    args = values(4, 8192, dtype=torch.float64), values(9, 77, dtype=torch.float64)
    program = Fused(many_stages, *args)
    threading.stack_size(320 * 1024)
    in_a_thread(lambda: program.check(*args))
    return True


def test_a_kernel_fits_a_small_stack():
    assert in_a_process(on_a_small_stack)


def many_rows_and_blocks(x):
    return [(x * k).sum(-1) for k in range(2, 26)], sum((x * k).exp() for k in range(2, 22))


def inductors_on_a_small_stack():
    x = values(3, 1000, dtype=torch.float64)
    options = {"engine": "inductor", "max_fusion_size": 999}
    compiled = torch.compile(many_rows_and_blocks, backend="inductor_safe", options=options)
    compiled(x)
    threading.stack_size(192 * 1024)
    with decisions.listening(all_threads=True) as heard:
        assert_same_bits(in_a_thread(lambda: compiled(x)), many_rows_and_blocks(x))
    return not heard


def test_so_does_a_kernel_of_the_inductor_engine():
    assert in_a_process(inductors_on_a_small_stack)


def where_inductors_files_go():
    loaded, load = [], build.KernelCache._load_library
    build.KernelCache._load_library = lambda path, key: loaded.append(path) or load(path, key)
    torch.compile(light, backend="inductor_safe", options={"engine": "inductor"})(torch.ones(9))
    return loaded


@pytest.mark.parametrize("limit", ["2048", "8"])
def test_the_inductor_engine_loads_from_the_cache_and_keeps_to_its_limit(empty, limit):
    """The temporary folder may be mounted `noexec`."""
    loaded = empty.run(where_inductors_files_go, INDUCTOR_SAFE_CACHE_MIB=limit)
    assert loaded and all(path.startswith(str(empty.ours)) for path in loaded)
    headers = list(empty.cache.parent.rglob("*.[gp]ch"))
    assert [path.is_relative_to(empty.ours) for path in headers] == [True] * (limit == "2048")


def split_or_multiplied(x, weight):
    return *split_by_threads(x), x @ weight, F.layer_norm(x, x.shape[1:]).mean()


@needs_openmp
def test_kernels_add_as_aten_does_inside_a_parallel_region():
    args, failures = (values(211, 1003), values(1003, 64)), []

    @ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    def task(first, last, _):
        try:
            if first == 0:
                program.check(*args)
                failures.append(None)
        except BaseException as error:
            failures.append(error)

    with threads(2):
        program = Fused(split_or_multiplied, *args)
        program.check(*args)
        environment.libtorch().torch_parallel_for(*map(ctypes.c_int64, (0, 2, 1)), task, None)
    assert failures == [None]


def flushing_everywhere():
    torch.set_num_threads(2)
    torch.set_flush_denormal(True)
    checked(light)(torch.ones(8))
    with plain_eager():
        torch.ones(1 << 20).sum()
    halves = torch.full((1 << 20,), torch.finfo(torch.float32).smallest_normal) * 0.5
    return int(halves.view(torch.int32).count_nonzero())


def test_compiling_leaves_every_thread_flushing_denormals(empty):
    assert empty.run(flushing_everywhere) == 0


@needs_openmp
def test_a_job_has_its_callers_thread_count_and_not_the_last_one_set():
    with threads(3):
        in_a_thread(lambda: torch.set_num_threads(1))
        assert jobs.run(lambda: jobs.run(torch.get_num_threads)) == 3


def forks_during(stage):
    """Another thread stands still in the middle of its first call."""
    owner, name = {
        "dynamo": (torch._dynamo.output_graph.OutputGraph, "create_node"),
        "recording": (tracing._Trace, "_record_forward"),
        "building": (library, "_from_folder"),
        "checking": (per_graph.CheckedGraph, "_check"),
    }[stage]
    original, arrived, may_go = getattr(owner, name), threading.Event(), threading.Event()

    def stand_still(*args, **options):
        setattr(owner, name, original)
        arrived.set()
        may_go.wait()
        return original(*args, **options)

    setattr(owner, name, stand_still)
    compiled, x = checked(program), torch.rand(999)
    threading.Thread(target=compiled, args=(x, x)).start()
    assert arrived.wait(PATIENCE)
    if (child := os.fork()) == 0:
        signal.alarm(PATIENCE // 2)
        os._exit(0 if torch.equal(compiled(x, x), program(x, x)) else 1)
    may_go.set()
    return os.waitpid(child, 0)[1]


@pytest.mark.parametrize("stage", ["dynamo", "recording", "building", "checking"])
def test_a_child_inherits_no_held_lock(warm, stage):
    assert warm.run(forks_during, stage) == 0
