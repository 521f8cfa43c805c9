"""Our stand-ins for MKL's functions. The comparison on every input is `tools.fit_estimates`'s."""

import shutil

import pytest
import torch

from inductor_safe.forms import estimates
from inductor_safe.host import environment
from inductor_safe.testing import assert_same_bits
from tests.fusing import Fused, hard, values
from tools.comparison import OURS

MKL = estimates.loaded_mkl()
is_listed = pytest.mark.skipif(MKL not in estimates.PROVEN, reason="no verdict for this MKL")


@pytest.mark.quick
def test_the_listed_verdicts_are_for_these_headers():
    assert estimates.headers_digest() == estimates.PROVEN_HEADERS


@is_listed
@pytest.mark.parametrize("function", estimates.FUNCTIONS)
def test_a_sample_of_all_inputs_has_mkls_bits(function):
    assert estimates.differences(function, step=509) == 0


@is_listed
def test_kernels_call_the_estimates_at_every_length(monkeypatch):
    monkeypatch.setattr(estimates, "_SLOWER_WITH_AVX2", ())
    used = [name for name in estimates.FUNCTIONS if estimates.stands_in(name)]
    assert {*used, "Sqrt"} == set(estimates.FUNCTIONS)
    ops = [getattr(torch, estimates.op_name(name)) for name in used]
    program = Fused(lambda x: [op(x) for op in ops], values(99), dynamic=True)
    text = "".join(kernel.text for kernel in program.program.wrapper.kernels)
    assert text.count("StandIn<") == len(used)
    for length in (2, 15, 16, 17, 1023, 1025, 70_001):
        program.check(hard(length))
        program.check(values(length))
    program.check(torch.tensor([0.0, -0.0] * 20))


@is_listed
def test_a_cpu_with_other_roots_is_left_to_mkl(monkeypatch):
    monkeypatch.setattr(estimates, "roots_checksum", lambda: estimates.PROVEN_ROOTS + 1)
    assert not estimates.stands_in("Sqrt")
    assert estimates.stands_in("Ln")


@is_listed
@pytest.mark.parametrize("error", [0, 1])
def test_a_kernel_checks_the_roots_where_it_runs(monkeypatch, error):
    """A stand-in that is given the name of another function shows whether it ran."""
    fields = f'"{MKL.version}", {MKL.cpu_type}, {estimates.roots_checksum() + error}'
    caller = f"estimates::StandIn<estimates::Ln>{{{fields}}}"
    x = values(64).abs() + 1
    Fused(lambda x: x.sqrt() + 1, x).check(x)  # the self-check sees the true one
    monkeypatch.setattr(estimates, "stands_in", lambda _: True)
    monkeypatch.setattr(estimates, "caller", lambda _: caller)
    (result,) = Fused(lambda x: x.sqrt() + 1, x).program([x])
    assert_same_bits(result, (x.sqrt() if error else x.log()) + 1)


@is_listed
@pytest.mark.parametrize("engine", ["native", "inductor"])
def test_a_lone_tanh_is_ours(engine):
    x, options = values(9000), OURS["options"] | {"engine": engine}
    run = torch.compile(torch.tanh, backend="inductor_safe", options=options)
    run(x)
    with torch.profiler.profile() as profile:
        result = run(x)
    assert "aten::tanh" not in {event.name for event in profile.events()}
    assert_same_bits(result, x.tanh())


@pytest.mark.skipif(MKL is None, reason="the estimates cannot be used here")
def test_only_a_comparison_without_a_difference_admits_an_estimate(monkeypatch, tmp_path):
    templates = shutil.copytree(environment.templates_dir(), tmp_path / "templates")
    header = templates / "math/estimates.h"
    header.write_text(header.read_text().replace("row[margin]", "Floats{}"))
    monkeypatch.setattr(environment, "templates_dir", lambda: templates)
    monkeypatch.setattr(environment, "cache_dir", lambda: tmp_path / "cache")
    monkeypatch.setattr(estimates, "headers_digest", estimates.headers_digest.__wrapped__)
    monkeypatch.setattr(estimates, "gain", lambda _: 9)
    sample = estimates.differences
    monkeypatch.setattr(estimates, "differences", lambda function: sample(function, 509))
    assert "differs from it on" in estimates.prove("Tanh")
    assert not estimates.stands_in("Tanh")
    monkeypatch.setattr(estimates, "differences", lambda _: 0)
    assert estimates.prove("Tanh") is None
    assert estimates.stands_in("Tanh")
    assert not estimates.stands_in("Erf")
