"""A user's program, written against commit e4f7997. Every later commit must run it unchanged.

It writes a report of `diff` and a package into the folder that it is given.
"""

import json
import os
import sys
import warnings
from pathlib import Path

import torch

import inductor_safe
from inductor_safe import errors
from inductor_safe.cli import main
from inductor_safe.testing import assert_same_bits

LATE_HOOK = """import torch
model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.ReLU())
forward = torch.compile(model)
forward(torch.ones(2))
model[0].register_forward_hook(lambda module, args, output: output * 2)
forward(torch.ones(2))
"""


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.linspace(-2, 2, 37))

    def forward(self, x, *, shift):
        return (x * self.scale + shift).softmax(-1)


def rows(count):
    return torch.linspace(-3, 3, count * 37).view(count, 37)


def the_commands():
    Path("late_hook.py").write_text(LATE_HOOK)
    assert main(["diff", "--backend", "eager", "--json", "diff.json", "late_hook.py"]) == 1
    assert json.loads(Path("diff.json").read_text())["parting"]["call"] == 2
    assert main(["check", "--graphs-only", "--backend", "eager", "late_hook.py"]) == 0
    assert main(["cache"]) == 0


def the_package():
    model, sizes = Scorer(), {"x": {0: torch.export.Dim("rows")}, "shift": None}
    exported = torch.export.export(model, (rows(8),), {"shift": 0.5}, dynamic_shapes=sizes)
    path = inductor_safe.aoti_compile_and_package(
        exported, package_path="scorer.pt2", inductor_configs={"cpp.min_chunk_size": 1024}
    )
    loaded = inductor_safe.aoti_load_package(path, run_single_threaded=False)
    assert_same_bits(loaded(rows(5), shift=0.5), model(rows(5), shift=0.5).detach())


def the_fallbacks():
    assert issubclass(inductor_safe.LimitWarning, RuntimeWarning)
    for kind in (errors.PackageError, errors.FallbackError, errors.UnsupportedTorchError):
        assert issubclass(kind, errors.InductorSafeError)
    options = {"on_fallback": "raise", "engine": "native", "freezing": True}
    double = torch.compile(lambda x: x * 2 + 1, backend="inductor_safe", options=options)
    assert_same_bits(double(rows(2)), rows(2) * 2 + 1)
    try:
        double(rows(2).to("meta"))
    except errors.FallbackError as error:
        assert "CPU" in str(error.decision)
    else:
        raise AssertionError("no FallbackError")
    report = inductor_safe.verify(lambda x: x * 2 + 1, (rows(2),), order=False)
    assert report.counts == {"compared": 1, "eager": 0, "unchecked": 0}


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    warnings.simplefilter("error", errors.MismatchWarning)
    for part in (the_commands, the_package, the_fallbacks):
        part()
