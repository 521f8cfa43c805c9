"""A user's program, written against commit 13ea819. Every later commit must run it unchanged."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import inductor_safe
from inductor_safe import errors
from inductor_safe.cli import main
from inductor_safe.testing import assert_matches_eager, assert_same_bits

FOLDER = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp())
X = torch.linspace(-3, 3, 99)

SCRIPT = """
import sys, torch

def off_by_one(graph, inputs):
    return lambda *args: [out + 1 for out in graph(*args)]

backend = off_by_one if sys.argv[1:] == ["wrong"] else "inductor"
if sys.argv[1:] != ["idle"]:
    torch.compile(lambda x: x * 3 + x, backend=backend)(torch.linspace(-3, 3, 99))
"""


def scale(x, by=3):
    scaled = x * by
    return scaled + x


def adds_wrongly(graph, inputs):
    for node in graph.graph.nodes:
        if getattr(node.target, "__name__", "") == "add":
            node.target = torch.sub
    graph.recompile()
    return graph


@contextlib.contextmanager
def raising(kind):
    caught = []
    try:
        yield caught
    except kind as error:
        caught.append(error)
    assert caught, f"no {kind.__name__}"


def the_backend():
    for arguments in (
        {},
        {"mode": "max-autotune"},
        {"options": {"verify": "order", "on_mismatch": "raise"}},
        {"options": {"verify": " Always ", "on_mismatch": "fallback"}},
        {"options": {"verify": "off", "max_autotune": True, "freezing": False}},
    ):
        torch.compiler.reset()
        assert_same_bits(torch.compile(scale, backend="inductor_safe", **arguments)(X), scale(X))


def the_errors():
    assert issubclass(errors.InductorSafeError, RuntimeError)
    for kind in (errors.BuildError, errors.SettingError, errors.MismatchError):
        assert issubclass(kind, errors.InductorSafeError)
    assert issubclass(errors.SettingError, ValueError)
    assert issubclass(errors.MismatchWarning, RuntimeWarning)
    assert inductor_safe.MismatchError is errors.MismatchError
    for options in ({"on_mismatch": "shrug"}, {"no_such_option": 1}, {"use_fast_math": True}):
        with raising(errors.SettingError):
            inductor_safe.verify(scale, (X,), options=options)
    for name in ("INDUCTOR_SAFE", "INDUCTOR_SAFE_ON_MISMATCH"):
        os.environ[name] = "perhaps"
        with raising(errors.SettingError):
            inductor_safe.explain(scale, (X,))
        del os.environ[name]


def the_reports():
    every_keyword = {"gradients": True, "order": False, "progress": False, "dynamic": False}
    every_keyword |= {"fullgraph": True, "mode": None, "options": None, "backend": "inductor_safe"}
    good = inductor_safe.verify(scale, (X,), {"by": 3}, **every_keyword)
    assert good and good.ok and good.status == "agrees"
    assert inductor_safe.verify(lambda: 1, ()).status == "unverified"

    bad = inductor_safe.verify(scale, (X,), backend=adds_wrongly, progress=False)
    assert (bad.ok, bad.status, bad.backend, bad.problem) == (
        False,
        "differs",
        "adds_wrongly",
        None,
    )
    assert bad.differences and isinstance(bad.notes, tuple)
    (graph,) = bad.graphs
    assert (graph.status, graph.variant, graph.eager_is_unsteady) == ("differs", None, False)
    assert graph.differences[0].where == "output 0" and graph.source.file == __file__
    (culprit,) = graph.culprits
    assert (culprit.ops, culprit.direction, culprit.occurrences) == (("add",), "forward", 1)
    assert (culprit.sources[0].text, culprit.modules) == ("return scaled + x", ())
    assert errors.MismatchError(bad).report is bad
    assert json.loads(bad.to_json())["version"] >= 1
    (FOLDER / "report.json").write_text(bad.to_json())
    assert bad.save_repro(FOLDER) == FOLDER / "repro.py" and (FOLDER / "repro.pt").exists()


def the_helpers():
    assert_matches_eager(scale, (X,), order=False)
    inductor_safe.testing.assert_same_bits({"a": (X, float("nan"))}, {"a": (X, float("nan"))})
    with raising(AssertionError):
        assert_same_bits(torch.tensor(0.0), torch.tensor(-0.0))
    with raising(AssertionError):
        assert_matches_eager(scale, (X,), backend=adds_wrongly, progress=False)
    explanation = inductor_safe.explain(scale, (X,), None, dynamic=False)
    assert "inference graph: 1 kernel, 0 ATen calls" in str(explanation)
    assert len(explanation.decisions[0].kernels) == 1


def command(*words):
    torch.compiler.reset()
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return main([str(word) for word in words])
    except SystemExit as leaving:
        return leaving.code


def the_command():
    script, report = FOLDER / "user_script.py", FOLDER / "check.json"
    script.write_text(SCRIPT)
    assert command("check", "--backend", "inductor_safe", "--json", report, script) == 0
    assert json.loads(report.read_text())["ok"] is True
    assert command("check", script, "wrong") == 1
    assert command("check", script, "idle") == 2
    assert command("check", FOLDER / "missing.py") == 2
    os.chdir(FOLDER)
    assert command("check", "-m", "user_script") == 0
    assert command("doctor") == 0
    assert command("doctor", "--help") == 0
    os.environ["INDUCTOR_SAFE_VERIFY"] = "perhaps"
    assert command("check", script) == 2
    del os.environ["INDUCTOR_SAFE_VERIFY"]


def the_switch():
    code = SCRIPT + "assert 'inductor_safe.backend' in sys.modules"
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"INDUCTOR_SAFE": "1"}, check=True
    )


if __name__ == "__main__":
    warnings.simplefilter("error", errors.MismatchWarning)
    for part in (the_backend, the_errors, the_reports, the_helpers, the_switch, the_command):
        part()
