"""What both engines do around the shared libraries that they build."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Iterator

import torch

from inductor_safe.cache.files import read_sealed, write_sealed
from inductor_safe.decisions import log
from inductor_safe.host import environment
from inductor_safe.host.plain_eager import flushes_denormals


@functools.cache
def headers_digest() -> str:
    headers = sorted(environment.templates_dir().rglob("*.h"))
    return hashlib.sha256(b"".join(header.read_bytes() for header in headers)).hexdigest()


def note_compiler() -> None:
    """Leave word of whose libraries are in use, for a process that has no compiler to ask."""
    if identity := environment.compiler_identity():
        note = environment.compiler_notes() / identity
        try:
            if read_sealed(note) is None:
                write_sealed(note, b"")
        except OSError as error:  # then no library can be kept either, which is reported
            log.debug("%s was not written: %s", note, error)


@contextlib.contextmanager
def keeping_denormals() -> Iterator[None]:
    """A compiler's wrapper may link in fast math's start-up routine, which no header can see."""
    was_flushing = flushes_denormals()
    yield
    if flushes_denormals() and not was_flushing:
        torch.set_flush_denormal(False)
