"""Private names of `torch.export` and of AOTInductor's archives."""

# ruff: noqa: F401

from __future__ import annotations

from inductor_safe.compat import required_of_torch

with required_of_torch():
    from torch._C._aoti import AOTIModelPackageLoader
    from torch._inductor.package import package_aoti
    from torch.export._tree_utils import reorder_kwargs
    from torch.export.pt2_archive._package import AOTICompiledModel
    from torch.utils._pytree import treespec_dumps
