"""The compiler is missing, fails or is killed."""

import os
from pathlib import Path

import pytest

from tests.environment.runs import HEALTHY, observed, ours

FAULTS = {
    "missing": ({"CXX": "no-such-c++"}, "no-such-c++"),
    "fails": ({"FAULT": "echo 'error: out of registers'; exit 4"}, "failed with status 4"),
    "killed": ({"FAULT": "kill -KILL $$"}, "was killed by SIGKILL"),
    "writes nothing": ({"FAULT": "exit 0"}, "wrote no library"),
    "writes rubbish": (
        {"FAULT": 'while [ "$1" != -o ]; do shift; done; echo rubbish > "$2"; exit 0'},
        "could not load",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_compiler_gives_eager_and_one_warning(warm, fault):
    variables, cause = FAULTS[fault]
    if fault != "missing":  # the libraries of another compiler must not stand in for it
        warm.forget("*.so")
    result = warm.run(**variables)
    assert (result.exact, result.fused) == (True, [])
    assert [cause in warning for warning in result.warnings] == [True]
    assert warm.run() == HEALTHY


def test_a_failure_in_the_self_check_raises_on_request_and_condemns_no_form(empty):
    result = empty.run(INDUCTOR_SAFE_ON_MISMATCH="raise", **FAULTS["fails"][0])
    assert result.error.startswith("BuildError")
    assert "out of registers" in result.error
    assert empty.run() == HEALTHY


def test_a_failure_in_the_backward_pass_alone(empty):
    after_backward_begins = '[ -e "$TMPDIR/backward" ] && exit 4'
    result = empty.run(marking_the_backward_pass, FAULT=after_backward_begins)
    assert (result.exact, result.fused) == (True, ["forward"])
    assert ["failed with status 4" in warning for warning in result.warnings] == [True]
    assert empty.run() == HEALTHY


def marking_the_backward_pass():
    compiled = ours()

    def forward(*args):
        result = compiled(*args)
        Path(os.environ["TMPDIR"], "backward").touch()
        return result

    return observed(forward)
