"""The verdicts of this environment, on disk. The file is a cache: if damaged, it is made anew."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from inductor_safe.cache import cache_folder
from inductor_safe.cache.files import read_sealed, write_sealed
from inductor_safe.decisions import log
from inductor_safe.forms.variants import Variant
from inductor_safe.host import determinants, environment, forking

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
_thread_lock = forking.lock()


def path(engine: str) -> Path:
    return environment.cache_dir() / "verdicts" / f"{engine}_{determinants.fingerprint()}.json"


def load(engine: str, *, again: bool = False) -> Verdicts:
    file = path(engine)
    with _thread_lock:
        if again or file not in _in_memory:
            _in_memory[file] = _read(file) | _in_memory.get(file, {})
        return _in_memory[file]


def _read(file: Path) -> Verdicts:
    verdicts = [
        Verdict(**{**entry, "variant": entry["variant"] and Variant(**entry["variant"])})
        for entry in json.loads(read_sealed(file) or "[]")
    ]
    return {(verdict.form, verdict.dtype): verdict for verdict in verdicts}


def add(engine: str, verdicts: Iterable[Verdict]) -> None:
    file = path(engine)
    known = _in_memory[file] = load(engine) | {(v.form, v.dtype): v for v in verdicts}
    try:
        write_sealed(file, json.dumps([dataclasses.asdict(v) for v in known.values()]).encode())
    except OSError as error:
        message = f"inductor_safe cannot keep its self-check in {file.parent}"
        cause = error.strerror or error
        warnings.warn(f"{message} ({cause}), so each process will repeat it", RuntimeWarning, 2)


@contextlib.contextmanager
def locked(engine: str) -> Iterator[None]:
    """The system frees the lock when its holder dies."""
    with _thread_lock, contextlib.ExitStack() as stack:
        try:
            cache_folder.make(path(engine).parent)
            stack.enter_context(filelock.FileLock(path(engine).with_suffix(".lock"), _LOCK_SECONDS))
        except (OSError, NotImplementedError) as error:
            log.debug("checking forms without the lock: %r", error)
        yield
