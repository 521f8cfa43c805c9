"""The probes tell a variant from its rivals. `tools/plant_variants.py` tries every form."""

import pytest
import torch

from inductor_safe.forms import BY_NAME
from inductor_safe.selfcheck.operands import GAPPED_ROWS, filling_rows
from tools.plant_variants import CAUGHT, outcomes


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="ATen's loops agree here"
)
def test_a_wrong_width_and_a_wrong_tail_are_caught():
    # Between them: a tail that differs only at NaN, only at zeros, and in rounding.
    names = ("hardtanh_backward", "maximum", "sigmoid", "log_softmax")
    found = list(outcomes([BY_NAME[name] for name in names], torch.float64))
    assert found == [(name, fault, CAUGHT) for name in names for fault in ("width", "tail")]


def test_a_value_meets_every_place_of_its_row():
    rows = filling_rows(torch.arange(9.0), torch.tensor([7, 2]))
    assert rows.shape[0] == GAPPED_ROWS and not rows.is_contiguous()
    assert (rows[0::2] == 7).all() and (rows[1::2] == 2).all()
