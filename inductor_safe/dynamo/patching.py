"""How a patch is put on Dynamo, and how it knows that the frame is this backend's."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any

from inductor_safe.compat.dynamo import unimplemented

# Dynamo's translator of the frame being compiled, if it is being compiled for us.
our_translator: contextvars.ContextVar[Any] = contextvars.ContextVar("translator", default=None)

_WRAPPER_ATTRIBUTES = ("_torchdynamo_orig_backend", "compiler_fn", "backend_compile_fn", "__self__")


def is_ours(backend: Any) -> bool:
    seen: list[Any] = []
    while backend is not None and not any(backend is other for other in seen):
        if getattr(backend, "keeps_eager_bits", False):
            return True
        seen.append(backend)
        inner = (getattr(backend, name, None) for name in _WRAPPER_ATTRIBUTES)
        backend = next((value for value in inner if value is not None), None)
    return False


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    is_static = isinstance(vars(owner).get(name), staticmethod)
    setattr(owner, name, staticmethod(patched) if is_static else patched)


def break_graph(what: str, why: str) -> None:
    unimplemented(
        gb_type=f"inductor_safe leaves {what} to eager", context="", explanation=why, hints=[]
    )


def may_break_graph() -> bool:
    translator = our_translator.get()
    return translator is not None and not translator.one_graph
