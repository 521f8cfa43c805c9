"""Compares each form with this machine's ATen before its first use, and remembers the verdict."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from inductor_safe.forms import BY_NAME
from inductor_safe.forms.variants import Variant
from inductor_safe.ir.dtypes import short_name
from inductor_safe.lowering.selection import Key
from inductor_safe.plain_eager import plain_eager
from inductor_safe.selfcheck import store
from inductor_safe.selfcheck.search import find_verdicts
from inductor_safe.selfcheck.store import Verdict

__all__ = ["Verdict", "check_every_form", "judge", "known_verdicts"]


def judge(keys: Collection[Key]) -> Mapping[Key, Variant | str]:
    """For each form and dtype, the variant that gives ATen's bits, or else how it differs."""
    verdicts = _verdicts(keys)
    return {key: verdict.variant or verdict.difference for key, verdict in verdicts.items()}


def known_verdicts() -> list[Verdict]:
    return sorted(store.load().values(), key=lambda verdict: (verdict.form, verdict.dtype))


def check_every_form() -> list[Verdict]:
    with plain_eager():
        keys = [(form, dtype) for form in BY_NAME.values() for dtype in form.dtypes]
        return list(_verdicts(keys).values())


def _verdicts(keys: Collection[Key]) -> dict[Key, Verdict]:
    names = {(form, dtype): (form.name, short_name(dtype)) for form, dtype in keys}
    known = store.load() if keys else {}
    if any(name not in known for name in names.values()):
        with store.locked():  # another process may be checking the same forms
            known = store.load(again=True)
            store.add(
                find_verdicts([key for key, name in names.items() if name not in known], known)
            )
            known = store.load()
    return {key: known[name] for key, name in names.items()}
