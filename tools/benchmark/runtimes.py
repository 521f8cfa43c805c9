"""Uncut models beside ONNX Runtime and OpenVINO, where those are installed.

Both run the model's ONNX export in float32, with all their optimisations on and telemetry off.
"""

from __future__ import annotations

import importlib.util
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tools.benchmark.models import DINOV2, GPT2, MINILM, RESNET18, RESNET50, load, logits
from tools.benchmark.results import Row
from tools.benchmark.run_time import Progress, agree
from tools.benchmark.sides import compiled_for
from tools.benchmark.timing import medians_in_turns
from tools.benchmark.whole_jobs import Served, sentence_vectors, tokens

# Each side's threads spin for a while after its last call, and would take the next side's cores.
_PAUSE_SECONDS = 0.25

_image = partial(torch.randn, 1, 3, 224, 224)

JOBS: dict[str, tuple[str, Callable[..., Tensor], Callable[[], Tensor]]] = {
    "minilm_one_query": (MINILM, sentence_vectors, partial(tokens, 1, 14)),
    "minilm_batch": (MINILM, sentence_vectors, partial(tokens, 8, 64)),
    "minilm_long_text": (MINILM, sentence_vectors, partial(tokens, 1, 500)),
    "distilgpt2_prompt": (GPT2, logits, partial(tokens, 1, 48)),
    "dinov2_image": (DINOV2, lambda model, x: model(x).last_hidden_state, _image),
    "resnet18_image": (RESNET18, lambda model, x: model(x).pooler_output, _image),
    "resnet50_image": (RESNET50, lambda model, x: model(x).pooler_output, _image),
}


def _onnxruntime(path: Path, x: Tensor, threads: int) -> Callable[[], Any]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x.numpy()})[0]


def _openvino(path: Path, x: Tensor, threads: int) -> Callable[[], Any]:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    config = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_HYPER_THREADING": True}
    model = openvino.Core().compile_model(path, "CPU", config | {"INFERENCE_NUM_THREADS": threads})
    infer = partial(model.create_infer_request().infer, share_inputs=True, share_outputs=True)
    return lambda: infer({"x": x.numpy()})[0]


PEERS = {"onnxruntime": _onnxruntime, "openvino": _openvino}


def installed_peers() -> list[str]:
    has = importlib.util.find_spec
    return [peer for peer in PEERS if has(peer) and has("onnxscript")]


@torch.no_grad()
def measure(name: str, peers: Sequence[str], budget: float, progress: Progress) -> Row:
    """With torch's number of threads, and with one."""
    checkpoint, call, make_input = JOBS[name]
    model, x = Served(load(checkpoint, None), call).eval(), make_input()
    threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory(prefix="onnx_") as folder:
        path = Path(folder, "model.onnx")
        if peers:
            progress("exporting")
            torch.onnx.export(model, (x,), path, input_names=["x"], verbose=False)
            model.eval()
        by_threads = {}
        for count in dict.fromkeys((1, threads)):
            progress(f"on {count} of {threads} threads")
            torch.set_num_threads(count)
            rivals = {peer: PEERS[peer](path, x, count) for peer in peers}
            by_threads[count] = _sides(model, x, rivals, budget)
    for side, measured in by_threads[threads].items():
        measured["one_thread_seconds"] = by_threads[1][side]["seconds"]
        measured["exact"] &= by_threads[1][side]["exact"]
    return {"suite": "runtimes", "name": name, "sides": by_threads[threads]}


def _sides(model: nn.Module, x: Tensor, rivals: dict[str, Any], budget: float) -> dict[str, Row]:
    torch.compiler.reset()
    ours = partial(compiled_for("ours frozen", model), x)
    calls = {"eager": partial(model, x), **rivals, "ours frozen": ours}
    ours()  # the run-time check takes part in the first call
    expected = [model(x)]
    exact = {side: agree([torch.as_tensor(call())], expected) for side, call in calls.items()}
    seconds = medians_in_turns(calls, budget, pause=_PAUSE_SECONDS)
    return {side: {"seconds": seconds[side], "exact": exact[side]} for side in calls}
