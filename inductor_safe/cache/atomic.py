"""Writes files in one step, since other processes may read them at any moment."""

from __future__ import annotations

import contextlib
import hashlib
import uuid
from collections.abc import Iterator
from pathlib import Path

from inductor_safe.cache import cache_folder


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name to make a file under. It takes the place of `path` in one step, if all went well."""
    staged = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    cache_folder.make(path.parent)
    try:
        yield staged
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def put_sealed(path: Path, content: bytes) -> None:
    """The checksum goes at the end, where it does not keep a library from loading."""
    with replacing(path) as staged:
        staged.touch(mode=0o644)  # whatever the umask, nobody else may write to it
        staged.write_bytes(content + hashlib.sha256(content).digest())
    cache_folder.note_write(path, len(content))


def put_link(path: Path, neighbour: str) -> None:
    """Make `path` another name for the file `neighbour` in the same folder."""
    with replacing(path) as staged:
        staged.symlink_to(neighbour)
