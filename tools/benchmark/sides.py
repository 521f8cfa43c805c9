"""The ways to run a program that are compared."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch

from inductor_safe.errors import SettingError

LABELS = {
    "eager": "eager",
    "stock": "stock Inductor",
    "switches": "stock, numerics switches",
    "frozen": "stock, frozen",
    "ours": "inductor_safe",
    "ours wrapped": "inductor_safe, wrapped",
    "ours frozen": "inductor_safe, frozen",
}
FROZEN = ("frozen", "ours frozen")

# A fallback to eager would pass for an exact kernel, so it is an error here.
_OURS = {"verify": "first", "on_mismatch": "raise"}


def numerics_switches() -> dict[str, Any]:
    """Everything that stock Inductor offers for staying close to eager."""
    switches: dict[str, Any] = {
        "emulate_precision_casts": True,
        "fallback_random": True,
        "eager_numerics.division_rounding": True,
    }
    if "numerics" in torch._inductor.list_options():
        switches["numerics"] = "strict"
    return switches


def compiled_for(side: str, function: Callable[..., Any]) -> Callable[..., Any]:
    if os.environ.get("INDUCTOR_SAFE", "").strip():
        raise SettingError("unset INDUCTOR_SAFE: it makes stock Inductor and this backend the same")
    if side == "eager":
        return function
    backend = "inductor_safe" if side.startswith("ours") else "inductor"
    options = numerics_switches() if side == "switches" else None
    if side.startswith("ours"):
        options = _OURS | {"engine": "inductor" if side == "ours wrapped" else "native"}
    if side in FROZEN:
        options = (options or {}) | {"freezing": True}
    # Together the sides would reach the recompile limit, and then run one another's code.
    return torch.compile(
        function, backend=backend, options=options, dynamic=False, isolate_recompiles=True
    )
