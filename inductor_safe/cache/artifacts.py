"""Lets torch's `save_cache_artifacts` and `load_cache_artifacts` carry our cached files."""

from __future__ import annotations

from pathlib import Path, PurePosixPath

from inductor_safe.cache import atomic, cache_folder
from inductor_safe.compat.artifacts import CacheArtifact, CacheArtifactFactory, CacheArtifactManager

# The first byte of an artifact's content gives its format.
FILE, LINK = b"F", b"L"


@CacheArtifactFactory.register
class CachedFile(CacheArtifact):
    """Its key is its path in the cache folder, which says what it is good for."""

    @staticmethod
    def type() -> str:
        return "inductor_safe"

    def populate_cache(self) -> None:
        kind, content, place = self.content[:1], self.content[1:], PurePosixPath(self.key)
        leaves_folder = place.is_absolute() or ".." in place.parts
        if leaves_folder or (kind == LINK and b"/" in content):
            raise ValueError(f"the cache artifact {self.key!r} points outside the cache folder")
        if kind == FILE:
            atomic.put_sealed(cache_folder.in_use() / place, content)
        elif kind == LINK:
            atomic.put_link(cache_folder.in_use() / place, content.decode())
        carry(cache_folder.in_use() / place, kind, content)


def carry(path: Path, kind: bytes, content: bytes) -> None:
    """Note a file of the cache that this process has used."""
    folder = cache_folder.in_use()
    for root in (folder, folder.resolve()):
        if path.is_relative_to(root):
            key = path.relative_to(root).as_posix()
            return CacheArtifactManager.record_artifact(CachedFile.type(), key, kind + content)
