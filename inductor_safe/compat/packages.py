"""Private names of `torch.export` and of AOTInductor's archives."""

# ruff: noqa: F401

from __future__ import annotations

from inductor_safe.compat import required_of_torch

with required_of_torch():
    from torch._inductor import aoti_load_package
    from torch._inductor.package import package_aoti
    from torch.export._tree_utils import reorder_kwargs
    from torch.utils._pytree import treespec_dumps
