"""Files that other processes may read at any moment, and that may be damaged later."""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from inductor_safe import cache_folder
from inductor_safe.common import travel
from inductor_safe.decisions import log

_SEAL_BYTES = hashlib.sha256().digest_size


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


def write_sealed(path: Path, content: bytes) -> None:
    """The checksum goes at the end, where it does not keep a library from loading."""
    with replacing(path) as staged:
        staged.touch(mode=0o644)  # whatever the umask, nobody else may write to it
        staged.write_bytes(content + hashlib.sha256(content).digest())
    cache_folder.note_write(path, len(content))
    travel.carry(path, travel.FILE, content)


def write_link(path: Path, neighbour: str) -> None:
    """Make `path` another name for the file `neighbour` in the same folder."""
    with replacing(path) as staged:
        staged.symlink_to(neighbour)
    travel.carry(path, travel.LINK, neighbour.encode())


def follow_link(path: Path) -> Path:
    target = Path(os.path.realpath(path))
    if target.name != path.name:
        travel.carry(path, travel.LINK, target.name.encode())
    return target


def read_sealed(path: Path) -> bytes | None:
    """What `write_sealed` wrote, or None if the file is absent, damaged or untrusted."""
    if why := cache_folder.why_untrusted(path):
        log.debug("%s is not read, since %s", path, why)
        return None
    try:
        data = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        log.debug("%s cannot be read: %s", path, error)
        return None
    content, seal = data[:-_SEAL_BYTES], data[-_SEAL_BYTES:]
    if hashlib.sha256(content).digest() != seal:
        log.debug("%s is damaged", path)
        return None
    cache_folder.note_use(path)
    travel.carry(path, travel.FILE, content)
    return content
