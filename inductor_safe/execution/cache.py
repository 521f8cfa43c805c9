"""Compiled programs on disk, so that a warm start neither traces nor builds."""

from __future__ import annotations

import functools
import hashlib
import io
import pickle
import sys
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from inductor_safe.cache.files import read_sealed, write_sealed
from inductor_safe.compat.core import HigherOrderOperator, OpOverload, OpOverloadPacket
from inductor_safe.compat.stock import inductor_config
from inductor_safe.decisions import log
from inductor_safe.host import determinants, environment, overrides

# Code from anywhere else may change without changing the graph's text.
_STABLE_PACKAGES = frozenset(
    {"torch", "builtins", "math", "operator", "_operator", "inductor_safe"}
)
_STABLE_HIGHER_ORDER_OPS = frozenset(
    {"autograd_function_apply", "tag_activation_checkpoint", "invoke_subgraph"}
)
_LITERALS = (
    *(Node, type(None), type(...), bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


def graph_key(graph: GraphModule) -> str | None:
    """Text that determines what the graph does, or None if there is none."""
    lines = []
    for name, module in graph.named_modules():
        if not isinstance(module, GraphModule):
            return None
        for node in module.graph.nodes:
            if not _is_self_describing(node, module):
                return None
            described = map_aggregate((node.args, node.kwargs), repr)
            lines.append(f"{name} {node.name} {_target_name(node)} {described} {node.stack_trace}")
    return "\n".join(lines)


def _target_name(node: Node) -> str:
    target: Any = node.target
    if isinstance(target, str | HigherOrderOperator | OpOverload | OpOverloadPacket):
        return f"{node.op} {target}"
    return f"{target.__module__}.{target.__qualname__}"


def _is_self_describing(node: Node, module: GraphModule) -> bool:
    arguments: list[Any] = []
    map_aggregate((node.args, node.kwargs), arguments.append)
    if not all(isinstance(value, _LITERALS) for value in arguments):
        return False
    target: Any = node.target
    if node.op == "get_attr":
        return isinstance(getattr(module, target, None), GraphModule)
    if node.op != "call_function":
        return True
    if isinstance(target, HigherOrderOperator):
        return target.name() in _STABLE_HIGHER_ORDER_OPS
    if isinstance(target, OpOverload | OpOverloadPacket):
        return str(target).startswith("aten.")
    if "<" in getattr(target, "__qualname__", "<"):
        return False
    # `functools.wraps` copies the name of a module, but not its globals.
    home = getattr(target, "__globals__", {}).get("__name__") or getattr(target, "__module__", None)
    return (home or "").partition(".")[0] in _STABLE_PACKAGES


def _operator_named(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, OpOverload | OpOverloadPacket):
            return _operator_named, (str(value),)
        return NotImplemented


def _root() -> Path:
    return environment.cache_dir() / "graphs"


class Shelf:
    """The entries under one key. Each starts with a guard, which says what it is good for."""

    def __init__(self, key: str | None) -> None:
        self._folder = None
        if (
            key is not None
            and not overrides.unknowable()
            and inductor_config.fx_graph_cache
            and not inductor_config.force_disable_caches
        ):
            build = f"{sys.version} {torch.__version__} {torch.version.git_version}"
            text = f"{build} {determinants.fingerprint()} {key}"
            self._folder = _root() / hashlib.sha256(text.encode()).hexdigest()

    def find(self, values: Any) -> tuple[Any, Any] | None:
        """The guard and the contents of an entry that holds for `values`."""
        for path in sorted(self._folder.glob("*.pickle")) if self._folder else ():
            if (data := read_sealed(path)) is None:
                continue
            try:
                stream = io.BytesIO(data)
                guard = pickle.load(stream)
                if guard.holds(values):
                    return guard, pickle.load(stream)
            except Exception as error:
                log.debug("the cache entry %s is not usable: %r", path, error)
        return None

    def store(self, guard: Any, contents: Any) -> None:
        if self._folder is None:
            return
        path = self._folder / f"{hashlib.sha256(guard.code.encode()).hexdigest()}.pickle"
        try:
            stream = io.BytesIO()
            _Pickler(stream).dump(guard)
            _Pickler(stream).dump(contents)
            write_sealed(path, stream.getvalue())
        except Exception as error:
            log.debug("the cache entry %s was not written: %r", path, error)
