"""What runs on the emulated CPU: the self-check, and then the founding cases."""

from __future__ import annotations

import sys

import torch

from inductor_safe.engines.native import SELF_CHECK
from inductor_safe.forms import BY_NAME
from inductor_safe.host.plain_eager import plain_eager


def check_forms(dtype: torch.dtype, names: list[str]) -> int:
    """Prints the forms that are switched off, and returns how many they are."""
    forms = [f for f in BY_NAME.values() if dtype in f.dtypes and (not names or f.name in names)]
    with plain_eager():
        found = SELF_CHECK.variants([(form, dtype) for form in forms])
    off = {form.name: why for (form, _), why in found.items() if isinstance(why, str)}
    print(f"{dtype}: {len(found) - len(off)} of {len(found)} forms are on", flush=True)
    for name, why in off.items():
        print(f"  {name} is off: {why}", flush=True)
    return len(off)


if __name__ == "__main__":
    print(f"ATen's capability is {torch.backends.cpu.get_cpu_capability()}", flush=True)
    for name in sys.argv[1].split(","):
        check_forms(getattr(torch, name), sys.argv[2:])
