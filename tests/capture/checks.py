"""Assertions shared by the tests of `capture`. They use no kernels, so a failure is capture's."""

import torch

from inductor_safe import execution
from inductor_safe.decisions import CompiledGraph, listening
from inductor_safe.testing import assert_same_bits
from tools.comparison import AnyEngine, OpByOp, compare, without_kernels


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def assert_compiled_exactly(build, *, raises=False, **options):
    outcome = compare(build, kernels=False, **options)
    assert outcome.difference is None
    assert outcome.eager_raised == raises
    assert not outcome.eager_graphs
    assert outcome.compiled_graphs or raises
    return outcome


def assert_left_to_eager(build, reason, **options):
    outcome = compare(build, kernels=False, **options)
    assert outcome.difference is None
    assert not outcome.eager_raised
    assert [reason in graph.reason.detail for graph in outcome.eager_graphs] == [True]


def compiled(function, **options):
    return torch.compile(function, backend=without_kernels, **options)


def assert_same_in_both(run):
    """`run(wrap)` does something with `wrap(function)`, and returns tensors."""
    torch.manual_seed(0)
    expected = run(lambda function, **_: function)
    torch.manual_seed(0)
    with listening() as heard:
        actual = run(compiled)
    assert_same_bits(actual, expected)
    assert any(isinstance(decision, CompiledGraph) for decision in heard)
    return heard


def aten_graphs(function, *args, **options):
    """The graphs that one call, and its backward pass if it has one, hands to the compiler."""
    graphs = {}

    def keep(graph, role):
        graphs[role] = graph.graph
        return OpByOp(graph, role)

    result = torch.compile(function, backend=backend_with(keep), **options)(*args)
    if getattr(result, "requires_grad", False):
        result.backward(torch.ones_like(result))
    return graphs


def backend_with(compile_aten, *, raise_on_failure=True):
    def backend(graph, example_inputs):
        return execution.compile_graph(
            graph,
            example_inputs,
            engine=AnyEngine(compile_aten),
            inductor_options={},
            raise_on_failure=raise_on_failure,
        )

    backend.keeps_eager_bits = True
    return backend


def calls(graph):
    return [node.target.__name__ for node in graph.nodes if node.op == "call_function"]
