"""The folder of our caches: where it is, whether it may be trusted, and how large it may grow."""

from __future__ import annotations

import atexit
import contextlib
import functools
import getpass
import logging
import os
import re
import shutil
import stat
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from inductor_safe import settings

log = logging.getLogger("inductor_safe")

# A folder that has stood empty for this long is not one that another process is about to fill.
_IDLE_SECONDS = 3600
# The folder is measured again each time that this share of its limit has been written.
_SHARE_BETWEEN_TRIMS = 16

_written_since_trim: dict[Path, int] = {}


def chosen() -> Path:
    """Our own folder inside Inductor's cache, whether or not it exists or can be trusted."""
    inductor = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if not inductor:
        try:
            user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
        except (KeyError, OSError):  # a container's user may have no name
            user = f"uid_{os.getuid()}"
        inductor = os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")
    # A folder with the package's name could hide an editable install. One with the project's name
    # could be a checkout, which eviction would empty.
    return Path(inductor).absolute() / "inductor-safe-cache"


def in_use() -> Path:
    """The chosen folder, or a private one for this process if others could write to that."""
    folder = chosen()
    return _private_instead(folder, why) if (why := why_untrusted(folder)) else folder


def for_packages() -> Path:
    """Beside the cache, so that a package whose path has been returned is never evicted."""
    folder = chosen().with_name("inductor-safe-packages")
    return Path(tempfile.mkdtemp(prefix="inductor_safe_")) if why_untrusted(folder) else folder


def scratch() -> tempfile.TemporaryDirectory[str]:
    """A folder to build in and load from. The system's own may be mounted `noexec`."""
    try:
        make(folder := in_use())
        return tempfile.TemporaryDirectory(prefix=".build_", dir=folder, ignore_cleanup_errors=True)
    except OSError as error:
        log.debug("building outside the cache, which cannot be written to: %s", error)
        return tempfile.TemporaryDirectory(prefix="inductor_safe_")


@functools.cache
def _private_instead(folder: Path, why: str) -> Path:
    private = tempfile.mkdtemp(prefix="inductor_safe_")
    atexit.register(_remove_unless_forked, private, os.getpid())
    warnings.warn(
        f"inductor_safe loads nothing from {folder}, since {why}. This process uses a private "
        "cache. For a lasting one, set TORCHINDUCTOR_CACHE_DIR to a folder that is yours alone.",
        RuntimeWarning,
        stacklevel=2,
    )
    return Path(private)


def _remove_unless_forked(folder: str, maker: int) -> None:
    if os.getpid() == maker:
        shutil.rmtree(folder, ignore_errors=True)


def why_untrusted(path: Path) -> str | None:
    """How another user could decide what `path` holds. A checksum does not say who wrote a file."""
    if sys.platform == "win32":
        return "Windows is not supported"
    real = Path(os.path.realpath(path))
    return _why_exposed(real) or (_why_exposed(path) if real != path else None)


def _why_exposed(path: Path) -> str | None:
    is_out_of_reach = False
    for step in [*reversed(path.parents), path]:
        try:
            status = step.lstat()
        except OSError:  # nothing can be loaded from there either
            return None
        mode, is_own = status.st_mode, status.st_uid in (os.geteuid(), 0)
        # In a sticky folder such as /tmp, others may add entries but not replace ours.
        is_guarded = is_out_of_reach or stat.S_ISLNK(mode) or (mode & stat.S_ISVTX and step != path)
        is_shared = mode & stat.S_IWGRP and (_has_others(status.st_gid) or _has_acl(step))
        is_open = mode & stat.S_IWOTH or is_shared
        if (not is_own or (is_open and not is_guarded)) and not _is_mounted_read_only(step):
            return f"other users can write to {step}" if is_own else f"another user owns {step}"
        is_out_of_reach |= stat.S_ISDIR(mode) and not mode & (stat.S_IXGRP | stat.S_IXOTH)
    return None


@functools.cache
def _has_others(group_id: int) -> bool:
    """Many systems give each user a group of their own, and make files writable by it."""
    import grp  # Windows has neither, and must get as far as its warning
    import pwd

    try:
        group, user = grp.getgrgid(group_id), pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return True
    return group.gr_name != user or not set(group.gr_mem) <= {user}


def _has_acl(path: Path) -> bool:
    """With an access list, the group's bits stand for every user whom the list names."""
    try:
        return hasattr(os, "listxattr") and "system.posix_acl_access" in os.listxattr(path)
    except OSError:  # the file system has none
        return False


def _is_mounted_read_only(path: Path) -> bool:
    return bool(os.statvfs(path if path.exists() else path.parent).f_flag & os.ST_RDONLY)


def make(folder: Path) -> None:
    """Create `folder`, and any above it that are missing, for their owner alone."""
    for step in [*reversed(folder.parents), folder]:
        if not step.is_dir():
            step.mkdir(mode=0o700, exist_ok=True)


def note_use(path: Path) -> None:
    try:
        os.utime(path)
    except OSError as error:  # as in a cache that is read-only, which is never trimmed either
        log.debug("the use of %s was not noted: %s", path, error)


def note_write(path: Path, size: int) -> None:
    folder, limit = in_use(), settings.cache_limit()
    if path.is_relative_to(folder):
        written = _written_since_trim.get(folder, limit) + size
        is_due = written * _SHARE_BETWEEN_TRIMS >= limit
        _written_since_trim[folder] = 0 if is_due else written
        if is_due:
            trim(folder, limit - limit // _SHARE_BETWEEN_TRIMS, keep=path)


def _entries(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """What is in a folder comes before the folder."""
    for parent, folders, files in os.walk(folder, topdown=False):
        for name in files + folders:
            with contextlib.suppress(FileNotFoundError):  # another process has removed it
                yield Path(parent, name), Path(parent, name).lstat()


def size(folder: Path) -> int:
    return sum(status.st_size for _, status in _entries(folder) if stat.S_ISREG(status.st_mode))


def trim(folder: Path, limit: int, keep: Path | None = None) -> None:
    """Remove the files that were used least recently, until the rest take `limit` bytes.

    Other processes may run meanwhile: a library stays loaded when its file goes, and a file that
    is not found is made again.
    """
    entries = list(_entries(folder))
    files = [(path, status) for path, status in entries if stat.S_ISREG(status.st_mode)]
    excess = sum(status.st_size for _, status in files) - limit
    if excess <= 0:
        return
    try:
        for path, status in sorted(files, key=lambda entry: entry[1].st_mtime_ns):
            # Locks are empty, and a name with a dot in front is still being written.
            is_unfinished = any(part.startswith(".") for part in path.relative_to(folder).parts)
            is_busy = is_unfinished and time.time() - status.st_mtime < _IDLE_SECONDS
            if excess > 0 and status.st_size and path != keep and not is_busy:
                path.unlink(missing_ok=True)
                excess -= status.st_size
        for path, status in entries:
            if stat.S_ISLNK(status.st_mode) and not path.exists():
                path.unlink(missing_ok=True)
            elif stat.S_ISDIR(status.st_mode) and time.time() - status.st_mtime > _IDLE_SECONDS:
                with contextlib.suppress(OSError):  # it is not empty
                    path.rmdir()
    except OSError as error:
        log.debug("%s could not be trimmed: %s", folder, error)


def clear(folder: Path) -> None:
    for path, status in _entries(folder):
        if stat.S_ISDIR(status.st_mode):
            with contextlib.suppress(OSError):  # another process has written to it since
                path.rmdir()
        else:
            path.unlink(missing_ok=True)
