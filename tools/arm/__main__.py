"""Runs the self-check, the founding cases and random products on emulated NEON and SVE256 CPUs.

    python -m tools.arm --cpus neon --dtypes float32

The exit status is 1 if a case differs from eager. A form that is switched off is exact, since ATen
runs its op, and is listed.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import torch

from inductor_safe.ir.dtypes import ALL, short_name
from tools.arm.emulator import CPUS, Emulator

CASES = (
    "tests/regressions/test_founding.py",
    "tests/forms/test_roundings.py",
    "tests/forms/test_vector_kinds.py",
    "tests/kernels/test_microkernels.py",
)
PRODUCTS = ("-m", "tools.sweep_products", "--products", "60", "--threads", "1", "2")


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--cpus", nargs="+", choices=CPUS, default=list(CPUS))
    parser.add_argument(
        "--dtypes", nargs="+", choices=list(map(short_name, ALL)), default=["float32"]
    )
    parser.add_argument("--folder", type=Path, default=Path(".venv-arm"), help="for the emulator")
    options = parser.parse_args()
    release = torch.__version__.partition("+")[0]
    emulator, failed = Emulator(options.folder.absolute(), f"torch=={release}"), False
    for cpu in options.cpus:
        print(f"== {cpu}, emulated", flush=True)
        failed |= emulator.run(cpu, ["-m", "tools.arm.checks", ",".join(options.dtypes)]) != 0
        failed |= emulator.run(cpu, ["-m", "pytest", "-q", *CASES, "-k", "not inductor"]) != 0
        failed |= emulator.run(cpu, PRODUCTS) != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
