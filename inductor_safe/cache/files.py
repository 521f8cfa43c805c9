"""The cache's files, which may be damaged later, and which travel in torch's artifacts."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from inductor_safe.cache import artifacts, atomic, cache_folder
from inductor_safe.decisions import log

_SEAL_BYTES = hashlib.sha256().digest_size


def write_sealed(path: Path, content: bytes) -> None:
    atomic.put_sealed(path, content)
    artifacts.carry(path, artifacts.FILE, content)


def write_link(path: Path, neighbour: str) -> None:
    atomic.put_link(path, neighbour)
    artifacts.carry(path, artifacts.LINK, neighbour.encode())


def follow_link(path: Path) -> Path:
    target = Path(os.path.realpath(path))
    if target.name != path.name:
        artifacts.carry(path, artifacts.LINK, target.name.encode())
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
    artifacts.carry(path, artifacts.FILE, content)
    return content
