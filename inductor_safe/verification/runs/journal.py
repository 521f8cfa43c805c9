"""Writes down what each call of a compiled function returns and writes, and the gradients after it.

An entry is one line of JSON. It holds digests, so a long run needs no more memory than a short one.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from inductor_safe.compat.dynamo import BackendCompilerFailed, eval_frame
from inductor_safe.errors import InductorSafeError
from inductor_safe.fallback.limits import callers_line
from inductor_safe.host.plain_eager import plain_eager
from inductor_safe.verification.replay.state import reachable_tensors
from inductor_safe.verification.runs.digests import describe, digest, state_of
from inductor_safe.verification.values.nesting import leaves

# Torch compiles for itself to run `cond` and its kin, and `verify` makes its own comparison.
_NOT_THE_PROGRAM = ("torch._", "torch.nn.attention", "inductor_safe.")
_SEED = 0


def seed_everything() -> None:
    torch.manual_seed(_SEED)
    random.seed(_SEED)
    with contextlib.suppress(ImportError):
        import numpy

        numpy.random.seed(_SEED)


class Journal:
    def __init__(self, file: Path, *, compiles: bool) -> None:
        self._file, self._compiles = file, compiles
        self._calls = 0
        self._labels = WeakIdKeyDictionary()
        self._thread, self._lock, self._process = threading.local(), threading.Lock(), os.getpid()

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        self._file.touch()
        autograd: Any = torch.autograd
        real_compile, real_backward = torch.compile, autograd._engine_run_backward

        @functools.wraps(real_compile)
        def compile(model: Any = None, **arguments: Any) -> Any:
            compiled = real_compile(model, **arguments)
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if model is None or isinstance(model, type) or caller.startswith(_NOT_THE_PROGRAM):
                return compiled
            if not isinstance(compiled, eval_frame.OptimizedModule):
                return self._recorded(model, compiled)
            compiled.forward = self._recorded(model, compiled.forward)
            return compiled

        def backward(*args: Any, **kwargs: Any) -> Any:
            if self._is_aside() or not self._calls:
                return real_backward(*args, **kwargs)
            with self._inside():
                return self._backward(real_backward, *args, **kwargs)

        eval_frame.skip_code(backward.__code__)
        torch.compile, autograd._engine_run_backward = compile, backward
        try:
            yield
        finally:
            torch.compile, autograd._engine_run_backward = real_compile, real_backward

    def _is_aside(self) -> bool:
        return getattr(self._thread, "is_inside", False) or os.getpid() != self._process

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        self._thread.is_inside = True
        try:
            yield
        finally:
            self._thread.is_inside = False

    def _recorded(self, model: Any, compiled: Callable[..., Any]) -> Callable[..., Any]:
        run = compiled if self._compiles else model

        @functools.wraps(compiled)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if self._is_aside():
                return run(*args, **kwargs)
            with self._inside():
                return self._call(model, run, args, kwargs)

        eval_frame.skip_code(cast(Any, recorded).__code__)
        eval_frame.skip_code(Journal._is_aside.__code__)
        return recorded

    def _call(self, model: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        roots = {"self": model, "args": args, "kwargs": kwargs}
        with plain_eager():
            before = state_of(roots) | _generators()
        tensors = reachable_tensors(roots)
        self._labels.update({t: label for label, t in tensors.items() if t.requires_grad})
        given = digest(repr([before.get(label) for label in (*tensors, *_GENERATORS)]).encode())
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
        text = json.dumps({"kind": kind, "call": self._calls, **entry, **place, "seen": seen})
        with self._lock, self._file.open("a", encoding="utf-8") as file:
            print(text, file=file)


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
