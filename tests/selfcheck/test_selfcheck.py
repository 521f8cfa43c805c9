import dataclasses

import pytest
import torch

from inductor_safe import selfcheck
from inductor_safe.decisions import Cause
from inductor_safe.engines.native import SELF_CHECK
from inductor_safe.forms import BY_NAME, BY_OP, variants
from inductor_safe.forms.primitives import where, within
from inductor_safe.forms.probes import X, hard, ordinary, probe
from inductor_safe.forms.table import aten
from inductor_safe.forms.tails import by_position
from inductor_safe.host import determinants
from inductor_safe.selfcheck import search, store
from inductor_safe.selfcheck.trial import Trial
from tests.fusing import compiled, short_names, threads


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))


def plant(monkeypatch, op, arithmetic):
    wrong = dataclasses.replace(BY_OP[op], arithmetic=arithmetic)
    monkeypatch.setitem(BY_OP, op, wrong)
    monkeypatch.setitem(BY_NAME, wrong.name, wrong)


def loses_negative_zero(call, x):
    return where(call.read(x) <= 0, 0, call.read(x))


def wrong_in_the_tail(call, x):
    right = where(call.read(x) < 0, 0, call.read(x))
    return by_position(call, (x,), body=right, tail=loses_negative_zero(call, x))


@pytest.mark.parametrize("arithmetic", [loses_negative_zero, wrong_in_the_tail])
@pytest.mark.quick
def test_a_wrong_form_is_switched_off_and_says_so(monkeypatch, arithmetic):
    plant(monkeypatch, aten.relu.default, arithmetic)
    graph = compiled(lambda x: (x * 2).relu() * 3, torch.full((37,), -0.0))
    (call,) = graph.aten_calls
    assert (short_names([call.op]), call.reason.cause) == (["relu"], Cause.SELF_CHECK)
    assert "0.0 for -0.0" in call.reason.detail
    assert len(graph.kernels) == 2
    assert [v.form for v in SELF_CHECK.known_verdicts() if v.variant is None] == ["relu"]


def test_a_form_that_is_wrong_only_on_one_thread_is_switched_off(monkeypatch):
    def scaled(x):
        return x * 3 if torch.get_num_threads() == 1 else x * 2

    wrong = dataclasses.replace(
        BY_NAME["neg"],
        ops=(scaled,),
        arithmetic=lambda call, x: call.read(x) * 2,
        probes=(probe(ordinary(5, 37)),),
    )
    monkeypatch.setitem(BY_OP, scaled, wrong)
    with threads(2):
        difference = Trial(
            SELF_CHECK.bench, wrong, torch.float32, variants.candidates()[0]
        ).difference()
        assert torch.get_num_threads() == 2
    assert difference.endswith("on one thread")


@pytest.mark.parametrize(
    ("arithmetic", "reach", "complaint"),
    [
        (lambda x, slope: within(8, x) * slope, 8, None),
        (lambda x, slope: within(8, x) * slope, None, "declined"),
        (lambda x, slope: within(8, x) * slope, 9, "declined"),
        (lambda x, slope: within(8, x) * slope + 0, 8, "differ"),
        # The kernel that does not decline is wrong only beyond the other one's reach.
        (
            lambda x, slope: (within(8, x) if slope == 2 else where(x > 8, 8, x)) * slope,
            8,
            "differ",
        ),
    ],
)
def test_a_form_that_declines_large_values_is_judged_on_the_rest(
    monkeypatch, arithmetic, reach, complaint
):
    def scaled(x, slope):
        return x * slope

    form = dataclasses.replace(
        BY_NAME["neg"],
        ops=(scaled,),
        arithmetic=lambda call, x, slope: arithmetic(call.read(x), slope),
        probes=(probe(X, 2), probe(hard(5, 37), 3)),
        reach=reach and (lambda _: reach),
    )
    monkeypatch.setitem(BY_OP, scaled, form)
    found = Trial(SELF_CHECK.bench, form, torch.float32, variants.candidates()[0]).difference()
    assert complaint in found if complaint else found is None


def test_the_matching_variant_is_found_when_the_likeliest_is_wrong(monkeypatch):
    usual = variants.candidates()
    narrow = dataclasses.replace(usual[0], vector_bytes=128 if usual[0].vector_bytes == 16 else 16)
    monkeypatch.setattr(search, "candidates", lambda: [narrow, *usual])
    graph = compiled(lambda x: x.sum(1), torch.randn(9, 999))
    assert len(graph.kernels) == 1
    (verdict,) = SELF_CHECK.known_verdicts()
    assert verdict.variant in usual


def test_only_the_graphs_forms_are_checked_and_only_once(monkeypatch):
    compiled(lambda x: x.neg() * 2, torch.randn(9))
    checked = [(verdict.form, verdict.dtype) for verdict in SELF_CHECK.known_verdicts()]
    assert checked == [("mul", "float32"), ("neg", "float32")]
    monkeypatch.setattr(store, "_in_memory", {})  # as in a new process
    monkeypatch.setattr(selfcheck, "find_verdicts", None)
    assert len(compiled(lambda x: (x * 3).neg(), torch.randn(11)).kernels) == 1


def test_verdicts_belong_to_one_environment(monkeypatch):
    here = determinants.fingerprint()
    compiled(lambda x: x.neg(), torch.randn(9))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "OTHER")
    assert determinants.fingerprint() != here
    assert SELF_CHECK.known_verdicts() == []
