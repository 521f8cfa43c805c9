"""What a package's bits depend on, recorded when it is made and compared when it is loaded."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

from inductor_safe.errors import PackageError
from inductor_safe.host.determinants import package_facts

METADATA_KEY = "inductor_safe"
# Format 2 records more facts than format 1. A package is held to those that it has.
FORMAT, _READABLE_FORMATS = 2, (1, 2)


def metadata(keywords: Sequence[str], fixed: Mapping[int, tuple[str, str]]) -> dict[str, str]:
    record = {
        "format": FORMAT,
        "facts": package_facts(),
        "keywords": keywords,
        "fixed inputs": fixed,
    }
    return {METADATA_KEY: json.dumps(record)}


def fixed_inputs(metadata: Mapping[str, str]) -> tuple[list[str], dict[int, tuple[str, str]]]:
    """The keywords in order, and by position the name and `repr` of each non-tensor input."""
    record = json.loads(metadata[METADATA_KEY])
    found = record.get("fixed inputs", {}).items()
    return record.get("keywords", []), {int(k): (name, text) for k, (name, text) in found}


def require_match(package: Any) -> None:
    """Reads the archive alone, since loading a library for another CPU may end the process."""
    name = os.fspath(package) if isinstance(package, str | os.PathLike) else "the package"
    here = package_facts()
    for record in _records(package, name):
        if record.get("format") not in _READABLE_FORMATS:
            raise PackageError(
                f"{name} has format {record.get('format')!r}, and this version reads 1 to {FORMAT}"
            )
        differences = [
            f"{fact}: built for {record['facts'][fact]!r}, but here it is {value!r}"
            for fact, value in here.items()
            if record["facts"].get(fact, value) != value
        ]
        if differences:
            listed = "".join(f"\n  {line}" for line in differences)
            raise PackageError(f"{name} may not give eager's bits here. Build it again.{listed}")


def _records(package: Any, name: str) -> list[dict[str, Any]]:
    try:
        with zipfile.ZipFile(package) as archive:
            files = (file for file in archive.namelist() if file.endswith("wrapper_metadata.json"))
            found = [json.loads(archive.read(file)).get(METADATA_KEY) for file in files]
        records = [json.loads(text) for text in found if text]
    except (zipfile.BadZipFile, ValueError) as error:
        raise PackageError(f"{name} is damaged, or is no .pt2 package: {error}") from error
    if not records or len(records) < len(found):
        raise PackageError(
            f"{name} was not made by inductor_safe.aoti_compile_and_package, so nothing is known "
            "of its bits. torch._inductor.aoti_load_package opens any package."
        )
    return records
