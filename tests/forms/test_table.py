"""Every entry of the table, picked up from the table itself."""

import pytest
import torch

from inductor_safe.engines import inductor
from inductor_safe.engines.native import SELF_CHECK
from inductor_safe.forms import BY_NAME
from inductor_safe.forms.probes import X
from inductor_safe.forms.table import aten, form
from inductor_safe.host.plain_eager import plain_eager
from inductor_safe.ir.dtypes import ALL, HALF_FLOATS, short_name
from inductor_safe.selfcheck.operands import probe_tensor
from tools.sweep_forms import is_pointwise, sweep


@pytest.mark.parametrize("dtype", ALL, ids=short_name)
def test_every_form_gives_atens_bits_on_its_probes(dtype):
    with plain_eager():
        verdicts = SELF_CHECK.variants([(f, dtype) for f in BY_NAME.values() if dtype in f.dtypes])
    assert len(verdicts) > 30
    assert {f.name: found for (f, _), found in verdicts.items() if isinstance(found, str)} == {}


def test_the_inductor_engine_gives_atens_bits_wherever_it_can_run_a_form():
    forms = [(f, torch.float32) for f in BY_NAME.values() if torch.float32 in f.dtypes]
    with plain_eager():
        verdicts = inductor.SELF_CHECK.variants(forms)
    off = {f.name: found for (f, _), found in verdicts.items() if isinstance(found, str)}
    assert {name: why for name, why in off.items() if "this engine has no" not in why} == {}
    assert len(off) < len(verdicts) / 8


@pytest.mark.parametrize("dtype", HALF_FLOATS, ids=short_name)
def test_probes_hold_every_16_bit_value(dtype):
    assert probe_tensor(X, dtype, 0, False).view(torch.int16).unique().numel() == 65536


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [(torch.float32, "strided"), (torch.float32, "column"), (torch.bfloat16, "single")],
    ids=str,
)
def test_pointwise_forms_in_other_layouts(dtype, layout):
    results = dict(sweep([f for f in BY_NAME.values() if is_pointwise(f)], dtype, layout))
    assert len(results) > 60
    assert {f.name: difference for f, difference in results.items() if difference} == {}


def test_an_op_cannot_have_two_forms():
    with pytest.raises(ValueError, match="two forms claim"):
        form(aten.add.Tensor, dtypes=ALL, probes=[], name="another_add")(lambda call, a, b: a)
