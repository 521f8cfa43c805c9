import pytest
import torch

from inductor_safe import selfcheck
from inductor_safe.cli import main
from inductor_safe.engines.native import SELF_CHECK
from inductor_safe.errors import BuildError


def facts(capsys):
    lines = capsys.readouterr().out.splitlines()
    return {name: text.strip() for name, _, text in (line.partition("  ") for line in lines)}


def test_a_healthy_machine(capsys, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CPP_ENABLE_UNSAFE_MATH_OPT_FLAG", "1")
    assert main(["doctor"]) == 0
    shown = facts(capsys)
    assert shown["torch"].startswith(torch.__version__)
    assert "-ffp-contract=off" in shown["flags"]
    assert "UNSAFE_MATH_OPT_FLAG=1" in shown["dangerous switches"]
    assert (shown["flush-to-zero"], shown["test kernel"]) == (
        "off",
        "built, and gives eager's bits",
    )


def test_flush_to_zero_is_noticed(capsys):
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush denormals")
    try:
        main(["doctor"])
    finally:
        torch.set_flush_denormal(False)
    assert facts(capsys)["flush-to-zero"] == "on"


def test_a_failed_build_exits_1_and_the_rest_is_still_shown(capsys, monkeypatch):
    def fail(*args, **kwargs):
        raise BuildError("no compiler here")

    monkeypatch.setattr("inductor_safe.execution.compile_graph", fail)
    assert main(["doctor"]) == 1
    shown = facts(capsys)
    assert (shown["test kernel"], shown["flush-to-zero"]) == ("FAILED: no compiler here", "off")


def test_full_lists_the_forms_that_are_switched_off(capsys, monkeypatch):
    off = selfcheck.Verdict("aten.lerp", torch.float32, None, "3 of 9 differ")
    monkeypatch.setattr(SELF_CHECK, "check_every_form", lambda: [off])
    monkeypatch.setattr("inductor_safe.forms.estimates.gain", lambda _: 1.0)
    assert main(["doctor", "--full"]) == 0
    assert "aten.lerp on torch.float32 is left to ATen: 3 of 9 differ" in capsys.readouterr().out
