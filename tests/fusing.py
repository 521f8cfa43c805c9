"""Ways to run a function through our kernels, and be sure that kernels are what ran."""

import contextlib
import copy

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from inductor_safe.decisions import CompiledGraph, KernelDeclined, listening
from inductor_safe.engines.native import SELF_CHECK
from inductor_safe.engines.native.codegen.program import build_program
from inductor_safe.engines.native.lowering.plan import plan_graph
from inductor_safe.forms import BY_NAME
from inductor_safe.host.plain_eager import plain_eager
from inductor_safe.selfcheck.samples import sample
from inductor_safe.testing import assert_same_bits


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def values(*shape, dtype=torch.float32):
    return (torch.randn(shape) * 2.0 ** torch.randint(-3, 4, shape)).to(dtype)


def hard(*shape, dtype=torch.float32):
    """With a few zeros, denormals, extremes and NaNs."""
    return sample("hard", dtype, torch.Size(shape).numel(), 0).view(shape)


def skip_if_off(*names, dtype=torch.float32):
    """For forms that follow ATen's compiler so closely that another build may switch them off."""
    with plain_eager():
        verdicts = SELF_CHECK.variants([(BY_NAME[name], dtype) for name in names])
    if off := [form.name for (form, _), found in verdicts.items() if isinstance(found, str)]:
        pytest.skip(f"the self-check has switched off {off}")


def short_names(ops):
    return [op.name.removeprefix("aten.").split(".")[0] for op in ops]


class Fused:
    """A function of tensors, traced without Dynamo. With `dynamic`, one build serves all sizes."""

    def __init__(self, fn, *examples, dynamic=False, aten_calls=()):
        self.fn = lambda *args: tree_leaves(fn(*args))
        module = make_fx(self.fn, tracing_mode="symbolic" if dynamic else "fake")(*examples)
        with plain_eager():
            plan = plan_graph(module.graph, SELF_CHECK.variants, fuse_lone_ops=True)
            self.program = build_program(plan, module, "inference")
        decisions = self.program.decisions
        assert short_names(call.op for call in decisions.aten_calls) == list(aten_calls), decisions
        self.kernels = [short_names(kernel.ops) for kernel in decisions.kernels]
        assert self.kernels

    def check(self, *args, declines=False):
        eager_args, our_args = copy.deepcopy(args), copy.deepcopy(args)
        with listening() as heard:
            actual = self.program(list(our_args))
        expected = self.fn(*eager_args)
        assert_same_bits((list(actual), our_args), (expected, eager_args))
        assert [x.stride() for x in actual] == [x.stride() for x in expected]
        assert any(isinstance(decision, KernelDeclined) for decision in heard) == declines


def fused(fn, *args, **options):
    """Asserts that kernels give eager's bits, and returns the ops of each kernel."""
    program = Fused(fn, *args, **options)
    program.check(*args)
    return program.kernels


def compiled(fn, *args, **options):
    """The same through `torch.compile`. Returns the decisions about its one graph."""
    eager_args, our_args = copy.deepcopy(args), copy.deepcopy(args)
    with listening() as heard:
        actual = torch.compile(fn, backend="inductor_safe", fullgraph=True, **options)(*our_args)
    assert_same_bits((actual, our_args), (fn(*eager_args), eager_args))
    (graph,) = heard
    assert isinstance(graph, CompiledGraph)
    return graph
