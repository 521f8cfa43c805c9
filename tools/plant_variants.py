"""Plants a wrong width and a wrong tail in every form that has one, and runs the self-check.

    python tools/plant_variants.py --dtypes float32 float64 bfloat16 float16

A planted variant may pass only if it is the same function as the right one, which is then tried
on six million more values. The exit status is 1 if a wrong one passes.
"""

from __future__ import annotations

import argparse
import dataclasses
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from unittest import mock

import torch

from inductor_safe.engines.native import SELF_CHECK
from inductor_safe.forms import BY_NAME, Form, softmaxes, tails
from inductor_safe.forms.variants import Variant
from inductor_safe.host.plain_eager import plain_eager
from inductor_safe.ir.dtypes import FLOATS, short_name
from inductor_safe.ir.expr import Choose
from inductor_safe.selfcheck.operands import probe_tensor
from inductor_safe.selfcheck.trial import MakeTensor, Trial
from tools.sweep_forms import large_operand

CAUGHT, SAME, MISSED = "caught", "the same function", "MISSED"
FAULTS = ("width", "tail")


def _planted(
    fault: str, form: Form, dtype: torch.dtype, right: Variant, make: MakeTensor = probe_tensor
) -> Trial:
    if fault == "width":
        other = 32 if right.vector_bytes != 32 else 16
        wrong = dataclasses.replace(right, vector_bytes=other)
        return Trial(SELF_CHECK.bench, form, dtype, wrong, make)

    def body_in_the_tail(dtype: torch.dtype, args: tuple, condition: object) -> Choose:
        return Choose(dtype, (args[1], args[1]), condition)

    with (
        mock.patch.object(tails, "Choose", body_in_the_tail),
        mock.patch.object(softmaxes, "Choose", body_in_the_tail),
    ):
        return Trial(SELF_CHECK.bench, form, dtype, right, make)


def outcomes(forms: Sequence[Form], dtype: torch.dtype) -> Iterator[tuple[str, str, str]]:
    """Each form and fault that changes its kernels, and what became of it."""
    with plain_eager():
        found = SELF_CHECK.variants([(form, dtype) for form in forms if dtype in form.dtypes])
        trials = []
        for (form, _), right in found.items():
            if isinstance(right, Variant):
                names = Trial(SELF_CHECK.bench, form, dtype, right).draft.kernel_names
                planted = ((fault, _planted(fault, form, dtype, right)) for fault in FAULTS)
                trials += [(f, right, t) for f, t in planted if t.draft.kernel_names != names]
        SELF_CHECK.bench.build([trial.draft for *_, trial in trials])
        for fault, right, trial in trials:
            if trial.difference():
                yield trial.form.name, fault, CAUGHT
            else:
                large = _planted(fault, trial.form, dtype, right, large_operand)
                yield trial.form.name, fault, MISSED if large.difference() else SAME


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    names = {short_name(dtype): dtype for dtype in FLOATS}
    parser.add_argument("--dtypes", nargs="+", choices=names, default=list(names))
    counts: Counter[str] = Counter()
    for name in parser.parse_args().dtypes:
        for form, fault, outcome in outcomes(list(BY_NAME.values()), names[name]):
            counts[outcome] += 1
            print(f"{name} {form}, wrong {fault}: {outcome}", flush=True)
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in (CAUGHT, SAME, MISSED)))
    return int(counts[MISSED] > 0)


if __name__ == "__main__":
    sys.exit(main())
