"""Turns a function that returns a program and its arguments into a test of that program."""

import functools

from tools.comparison import compare


def case(source=None, *, raises=False, only_aten=False, declines=False, **compile_options):
    """`source` names the public report. The options go to `torch.compile`.

    A kernel must run, unless the case is about ops that have no form and so run `only_aten`. No
    kernel may decline a call, unless the case is about values that it `declines`.
    """

    def as_test(build):
        @functools.wraps(build)
        def test():
            outcome = compare(build, **compile_options)
            assert outcome.difference is None, source
            assert outcome.eager_raised == raises
            assert outcome.compiled_graphs and not outcome.eager_graphs
            assert outcome.how_it_ran == "fused" or only_aten
            assert outcome.declined == declines

        return test

    return as_test
