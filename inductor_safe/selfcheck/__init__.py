"""Compares each form with this machine's ATen before its first use, and remembers the verdict."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from inductor_safe.forms import BY_NAME
from inductor_safe.forms.variants import Variant
from inductor_safe.host import jobs
from inductor_safe.host.plain_eager import plain_eager
from inductor_safe.ir.dtypes import short_name
from inductor_safe.selection.choices import Key
from inductor_safe.selfcheck import store
from inductor_safe.selfcheck.bench import Bench
from inductor_safe.selfcheck.search import find_verdicts
from inductor_safe.selfcheck.store import Verdict

__all__ = ["SelfCheck", "Verdict"]


class SelfCheck:
    """The verdicts on one engine's kernels."""

    def __init__(self, bench: Bench) -> None:
        self.bench = bench

    def variants(self, keys: Collection[Key]) -> Mapping[Key, Variant | str]:
        """For each form and dtype, the variant that gives ATen's bits, or else how it differs."""
        verdicts = self._verdicts(keys)
        return {key: verdict.variant or verdict.difference for key, verdict in verdicts.items()}

    def known_verdicts(self) -> list[Verdict]:
        known = store.load(self.bench.name).values()
        return sorted(known, key=lambda verdict: (verdict.form, verdict.dtype))

    def check_every_form(self) -> list[Verdict]:
        def check() -> list[Verdict]:
            with plain_eager():
                keys = [(form, dtype) for form in BY_NAME.values() for dtype in form.dtypes]
                return list(self._verdicts(keys).values())

        return jobs.run(check, "checking every form")

    def _verdicts(self, keys: Collection[Key]) -> dict[Key, Verdict]:
        engine = self.bench.name
        names = {(form, dtype): (form.name, short_name(dtype)) for form, dtype in keys}
        known = store.load(engine) if keys else {}
        if any(name not in known for name in names.values()):
            with store.locked(engine):  # another process may be checking the same forms
                known = store.load(engine, again=True)
                unknown = [key for key, name in names.items() if name not in known]
                store.add(engine, find_verdicts(self.bench, unknown, known))
                known = store.load(engine)
        return {key: known[name] for key, name in names.items()}
