"""How long a first call takes in a fresh process, on a cache of its own.

Each side has a cost that a machine pays once: stock builds its header and probes the compiler,
and ours checks its forms. That is reported apart. A cold start has paid it and has nothing else
in its cache; a warm start repeats the cold one.
"""

from __future__ import annotations

import compileall
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]

SIDES = ("stock", "ours")
SUBJECTS = (
    ("layers", "rms_norm"),
    ("models", "distilgpt2_inference"),
    ("models", "minilm_training"),
)
# SmolLM2 has 30 layers.
GROWTH_SUBJECT, GROWTH_LAYERS = ("models", "smollm2_inference"), (3, 30)


class ColdStarts:
    def __init__(self, scratch: Path, threads: int, sides: Sequence[str]) -> None:
        self._scratch, self._threads = scratch, threads
        self._sides = [side for side in SIDES if side in sides]
        self._header_seconds: float | None = None
        # An installed package has its bytecode, as torch has. A checkout may not.
        compileall.compile_dir(ROOT / "inductor_safe", quiet=1)

    def measure(
        self, suite: str, name: str, layers: int | None, progress: Callable[[str], None]
    ) -> dict[str, Any]:
        subject = {"suite": suite, "name": name} | ({"layers": layers} if layers else {})
        sides = {}
        for side in self._sides:
            self._empty_cache(side, progress)
            progress(f"{side}, cold")
            cold = self._first_call(side, subject)
            progress(f"{side}, warm")
            sides[side] = {
                "once_seconds": self._header_seconds if side == "stock" else cold["self_check"],
                "cold_seconds": cold["seconds"] - cold["self_check"],
                "warm_seconds": self._first_call(side, subject)["seconds"],
            }
        return {"suite": suite, "name": name, "layers": layers, "sides": sides}

    def _empty_cache(self, side: str, progress: Callable[[str], None]) -> None:
        home, primed = self._scratch / side, self._scratch / "primed"
        if home.exists():
            shutil.rmtree(home)
        if side == "stock" and self._header_seconds is not None:
            shutil.copytree(primed, home, symlinks=True)
            return
        home.mkdir()
        if side == "stock":
            # Two trivial programs cost the same, but for what only the first has to do.
            progress("stock, building its header")
            first, second = (self._first_call(side, {"trivial": k})["seconds"] for k in (2, 3))
            self._header_seconds = first - second
            shutil.copytree(home, primed, symlinks=True)

    def _first_call(self, side: str, subject: dict[str, Any]) -> dict[str, float]:
        home = self._scratch / side
        request = {"side": side, "threads": self._threads, "subject": subject}
        # Stock keeps its header under the temporary folder, wherever its cache is.
        variables = {"TMPDIR": str(home), "TORCHINDUCTOR_CACHE_DIR": str(home / "cache")}
        return in_fresh_process("tools.benchmark.first_call", request, **variables)


def in_fresh_process(module: str, request: dict[str, Any], **variables: str) -> Any:
    """What the module prints last, as JSON. None of this backend's settings are passed on."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("INDUCTOR_SAFE")}
    command = [sys.executable, "-m", module, json.dumps(request)]
    done = subprocess.run(
        command, cwd=ROOT, env=inherited | variables, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{module} failed for {request}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])
