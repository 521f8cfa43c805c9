"""Private names behind `torch.compiler.save_cache_artifacts`."""

# ruff: noqa: F401

from __future__ import annotations

from inductor_safe.compat import required_of_torch

with required_of_torch():
    from torch.compiler._cache import CacheArtifact, CacheArtifactFactory, CacheArtifactManager
