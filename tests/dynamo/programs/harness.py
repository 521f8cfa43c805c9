"""Turns a whole program into a test. The program gets `wrap`, which stands for `torch.compile`."""

import warnings

import torch

from inductor_safe import LimitWarning
from inductor_safe.compat.core import tree_leaves
from inductor_safe.decisions import listening
from tools.comparison import first_difference, snapshot, without_kernels


def observe(program, wrap):
    torch.manual_seed(0)
    seen = [*tree_leaves(program(wrap)), torch.get_rng_state()]
    return {f"result {index}": snapshot(value) for index, value in enumerate(seen)}


def scenario(source=None, *, may_skip_capture=False, **compile_options):
    """`source` names the public report. The program must be exact, and must not warn."""

    def wrap(function, **options):
        return torch.compile(function, backend=without_kernels, **compile_options, **options)

    def as_test(program):
        def test(caplog):
            expected = observe(program, lambda function, **_: function)
            with listening() as heard, warnings.catch_warnings():
                warnings.simplefilter("error", LimitWarning)
                actual = observe(program, wrap)
            assert (difference := first_difference(expected, actual)) is None, (difference, source)
            assert heard or may_skip_capture, "no graph was captured"
            failures = [message for message in caplog.messages if "Dynamo failed" in message]
            assert not failures, failures

        test.__doc__ = program.__doc__
        return test

    return as_test
