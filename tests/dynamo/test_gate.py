"""Each entry of the list agrees with CPython. `tools/fuzz_programs.py` tries more arguments."""

import random

import pytest
import torch

from inductor_safe import LimitWarning
from inductor_safe.dynamo.gate.faithful import FAITHFUL
from tools import random_calls
from tools.comparison import without_kernels
from tools.fuzz_programs import judge, program_that_calls, table_only

ENTRIES = [*FAITHFUL, *random_calls.SYNTAX]
_GROUP = 4


@pytest.mark.parametrize("start", range(0, len(ENTRIES), _GROUP), ids=ENTRIES[::_GROUP])
def test_entries_agree_with_cpython(start):
    program = program_that_calls(ENTRIES[start : start + _GROUP], random.Random(start), errors=0)
    assert (verdict := judge(program, table_only)).startswith("same"), f"{program}\n{verdict}"


def test_an_entry_that_is_not_faithful_is_found(monkeypatch):
    monkeypatch.setitem(FAITHFUL, "slice", lambda *_: True)
    programs = (program_that_calls(["slice"], random.Random(seed), errors=1) for seed in range(20))
    assert any(judge(program, table_only).startswith("silent") for program in programs)


def test_what_is_not_listed_warns_where_the_graph_may_not_break():
    def run(x):
        return x + hash("a") % 1

    with pytest.warns(LimitWarning, match="`hash"):
        torch.compile(run, backend=without_kernels, fullgraph=True)(torch.ones(2))
