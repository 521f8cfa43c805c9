"""Builds a package, compares it with eager, and only then writes it."""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
import shutil
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from inductor_safe import decisions, settings
from inductor_safe.cache import cache_folder
from inductor_safe.cache.atomic import replacing
from inductor_safe.capture.refusal import Untraceable
from inductor_safe.compat.packages import package_aoti
from inductor_safe.compat.stock import inductor_config
from inductor_safe.deployment import provenance
from inductor_safe.deployment.as_cpp import exported_calls
from inductor_safe.deployment.copies import ALIGNMENT, as_constant, placed_copy
from inductor_safe.deployment.flat_program import FlatProgram
from inductor_safe.deployment.loading import open_package
from inductor_safe.deployment.recorded import record
from inductor_safe.engines.inductor.ahead_of_time import NotOneSegment, PackageLowering
from inductor_safe.errors import PackageError, SettingError
from inductor_safe.host import jobs
from inductor_safe.host.generator import drawing_from
from inductor_safe.host.plain_eager import plain_eager
from inductor_safe.tensors.bits import same_bits
from inductor_safe.verification.values.difference import compare_leaves

# The one value that each of these options can have in a package of ours, and why.
_FIXED = {
    "aot_inductor.output_path": ("", "pass package_path instead"),
    "aot_inductor.package_cpp_only": (False, "the flags would be somebody else's"),
    "aot_inductor.use_runtime_constant_folding": (False, "it computes with Inductor's own kernels"),
    "aot_inductor.allow_stack_allocation": (False, "ATen's calls need real tensors"),
    "aot_inductor.package_constants_in_so": (True, "the package could not be compared with eager"),
    "aot_inductor.cross_target_platform": (None, "the package could not be compared with eager"),
}


def make_package(exported: ExportedProgram, destination: Any, configs: Mapping[str, Any]) -> Any:
    _check_arguments(exported, destination)
    program = FlatProgram(exported)
    options = _options(configs, program)
    work = functools.partial(_make, program, options, destination)
    return jobs.run(work, "building a package")


def _make(program: FlatProgram, options: dict[str, Any], destination: Any) -> Any:
    with plain_eager(), tempfile.TemporaryDirectory(prefix="inductor_safe_") as scratch:
        expected, written = _run_eagerly(program)
        _require_own_memory(program.state, written)
        options |= {
            "aot_inductor.output_path": scratch,
            "aot_inductor.serialized_in_spec": program.specs[0],
            "aot_inductor.serialized_out_spec": program.specs[1],
        }
        package = Path(scratch, "model.pt2")
        with inductor_config.patch(options):
            package_aoti(str(package), _build(program, written))
        _compare(package, program, expected)
        return _deliver(package, destination)


def _check_arguments(exported: Any, destination: Any) -> None:
    if not isinstance(exported, ExportedProgram):
        raise PackageError(
            f"expected a result of torch.export.export, not {type(exported).__name__}"
        )
    if exported.example_inputs is None:
        raise PackageError("the exported program has no example inputs to compare with eager on")
    if isinstance(destination, str | os.PathLike):
        if not os.fspath(destination).endswith(".pt2"):
            raise PackageError(f"package_path must end in .pt2, and {destination} does not")
    elif destination is not None and not hasattr(destination, "write"):
        raise PackageError(f"package_path must be a path or a binary file, not {destination!r}")


def _options(configs: Mapping[str, Any], program: FlatProgram) -> dict[str, Any]:
    options = dict(settings.read(options=configs).inductor_options)
    for name, (value, why) in _FIXED.items():
        if options.setdefault(name, value) != value:
            raise SettingError(f"the option {name}={options[name]!r} cannot be used: {why}")
    metadata = options.get("aot_inductor.metadata", inductor_config.aot_inductor.metadata)
    origin = provenance.metadata(program.keywords, program.fixed_inputs)
    if torch.get_num_threads() == 1:  # Inductor would write no parallel loop, for any server
        options.setdefault("cpp.threads", 2)
    return options | {
        "cpp_wrapper": True,
        "aot_inductor.package": True,
        "aot_inductor.precompile_headers": False,  # each is used once
        "aot_inductor.metadata": {**metadata, **origin},
    }


def _bytes_of(tensor: Tensor) -> range:
    span = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    return range(
        tensor.data_ptr(), tensor.data_ptr() + span * tensor.itemsize * bool(tensor.numel())
    )


def _require_own_memory(state: Mapping[str, Tensor], written: Sequence[str]) -> None:
    """A package holds each tensor apart, so a write to one would not show in another."""
    places = {name: _bytes_of(tensor) for name, tensor in state.items()}
    for name, other in itertools.product(written, state):
        a, b = places[name], places[other]
        if name != other and max(a.start, b.start) < min(a.stop, b.stop):
            raise PackageError(f"the program writes to {name}, which shares memory with {other}")


def _labelled(results: Sequence[Any], inputs: Sequence[Tensor]) -> dict[str, Any]:
    labelled = {f"output {k}": result for k, result in enumerate(results)}
    return labelled | {f"input {k} after the call": x for k, x in enumerate(inputs)}


def _run_eagerly(program: FlatProgram) -> tuple[dict[str, Any], list[str]]:
    """Eager's results, and the names of the state that it writes to."""
    inputs = [*map(placed_copy, program.inputs)]
    state = {name: placed_copy(tensor) for name, tensor in program.state.items()}
    versions = {name: tensor._version for name, tensor in state.items()}
    with drawing_from(None):
        results = program.module(*inputs, *state.values())
    written = [
        name
        for name, after in state.items()
        if after._version != versions[name] or not same_bits(after, program.state[name])
    ]
    return _labelled(results, inputs), written


def _build(program: FlatProgram, written: Sequence[str]) -> list[Any]:
    state = {name: as_constant(tensor) for name, tensor in program.state.items()}
    shifts = {
        name: tensor.data_ptr() % ALIGNMENT
        for name, tensor in program.state.items()
        if tensor.data_ptr() % tensor.itemsize and name not in written
    }

    def build(module: Any, guards: Sequence[Any]) -> list[Any]:
        count = len(program.module.graph.output_node().args[0])  # type: ignore[arg-type]
        lowering = PackageLowering(module, guards, program.inputs, state, count)
        for name, tensor in state.items():
            if name in program.parameters:
                lowering.named_parameters[name] = tensor
            elif name in program.buffers:
                lowering.named_buffers[name] = tensor
        files = lowering.build(functools.partial(exported_calls, program), written, shifts)
        decisions.record(lowering.decisions())
        return files

    try:
        recording = record(program)
        return build(recording.module, recording.guards)
    except (Untraceable, NotOneSegment) as reason:
        warnings.warn(
            f"this package fuses nothing, since {reason}. It gives eager's bits at eager's speed.",
            RuntimeWarning,
            stacklevel=1,
        )
    return build(None, [])


def _compare(package: Path, program: FlatProgram, expected: dict[str, Any]) -> None:
    inputs = [*map(placed_copy, program.inputs)]
    with drawing_from(None):
        results = open_package(package).loader.boxed_run(list(inputs))
    if differences := compare_leaves(_labelled(results, inputs), expected, strides=True):
        listed = "".join(f"\n  {difference}" for difference in differences)
        raise PackageError(f"the package differs from eager, so it was not written:{listed}")


def _deliver(package: Path, destination: Any) -> Any:
    if hasattr(destination, "write"):
        with package.open("rb") as built:
            shutil.copyfileobj(built, destination)
        return destination
    if destination is None:
        name = hashlib.sha256(package.read_bytes()).hexdigest()[:32]
        destination = str(cache_folder.for_packages() / f"{name}.pt2")
    else:
        Path(destination).parent.mkdir(parents=True, exist_ok=True)  # not private, as a cache is
    with replacing(Path(destination)) as staged:
        shutil.copyfile(package, staged)
    return destination
