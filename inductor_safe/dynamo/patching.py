"""How patches are put on Dynamo, and how they know that a frame is being traced for us."""

from __future__ import annotations

import contextvars
import functools
import inspect
import os
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from inductor_safe.compat.dynamo import eval_frame, function_handlers
from inductor_safe.errors import UnsupportedTorchError
from inductor_safe.fallback.limits import Limit

# Dynamo's translator of the frame being compiled, if it is being compiled for us.
our_translator: contextvars.ContextVar[Any] = contextvars.ContextVar("translator", default=None)


@dataclass
class Conversion:
    """What is gathered while one frame is compiled for us, in however many passes."""

    limits: list[Limit] = field(default_factory=list)
    guards: list[Any] = field(default_factory=list)
    crash: Exception | None = None  # inside one of our patches
    has_many_variants: bool = False
    is_counted: bool = True  # towards the recompile limit


our_conversion: contextvars.ContextVar[Any] = contextvars.ContextVar("conversion", default=None)
# A weak reference to Dynamo's context of the nearest running call of a function compiled for us.
our_call: contextvars.ContextVar[Any] = contextvars.ContextVar("call", default=None)

_WRAPPER_ATTRIBUTES = ("_torchdynamo_orig_backend", "compiler_fn", "backend_compile_fn", "__self__")

FOLDER = os.path.dirname(__file__)

Action = Callable[..., Any]
# The owner of the special handlers that Dynamo has for some of torch's functions.
HANDLERS = "Dynamo's handlers"
# The names of Dynamo's attribute lookup, which differ between releases.
GETATTR = "var_getattr|getattro_impl|tp_getattro_impl"


def conversion() -> Conversion:
    """A trace that no frame of Python's led to, as that of `aot_compile`, gathers nothing."""
    return our_conversion.get() or Conversion()


def is_converting() -> bool:
    """Whether a frame is being compiled for us, even before it is traced."""
    return our_conversion.get() is not None


def is_pythons(error: BaseException) -> bool:
    """Any other is a signal that Dynamo has a use for."""
    return type(error).__module__ == "builtins"


def is_ours(backend: Any) -> bool:
    return bool(wrappers_of_ours(backend))


def wrappers_of_ours(backend: Any) -> list[Any]:
    """From the outermost of torch's wrappers to this backend itself. Empty for any other."""
    seen: list[Any] = []
    while backend is not None and not any(backend is other for other in seen):
        if getattr(backend, "keeps_eager_bits", False):
            return [*seen, backend]
        seen.append(backend)
        inner = (getattr(backend, name, None) for name in _WRAPPER_ATTRIBUTES)
        backend = next((value for value in inner if value is not None), None)
    return []


def in_place_of(compiled: Any, call: Any) -> Any:
    """`call` stands in the place of Dynamo's wrapper, and is taken off as that one is."""
    eval_frame.skip_code(call.__code__)
    functools.update_wrapper(call, compiled)
    vars(call).update(__wrapped__=vars(compiled)["__wrapped__"], _torchdynamo_wrapper_id=id(call))
    return call


@dataclass(frozen=True)
class Patch:
    """`name` may list several spellings, as in "old|new". For `HANDLERS` it is a function."""

    when: Literal["before", "after", "around", "always", "once", "needs"]
    owner: Any
    name: Any
    action: Action


def before(owner: Any, name: Any, action: Action) -> Patch:
    """`action` gets the call's arguments. A result other than None stands in for Dynamo's."""
    return Patch("before", owner, name, action)


def after(owner: Any, name: Any, action: Action) -> Patch:
    """`action` gets Dynamo's result, and then the call's arguments."""
    return Patch("after", owner, name, action)


def around(owner: Any, name: Any, action: Action) -> Patch:
    """`action` gets Dynamo's function, and then the call's arguments."""
    return Patch("around", owner, name, action)


def always(owner: Any, name: Any, action: Action) -> Patch:
    """As `around`, for what runs outside a trace. `action` must ask `is_ours` itself."""
    return Patch("always", owner, name, action)


def once(action: Action) -> Patch:
    """`action` runs when the patches are installed."""
    return Patch("once", None, None, action)


def needs(owner: Any, name: str) -> Patch:
    """Changes nothing, but stops the installation on a torch that lacks the name."""
    return Patch("needs", owner, name, lambda: None)


def install(patches: Iterable[tuple[str, Patch]]) -> None:
    """Install all of the patches, each given with its entry's name, or raise and install none."""
    by_target: dict[tuple[Any, Any], list[Patch]] = defaultdict(list)
    for entry, patch in patches:
        name = _spelling(entry, patch)
        if patch.when != "needs":
            by_target[patch.owner, name].append(patch)
    steps = by_target.pop((None, None), [])
    for (owner, name), found in by_target.items():
        if owner is HANDLERS:
            function_handlers()[name] = _patched(function_handlers()[name], found)
        else:
            patched = _patched(getattr(owner, name), found)
            is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
            setattr(owner, name, staticmethod(patched) if is_static else patched)
    for step in steps:
        step.action()


def _spelling(entry: str, patch: Patch) -> Any:
    if patch.when == "once":
        return None
    if patch.owner is HANDLERS:
        found = [patch.name] if patch.name in function_handlers() else []
    else:
        names = patch.name.split("|")
        found = [name for name in names if name in vars(patch.owner)]
        found += [name for name in names if hasattr(patch.owner, name)]
    if not found:
        owner, name = (getattr(part, "__name__", part) for part in (patch.owner, patch.name))
        raise UnsupportedTorchError(f"torch {torch.__version__}: {entry} needs {name} of {owner}")
    return found[0]


def _note_if_ours(error: Exception) -> None:
    """Dynamo would take a crash in a patch for the program's error, or for a graph break."""
    if is_pythons(error) or isinstance(error, NotImplementedError):
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
        # `as_python_constant` and its kin raise for their caller.
        last = files[-2:] if isinstance(error, NotImplementedError) else files[-1:]
        if any(file.startswith(FOLDER) and file != __file__ for file in last):
            conversion().crash = conversion().crash or error


def _patched(original: Action, patches: Sequence[Patch]) -> Action:
    """One function for all patches of a target, since Dynamo's recursion is deep as it is."""

    def actions(when: str) -> list[Action]:
        return [patch.action for patch in patches if patch.when == when]

    def nested(inner: Action, when: str) -> Action:
        return functools.reduce(lambda f, outer: functools.partial(outer, f), actions(when), inner)

    first, middle, last = actions("before"), nested(original, "around"), actions("after")

    def when_ours(*args: Any, **kwargs: Any) -> Any:
        if our_translator.get() is None:
            return original(*args, **kwargs)
        try:
            for action in first:
                if (result := action(*args, **kwargs)) is not None:
                    break
            else:
                result = middle(*args, **kwargs)
            for action in last:
                action(result, *args, **kwargs)
        except Exception as error:
            _note_if_ours(error)
            raise
        return result

    if not actions("always"):
        return functools.wraps(original)(when_ours)
    outermost = nested(when_ours, "always")
    return functools.wraps(original)(lambda *args, **kwargs: outermost(*args, **kwargs))
