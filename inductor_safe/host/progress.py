"""One line on a terminal that says what a long start is doing. Anywhere else, nothing."""

from __future__ import annotations

import contextlib
import shutil
import sys
import time
from collections.abc import Callable, Iterator

_QUIET_SECONDS = 3
# Compilations with shorter pauses between them are one start.
_LONGEST_PAUSE = 10
_ERASE = "\r\x1b[K"

_began = _last_active = float("-inf")


def is_terminal() -> bool:
    try:
        return bool(sys.stderr.isatty())
    except (AttributeError, ValueError):  # there is none, or it is closed
        return False


@contextlib.contextmanager
def line(*, is_shown: bool = True) -> Iterator[Callable[[str], None]]:
    """Gives a function that rewrites the line. It is erased after the block."""
    global _began, _last_active
    if not (is_shown and is_terminal()):
        yield lambda text: None
        return
    if time.monotonic() - _last_active > _LONGEST_PAUSE:
        _began = time.monotonic()
    shown = ""

    def show(text: str) -> None:
        nonlocal shown
        seconds = time.monotonic() - _began
        text = f"inductor_safe, {seconds:.0f} s: {text}"[: shutil.get_terminal_size().columns - 1]
        if seconds >= _QUIET_SECONDS and text != shown:
            shown = text
            print(_ERASE + text, end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        _last_active = time.monotonic()
        if shown:
            print(_ERASE, end="", file=sys.stderr, flush=True)
