"""Torch's own settings, changed between the calls of one compiled function."""

import contextlib
import ctypes
import platform
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from inductor_safe import decisions
from inductor_safe.host import jobs
from inductor_safe.testing import assert_same_bits


@contextlib.contextmanager
def changed(get, put, value):
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


threads = partial(changed, torch.get_num_threads, torch.set_num_threads)
default_dtype = partial(changed, torch.get_default_dtype, torch.set_default_dtype)
flushing = partial(changed, lambda: False, torch.set_flush_denormal, True)
deterministic = partial(
    changed, torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True
)


def results(function, args):
    outputs = function(*args)
    roots = [output for output in outputs if output.requires_grad]
    leaves = [arg for arg in args if arg.requires_grad]
    seeds = [root.detach().clone() for root in roots]
    tensors = [*outputs, *(torch.autograd.grad(roots, leaves, seeds) if roots else ())]
    return tensors, [(t.stride(), t.is_inference(), t.requires_grad) for t in tensors]


def assert_follows(settings, program, *args):
    """Each setting is entered in turn, with the first again at the end. Returns eager's results."""
    compiled, seen = torch.compile(program, backend="inductor_safe"), []
    with decisions.listening() as heard:
        for setting in [*settings, settings[0]]:
            with setting():
                seen.append(results(program, args))
                actual = results(compiled, args)
            assert_same_bits(actual, seen[-1])
    assert not [decision for decision in heard if isinstance(decision, decisions.EagerGraph)]
    assert any(getattr(decision, "kernels", None) for decision in heard)
    return seen


def assert_it_matters(seen):
    with pytest.raises(AssertionError):
        for later in seen[1:]:
            assert_same_bits(later, seen[0])


def in_both_orders(setting):
    orders = [[contextlib.nullcontext, setting], [setting, contextlib.nullcontext]]
    return pytest.mark.parametrize("settings", orders, ids=["off first", "on first"])


@pytest.mark.parametrize("counts", [(1, 2, 3), (4, 1)])
def test_the_number_of_threads(counts):
    def program(x):
        sums = (x * x + x).sum(), (x * 3).sum(), (x - 0.1).mean()
        return *sums, torch.sigmoid(x * 2) * x, (x * 3).mean(0)

    settings = [partial(threads, count) for count in counts]
    assert_it_matters(assert_follows(settings, program, torch.randn(301, 467).requires_grad_()))


@in_both_orders(flushing)
@pytest.mark.parametrize(("count", "length"), [(1, 999), (2, 20_001), (3, 70_001), (3, 200_003)])
def test_flushing_denormals(settings, count, length):
    """The setting belongs to the calling thread, so eager's other threads keep their denormals."""

    def program(x):
        small = x * 0.5 + x
        return small, small.bool(), x > 0, (small * 2).sum(), (x.bfloat16() * 2).float(), x.relu()

    with threads(count):
        x = torch.randn(length) * 1e-38
        torch.ones(1 << 20).sum()  # a thread that starts later would inherit the setting
        assert_it_matters(assert_follows(settings, program, x))


@pytest.mark.quick
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the modes' numbers are x86's")
@pytest.mark.parametrize("engine", ["native", "inductor"])
def test_rounding_other_than_to_nearest(engine):
    def program(x):
        return x.abs().sqrt(), x.abs().log(), x.abs().exp(), x.abs().sigmoid()

    libm, x = ctypes.CDLL("libm.so.6"), torch.randn(99)
    compiled = torch.compile(program, backend="inductor_safe", options={"engine": engine})
    for mode in (0, 0x400, 0x800, 0xC00):
        with changed(libm.fegetround, libm.fesetround, mode):
            actual, expected = compiled(x), program(x)
            assert jobs.run(libm.fegetround) == 0  # or the self-check would switch forms off
        assert_same_bits(actual, expected)


@in_both_orders(partial(changed, torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled, False))
def test_onednn_off(settings):
    def program(x, weight):
        return (F.gelu(F.conv2d(x, weight) * 2 + 1) * 3,)

    args = torch.randn(2, 8, 19, 19).requires_grad_(), torch.randn(8, 8, 3, 3).requires_grad_()
    assert_follows(settings, program, *args)


@pytest.mark.parametrize(
    "switch",
    [lambda on: setattr(torch.backends.mkldnn, "enabled", on), torch._C._set_mkldnn_enabled],
    ids=["attribute", "setter"],
)
def test_onednn_switched_inside_the_function(switch):
    def program(x):
        first = F.gelu(x * 2) * 2
        switch(False)
        second = F.gelu(x * 2) * 2
        switch(True)
        return first, second

    x = torch.randn(33, 101)
    assert_same_bits(torch.compile(program, backend="inductor_safe")(x), program(x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_default_dtype(dtype):
    def program(x, counts):
        return counts / 7 * 0.1, torch.full((99,), 0.1) * x + x, torch.where(x > 0, 0.1, 0.3) * 3

    settings = [partial(default_dtype, dtype), contextlib.nullcontext]
    assert_it_matters(assert_follows(settings, program, torch.randn(99), torch.arange(99)))


@in_both_orders(torch.inference_mode)
def test_inference_mode(settings):
    def program(x, weight):
        return ((x * weight + 1).softmax(-1) * x,)

    args = torch.randn(7, 99), torch.randn(99).requires_grad_()
    assert_it_matters(assert_follows(settings, program, *args))


@in_both_orders(deterministic)
def test_deterministic_algorithms(settings):
    def program(x, places):
        return x[places] * 2 + 1, torch.zeros(9).index_put((places,), x * x + x, accumulate=True)

    assert_follows(settings, program, torch.randn(99).requires_grad_(), torch.randint(9, (99,)))


def test_deterministic_algorithms_fill_new_memory():
    def program(x):
        return (torch.empty_like(x) * 2 + x,)

    with deterministic():
        assert torch.compile(program, backend="inductor_safe")(torch.ones(99))[0].isnan().all()
