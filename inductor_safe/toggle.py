"""The INDUCTOR_SAFE switch. Loaded during `import torch`, so it imports no torch at its top."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

# ATen has read few of its variables by the end of `import torch`.
ENVIRONMENT_AT_IMPORT = dict(os.environ)
# How `inductor-safe diff` reaches the interpreters that a program starts.
JOURNAL = "_INDUCTOR_SAFE_JOURNAL"


def autoload() -> None:
    """Called by torch at the end of `import torch`."""
    _announce_cache_artifacts()
    if os.environ.get("INDUCTOR_SAFE", "").strip():
        from inductor_safe import settings

        # A value that is not valid leads to our backend too, which reports it.
        if not settings.switched_off():
            reroute(lambda backend: "inductor_safe" if is_stock(backend) else backend)
    if orders := os.environ.get(JOURNAL):
        reroute(functools.partial(_choose_as_worker, orders))


def _choose_as_worker(orders: str, backend: Any) -> Any:
    from inductor_safe.verification.runs.child import join_run

    return join_run(orders)(backend)


def _announce_cache_artifacts() -> None:
    """torch refuses a whole bundle of artifacts that has one of a type it has not been told of."""
    import torch

    original = torch.compiler.load_cache_artifacts

    @functools.wraps(original)
    def load_cache_artifacts(*args: Any, **kwargs: Any) -> Any:
        import inductor_safe.cache.artifacts  # noqa: F401

        return original(*args, **kwargs)

    torch.compiler.load_cache_artifacts = load_cache_artifacts


def is_stock(backend: Any) -> bool:
    """Whether `backend` is Inductor, by name or as the registered function."""
    if isinstance(backend, str):
        return backend == "inductor"
    return getattr(backend, "__module__", None) == "torch._dynamo.backends.inductor"


def reroute(choose: Callable[[Any], Any]) -> Callable[[], None]:
    """Make `torch.compile` use `choose(backend)` for `backend`. Returns a function that undoes it.

    Torch's own default-backend setting is not enough: libraries pass `backend="inductor"`.
    """
    import torch

    original = torch.compile

    @functools.wraps(original)
    def compile(model: Any = None, **arguments: Any) -> Any:
        asked = arguments.get("backend")
        arguments["backend"] = choose(
            torch.compiler.get_default_backend() if asked is None else asked
        )
        return original(model, **arguments)

    torch.compile = compile
    return functools.partial(setattr, torch, "compile", original)
