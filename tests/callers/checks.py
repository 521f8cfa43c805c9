"""A caller's code is run as it is and compiled, with the settings that a new user has."""

import torch

from inductor_safe import decisions
from inductor_safe.kernels.families import FAMILIES
from inductor_safe.testing import assert_same_bits

# The run-time check is on, as by default, but may not hide a fault by falling back.
OURS = {"backend": "inductor_safe", "options": {"verify": "first", "on_mismatch": "raise"}}


def assert_same_when_compiled(run, *roles):
    """`run(compiling)` returns tensors. Graphs of these roles must be fused."""
    torch.manual_seed(0)
    expected = run(False)
    torch.manual_seed(0)
    with decisions.listening() as heard:
        actual = run(True)
    assert_same_bits(actual, expected)
    # A tuned kernel hands a sum of zeros to ATen until it has learnt eager's sign for them.
    tuned = tuple(f"{family.family}_" for family in FAMILIES)
    left = [str(d) for d in heard if isinstance(d, decisions.EagerGraph | decisions.KernelDeclined)]
    left = [text for text in left if not text.startswith(tuned)]
    assert not left, left  # a spawned worker's assertions are not rewritten
    graphs = [graph for graph in heard if isinstance(graph, decisions.CompiledGraph)]
    assert {graph.role for graph in graphs if graph.kernels} >= {*roles}
    return graphs


def maybe_compiled(function, compiling, **options):
    return torch.compile(function, **OURS, **options) if compiling else function
