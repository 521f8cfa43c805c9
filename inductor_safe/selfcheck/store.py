"""The verdicts of this environment, on disk. The file is a cache: if damaged, it is made anew."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import threading
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from inductor_safe import environment
from inductor_safe.decisions import log
from inductor_safe.forms.variants import Variant

# The lock only saves work, so a holder that hangs is not waited for without end.
_LOCK_SECONDS = 120


@dataclass(frozen=True)
class Verdict:
    form: str
    dtype: str
    variant: Variant | None  # None: the form is switched off
    difference: str = ""


Verdicts = dict[tuple[str, str], Verdict]

_in_memory: dict[Path, Verdicts] = {}
_thread_lock = threading.RLock()


def path() -> Path:
    return environment.cache_dir() / "verdicts" / f"{environment.fingerprint()}.json"


def load(*, again: bool = False) -> Verdicts:
    file = path()
    with _thread_lock:
        if again or file not in _in_memory:
            _in_memory[file] = _read(file) | _in_memory.get(file, {})
        return _in_memory[file]


def _read(file: Path) -> Verdicts:
    try:
        verdicts = [
            Verdict(**{**entry, "variant": entry["variant"] and Variant(**entry["variant"])})
            for entry in json.loads(file.read_text())
        ]
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError, KeyError) as error:
        log.debug("checking forms again, since %s cannot be read: %r", file, error)
        return {}
    return {(verdict.form, verdict.dtype): verdict for verdict in verdicts}


def add(verdicts: Iterable[Verdict]) -> None:
    file = path()
    known = _in_memory[file] = load() | {(v.form, v.dtype): v for v in verdicts}
    staged = file.with_suffix(".new")
    try:
        staged.write_text(json.dumps([dataclasses.asdict(v) for v in known.values()], indent=1))
        staged.replace(file)
    except OSError as error:
        message = f"inductor_safe cannot keep its self-check in {file.parent}"
        cause = error.strerror or error
        warnings.warn(f"{message} ({cause}), so each process will repeat it", RuntimeWarning, 2)


@contextlib.contextmanager
def locked() -> Iterator[None]:
    """The system frees the lock when its holder dies."""
    with _thread_lock, contextlib.ExitStack() as stack:
        try:
            path().parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path().with_suffix(".lock"), _LOCK_SECONDS))
        except (OSError, NotImplementedError) as error:
            log.debug("checking forms without the lock: %r", error)
        yield
