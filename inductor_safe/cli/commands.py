"""The `inductor-safe` command. Torch is imported only once the arguments have been accepted."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from inductor_safe import settings
from inductor_safe.cache import cache_folder
from inductor_safe.errors import InductorSafeError

AGREES, DIFFERS, CANNOT_TELL = 0, 1, 2
_PROGRAM_USAGE = "[--backend NAME] [--json FILE] (script.py | -m module) [args ...]"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="inductor-safe", description="torch.compile on CPU with eager's answer, bit for bit"
    )
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser(
        "check",
        help="run a program once, and compare each of its graphs with eager",
        usage=f"%(prog)s [--graphs-only | --whole-run] {_PROGRAM_USAGE}",
        epilog="Exit status: 0 if all agree, 1 on a difference, 2 if nothing can be said.",
    )
    extent = check.add_mutually_exclusive_group()
    extent.add_argument(
        "--graphs-only", action="store_true", help="compare only graphs, which is the default"
    )
    extent.add_argument(
        "--whole-run",
        action="store_true",
        help="compare the compiled functions too, which runs the program up to twice more",
    )
    diff = commands.add_parser(
        "diff",
        help="run a program uncompiled and compiled, and name the call at which the runs part",
        usage=f"%(prog)s {_PROGRAM_USAGE}",
        epilog="Exit status: 0 if the runs are the same, 1 on a difference, 2 if the program "
        "failed, compiled nothing, or does not repeat itself.",
    )
    for command in (check, diff):
        _add_program(command)
    doctor = commands.add_parser("doctor", help="show whether the backend works on this machine")
    doctor.add_argument("--full", action="store_true", help="also check every form against ATen")
    cache = commands.add_parser("cache", help="show the cache's place and size, or clear it")
    cache.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    cache.add_argument("--clear", action="store_true", help="the same as `cache clear`")
    arguments = parser.parse_args(argv)
    try:
        if arguments.command == "cache":
            return _cache(clear=arguments.clear or arguments.action == "clear")
        if arguments.command == "doctor":
            from inductor_safe.cli.doctor import examine

            return examine(full=arguments.full)
        return _compare(diff if arguments.command == "diff" else check, arguments)
    except InductorSafeError as error:
        print(f"inductor-safe: {error}", file=sys.stderr)
        return 1 if arguments.command == "doctor" else CANNOT_TELL


def _add_program(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--backend", default="inductor_safe", metavar="NAME", help="default: %(default)s"
    )
    command.add_argument("--json", type=Path, metavar="FILE", help="also write the report here")
    command.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    command.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def _cache(*, clear: bool) -> int:
    folder, limit = cache_folder.chosen(), settings.cache_limit()
    if clear:
        try:
            cache_folder.clear(folder)
        except OSError as error:
            raise InductorSafeError(f"cannot clear {folder}: {error}") from error
    print(f"{folder}\n{cache_folder.size(folder) / 2**20:.1f} MiB of at most {limit >> 20} MiB")
    if why := cache_folder.why_untrusted(folder):
        print(f"It is not used, since {why}.")
    return 0


def _compare(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    is_module = arguments.module is not None
    if is_module:
        words = arguments.module + arguments.script
    else:
        words = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not words:
        parser.error("name a script, or a module with -m")
    if not is_module and not os.path.exists(words[0]):
        parser.error(f"there is no script {words[0]}")
    # The program may change directory, and must not run for a report that cannot be written.
    json_file = arguments.json and arguments.json.absolute()
    if json_file and (problem := _why_unwritable(json_file, None if is_module else words[0])):
        parser.error(f"cannot write {arguments.json}: {problem}")

    from inductor_safe.verification.per_run import check_program
    from inductor_safe.verification.reports.report import Report
    from inductor_safe.verification.runs.divergence import RunReport, diff_program
    from inductor_safe.verification.runs.launching import UserProgram

    script = UserProgram(words, is_module)
    report: Report | RunReport
    with _lasting_output():
        if arguments.command == "diff":
            report = diff_program(script, arguments.backend)
        else:
            report = check_program(script, arguments.backend, whole_run=arguments.whole_run)
    print(f"\n{report}", flush=True)
    if json_file:
        try:
            json_file.write_text(report.to_json() + "\n", encoding="utf-8")
        except OSError as error:
            raise InductorSafeError(f"cannot write {json_file}: {error}") from error
    return {"agrees": AGREES, "differs": DIFFERS, "unverified": CANNOT_TELL}[report.status]


class _Unclosable:
    """A stream that outlives `close`, and any wrapper that the program puts around its buffer."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, "flush" if name == "close" else name)

    @property
    def buffer(self) -> _Unclosable:
        return _Unclosable(self._stream.buffer)

    def detach(self) -> _Unclosable:
        self._stream.flush()
        return self.buffer


@contextlib.contextmanager
def _lasting_output() -> Iterator[None]:
    """The program may close or replace its standard streams, and the verdict still needs them."""
    streams, copies = (sys.stdout, sys.stderr), {number: os.dup(number) for number in (1, 2)}
    sys.stdout, sys.stderr = map(_Unclosable, streams)
    try:
        yield
    finally:
        for stream in (sys.stdout, sys.stderr, *streams):
            with contextlib.suppress(AttributeError, OSError, ValueError):  # None, or closed
                stream.flush()
        sys.stdout, sys.stderr = streams
        for number, copy in copies.items():
            os.dup2(copy, number)
            os.close(copy)


def _why_unwritable(file: Path, script: str | None) -> str | None:
    if file.is_dir():
        return "it is a folder"
    if not file.parent.is_dir():
        return "its folder does not exist"
    if file.exists() and (file.suffix == ".py" or (script and file.samefile(script))):
        return "that would overwrite a program"
    return None if os.access(file if file.exists() else file.parent, os.W_OK) else "no permission"
