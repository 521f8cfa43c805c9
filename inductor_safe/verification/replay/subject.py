"""A user's function or module, with arguments, that can be run without leaving a trace."""

from __future__ import annotations

import contextlib
import enum
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from inductor_safe.compat.core import TracingContext, tree_flatten, tree_unflatten
from inductor_safe.compat.dynamo import debug_get_cache_entry_list, eval_frame, pgo
from inductor_safe.errors import InductorSafeError
from inductor_safe.host.ambient import Ambient
from inductor_safe.tensors.bits import inner_tensors
from inductor_safe.verification.replay.effects import is_plain
from inductor_safe.verification.replay.graphs import new_caller
from inductor_safe.verification.replay.observation import Observation, gradient_label
from inductor_safe.verification.replay.standins import StandIns
from inductor_safe.verification.replay.state import Snapshot, reachable_tensors
from inductor_safe.verification.values.nesting import Outline, leaves


class Subject:
    def __init__(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function or a module, not {type(fn).__name__}")
        if not isinstance(args, tuple | list):
            kind = type(args).__name__
            raise TypeError(f"args must be a tuple of arguments, such as (x,), not a {kind}")
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
        self.fn = _uncompiled(fn)
        self._arguments = {"args": tuple(args), "kwargs": dict(kwargs or {})}
        self._snapshot = Snapshot({"self": self.fn, **self._arguments})

    def observe_eager(self, *, gradients: bool) -> Observation:
        with torch.compiler.set_stance("force_eager"):
            return self.observe(self.fn, gradients)

    def observe_compiled(
        self, backend: Callable[..., Any], *, gradients: bool, **compile_arguments: Any
    ) -> Observation:
        with self.compiled(backend, **compile_arguments) as run:
            return self.observe(run, gradients)

    @contextlib.contextmanager
    def compiled(self, backend: Callable[..., Any], **compile_arguments: Any) -> Iterator[Any]:
        """`fn` compiled, for this block alone."""
        tidy = _Tidy(backend)
        with tidy.leaving_dynamo_as_it_was():
            compile_arguments |= {"backend": tidy, "isolate_recompiles": True}
            yield torch.compile(new_caller(self.fn), **compile_arguments)

    def run_inside(
        self, run: Callable[..., Any], around: Callable[[Callable[[], Any]], Any]
    ) -> None:
        """Hand `around` one call of `run` to make, and then put back what that has changed."""
        arguments, _ = self._fresh_arguments()
        try:
            with Ambient.current().applied():
                around(lambda: run(*arguments["args"], **arguments["kwargs"]))
        finally:
            self._snapshot.restore()

    def observe(self, run: Callable[..., Any], gradients: bool) -> Observation:
        seen = Observation()
        arguments, entrances = self._fresh_arguments()
        roots = {"self": self.fn, **arguments}
        # The backward pass must not free a graph that belongs to the caller.
        before = reachable_tensors(roots).values()
        holds_history = any(not t.is_leaf and id(t) not in entrances for t in before)
        try:
            try:
                with Ambient.current().applied():
                    result = run(*arguments["args"], **arguments["kwargs"])
            except InductorSafeError:
                raise
            except Exception as error:
                seen.error = error
                return seen
            state = reachable_tensors(roots)
            results = {label: _comparable(leaf) for label, leaf in leaves("result", result)}
            whole = {label: t for label, t in state.items() if not inner_tensors(t)}
            seen.note_values(whole | results)
            seen.values = {label: self._kept(value) for label, value in seen.values.items()}
            if gradients:
                targets = {label: entrances.get(id(t), t) for label, t in state.items()}
                targets = {
                    gradient_label(label): tensor
                    for label, tensor in targets.items()
                    if tensor.requires_grad and tensor.is_leaf
                }
                seen.note_gradients(list(results.values()), {}, targets, retain_graph=holds_history)
            return seen
        finally:
            self._snapshot.restore()

    def _fresh_arguments(self) -> tuple[dict[str, Any], dict[int, Tensor]]:
        """The arguments with stand-ins for tensors, and the leaf behind each stand-in."""
        flat, nesting = tree_flatten(self._arguments, lambda v: type(v) not in (tuple, list, dict))
        # A tensor that the function also holds must stay the same object.
        held = set(map(id, reachable_tensors({"self": self.fn}).values()))
        places = [
            i
            for i, t in enumerate(flat)
            if isinstance(t, Tensor) and is_plain(t) and id(t) not in held
        ]
        stand_ins = StandIns([flat[i] for i in places], range(len(places)))
        for place, stand_in in zip(places, stand_ins.values, strict=True):
            vars(stand_in).update(vars(flat[place]))
            flat[place] = stand_in
        entrances = {id(stand_ins.values[i]): leaf for i, leaf in stand_ins.leaves.items()}
        return tree_unflatten(flat, nesting), entrances

    def _kept(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if not is_plain(value):
            return value.detach().clone()
        at_risk = self._snapshot.has_changed(value)
        return StandIns([value.detach()], {0}).values[0] if at_risk else value.detach()


def _comparable(leaf: Any) -> Any:
    """An object that is equal only to itself, such as a function, is compared by its type."""
    has_value = type(leaf).__eq__ is not object.__eq__ or isinstance(leaf, enum.Enum | type)
    return leaf if has_value or is_plain(leaf) else Outline(type(leaf).__name__)


def _uncompiled(fn: Any) -> Any:
    if isinstance(fn, eval_frame.OptimizedModule):
        return _uncompiled(fn._orig_mod)
    return fn if getattr(fn, "_torchdynamo_disable", False) else eval_frame.innermost_fn(fn)


class _Tidy:
    """Wraps a backend and removes what Dynamo learns while it compiles with it."""

    def __init__(self, backend: Callable[..., Any]) -> None:
        self._backend = backend
        self._new_code: list[types.CodeType] = []
        self.__name__ = backend.__name__
        self.keeps_eager_bits = getattr(backend, "keeps_eager_bits", False)
        self.optimizer_steps = getattr(backend, "optimizer_steps", None)

    def __call__(self, graph: Any, inputs: Any, **kwargs: Any) -> Any:
        for code in (TracingContext.get_traced_code() or [])[:1]:
            if not debug_get_cache_entry_list(code):
                self._new_code.append(code)
        return self._backend(graph, inputs, **kwargs)

    @contextlib.contextmanager
    def leaving_dynamo_as_it_was(self) -> Iterator[None]:
        # The sizes that Dynamo has seen decide which ones it makes dynamic next.
        sizes_seen = pgo.get_code_state()
        saved = dict(sizes_seen)
        sizes_seen.clear()
        try:
            yield
        finally:
            sizes_seen.clear()
            sizes_seen.update(saved)
            for code in self._new_code:
                eval_frame.reset_code(code)
