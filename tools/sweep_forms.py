"""Compares every pointwise form with ATen in layouts and at sizes that the self-check leaves out.

    python tools/sweep_forms.py --dtypes float32 bfloat16 --threads 3

Rounding to 16 bits hides a wrong last bit of float32 in all but one element in 65,536, so the
`large` layout takes millions. The exit status is 1 if any form differs.
"""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from inductor_safe.engines.native import SELF_CHECK
from inductor_safe.forms import BY_NAME, Access, Form
from inductor_safe.forms.probes import Sample
from inductor_safe.forms.variants import Variant
from inductor_safe.host.plain_eager import plain_eager
from inductor_safe.ir.dtypes import ALL, short_name
from inductor_safe.selfcheck.operands import in_gapped_rows, probe_tensor
from inductor_safe.selfcheck.samples import POINTWISE_LENGTH, sample
from inductor_safe.selfcheck.trial import Trial

ROWS, COLUMNS = 385, 191
LARGE = 6_000_011


def _grid(values: Tensor) -> Tensor:
    return values[: ROWS * COLUMNS].view(ROWS, COLUMNS)


# Each takes an operand's values and its place among the operands.
LAYOUTS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "strided": lambda x, k: x.repeat_interleave(2)[::2] if k == 0 else x,
    "transposed": lambda x, k: _grid(x).t() if k == 0 else _grid(x).t().contiguous(),
    "row": lambda x, k: _grid(x)[k * 7] if k == 1 else _grid(x),
    "column": lambda x, k: _grid(x)[:, k : k + 1] if k else _grid(x),
    "first column": lambda x, k: _grid(x) if k else _grid(x)[:, :1].expand(ROWS, COLUMNS),
    "single": lambda x, k: x[-100] if k == 1 else x,
    "large": lambda x, k: x,
}


@functools.lru_cache(maxsize=16)
def _operand(layout: str, spec: Sample, dtype: torch.dtype, place: int, gapped: bool) -> Tensor:
    if spec.shape is not None or spec.gapped:
        return probe_tensor(spec, dtype, place, gapped)
    if layout != "large":
        return LAYOUTS[layout](sample(spec.values, dtype, POINTWISE_LENGTH, place), place)
    values = sample("ordinary" if spec.values == "hard" else spec.values, dtype, LARGE, place)
    return in_gapped_rows(values) if gapped else values


large_operand = functools.partial(_operand, "large")


def is_pointwise(form: Form) -> bool:
    samples = [x for probe in form.probes for x in probe.args if isinstance(x, Sample)]
    is_free = any(x.shape is None for x in samples)
    return is_free and form.access == Access.POINTWISE


def sweep(
    forms: Sequence[Form], dtype: torch.dtype, layout: str
) -> Iterator[tuple[Form, str | None]]:
    """Each form that takes operands in this layout, and how it differs from ATen if it does."""
    make = functools.partial(_operand, layout)
    # A form for some calls takes none of the other layouts, and ATen refuses some of them.
    forms = [form for form in forms if not form.when or layout == "large"]
    with plain_eager():
        variants = SELF_CHECK.variants([(form, dtype) for form in forms if dtype in form.dtypes])
    enabled = [(key[0], found) for key, found in variants.items() if isinstance(found, Variant)]
    batch = 4 if layout == "large" else 64
    for start in range(0, len(enabled), batch):
        with plain_eager():
            trials = [
                Trial(SELF_CHECK.bench, form, dtype, found, make)
                for form, found in enabled[start:][:batch]
            ]
            SELF_CHECK.bench.build([trial.draft for trial in trials])
            results = [(t.form, t.difference()) for t in trials if t.draft.kernel_names]
        yield from results


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    names = {short_name(dtype): dtype for dtype in ALL}
    parser.add_argument("--dtypes", nargs="+", choices=names, default=list(names))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--forms", nargs="+", choices=BY_NAME, metavar="FORM", default=BY_NAME)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    forms = [BY_NAME[name] for name in options.forms if is_pointwise(BY_NAME[name])]
    compared = differing = 0
    for dtype in options.dtypes:
        for layout in options.layouts:
            print(f"{dtype}, {layout}", file=sys.stderr, flush=True)
            for form, difference in sweep(forms, names[dtype], layout):
                compared += 1
                if difference:
                    differing += 1
                    print(f"{form.name} in {dtype}, {layout}: {difference}", flush=True)
    print(f"{differing} of {compared} differ")
    return 1 if differing or not compared else 0


if __name__ == "__main__":
    sys.exit(main())
