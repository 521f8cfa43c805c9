import json
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

from inductor_safe import MismatchError, verify
from inductor_safe.errors import InductorSafeError
from tests.verification.planted import faulty, line_of, named, next_float, wrong_gradient

# Runs a repro script in which a planted backend stands in for the one it was saved with.
RUN_REPRO = """
import runpy, sys, torch
from tests.verification.planted import *
torch._dynamo.register_backend({backend}, name="planted")
for name in [name for name in sys.modules if name.startswith("inductor_safe")]:
    sys.modules[name] = None
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def wave(x):
    return x.sin() * 3


@pytest.fixture
def report():
    backend = faulty(lambda t: t / 0 * 0, named("sin"))
    return verify(wave, (torch.zeros(2),), backend=backend)


def test_text(report):
    line = line_of(wave, "sin")
    assert str(report).splitlines() == [
        "Backend planted differs from eager (1 graph).",
        "  result: NaN, 2 of 2 elements differ; at [0] expected 0.0, got nan",
        "",
        f"The graph at {__file__}:{line} differs from eager",
        "  output 0: NaN, 2 of 2 elements differ; at [0] expected 0.0, got nan",
        "  Ops that depart when they are fed eager's inputs, gravest first:",
        "    sin (forward)",
        f"      {__file__}:{line}: return x.sin() * 3",
        "      NaN, 2 of 2 elements differ",
        "      at [0] expected 0.0, got nan",
    ]


def test_json_is_strict_and_versioned(report):
    data = json.loads(report.to_json(), parse_constant=pytest.fail)
    assert (data["version"], data["ok"], data["status"]) == (1, False, "differs")
    (culprit,) = data["graphs"][0]["culprits"]
    assert culprit["sources"][0]["line"] == line_of(wave, "sin")
    assert (culprit["difference"]["kind"], culprit["difference"]["actual"]) == ("nan", "nan")


def test_the_error_survives_a_trip_between_processes(report):
    assert str(pickle.loads(pickle.dumps(MismatchError(report)))) == str(report)


def test_a_repro_overwrites_nothing(report, tmp_path):
    (tmp_path / "repro.pt").write_text("mine")
    scripts = [report.save_repro(tmp_path).name, report.save_repro(str(tmp_path)).name]
    assert scripts == ["repro_2.py", "repro_3.py"]
    assert (tmp_path / "repro.pt").read_text() == "mine"


def test_a_passing_report_has_no_repro(tmp_path):
    with pytest.raises(InductorSafeError, match="nothing to reproduce"):
        verify(wave, (torch.zeros(2),), backend="eager").save_repro(tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("spoil", "shown"), [(next_float, "output 0: "), (wrong_gradient, "gradient of input 0: ")]
)
def test_a_repro_shows_the_difference_and_keeps_names_as_text(tmp_path, request, spoil, shown):
    class Quoting(nn.Module):
        def forward(self, x):
            return x.clamp(max=torch.inf)  # """ ''' \N{ \\ é

    model = nn.Sequential()
    model.add_module('a"""\nraise SystemExit(9) #', Quoting())
    report = verify(
        model, (torch.randn(7, requires_grad=True),), backend=faulty(spoil, named("clamp"))
    )
    script = report.save_repro(tmp_path / "deep" / "folder")
    program = RUN_REPRO.format(backend=f"faulty({spoil.__name__}, named('clamp'))")
    done = subprocess.run(
        [sys.executable, "-c", program, script],
        capture_output=True,
        text=True,
        cwd=request.config.rootpath,
    )
    assert (done.returncode, shown in done.stdout) == (1, True), done.stdout + done.stderr


def test_a_repro_passes_under_an_exact_backend(report, tmp_path):
    done = subprocess.run([sys.executable, report.save_repro(tmp_path), "eager"])
    assert done.returncode == 0
