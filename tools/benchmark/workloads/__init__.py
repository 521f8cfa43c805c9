"""Programs that gain from fusion, of the kind for which people turn on torch.compile.

Each builder returns (fn, args), and the same values on every call. `fn` is the thing to compile.
"""

from __future__ import annotations

from tools.benchmark.suite import Suite
from tools.benchmark.workloads import data, layers, science, training

SUITES: dict[str, Suite] = {
    "layers": layers.WORKLOADS,
    "training": training.WORKLOADS,
    "science": science.WORKLOADS,
    "data": data.WORKLOADS,
}
