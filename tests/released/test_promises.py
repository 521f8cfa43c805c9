"""Programs keep working, and stored data keeps opening.

13ea819 wrote the report and the repro in `stored/`, and e4f7997 the package and `diff.json`.
"""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import inductor_safe
from inductor_safe.errors import PackageError
from inductor_safe.host.determinants import package_facts
from inductor_safe.tensors.bits import same_bits
from inductor_safe.verification.reports import repro_script
from tests.released.later_program import Scorer, rows

HERE = Path(__file__).parent
STORED = HERE / "stored"


def fields(value, path=""):
    """Every value in a JSON document, by its path."""
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in fields(item, f"{path}/{key}").items()}


@pytest.mark.parametrize(
    ("program", "report", "count"),
    [("program.py", "report.json", 30), ("later_program.py", "diff.json", 15)],
)
def test_a_released_program_runs_and_its_report_keeps_every_field(tmp_path, program, report, count):
    variables = {k: v for k, v in os.environ.items() if not k.startswith("INDUCTOR_SAFE")}
    command = [sys.executable, HERE / program, tmp_path]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    then, now = (fields(json.loads((f / report).read_text())) for f in (STORED, tmp_path))
    assert then["/version"] == 1
    lasting = [path for path in then if not path.endswith(("/file", "/line", "/torch", "/version"))]
    assert len(lasting) > count
    assert {path: now[path] for path in lasting} == {path: then[path] for path in lasting}
    assert then.keys() <= now.keys()


def test_a_released_package_opens_wherever_it_did():
    """It was built beside torch 2.13.0+cpu, on x86 with AVX-512 and oneDNN's bfloat16."""
    try:
        loaded = inductor_safe.aoti_load_package(STORED / "scorer.pt2")
    except PackageError as error:
        facts = re.findall(r"\n  (.+?): built for", str(error))
        assert facts and set(facts) <= stored_facts().keys(), error
        assert any(package_facts()[fact] != stored_facts()[fact] for fact in facts)
        return
    for x in (rows(1), rows(8), rows(301)):
        assert same_bits(loaded(x, shift=0.5), Scorer()(x, shift=0.5))
    with pytest.raises(PackageError, match=r"exported for shift=0\.5"):
        loaded(x, shift=1.5)


def stored_facts():
    with zipfile.ZipFile(STORED / "scorer.pt2") as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("wrapper_metadata.json"))
        return json.loads(json.loads(archive.read(name))["inductor_safe"])["facts"]


@pytest.mark.quick
def test_a_released_repro_opens_and_runs(tmp_path, monkeypatch, capsys):
    shutil.copy(STORED / "repro.pt", tmp_path)
    script = shutil.copy(STORED / "repro.py.txt", tmp_path / "repro.py")
    monkeypatch.setattr(sys, "argv", ["repro.py", "inductor_safe"])
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(script), run_name="__main__")
    assert "inductor_safe agrees with eager" in capsys.readouterr().out


@pytest.mark.quick
@pytest.mark.parametrize(
    "dtype", [torch.half, torch.bfloat16, torch.double, torch.cfloat, torch.int]
)
def test_a_repros_own_comparer_agrees_with_the_packages(dtype):
    """A repro stands alone, so it cannot import `same_bits`."""
    values = [0.0, -0.0, 1.0, 1.001, -1.0, 1e-7, 1e-40, torch.inf, torch.nan, -torch.nan]
    tensors = list(torch.tensor(values, dtype=torch.double).to(dtype))
    for a in tensors:
        assert [not repro_script.difference(a, b) for b in tensors] == [
            same_bits(a, b) for b in tensors
        ]
