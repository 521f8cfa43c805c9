"""What tuning found, kept in memory and on disk. A file that cannot be used is found anew."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from inductor_safe.cache.files import read_sealed, write_sealed
from inductor_safe.decisions import log
from inductor_safe.engines.native.products.launch import Method
from inductor_safe.engines.native.products.problems import Placement, Problem, Rectangle
from inductor_safe.engines.native.products.recipes import Recipe
from inductor_safe.engines.native.products.summation import Order
from inductor_safe.engines.native.products.tuning import Finding
from inductor_safe.host import environment

_FORMAT = 1
# The libraries behind eager's products read these when they choose a kernel or a team.
_VARIABLES = ("MKL_", "DNNL_", "ONEDNN_", "OPENBLAS_", "OMP_THREAD_", "OMP_DYNAMIC", "LD_PRELOAD")

_in_memory: dict[tuple[Path, str], dict[Problem, Finding]] = {}


class Findings:
    """Those that hold for one fingerprint of the machine."""

    def __init__(self, machine: str) -> None:
        variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
        self._folder = environment.cache_dir() / "products"
        self._prefix = repr((_FORMAT, machine, variables))
        self._known = _in_memory.setdefault((self._folder, self._prefix), {})

    def _path(self, problem: Problem) -> Path:
        digest = hashlib.sha256(f"{self._prefix} {problem}".encode())
        return self._folder / f"{digest.hexdigest()[:32]}.json"

    def find(self, problem: Problem) -> Finding | None:
        if problem not in self._known and (content := read_sealed(self._path(problem))):
            stored = json.loads(content)
            recipe = stored["recipe"] and _recipe(stored["recipe"])
            self._known[problem] = Finding(recipe, stored["why"])
        return self._known.get(problem)

    def keep(self, problem: Problem, finding: Finding) -> None:
        self._known[problem] = finding
        try:
            write_sealed(self._path(problem), json.dumps(dataclasses.asdict(finding)).encode())
        except OSError as error:  # the cache of kernels has warned of such a folder already
            log.debug("what was found for %s is not kept: %s", problem.name, error)


def _tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tuples(item) for key, item in value.items()}
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _recipe(stored: dict[str, Any]) -> Recipe:
    fields = _tuples(stored)
    return Recipe(
        Placement(*fields["out"]),
        Method(**fields["method"]),
        fields["order"] and Order(**fields["order"]),
        tuple((Rectangle(*part), Order(**order)) for part, order in fields["patches"]),
    )
