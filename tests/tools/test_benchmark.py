"""The benchmark reports what happened. Nothing here depends on how long anything takes."""

import json
from xml.etree import ElementTree

import pytest
import torch

from tools import demo
from tools.benchmark import memory, run_time, runtimes, table, traffic
from tools.benchmark.__main__ import main
from tools.benchmark.results import Results
from tools.benchmark.streams import Stream

QUICK = ["--seconds", "0", "--without", "switches"]
ALONE = [*QUICK, "--without", "stock", "--without", "ours wrapped"]
MACHINE = dict.fromkeys(("cpu", "capability", "threads", "cores", "torch", "compiler"), 1)


def saved(folder):
    return json.loads((folder / "results.json").read_text())


def test_a_workload_is_judged_and_written_three_ways(tmp_path, capsys):
    assert main(["layers", "-k", "rms_norm", *QUICK, "--out", str(tmp_path)]) == 0
    (row,) = saved(tmp_path)["run_time"]
    exact = {side: measured["exact"] for side, measured in row["sides"].items()}
    assert exact == {"eager": True, "stock": False, "ours": True, "ours wrapped": True}
    activations = 4 * 333 * 1024 * 4
    assert row["copy"]["bytes"] == 2 * activations + 1024 * 4
    assert activations <= row["sides"]["ours"]["peak_bytes"] < row["sides"]["eager"]["peak_bytes"]
    assert row["our_kernels"] and not row["our_fallbacks"]

    printed = capsys.readouterr()
    assert "[1/1] rms_norm" in printed.err
    assert (tmp_path / "results.md").read_text(encoding="utf-8") in printed.out
    assert "Eager's bits: stock 0 of 1, ours 1 of 1, ours wrapped 1 of 1." in printed.out
    assert "rms_norm" in ElementTree.parse(tmp_path / "speed.svg").getroot().itertext()


def test_other_bits_of_ours_fail_the_run(tmp_path, monkeypatch):
    def one_step_up(side, function):
        towards = torch.tensor(torch.inf)
        return function if side == "eager" else lambda *args: function(*args).nextafter(towards)

    monkeypatch.setattr(run_time, "compiled_for", one_step_up)
    assert main(["layers", "-k", "rms_norm", *ALONE, "--out", str(tmp_path)]) == 1


def test_compile_time_sets_the_self_check_apart(tmp_path):
    assert main(["compile", "-k", "rms_norm", *ALONE, "--out", str(tmp_path)]) == 0
    (row,) = saved(tmp_path)["compile_time"]
    assert row["sides"]["ours"].keys() == {"once_seconds", "cold_seconds", "warm_seconds"}
    assert all(seconds > 0 for seconds in row["sides"]["ours"].values())


@pytest.mark.quick
@pytest.mark.parametrize("wrong_request", [None, 0, 5])
def test_a_stream_is_exact_only_if_every_request_is(wrong_request):
    def serve(request):
        return {"drawn": torch.rand(3) * (1 + (request == wrong_request))}

    eager = Stream(None, lambda _: {"drawn": torch.rand(3)}, range(6))
    measured = traffic.in_turns(eager, Stream(None, serve, range(6)))
    assert measured["exact"] == (wrong_request is None)
    row = {"suite": "streams", "name": "draws", "sides": {"ours": measured | {"warm_seconds": 1}}}
    text = table.markdown(Results(MACHINE, streams=[row]))
    assert text.count("≠") == (0 if wrong_request is None else 2)


def test_a_model_is_judged_beside_a_runtime_on_one_thread_and_on_all(tmp_path, monkeypatch):
    monkeypatch.setattr(runtimes, "load", lambda *_: torch.nn.Tanh())
    monkeypatch.setattr(
        runtimes, "JOBS", {"job": ("", lambda f, x: f(x) * 3, lambda: torch.rand(99))}
    )
    monkeypatch.setattr(runtimes, "PEERS", {"peer": lambda path, x, threads: x.numpy})
    monkeypatch.setattr(runtimes, "installed_peers", lambda: ["peer"])
    monkeypatch.setattr(runtimes, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: None)
    assert main(["runtimes", *ALONE, "--out", str(tmp_path)]) == 0
    (row,) = saved(tmp_path)["runtimes"]
    exact = {side: measured["exact"] for side, measured in row["sides"].items()}
    assert exact == {"eager": True, "peer": False, "ours frozen": True}
    assert "### Threads" in (tmp_path / "results.md").read_text(encoding="utf-8")


def test_the_peak_is_the_most_held_at_once():
    def call():
        first, second = torch.empty(1000), torch.empty(500)
        del first
        return second, torch.empty(250)

    assert memory.peak_bytes(call) == 1500 * 4


def test_runs_merge_only_on_one_machine(tmp_path):
    def run(layers, seconds, **changes):
        ours = {"once_seconds": 9, "cold_seconds": seconds, "warm_seconds": 1}
        row = {"suite": "models", "name": "model", "layers": layers, "sides": {"ours": ours}}
        path = tmp_path / f"{seconds}.json"
        path.write_text(Results(MACHINE | changes, [], [row]).to_json())
        return path

    merged = Results.read([run(3, 5), run(30, 14), run(3, 2)])
    assert "With 10 times the layers, a cold start grows by 7.0 for ours" in table.markdown(merged)
    with pytest.raises(ValueError, match="differ in machine"):
        Results.read([run(3, 5), run(30, 14, threads=2)])


def test_the_demo_reports_our_answers_as_eager_has_them(capsys):
    assert demo.main() == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if "inductor_safe" in line]
    on_each_engine = ["0 flipped"] * 4 + ["0 values differ"] * 2
    assert [line.split(", ")[-1].strip() for line in lines] == on_each_engine
