"""Packages for AOTInductor that give eager's bits, and run without a compiler or this package.

`flat_program` takes an exported program apart, `recorded` traces it as `torch.compile` would, and
the engine `inductor` builds it. `as_cpp` adds the program's own ATen calls, for any call that the
kernels decline. `provenance` says which machines a package is good for.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import IO, Any

from torch.export import ExportedProgram

__all__ = ["aoti_compile_and_package", "aoti_load_package"]

File = str | os.PathLike[str] | IO[bytes]


def aoti_compile_and_package(
    exported_program: ExportedProgram,
    *,
    package_path: File | None = None,
    inductor_configs: Mapping[str, Any] | None = None,
) -> File:
    """As `torch._inductor.aoti_compile_and_package`, but the package gives eager's bits.

    It is compared with eager on the example inputs before it is written. If that or anything else
    fails, no file is left.
    """
    from inductor_safe.deployment.making import make_package  # loading needs none of this

    return make_package(exported_program, package_path, inductor_configs or {})


def aoti_load_package(path: File, run_single_threaded: bool = False) -> Any:
    """As `torch._inductor.aoti_load_package`, once it is sure that eager here is the same eager.

    Raises `PackageError`, which names each difference, if it is not, or if the file is damaged.
    """
    from inductor_safe.deployment import loading, provenance

    loading.require_whole(path)
    provenance.require_match(path)
    return loading.open_package(path, run_single_threaded)
