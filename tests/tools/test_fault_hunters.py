"""A slice of the sweep and of the fuzzer, and proof that each notices a fault."""

import dataclasses

import pytest
import torch

from tools import comparison, fuzz, sweep_ops
from tools.plant_faults import ROOT
from tools.planted_faults import FAULTS


@pytest.fixture
def wrong_products(monkeypatch):
    """Programs without kernels add where they should multiply."""
    build = comparison.OpByOp.__init__

    def plant(self, graph, role):
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
            node.target = torch.ops.aten.add.Tensor
        build(self, graph, role)

    monkeypatch.setattr(comparison.OpByOp, "__init__", plant)


def test_a_slice_of_the_sweep(capsys):
    assert sweep_ops.main(["--gradients", "--part", "7/60", "--samples", "4"]) == 0
    assert "0 of " in capsys.readouterr().out.splitlines()[-1]


def test_the_sweep_reports_a_fault(wrong_products, capsys):
    assert sweep_ops.main(["-k", "__rmul__", "--no-kernels", "--samples", "2"]) == 1
    assert "DIFFERS __rmul__ sample" in capsys.readouterr().out


def test_a_slice_of_the_fuzzer():
    assert fuzz.main(["--count", "6"]) == 0


def test_the_fuzzer_cuts_a_fault_down_to_a_script(wrong_products, monkeypatch, capsys):
    statements = ("v0 = x0.sin()", "v1 = x0 * 3", "v2 = v0.exp()", "v3 = v2 + 1")
    inputs = ("make((n, m), torch.float32, 'dense')",)
    drawn = fuzz.Program(inputs, statements, ("v3", "v1"), ((5, 7),), ("dense",))
    monkeypatch.setattr(fuzz, "draw", lambda rng: drawn)
    assert fuzz.main(["--count", "1", "--no-kernels"]) == 1
    smallest = dataclasses.replace(drawn, statements=("v1 = x0 * 3",), outputs=("v1",))
    assert smallest.script() in capsys.readouterr().out
    exec(smallest.script(), {})
    assert capsys.readouterr().out == "None\n"  # The script uses real kernels, which are right.


@pytest.mark.quick
def test_every_planted_fault_still_has_its_place():
    places = {f.name: (ROOT / f.file).read_text().count(f.right) for f in FAULTS}
    assert {name: count for name, count in places.items() if count != 1} == {}


@pytest.mark.parametrize(
    ("write", "columns", "races"),
    [
        ("x0[..., 1:].sub_(x0.detach()[..., :-1])", 4099, True),
        ("x0[..., 1:].sub_(x0[..., :-1])", 99, False),
        ("x0[..., 1:].sub_(x0.clone()[..., :-1])", 4099, False),
        ("x0.mul_(x0)", 4099, False),
    ],
)
def test_the_fuzzer_knows_a_write_on_which_eager_races(write, columns, races):
    program = fuzz.Program(("torch.ones(n, m)",), (f"v0 = {write}",), ("v0",), ((9, columns),), ())
    assert fuzz.races_in_eager(program) == races
