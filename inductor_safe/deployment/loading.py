"""Opens a package with torch's C++ loader.

torch's Python function first test-builds a program to learn the CPU's instruction set, which fails
where there is no compiler. `provenance` has compared more than that.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from typing import Any

from inductor_safe.compat.packages import AOTICompiledModel, AOTIModelPackageLoader


def open_package(package: Any, run_single_threaded: bool = False) -> Any:
    if isinstance(package, str | os.PathLike):
        loader = AOTIModelPackageLoader(os.fspath(package), "model", run_single_threaded, 1, -1)
        return AOTICompiledModel(loader)
    with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
        package.seek(0)
        shutil.copyfileobj(package, file)
        file.flush()
        return open_package(file.name, run_single_threaded)
