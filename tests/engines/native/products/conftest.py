import pytest

from inductor_safe.engines.native.products import findings, tuner, tuning


@pytest.fixture
def tuned(monkeypatch, tmp_path):
    """Our kernels always win, on prepacked weights if they may. Lists the problems timed."""
    problems = []

    def gains(bench, recipes):
        problems.append(bench.problem)
        yield
        return {r: 3.0 + r.method.prepacked if r.order else 0.5 for r in recipes}

    path = findings.Findings._path
    monkeypatch.setattr(findings.Findings, "_path", lambda *key: tmp_path / path(*key).name)
    monkeypatch.setattr(findings, "_in_memory", {})
    monkeypatch.setattr(tuning.ProductBench, "gains", gains)
    tuner.TUNER.forget()
    return problems
