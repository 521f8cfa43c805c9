"""What `inductor-safe diff` sees of a run, and what it leaves uncompiled."""

import collections
import copy
import decimal
import json
import os
import pickle

import numpy as np
import pytest
import torch

from inductor_safe.cli import main
from inductor_safe.verification.runs.child import FinishedRun
from inductor_safe.verification.runs.divergence import first_divergence
from inductor_safe.verification.runs.journal import Journal


class Net(torch.nn.Module):
    def forward(self, x):
        return x * 2

    def training_step(self, x):
        return self(x).sin()


def entries(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.mark.parametrize("backend", [None, "eager"])
def test_every_way_to_compile_is_journalled_and_can_be_left_uncompiled(tmp_path, backend):
    graphs, x = torch._dynamo.utils.counters["stats"]["unique_graphs"], torch.ones(3)
    with Journal(tmp_path / "run", backend).kept():
        net, own = torch.compile(Net(), backend="eager"), Net()
        own.compile(backend="eager")
        step = net.dynamo_ctx(Net().training_step)  # as Lightning's Trainer does
        for call in (net, copy.deepcopy(net), pickle.loads(pickle.dumps(net)), own, step):
            call(x)
    names = [entry["function"] for entry in entries(tmp_path / "run")]
    assert names == ["Net"] * 4 + ["training_step"]
    assert (torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs) == bool(backend)


def test_what_torch_compiles_for_itself_is_no_call_of_the_program(tmp_path):
    with Journal(tmp_path / "run", None).kept():
        torch.cond(torch.tensor(True), lambda x: x.sin(), lambda x: x.cos(), (torch.ones(3),))
    assert not entries(tmp_path / "run")


def test_writes_that_no_version_counts_are_seen(tmp_path):
    def update(weight, array):
        weight.data.mul_(2)
        array += 1

    arguments = torch.nn.Parameter(torch.ones(256, 256)), np.ones(9)
    with Journal(tmp_path / "run", None).kept():
        for _ in range(2):
            torch.compile(update)(*arguments)
    seen = [set(entry["seen"]) for entry in entries(tmp_path / "run")]
    assert seen == [{"result", "args[0]", "args[1]"}] * 2


KINDS = {
    "set": lambda n: {(1, n), "a"},
    "deque": lambda n: collections.deque([n]),
    "bytearray": lambda n: bytearray([n]),
    "decimal": decimal.Decimal,
    "range": range,
    "numpy scalar": np.float32,
    "csr": lambda n: (torch.eye(3) * n).to_sparse_csr(),
    "nested": lambda n: torch.nested.nested_tensor([torch.ones(k) * n for k in (1, 2)]),
}


@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")
@pytest.mark.parametrize("is_returned", [True, False], ids=["returned", "written"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_value_is_compared(tmp_path, kind, is_returned):
    def run(name, number):
        def call(state):
            return KINDS[kind](number) if is_returned else state.update(last=KINDS[kind](number))

        with Journal(tmp_path / name, None).kept():
            torch.compile(call)({})
        return FinishedRun(tmp_path / name, None)

    first = run("first", 2)
    assert first_divergence(first, run("same", 2)) is None
    assert first_divergence(first, run("other", 3)).differences


def with_forked_workers(file, tasks):
    with Journal(file, None).kept():
        for value, scale in tasks:
            if (child := os.fork()) == 0:
                try:
                    torch.compile(torch.mul)(torch.tensor(value), scale)
                finally:
                    os._exit(0)
            os.waitpid(child, 0)
    return FinishedRun(file, None)


def test_the_calls_of_forked_workers_are_compared_in_no_order(tmp_path):
    tasks = [(1, 2), (3, 2)], [(3, 2), (1, 2)], [(1, 2), (3, 5)], [(1, 2), (4, 2)], [(1, 2)]
    first, *others = (with_forked_workers(tmp_path / f"run{k}", t) for k, t in enumerate(tasks))
    reordered, wrong, other_input, fewer = (first_divergence(first, run) for run in others)
    assert reordered is None
    assert (wrong.is_in_worker, wrong.had_same_inputs) == (True, True)
    assert wrong.differences[0].actual == "torch.int64[] 15"
    assert not other_input.had_same_inputs and not fewer.had_same_inputs


SPAWNING = """
import multiprocessing, torch

def serve():
    model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.ReLU())
    forward = torch.compile(model)
    forward(torch.ones(2))
    model[0].register_forward_hook(lambda module, args, y: y * 2)
    forward(torch.ones(2))

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=serve).start()
"""


def test_diff_follows_a_program_into_a_new_interpreter(tmp_path, capsys):
    (script := tmp_path / "program.py").write_text(SPAWNING)
    assert main(["diff", "--backend", "eager", str(script)]) == 1
    assert f"call 2, of Sequential, at {script}:9, in a worker process" in capsys.readouterr().out


METHODS = """
import copy, torch

class Net(torch.nn.Linear):
    def step(self, x):
        return self(x).sum()

net = Net(3, 3)
net.step = torch.compile(net).dynamo_ctx(net.step)  # as Lightning's Trainer does
twin = copy.deepcopy(net)
twin.bias.data += 1
for model in (net, twin):
    model.step(torch.ones(3)).backward()
    assert model.bias.grad is not None
"""


def test_diff_passes_the_gradients_of_a_compiled_method_and_of_its_copy(tmp_path, capsys):
    (tmp_path / "methods.py").write_text(METHODS)
    assert main(["diff", str(tmp_path / "methods.py")]) == 0
    assert "in 2 calls and 2 backward passes" in capsys.readouterr().out
