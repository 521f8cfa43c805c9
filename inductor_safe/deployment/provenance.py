"""What a package's bits depend on, recorded when it is made and compared when it is loaded."""

from __future__ import annotations

import json
import os
import platform
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from inductor_safe.errors import PackageError
from inductor_safe.host import environment
from inductor_safe.host.ambient import kernel_switches

METADATA_KEY = "inductor_safe"
FORMAT = 1

# These choose calls that a trace fixes, or arithmetic that a kernel copies. What any other variable
# changes is inside ATen's and MKL's own routines, which a package calls as eager does.
_VARIABLES = ("TORCH_LINEAR_FLATTEN_3D", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")


def facts() -> dict[str, Any]:
    """The thread count, MKL's choices and the C library are followed at run time, so are absent."""
    flash, math, reduced, onednn = kernel_switches()
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    return {
        "torch version": str(torch.__version__),
        "torch commit": torch.version.git_version,
        "machine": platform.machine(),
        "CPU capability": torch.backends.cpu.get_cpu_capability(),
        "bytes in a vector register": environment.register_bytes(),
        "oneDNN enabled": onednn,
        "dtypes that oneDNN takes": [str(x) for x in dtypes if environment.onednn_takes(x)],
        "oneDNN's vector width": environment.onednn_register_bytes(),
        "attention switches (flash, math, reduced precision)": [flash, math, reduced],
        "default dtype": str(torch.get_default_dtype()),
        **{name: os.environ.get(name, "") for name in _VARIABLES},
    }


def machine_tests() -> Iterator[str]:
    """The facts that last as long as a process, as C++ conditions for the package to test."""
    yield f'at::get_cpu_capability() == "{torch.backends.cpu.get_cpu_capability()}"'
    yield _that("safe::cpu_has_avx512()", environment.register_bytes() == 64)
    for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        question = f'safe::onednn_takes("mkldnn::_is_mkldnn_{name}_supported")'
        yield _that(question, environment.onednn_takes(dtype))
    for name in _VARIABLES:
        yield f'safe::variable("{name}") == {json.dumps(os.environ.get(name, ""))}'


def setting_tests() -> Iterator[str]:
    """Likewise, those that may change from one call to the next."""
    getters = ("userEnabledFlashSDP", "userEnabledMathSDP", "allowFP16BF16ReductionMathSDP")
    for getter, is_on in zip((*getters, "userEnabledMkldnn"), kernel_switches(), strict=True):
        yield _that(f"at::globalContext().{getter}()", is_on)
    dtype = str(torch.get_default_dtype()).removeprefix("torch.")
    yield f"int32_t(c10::get_default_dtype_as_scalartype()) == aoti_torch_dtype_{dtype}()"


def _that(condition: str, holds: bool) -> str:
    return condition if holds else f"!{condition}"


def metadata(keywords: Sequence[str], fixed: Mapping[int, tuple[str, str]]) -> dict[str, str]:
    record = {"format": FORMAT, "facts": facts(), "keywords": keywords, "fixed inputs": fixed}
    return {METADATA_KEY: json.dumps(record)}


def fixed_inputs(metadata: Mapping[str, str]) -> tuple[list[str], dict[int, tuple[str, str]]]:
    """The keywords in order, and by position the name and `repr` of each non-tensor input."""
    record = json.loads(metadata[METADATA_KEY])
    found = record.get("fixed inputs", {}).items()
    return record.get("keywords", []), {int(k): (name, text) for k, (name, text) in found}


def require_match(package: Any) -> None:
    """Reads the archive alone, since loading a library for another CPU may end the process."""
    name = os.fspath(package) if isinstance(package, str | os.PathLike) else "the package"
    here = facts()
    for record in _records(package, name):
        if record.get("format") != FORMAT:
            raise PackageError(
                f"{name} has format {record.get('format')!r}, and this inductor_safe reads {FORMAT}"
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
