"""What the process has changed about torch itself, and so about the calls that eager makes."""

from __future__ import annotations

import functools
import importlib.machinery
import inspect
import operator
import os
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import GraphModule

from inductor_safe import toggle
from inductor_safe.compat.core import all_op_names, dispatch_dump, python_registrations

# The dispatch keys that a dense CPU tensor passes through.
_KERNEL = re.compile(
    r"^(?:CPU|Autograd|AutogradCPU|AutocastCPU|ADInplaceOrView|BackendSelect|Composite\w+)"
    r"(?:\[alias\])?: (?:fallthrough )?registered at (\S+):\d+",
    re.MULTILINE,
)
# How the names of the variables start that ATen and its libraries act on.
READ_BY_LIBRARIES = (
    *("ATEN_", "MKL_", "ONEDNN_", "DNNL_", "IDEEP_", "OPENBLAS_", "BLIS_", "GLIBC_"),
    *("OMP_THREAD_LIMIT", "LD_PRELOAD"),
)
_READ_BY_ATEN = re.compile("|".join(("TORCH_", "PYTORCH_", *READ_BY_LIBRARIES)))
# MKL_VML_DEBUG_CPU_TYPE chooses MKL's routines, and torch's thread count does not show a domain's.
_HARMLESS = re.compile(
    r"(?!MKL_.*(CPU_TYPE|DOMAIN)).*(LOG|TRACE|DEBUG|VERBOSE|HOME|_DIR|CUDA|NCCL|NVML|_NUM_THREADS)"
)
# No graph calls these, so a library may wrap them, as Lightning does `compile`.
_NO_OPS = frozenset({"compile", "load", "save", "manual_seed", "seed", "backward", "__repr__"})
_NOT_THE_USERS = ("torch", "inductor_safe", "builtins", "types", "typing", "typing_extensions")


def variables() -> tuple[tuple[str, str], ...] | None:
    """The environment that ATen and its libraries act on. None if it cannot be known.

    They read each variable once, at a moment of their own. After a change, either may hold.
    """
    now, at_import = (
        tuple(
            sorted(p for p in e.items() if _READ_BY_ATEN.match(p[0]) and not _HARMLESS.match(p[0]))
        )
        for e in (os.environ, toggle.ENVIRONMENT_AT_IMPORT)
    )
    return now if now == at_import else None


def kernels() -> frozenset[str]:
    """The ATen ops, by name, for which someone has registered a kernel or a backward."""
    extensions = _count_extensions(len(sys.modules)) + len(torch.ops.loaded_libraries)
    return _kernels(frozenset(python_registrations), extensions)


@functools.lru_cache(maxsize=1)
def _count_extensions(_modules: int) -> int:
    spaces = [vars(m) for m in list(sys.modules.values()) if type(m) is types.ModuleType]
    return sum(
        isinstance(s.get("__loader__"), importlib.machinery.ExtensionFileLoader) for s in spaces
    )


@functools.lru_cache(maxsize=1)
def _kernels(*_what_may_register: Any) -> frozenset[str]:
    schema_file = dispatch_dump("aten::sign").partition("registered at ")[2]
    homes = (schema_file.partition("build/aten/")[0], os.path.dirname(torch.__file__) + os.sep)
    return frozenset(
        name.removeprefix("aten::").partition(".")[0]
        for name in all_op_names()
        if name.startswith("aten::")
        for file in _KERNEL.findall(dispatch_dump(name))
        if not file.startswith(homes) or file == torch.library.__file__
    )


def functions() -> Iterator[tuple[str, Any]]:
    """Each function that stands in the place of one of torch's, with the name that it took."""
    for owner in (torch.Tensor, torch, torch.functional, torch.nn.functional, torch.linalg):
        for name, value in list(vars(owner).items()):
            if name not in _NO_OPS and not _is_torchs(
                value.fget if isinstance(value, property) else value
            ):
                yield f"{owner.__name__}.{name}", value


def _is_torchs(value: Any) -> bool:
    if isinstance(value, type) or not (callable(value) or type(value) is functools.partialmethod):
        return True
    # `functools.wraps` copies `__module__`, and torch's own decorators wrap users' functions too.
    is_python = isinstance(value, types.FunctionType)
    home = value.__globals__.get("__name__", "") if is_python else type(value).__module__
    inner = value.__wrapped__ if "__wrapped__" in getattr(value, "__dict__", ()) else None
    if home == "functools":
        return inner is not None and _is_torchs(inner)
    return home.partition(".")[0] in _NOT_THE_USERS and _is_torchs(inner)


def is_torchs_throughout(function: Any) -> bool:
    """Whether nobody has replaced or wrapped `function`, or what it calls by name."""
    if not _is_torchs(function) or not isinstance(
        code := inspect.unwrap(function), types.FunctionType
    ):
        return False
    callees = [code.__globals__.get(name) for name in code.__code__.co_names]
    helpers = [x for x in callees if isinstance(x, types.FunctionType)]
    names = {name for helper in helpers for name in helper.__code__.co_names}
    owners = (code.__globals__, vars(torch), vars(torch.Tensor))
    return all(map(_is_torchs, [*callees, *(o[n] for o in owners for n in names if n in o)]))


def aliases() -> list[tuple[str, str]]:
    """Torch's functions under other names than their own, as `Tensor.__neg__` is `neg`."""
    return [
        (name, value.__name__)
        for owner in (torch.Tensor, torch, torch.nn.functional)
        for name, value in list(vars(owner).items())
        if isinstance(
            value, types.FunctionType | types.BuiltinFunctionType | types.MethodDescriptorType
        )
        and value.__name__ != name
        and name not in _NO_OPS
    ]


def unknowable() -> str | None:
    """What keeps the process's eager from being told by a key, if anything does."""
    changes = [*sorted(kernels()), *(f"{name} at {id(value)}" for name, value in functions())]
    return ", ".join(changes if variables() is not None else ["the environment", *changes]) or None


def watcher(graph: GraphModule) -> Callable[[], Any]:
    """A quick function whose value changes when an override that `graph` could meet does."""
    modules = [module for module in graph.modules() if isinstance(module, GraphModule)]
    names, has_einsum = set[str](), False
    for node in (node for module in modules for node in module.graph.nodes):
        name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
        is_operator = getattr(node.target, "__module__", None) == "_operator"
        names |= {f"__{name.strip('_')}__", f"__r{name.strip('_')}__"} if is_operator else {name}
        has_einsum |= name == "einsum"
    methods = operator.attrgetter("__add__", *(n for n in names if hasattr(torch.Tensor, n)))
    tensor, paths = torch.Tensor, torch.backends.opt_einsum
    if has_einsum:  # its order of contraction is a setting
        return lambda: (len(python_registrations), methods(tensor), paths.enabled, paths.strategy)
    return lambda: (len(python_registrations), methods(tensor))
