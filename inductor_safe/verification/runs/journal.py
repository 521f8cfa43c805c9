"""Writes down what each call of a compiled function returns and writes, and the gradients after it.

An entry is one line of JSON. It holds digests, so a long run needs no more memory than a short one.
Each process that the program starts writes a file of its own.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import random
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast
from unittest import mock

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from inductor_safe import toggle
from inductor_safe.compat.dynamo import BackendCompilerFailed, OptimizeContext, eval_frame, utils
from inductor_safe.errors import InductorSafeError
from inductor_safe.fallback.limits import callers_line
from inductor_safe.host import forking
from inductor_safe.host.plain_eager import plain_eager
from inductor_safe.verification.audit import OURS, find_backend
from inductor_safe.verification.replay.digests import describe, digest, state_of
from inductor_safe.verification.replay.state import reachable_tensors
from inductor_safe.verification.values.nesting import leaves

# Torch compiles for itself to run `cond` and its kin, and `verify` makes its own comparison.
_NOT_THE_PROGRAM = (
    *("torch._higher_order_ops", "torch.nn.attention", "torch.export", "torch._export"),
    *("torch._dynamo.compiled_autograd", "inductor_safe.verification.replay"),
    "inductor_safe.verification.audit",
)
_SEED = 0


def seed_everything() -> None:
    torch.manual_seed(_SEED)
    random.seed(_SEED)
    with contextlib.suppress(ImportError):
        import numpy

        numpy.random.seed(_SEED)


def workers_files(file: Path) -> list[Path]:
    return sorted(file.parent.glob(f"{file.name}.*"))


class Journal:
    """With no `backend`, the program's compiled functions run uncompiled."""

    def __init__(self, file: Path, backend: str | None, *, is_workers: bool = False) -> None:
        self._file, self._backend = file, backend
        self._calls = 0
        self._labels = WeakIdKeyDictionary()
        self._thread, self._lock = threading.local(), forking.lock()
        self._main_process = None if is_workers else os.getpid()

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Every way to compile ends in Dynamo's context, a copy of a compiled module's too."""
        self._file.touch()
        find_backend(OURS)  # Its patches rebind methods, and must lie under ours in every run.
        autograd: Any = torch.autograd
        real_compile, real_backward = OptimizeContext.__call__, autograd._engine_run_backward

        def compile(context: Any, function: Any) -> Any:
            compiled = real_compile(context, function)
            # A module or a class comes back here with its methods.
            is_whole = isinstance(function, torch.nn.Module | type)
            if is_whole or context.export or not _is_asked_by_the_program():
                return compiled
            if type(compiled) is types.MethodType:
                return self._recorded_method(function, compiled)
            return self._recorded(function, compiled)

        def backward(*args: Any, **kwargs: Any) -> Any:
            if self._is_aside() or not self._calls:
                return real_backward(*args, **kwargs)
            with self._inside():
                return self._backward(real_backward, *args, **kwargs)

        eval_frame.skip_code(backward.__code__)
        eval_frame.skip_code(Journal._is_aside.__code__)
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(OptimizeContext, "__call__", compile))
            stack.enter_context(mock.patch.object(autograd, "_engine_run_backward", backward))
            os.environ[toggle.JOURNAL] = json.dumps([str(self._file), self._backend])
            stack.callback(os.environ.pop, toggle.JOURNAL, None)
            yield

    def _is_aside(self) -> bool:
        return getattr(self._thread, "is_inside", False)

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        self._thread.is_inside = True
        try:
            yield
        finally:
            self._thread.is_inside = False

    def _recorded_method(self, function: Any, compiled: types.MethodType) -> types.MethodType:
        """It stays bound, so that a copy of its owner calls the copy."""
        is_its_own_owner = compiled.__self__ is function

        @functools.wraps(compiled.__func__)
        def method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            bound = owner if is_its_own_owner else types.MethodType(function.__func__, owner)
            run = types.MethodType(compiled.__func__, owner) if self._backend else bound
            if self._is_aside():
                return run(*args, **kwargs)
            with self._inside():
                return self._call(bound, run, args, kwargs)

        eval_frame.skip_code(cast(Any, method).__code__)
        return types.MethodType(method, compiled.__self__)

    def _recorded(self, function: Any, compiled: Callable[..., Any]) -> Callable[..., Any]:
        model, run = _as_the_program_knows(function), compiled if self._backend else function

        @functools.wraps(compiled)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if self._is_aside():
                return run(*args, **kwargs)
            with self._inside():
                return self._call(model, run, args, kwargs)

        eval_frame.skip_code(cast(Any, recorded).__code__)
        return recorded

    def _call(self, model: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        roots = {"self": model, "args": args, "kwargs": kwargs}
        with plain_eager():
            before = state_of(roots) | _generators()
        tensors = reachable_tensors(roots)
        self._labels.update({t: label for label, t in tensors.items() if t.requires_grad})
        # A worker's generators may be seeded by chance.
        generators = _GENERATORS if os.getpid() == self._main_process else ()
        given = digest(repr([before.get(label) for label in (*tensors, *generators)]).encode())
        self._calls += 1
        entry = {"function": getattr(model, "__name__", type(model).__name__), "given": given}
        try:
            result = run(*args, **kwargs)
        except (InductorSafeError, BackendCompilerFailed):
            raise  # The compiler has failed, which is no result of the call.
        except Exception as error:
            self._write("call", entry, {"error": type(error).__name__})
            raise
        with plain_eager():
            seen = {label: describe(leaf) for label, leaf in leaves("result", result)}
            after = state_of(roots) | _generators()
        written = (label for label in before | after if before.get(label) != after.get(label))
        self._write("call", entry, seen | {label: after.get(label, "nothing") for label in written})
        return result

    def _backward(self, run: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        accumulates = kwargs.get("accumulate_grad")
        earlier = [(leaf, _stamp(leaf.grad)) for leaf in _leaves(outputs)] if accumulates else []
        found = run(outputs, *args, **kwargs)
        seen: dict[str, str] = {}
        with plain_eager():
            changed = [leaf for leaf, stamp in earlier if _stamp(leaf.grad) != stamp]
            # The order in which the graph reaches its leaves changes with compiling.
            for name, text in sorted(
                (self._labels.get(t, "a leaf"), describe(t.grad)) for t in changed
            ):
                label = f"gradient of {name}"
                while label in seen:
                    label += "'"
                seen[label] = text
            seen |= {f"gradient {k}": describe(value) for k, value in enumerate(found or ())}
        self._write("backward", {"function": "", "given": ""}, seen)
        return found

    def _write(self, kind: str, entry: dict[str, str], seen: dict[str, str]) -> None:
        source = callers_line()
        place = {"file": source and source.file, "line": source and source.line}
        facts = {"kind": kind, "call": self._calls, **entry, **place, "seen": seen}
        facts["has_compiled"] = bool(utils.counters["stats"]["unique_graphs"])
        own = "" if os.getpid() == self._main_process else f".{os.getpid()}"
        with self._lock, open(f"{self._file}{own}", "a", encoding="utf-8") as file:
            print(json.dumps(facts), file=file)


def _is_asked_by_the_program() -> bool:
    homes = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return not any(home.startswith(_NOT_THE_PROGRAM) for home in homes)


def _as_the_program_knows(function: Any) -> Any:
    """Dynamo is handed a module as its `__call__`, or inside a function of torch's."""
    owner, wrapped = getattr(function, "__self__", None), getattr(function, "__wrapped__", None)
    if isinstance(owner, torch.nn.Module) and function.__name__.endswith("_call_impl"):
        return owner
    return wrapped if isinstance(wrapped, torch.nn.Module) else function


_GENERATORS = ("torch's random generator", "Python's random generator")


def _generators() -> dict[str, str]:
    states = describe(torch.get_rng_state()), digest(repr(random.getstate()).encode())
    return dict(zip(_GENERATORS, states, strict=True))


def _stamp(gradient: Tensor | None) -> tuple[int, int] | None:
    return None if gradient is None else (gradient._cdata, gradient._version)


def _leaves(outputs: Sequence[Any]) -> list[Tensor]:
    pending: list[Any] = [
        root.grad_fn if isinstance(root, Tensor) else root.node for root in outputs
    ]
    seen = set(pending)
    while pending:
        if (node := pending.pop()) is not None:
            pending += (new := {parent for parent, _ in node.next_functions} - seen)
            seen |= new
    return [node.variable for node in seen if hasattr(node, "variable")]
