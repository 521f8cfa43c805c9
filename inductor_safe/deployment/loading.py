"""Opens a package with torch's C++ loader.

torch's Python function first test-builds a program to learn the CPU's instruction set, which fails
where there is no compiler. `provenance` has compared more than that.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from typing import Any

from inductor_safe.compat.core import tree_leaves
from inductor_safe.compat.packages import AOTICompiledModel, AOTIModelPackageLoader
from inductor_safe.deployment import provenance
from inductor_safe.errors import PackageError


class LoadedPackage(AOTICompiledModel):
    """torch's drops every input that is no tensor, and so ignores a change in one."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._keywords, self._fixed_inputs = provenance.fixed_inputs(loader.get_metadata())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._fixed_inputs:
            given = dict(enumerate(tree_leaves((args, [kwargs.get(k) for k in self._keywords]))))
            for position, (name, text) in self._fixed_inputs.items():
                if (actual := repr(given.get(position))) != text:
                    raise PackageError(f"the package was exported for {name}={text}, not {actual}")
        return super().__call__(*args, **kwargs)


def open_package(package: Any, run_single_threaded: bool = False) -> Any:
    if isinstance(package, str | os.PathLike):
        loader = AOTIModelPackageLoader(os.fspath(package), "model", run_single_threaded, 1, -1)
        return LoadedPackage(loader)
    with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
        package.seek(0)
        shutil.copyfileobj(package, file)
        file.flush()
        return open_package(file.name, run_single_threaded)
