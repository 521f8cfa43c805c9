import os
import subprocess
import sys

import pytest
import torch

from inductor_safe import decisions, toggle


@pytest.fixture
def start_with(monkeypatch):
    def start(value):
        monkeypatch.setenv("INDUCTOR_SAFE", value)
        monkeypatch.setattr(torch, "compile", torch.compile)
        toggle.autoload()

    return start


def uses_ours(compiled):
    with decisions.listening() as heard:
        compiled(torch.ones(3))
    return bool(heard)


def double(x):
    return x * 2


def compiled_in_place():
    module = torch.nn.Linear(3, 3)
    holder = type("Holder", (torch.nn.Module,), {"forward": lambda self, x: module(x)})()
    holder.compile()
    return holder


@pytest.mark.parametrize(
    "build",
    [
        lambda: torch.compile(double),
        lambda: torch.compile(double, backend="inductor", mode="reduce-overhead"),
        lambda: torch.compile(backend="inductor", options={"max_autotune": True})(double),
        lambda: torch.compile(model=double, backend=torch._dynamo.lookup_backend("inductor")),
        lambda: torch.compiler.compile(double),
        compiled_in_place,
    ],
)
def test_every_way_to_ask_for_inductor_gets_our_backend(start_with, build):
    start_with("1")
    assert uses_ours(build())


def test_other_backends_and_fullgraph_are_respected(start_with):
    start_with("1")
    assert not uses_ours(torch.compile(double, backend="eager"))
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda x: print(x + 1), fullgraph=True)(torch.ones(1))


def test_compile_can_be_called_inside_a_compiled_function(start_with):
    start_with("1")
    assert uses_ours(torch.compile(lambda x: torch.compile(double)(x) + 1))


@pytest.mark.parametrize("value", ["", "0", " Off"])
def test_torch_is_left_alone_unless_the_switch_is_on(start_with, value):
    original = torch.compile
    start_with(value)
    assert torch.compile is original


def test_a_bad_value_is_reported_by_the_first_compilation(start_with):
    start_with("maybe")
    compiled = torch.compile(double)
    with pytest.raises(RuntimeError, match="INDUCTOR_SAFE='maybe' is not valid"):
        compiled(torch.ones(1))


def run(program, **variables):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_an_unchanged_script_gets_our_backend_and_logs_its_decisions():
    program = "from torch import compile, ones; compile(lambda x: x + 1)(ones(3))"
    done = run(program, INDUCTOR_SAFE="1", TORCH_LOGS="+inductor_safe")
    assert (done.returncode, "inference graph" in done.stderr) == (0, True), done.stderr


def test_importing_stays_light():
    done = run(
        "import sys, inductor_safe; assert 'torch' not in sys.modules; import torch;"
        "print(*sorted(n for n in sys.modules if n.startswith(('inductor_safe', 'torch._dynamo'))))"
    )
    assert done.stdout.split() == ["inductor_safe", "inductor_safe.errors", "inductor_safe.toggle"]
