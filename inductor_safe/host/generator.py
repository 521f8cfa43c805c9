"""Lets one thread draw from a copy of torch's global generator, which other threads never notice.

Putting the global generator back after a rehearsal would make them repeat their draws. A dispatch
mode could pass another, but ATen computes differently under any mode. So the ops that take a
generator get a kernel under a dispatch key that is otherwise unused, and off in all other threads.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from inductor_safe.compat import core
from inductor_safe.host import forking

_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY: Any = core.parse_dispatch_key(_KEY_NAME)

_thread = threading.local()
_registering = forking.lock()


def in_use() -> torch.Generator:
    """The generator that this thread's ops draw from when they are given none."""
    return getattr(_thread, "generator", torch.default_generator)


def is_private() -> bool:
    return in_use() is not torch.default_generator


@contextlib.contextmanager
def drawing_from(state: Tensor | None) -> Iterator[None]:
    """Draw from a generator in `state`, or from a copy of the present one."""
    with _registering:
        _registrations()
    before, private = in_use(), torch.Generator()
    private.set_state(before.get_state() if state is None else state)
    was_on = core.is_key_included(_KEY)
    try:
        _thread.generator = private
        core.set_key_included(_KEY, True)
        yield
    finally:
        core.set_key_included(_KEY, was_on)
        _thread.generator = before


@functools.cache
def _registrations() -> tuple[Any, Any]:
    """They last as long as the two objects do."""
    library: Any = core.dispatch_library
    others, aten = (library("IMPL", name, _KEY_NAME) for name in ("_", "aten"))
    others.fallback_fallthrough()
    known = set(core.all_op_names())
    for schema in core.all_schemas():
        name = ".".join(filter(None, [schema.name, schema.overload_name]))
        if name in known and name.startswith("aten::") and "Generator?" in str(schema):
            place = [argument.name for argument in schema.arguments].index("generator")
            packet = getattr(torch.ops.aten, schema.name.removeprefix("aten::"))
            op = getattr(packet, schema.overload_name or "default")
            aten.impl(name, _KEY, functools.partial(_draw, op, place), True)
    return others, aten


def _draw(op: Any, place: int, keys: Any, *args: Any, **kwargs: Any) -> Any:
    given = args[place] if place < len(args) else kwargs.get("generator")
    # A backend that traces during a rehearsal must not find our generator in its graph.
    if given is None and not core.is_faking():
        if place < len(args):
            args = (*args[:place], in_use(), *args[place + 1 :])
        else:
            kwargs["generator"] = in_use()
    with core.DisableTorchFunction():
        return op.redispatch(keys.remove(_KEY), *args, **kwargs)
