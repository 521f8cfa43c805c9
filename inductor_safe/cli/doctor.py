"""`inductor-safe doctor`: does the backend work on this machine, and under what conditions?"""

from __future__ import annotations

import os
import platform
import shlex
from collections.abc import Callable, Sequence
from typing import Any

import torch

from inductor_safe import compat, decisions, settings
from inductor_safe.build import toolchain
from inductor_safe.engines.native import SELF_CHECK
from inductor_safe.errors import InductorSafeError
from inductor_safe.forms import estimates
from inductor_safe.testing import assert_same_bits
from inductor_safe.verification.per_function import raise_own_error
from inductor_safe.verification.replay.observation import describe_error

# Each variable, the values at which it is harmless, and what it does otherwise.
_SWITCHES = {
    "TORCHINDUCTOR_CPP_ENABLE_UNSAFE_MATH_OPT_FLAG": (
        ("0",),
        "ignored here, but loading a stock kernel turns on flush-to-zero for the whole process",
    ),
    "TORCHINDUCTOR_CPP_ENABLE_FLOATING_POINT_CONTRACT_FLAG": (
        ("0", "off"),
        "ignored here; stock Inductor skips roundings",
    ),
    "TORCHINDUCTOR_USE_FAST_MATH": (("0",), "ignored here; stock Inductor may change values"),
    "TORCHINDUCTOR_FREEZING": (("0",), "ignored here; stock Inductor folds weights"),
    "TORCHDYNAMO_DISABLE": (("0",), "nothing is compiled"),
    "TORCH_COMPILE_DISABLE": (("0",), "nothing is compiled"),
    "TORCHDYNAMO_SUPPRESS_ERRORS": (("0",), "a graph that fails to compile runs eagerly, unseen"),
    "TORCH_COMPILE_OVERRIDE_BACKENDS": ((), "some graphs go to other backends"),
    "TORCH_DEVICE_BACKEND_AUTOLOAD": (("1",), "INDUCTOR_SAFE=1 has no effect"),
}


def examine(*, full: bool) -> int:
    """Print one line for each fact. Returns 0 if the backend works here, and 1 if not."""
    facts: dict[str, Callable[[], Any]] = {
        "torch": _torch,
        "compiler": lambda: f"{toolchain.compiler()}, {toolchain.compiler_version()}",
        "instruction set": toolchain.instruction_set,
        "threads": torch.get_num_threads,
        "flags": lambda: shlex.join(toolchain.flags()),
        "settings": _settings,
        "dangerous switches": _dangerous_switches,
        "test kernel": _build_one_kernel,
        "flush-to-zero": _flush_to_zero,
        "math routines": lambda: _estimates(full),
        "forms": lambda: _forms(_verdicts(full), full),
    }
    width = max(map(len, facts)) + 2
    works = True
    for name, find in facts.items():
        try:
            text = str(find())
        except InductorSafeError as error:
            text, works = f"FAILED: {error}", False
        except Exception as error:
            text, works = f"FAILED: {describe_error(error)}", False
        print(f"{name:{width}}" + text.replace("\n", "\n" + " " * width), flush=True)
    print("The backend works here." if works else "The backend does not work here.")
    return 0 if works else 1


def _torch() -> str:
    found = f"{torch.__version__}, Python {platform.python_version()}"
    return "\n".join(filter(None, [found, compat.why_untested()]))


def _settings() -> str:
    chosen = settings.read()
    switch = {None: "unset", True: "on", False: "off"}[settings.switch()]
    choices = (f"{name}={getattr(chosen, name)}" for name in settings.CHOICES)
    return ", ".join([f"{settings.SWITCH} {switch}", *choices])


def _dangerous_switches() -> str:
    found = [
        f"{name}={value}: {effect}"
        for name, (harmless, effect) in _SWITCHES.items()
        if (value := os.environ.get(name, "")) not in ("", *harmless)
    ]
    return "\n".join(found) or "none"


def _flush_to_zero() -> str:
    denormal = torch.ones(1, dtype=torch.int32).view(torch.float32)
    return "off" if (denormal * 2).view(torch.int32).item() else "on"


def _build_one_kernel() -> str:
    def arithmetic(x: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        mixed = x * y + x
        return mixed, mixed > y

    if settings.switched_off():
        raise InductorSafeError(f"{settings.SWITCH} turns the backend off")
    x, y = torch.randn(2, 4099, generator=torch.Generator().manual_seed(0))
    options: dict[str, Any] = {"verify": "off", "on_mismatch": "raise"}
    with decisions.listening() as heard:
        try:
            result = torch.compile(arithmetic, backend="inductor_safe", options=options)(x, y)
        except Exception as error:
            raise_own_error(error)
            raise
    assert_same_bits(result, arithmetic(x, y))
    if not any(isinstance(d, decisions.CompiledGraph) and d.kernels for d in heard):
        raise InductorSafeError("\n".join(["no kernel was built", *map(str, heard)]))
    return "built, and gives eager's bits"


def _estimates(full: bool) -> str:
    def status(function: str) -> str:
        if estimates.stands_in(function):
            return "ours, which has MKL's bits on every input"
        if not full:
            return "eager's (--full tries ours on every input)"
        why_not = estimates.prove(function)
        return f"eager's, since {why_not}" if why_not else status(function)

    return "\n".join(f"{estimates.op_name(name)} is {status(name)}" for name in estimates.FUNCTIONS)


def _verdicts(full: bool) -> Sequence[Any]:
    """Those of the engine that the settings choose."""
    check = SELF_CHECK
    if settings.read().engine == "inductor":
        from inductor_safe.engines import inductor

        check = inductor.SELF_CHECK
    return check.check_every_form() if full else check.known_verdicts()


def _forms(verdicts: Sequence[Any], full: bool) -> str:
    off = [verdict for verdict in verdicts if verdict.variant is None]
    lines = [f"{len(verdicts)} checked against ATen, {len(off)} switched off"]
    if not full:
        lines[0] += " (each is checked on first use; --full checks all)"
    lines += [f"{v.form} on {v.dtype} is left to ATen: {v.difference}" for v in off]
    return "\n".join(lines)
