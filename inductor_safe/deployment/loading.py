"""Opens a package with torch's C++ loader.

torch's Python function first test-builds a program to learn the CPU's instruction set, which fails
where there is no compiler. `provenance` has compared more than that.
"""

from __future__ import annotations

import errno
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from typing import Any

from torch import Tensor

from inductor_safe.compat.core import tree_leaves
from inductor_safe.compat.packages import AOTICompiledModel, AOTIModelPackageLoader
from inductor_safe.deployment import provenance
from inductor_safe.deployment.copies import placed_copy
from inductor_safe.errors import PackageError
from inductor_safe.host.interruptions import comes_from_a_handler

_IS_OF_THE_ARCHIVE = re.compile(r"Failed to (initialize|extract) zip")


class LoadedPackage(AOTICompiledModel):
    """torch's drops every input that is no tensor, and so ignores a change in one."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._loaded: dict[str, Tensor] = {}
        self._keywords, self._fixed_inputs = provenance.fixed_inputs(loader.get_metadata())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._fixed_inputs:
            given = dict(enumerate(tree_leaves((args, [kwargs.get(k) for k in self._keywords]))))
            for position, (name, text) in self._fixed_inputs.items():
                if (actual := repr(given.get(position))) != text:
                    raise PackageError(f"the package was exported for {name}={text}, not {actual}")
        return super().__call__(*args, **kwargs)

    def load_constants(
        self,
        constants_map: dict[str, Tensor],
        *,
        check_full_update: bool,
        user_managed: bool = False,
        allow_h2d_copy: bool = False,
    ) -> None:
        """torch's own copy takes a whole storage for the tensor, and may overrun its memory."""
        given = {
            name: tensor.detach() if user_managed else placed_copy(tensor.detach())
            for name, tensor in constants_map.items()
        }
        super().load_constants(given, check_full_update=check_full_update, user_managed=True)
        self._loaded |= given


def require_whole(package: Any) -> None:
    """torch's loader does not look at the archive's checksums."""
    name = os.fspath(package) if isinstance(package, str | os.PathLike) else "the package"
    try:
        with zipfile.ZipFile(package) as archive:
            damaged = archive.testzip()
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        # A damaged offset asks for a place before the start of the file.
        if comes_from_a_handler(error) or getattr(error, "errno", errno.EINVAL) != errno.EINVAL:
            raise
        raise PackageError(f"{name} is damaged, or is no .pt2 package: {error}") from error
    if damaged:
        raise PackageError(f"{name} is damaged: {damaged} does not match its checksum")


def open_package(package: Any, run_single_threaded: bool = False) -> Any:
    if isinstance(package, str | os.PathLike):
        try:
            loader = AOTIModelPackageLoader(os.fspath(package), "model", run_single_threaded, 1, -1)
        except RuntimeError as error:  # It reads fields of the archive that Python passes over.
            if not _IS_OF_THE_ARCHIVE.match(str(error)):
                raise
            raise PackageError(f"the package cannot be unpacked, or is damaged: {error}") from error
        return LoadedPackage(loader)
    with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
        package.seek(0)
        shutil.copyfileobj(package, file)
        file.flush()
        return open_package(file.name, run_single_threaded)
