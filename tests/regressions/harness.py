"""Turns a function that returns a program and its arguments into a test of that program."""

import pytest
import torch
from torch._inductor import metrics

from tools.comparison import compare


def _needs_more_of_the_engine(outcome):
    calls = (call for graph in outcome.compiled_graphs for call in graph.aten_calls)
    return any(call.reason.detail.startswith("this engine has no") for call in calls)


def case(
    source=None,
    *,
    raises=False,
    only_aten=False,
    declines=False,
    scalars=False,
    no_graph_from=None,
    **compile_options,
):
    """`source` names the public report. The options go to `torch.compile`.

    A kernel must run, unless the case is about ops that have no form and so run `only_aten`. No
    kernel may decline a call, unless the case is about values that it `declines`. Inductor must
    count a vector kernel, unless the case fuses only `scalars`. From the release `no_graph_from`
    on, Dynamo finds the case's error while it traces, and leaves the call to Python.
    """

    def as_test(build):
        @pytest.mark.parametrize("engine", ["native", "inductor"])
        def test(engine):
            vector_kernels = metrics.generated_cpp_vec_kernel_count
            outcome = compare(build, engine=engine, **compile_options)
            assert outcome.difference is None, source
            assert outcome.eager_raised == raises
            if no_graph_from and torch.__version__ >= no_graph_from:
                assert not outcome.decisions
                return
            assert outcome.compiled_graphs and not outcome.eager_graphs
            is_fused = outcome.how_it_ran == "fused"
            assert is_fused or only_aten or _needs_more_of_the_engine(outcome)
            if engine == "native":
                assert outcome.declined == declines
            else:  # this engine also declines when one of ATen's calls raises
                assert not outcome.declined or declines or raises
                counted = metrics.generated_cpp_vec_kernel_count > vector_kernels
                assert counted == is_fused or scalars

        test.__doc__, test.pytestmark = (
            build.__doc__,
            [*test.pytestmark, *getattr(build, "pytestmark", ())],
        )
        return test

    return as_test
