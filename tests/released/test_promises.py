"""Programs keep working, and stored data keeps opening. `stored/` was written by 13ea819."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from inductor_safe.tensors.bits import same_bits
from inductor_safe.verification.reports import repro_script

HERE = Path(__file__).parent
STORED = HERE / "stored"


def fields(value, path=""):
    """Every value in a JSON document, by its path."""
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in fields(item, f"{path}/{key}").items()}


def test_a_released_program_runs_and_its_report_keeps_every_field(tmp_path):
    variables = {k: v for k, v in os.environ.items() if not k.startswith("INDUCTOR_SAFE")}
    command = [sys.executable, HERE / "program.py", tmp_path]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    then, now = (fields(json.loads((f / "report.json").read_text())) for f in (STORED, tmp_path))
    assert then["/version"] == 1
    lasting = [path for path in then if not path.endswith(("/file", "/line", "/torch", "/version"))]
    assert len(lasting) > 30
    assert {path: now[path] for path in lasting} == {path: then[path] for path in lasting}
    assert then.keys() <= now.keys()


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
