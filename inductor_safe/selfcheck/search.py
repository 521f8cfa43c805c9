"""Finds the variant of each form that gives ATen's bits, in as few builds as it can."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from inductor_safe.decisions import log
from inductor_safe.forms.variants import Variant, candidates
from inductor_safe.host import jobs
from inductor_safe.ir.dtypes import HALF_FLOATS, short_name
from inductor_safe.selection.choices import Key
from inductor_safe.selfcheck.bench import Bench
from inductor_safe.selfcheck.store import Verdict, Verdicts
from inductor_safe.selfcheck.trial import Trial

# Forms per build, which bounds the memory that their probes hold.
_BATCH = 48
# ATen usually has no AVX-512 kernel for these, and each wrong first guess costs a build.
_AT_AVX2_WIDTH = frozenset(
    ("sum", "mean", "vector_norm", "layer_norm", "layer_norm_backward", "batch_norm_backward")
)


def find_verdicts(bench: Bench, keys: Sequence[Key], known: Verdicts) -> list[Verdict]:
    # Rounding to 16 bits hides most of what tells two widths apart, so float32 is asked first.
    guides = [
        (form, torch.float32)
        for form, dtype in keys
        if dtype in HALF_FLOATS
        and torch.float32 in form.dtypes
        and (form.name, "float32") not in known
        and len({variant.vector_bytes for variant in candidates()}) > 1
    ]
    found = dict(known)
    waiting = list(dict.fromkeys([*guides, *keys]))
    guided = [key for key in waiting if key[1] in HALF_FLOATS and (key[0], torch.float32) in guides]
    for group in ([key for key in waiting if key not in guided], guided):
        for start in range(0, len(group), _BATCH):
            batch = group[start : start + _BATCH]
            with jobs.stage(f"comparing {len(keys)} forms with ATen, once for this machine"):
                found |= {(v.form, v.dtype): v for v in _search(bench, batch, found)}
    return [verdict for name, verdict in found.items() if name not in known]


def _distinct_trials(bench: Bench, key: Key, variants: Sequence[Variant]) -> Iterator[Trial]:
    """Most forms do not read every field of a variant, and then give the same kernels."""
    seen = set()
    for variant in variants:
        trial = Trial(bench, *key, variant)
        names = trial.draft.kernel_names
        if names not in seen:
            seen.add(names)
            yield trial


def _search(bench: Bench, keys: Sequence[Key], known: Verdicts) -> Iterator[Verdict]:
    remaining = {key: _distinct_trials(bench, key, _in_likely_order(key, known)) for key in keys}
    first_difference: dict[Key, str] = {}
    while remaining:
        trials = {key: next(others, None) for key, others in remaining.items()}
        bench.build([trial.draft for trial in trials.values() if trial])
        for key, trial in trials.items():
            difference = trial.difference() if trial else None
            if difference:
                first_difference.setdefault(key, difference)
                continue
            del remaining[key]
            names = (key[0].name, short_name(key[1]))
            verdict = (
                Verdict(*names, trial.variant)
                if trial
                else Verdict(*names, None, first_difference[key])
            )
            log.debug("self-check: %s", verdict)
            yield verdict


def _in_likely_order(key: Key, known: Verdicts) -> list[Variant]:
    guide = known.get((key[0].name, "float32")) if key[1] in HALF_FLOATS else None
    variants = candidates()
    if key[0].name in _AT_AVX2_WIDTH and variants[0].vector_bytes == 64:
        variants.insert(0, variants.pop(1))
    return sorted(variants, key=lambda variant: not guide or variant != guide.variant)
