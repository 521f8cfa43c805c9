"""Spares Dynamo work that a start would otherwise wait for. No result depends on it."""

from __future__ import annotations

import dataclasses
from typing import Any

from inductor_safe.compat.dynamo import CatchErrorsWrapper, builder, pgo
from inductor_safe.dynamo.patching import always, around, is_ours
from inductor_safe.host import collector


def _let_the_batch_change_too(record: Any, translator: Any, name: str, tensor: Any) -> Any:
    """Where lengths change, the batch soon does too, which would take one more compilation."""
    seen = record(translator, name, tensor)
    if isinstance(seen.size, tuple) and pgo.auto_dynamic in seen.size[1:]:
        return dataclasses.replace(seen, size=(pgo.auto_dynamic, *seen.size[1:]))
    return seen


def _without_full_collections(convert: Any, converter: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_ours(converter):
        return convert(converter, *args, **kwargs)
    with collector.only_young_generations():
        return convert(converter, *args, **kwargs)


PATCHES = (
    around(builder, "record_automatic_dynamic", _let_the_batch_change_too),
    always(CatchErrorsWrapper, "__call__", _without_full_collections),
)
