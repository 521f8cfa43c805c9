"""Shows how strong the tests are: plants one fault at a time, and requires a test to fail.

    python -m tools.plant_faults            # every fault in tools/planted_faults.py
    python -m tools.plant_faults -k cache

Each fault goes into a copy of the checkout, where the part of the suite that it names is run. The
exit status is 1 if a fault survives.
"""

from __future__ import annotations

import argparse
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.planted_faults import FAULTS, Fault

ROOT = Path(__file__).parents[1]
_TESTS_FAILED = 1


def first_failure(checkout: Path, tests: tuple[str, ...]) -> str | None:
    command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", "-p", "no:cacheprovider", *tests]
    variables = os.environ | {"PYTHONPATH": str(checkout), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(command, cwd=checkout, env=variables, capture_output=True, text=True)
    if done.returncode < 0 and tests:  # a crash
        return tests[0]
    if done.returncode not in (0, _TESTS_FAILED):
        sys.exit(f"the tests {tests} could not be run:\n{done.stdout}{done.stderr}")
    return next(
        iter(re.findall(r"^(?:FAILED|ERROR) (.+?)(?: - .*)?$", done.stdout, re.MULTILINE)), None
    )


_fails_anyway = functools.cache(first_failure)


def catcher(fault: Fault, checkout: Path, *, whole_suite: bool) -> str | None:
    file = checkout / fault.file
    right = file.read_text()
    if right.count(fault.right) != 1:
        sys.exit(f"{fault.name}: {fault.file} must hold {fault.right!r} exactly once")
    file.write_text(right.replace(fault.right, fault.wrong))
    try:
        test = first_failure(checkout, () if whole_suite else (*fault.tests.split(),))
    finally:
        file.write_text(right)
    if test and _fails_anyway(checkout, (test,)):
        sys.exit(f"{test} fails even without a fault")
    return test


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("-k", default="", help="only faults whose name matches this expression")
    parser.add_argument("--whole-suite", action="store_true", help="run every test on each fault")
    options = parser.parse_args()
    faults, survivors = [f for f in FAULTS if re.search(options.k, f.name)], 0
    with tempfile.TemporaryDirectory() as folder:
        hidden = shutil.ignore_patterns(".*", "__pycache__")
        checkout = shutil.copytree(ROOT, Path(folder, "checkout"), ignore=hidden)
        for fault in faults:
            test = catcher(fault, checkout, whole_suite=options.whole_suite)
            survivors += test is None
            print(f"{fault.name}: {f'caught by {test}' if test else 'SURVIVED'}", flush=True)
    print(f"{len(faults) - survivors} of {len(faults)} faults were caught")
    return int(survivors > 0 or not faults)


if __name__ == "__main__":
    sys.exit(main())
