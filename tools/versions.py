"""Runs the tests, or any command, against each supported torch in an environment of its own.

    python tools/versions.py                                # the whole suite on every release
    python tools/versions.py --torch 2.16 -- tests/capture -x
    python tools/versions.py --run -- python tools/fuzz.py --count 50

An environment is made once and kept. Torch's default wheels for Linux bring about 5 GB of CUDA
libraries; pip's own settings, such as PIP_EXTRA_INDEX_URL, can point it at CPU builds.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RELEASES = ("2.13", "2.14", "2.15", "2.16")


def requirement(release: str) -> str:
    """`2.14` means its newest patch release, and `2.14.0` exactly that."""
    return f"torch=={release}" + (".*" if release.count(".") == 1 else "")


def prepare(home: Path, release: str, extras: str) -> None:
    """Make the environment, unless it was made for this checkout and these requirements."""
    install = [requirement(release), "--editable", f"{ROOT}[{extras}]"]
    stamp, wanted = home / "installed", f"{install}\n{(ROOT / 'pyproject.toml').read_text()}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"installing {requirement(release)} in {home}", flush=True)
    python = home / "bin" / "python"
    if not (home / "bin" / "pip").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
    subprocess.run([python, "-m", "pip", "install", "-q", "--no-compile", *install], check=True)
    stamp.write_text(wanted)


def run_in(home: Path, command: Sequence[str]) -> int:
    variables = {
        "PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "VIRTUAL_ENV": str(home),
        "TORCHINDUCTOR_CACHE_DIR": str(home / "cache"),
    }
    return subprocess.run(command, env=os.environ | variables).returncode


def outcome(home: Path, release: str, extras: str, command: Sequence[str]) -> str:
    try:
        prepare(home, release, extras)
    except subprocess.CalledProcessError:
        return "could not be installed"
    try:
        status = run_in(home, command)
    except OSError as error:
        return f"could not run {command[0]}: {error.strerror}"
    return f"failed with status {status}" if status else "passed"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--torch", action="append", metavar="RELEASE", help="may be repeated")
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path(tempfile.gettempdir()) / "torch_versions",
        help="where the environments are kept (default: %(default)s)",
    )
    parser.add_argument("--extras", default="test", help="of this package (default: %(default)s)")
    parser.add_argument("--run", action="store_true", help="the words are a command, not pytest's")
    parser.add_argument("words", nargs="*", help="pytest's arguments, after --")
    args = parser.parse_args(argv)
    if args.run and not args.words:
        parser.error("--run needs a command")
    command = args.words if args.run else ["python", "-m", "pytest", *args.words]

    outcomes = {}
    for release in args.torch or RELEASES:
        print(f"== torch {release}", flush=True)
        outcomes[release] = outcome(args.folder.absolute() / release, release, args.extras, command)
    for release, text in outcomes.items():
        print(f"torch {release}: {text}")
    return 0 if set(outcomes.values()) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
