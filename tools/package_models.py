"""Packages pretrained models, and runs each where there is no compiler and no inductor_safe.

Prints whether the bits are eager's at each batch size, and with --time the speed against eager.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

import inductor_safe

MODELS = {
    "minilm": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", {}),
    "distilgpt2": ("AutoModelForCausalLM", "distilbert/distilgpt2", {"use_cache": False}),
    "resnet": ("AutoModelForImageClassification", "microsoft/resnet-50", {}),
}
BATCHES = (1, 3, 5)  # the example has the second

_SLIM_PROCESS = """
import json, statistics, sys, time, torch
sys.modules["inductor_safe"] = None
torch.set_num_threads(torch.get_num_threads())
loader = torch._C._aoti.AOTIModelPackageLoader(sys.argv[1] + ".pt2", "model", False, 1, -1)
package = lambda *inputs: loader.run(list(inputs))[0]
eager = torch.load(sys.argv[1] + ".eager", weights_only=False) if sys.argv[2] != "0" else None
names, answers = torch.load(sys.argv[1] + ".answers")
for inputs, expected in answers:
    bits = [x.contiguous().view(torch.int32) for x in (package(*inputs), expected)]
    row, times = {"batch": len(expected), "exact": torch.equal(*bits)}, ([], [])
    with torch.profiler.profile() as profile:
        package(*inputs)
    called = {event.name for event in profile.events()}
    row["fused"] = not called & {"aten::layer_norm", "aten::batch_norm"}
    row["tuned"] = not called & {"aten::addmm", "aten::convolution"}
    for _ in range(int(sys.argv[2])):
        for side, taken in zip((eager, package), times):
            start = time.perf_counter()
            with torch.no_grad():
                side(**dict(zip(names, inputs))) if side is eager else side(*inputs)
            taken.append(time.perf_counter() - start)
    if eager:
        row["eager ms"], row["package ms"] = (round(statistics.median(t) * 1e3, 2) for t in times)
    print(json.dumps(row))
"""


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def inputs_for(name: str, batch: int) -> tuple[torch.Tensor, ...]:
    if name == "resnet":
        return (torch.randn(batch, 3, 224, 224),)
    length = 50 + 3 * batch
    mask = torch.arange(length) < length - 1 - 2 * torch.arange(batch)[:, None]
    return torch.randint(1000, 20000, (batch, length)), mask.long()


def build(name: str, folder: Path, **overrides: Any) -> None:
    import transformers

    torch.set_num_threads(torch.get_num_threads())  # as the server does; plans hold only then
    kind, source, options = MODELS[name]
    loaded = getattr(transformers, kind).from_pretrained(source, **options, **overrides)
    names = ("pixel_values",) if name == "resnet" else ("input_ids", "attention_mask")
    model, example = FirstOutput(loaded, names).eval(), inputs_for(name, 3)
    changing = dict.fromkeys([0] if name == "resnet" else [0, 1], torch.export.Dim.AUTO)
    exported = torch.export.export(model, example, dynamic_shapes=((changing,) * len(example),))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "this package fuses nothing")
        inductor_safe.aoti_compile_and_package(exported, package_path=folder / f"{name}.pt2")
    with torch.no_grad():
        calls = [inputs_for(name, batch) for batch in BATCHES]
        torch.save((names, [(x, model(*x)) for x in calls]), folder / f"{name}.answers")
    torch.save(loaded, folder / f"{name}.eager")


def run(name: str, folder: Path, rounds: int = 0) -> list[dict[str, Any]]:
    slim = {"PATH": str(folder), "CXX": "", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    command = [sys.executable, "-c", _SLIM_PROCESS, str(folder / name), str(rounds)]
    printed = subprocess.check_output(command, env=os.environ | slim, text=True)
    return [json.loads(line) for line in printed.splitlines()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--out", type=Path, default=Path("build/packages"))
    parser.add_argument("--time", type=int, default=0, metavar="ROUNDS")
    parser.add_argument("--reuse", action="store_true", help="run the packages of an earlier run")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    exact = True
    for name in args.models:
        if not args.reuse:
            build(name, args.out)
        for row in run(name, args.out, args.time):
            print(name, row, flush=True)
            exact &= row["exact"]
    return 0 if exact else 1


if __name__ == "__main__":
    sys.exit(main())
