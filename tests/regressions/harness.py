"""Turns a function that returns a program and its arguments into a test of that program."""

import functools

from tools.comparison import compare


def case(source=None, *, raises=False, may_skip_capture=False, **compile_options):
    """`source` names the public report. The options go to `torch.compile`."""

    def as_test(build):
        @functools.wraps(build)
        def test():
            outcome = compare(build, **compile_options)
            assert outcome.difference is None, source
            assert outcome.eager_raised == raises
            assert not outcome.eager_graphs
            assert outcome.compiled_graphs or raises or may_skip_capture

        return test

    return as_test
