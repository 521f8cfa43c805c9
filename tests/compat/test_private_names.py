"""Private names of torch come in through `compat`, and a missing one is never silent."""

import ast
import subprocess
import sys
import warnings

import pytest
import torch

from inductor_safe import compat
from inductor_safe.backend import Backend
from inductor_safe.decisions import Cause
from inductor_safe.host import environment


def dotted_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def is_private(name):
    first, *rest = name.split(".")
    hidden = (p == "experimental" or (p.startswith("_") and not p.endswith("__")) for p in rest)
    return first == "torch" and rest[:1] != ["ops"] and any(hidden)


@pytest.mark.quick
def test_only_compat_names_private_parts_of_torch():
    found = {
        (path.parent.name == "compat", path.name, name)
        for path in environment.PACKAGE.rglob("*.py")
        for name in dotted_names(ast.parse(path.read_text()))
        if is_private(name)
    }
    assert [where for is_compat, *where in found if not is_compat] == []
    assert (True, "core.py", "torch._C._set_conj") in found


def run(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


REWRITTEN_BY_DYNAMO = """
def step(x, a, b):
    return x.clone().addcmul_(a, b, value=0.3)

def outer(x, a, b):
    return step(x, a, b).addcdiv_(a, b, value=0.7)

inputs = torch.randn(3, 999)
for _ in range(2):
    torch.compiler.reset()
    compiled = torch.compile(outer, backend="inductor_safe")
    assert torch.equal(compiled(*inputs), outer(*inputs))
torch.compiler.reset()
assert not torch.equal(torch.compile(outer, backend="eager")(*inputs), outer(*inputs))
"""


@pytest.mark.parametrize(
    "hook", ["_C._storage_address", "_dynamo.variables.BuiltinVariable._call_min_max_binary"]
)
def test_without_a_hook_the_users_own_function_runs_with_one_warning(hook):
    done = run(f"import torch, torch._dynamo\ndel torch.{hook}\n{REWRITTEN_BY_DYNAMO}")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(f"runs a graph eagerly: {Cause.UNSUPPORTED_TORCH.value}") == 1
    assert hook.rpartition(".")[2] in done.stderr


def test_a_broken_import_of_our_own_is_an_error():
    done = run(
        "import sys, torch\n"
        "sys.modules['inductor_safe.capture.tracing'] = None\n"
        "torch.compile(lambda x: x + 1, backend='inductor_safe')(torch.ones(3))"
    )
    assert done.returncode == 1
    assert "inductor_safe.capture.tracing" in done.stderr.splitlines()[-1]


def test_a_newer_torch_warns_once(monkeypatch):
    monkeypatch.setattr(compat, "NEWEST_TESTED", (2, 9))
    backend = Backend()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.compile(lambda x: x.view(-1), backend=backend)(torch.ones(3))
        torch.compile(lambda x: x.view(-1, 1), backend=backend)(torch.ones(3))
    assert sum("is newer than 2.9" in str(warning.message) for warning in caught) == 1
