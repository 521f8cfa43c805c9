import copy
import subprocess
import sys

import pytest
import torch
import torch._inductor
import torch.nn.functional as F

from inductor_safe import decisions
from inductor_safe.backend import inductor_safe
from inductor_safe.tensors.bits import same_bits


def padded_mean(x):
    padded = F.pad(x, (46, 0), value=1.1)
    return padded.mean(0) > padded


@pytest.mark.parametrize("mode", torch._inductor.list_mode_options())
def test_no_mode_weakens_the_promise(mode):
    x = torch.randn(56, 1)
    compiled = torch.compile(padded_mean, backend="inductor_safe", mode=mode)
    assert same_bits(compiled(x), padded_mean(x))


def test_a_bad_option_stops_the_first_compilation():
    compiled = torch.compile(padded_mean, backend="inductor_safe", options={"use_fast_math": True})
    with pytest.raises(RuntimeError, match="use_fast_math=True cannot give eager's bits"):
        compiled(torch.randn(56, 1))


def test_switched_off_it_is_stock_inductor(monkeypatch):
    x = torch.randn(56, 1)
    stock = torch.compile(padded_mean)(x)
    monkeypatch.setenv("INDUCTOR_SAFE", "0")
    assert not inductor_safe.keeps_eager_bits
    with decisions.listening() as heard:
        ours = torch.compile(padded_mean, backend="inductor_safe", options={"verify": "first"})(x)
    assert same_bits(ours, stock)
    assert not heard


ON_WINDOWS = """
import sys, warnings, torch, torch._dynamo
torch.compile(torch.sin, backend="aot_eager")(torch.ones(1))  # torch has loaded all that it needs
sys.platform, sys.modules["grp"], sys.modules["pwd"] = "win32", None, None
import inductor_safe.backend
sys.platform = "linux"
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", RuntimeWarning)
    for function in (lambda x: x * 2, lambda x: x + 1):
        assert torch.compile(function, backend="inductor_safe")(torch.ones(1)) == 2
print(*(warning.message for warning in caught if warning.category is RuntimeWarning), sep="\\n")
"""


def test_windows_gets_one_warning_and_runs_eagerly():
    (warning,) = subprocess.check_output([sys.executable, "-c", ON_WINDOWS], text=True).splitlines()
    assert "this operating system is not supported (no kernels are built on Windows)" in warning


def test_a_copy_of_the_compile_arguments_holds_the_same_backend():
    assert copy.deepcopy({"backend": inductor_safe})["backend"] is inductor_safe
