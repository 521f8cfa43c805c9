"""What tuning found, kept in memory and on disk. A file that cannot be used is found anew."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from inductor_safe import environment
from inductor_safe.common.files import read_sealed, write_sealed
from inductor_safe.decisions import log
from inductor_safe.engines.native.products.launch import Method
from inductor_safe.engines.native.products.problems import Placement, Problem, Rectangle
from inductor_safe.engines.native.products.recipes import Recipe
from inductor_safe.engines.native.products.summation import Order
from inductor_safe.engines.native.products.tuning import Finding

_FORMAT = 1
# The libraries behind eager's products read these when they choose a kernel or a team.
_VARIABLES = ("MKL_", "DNNL_", "ONEDNN_", "OPENBLAS_", "OMP_THREAD_", "OMP_DYNAMIC", "LD_PRELOAD")

_in_memory: dict[tuple[Path, Problem], Finding] = {}


def _path(folder: Path, problem: Problem) -> Path:
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    key = repr((_FORMAT, environment.fingerprint(), variables, problem))
    return folder / "products" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def find(problem: Problem) -> Finding | None:
    folder = environment.cache_dir()
    if (folder, problem) not in _in_memory:
        content = read_sealed(_path(folder, problem))
        if content is None:
            return None
        stored = json.loads(content)
        recipe = stored["recipe"] and _recipe(stored["recipe"])
        _in_memory[folder, problem] = Finding(recipe, stored["why"])
    return _in_memory[folder, problem]


def keep(problem: Problem, finding: Finding) -> None:
    folder = environment.cache_dir()
    _in_memory[folder, problem] = finding
    path = _path(folder, problem)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_sealed(path, json.dumps(dataclasses.asdict(finding)).encode())
    except OSError as error:  # the cache of kernels has warned of such a folder already
        log.debug("%s was not written: %s", path, error)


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
