import os

import pytest

# No fallback may hide a fault. Tests of the run-time check ask for it themselves.
os.environ["INDUCTOR_SAFE_VERIFY"] = "off"
os.environ["INDUCTOR_SAFE_ON_MISMATCH"] = "raise"
os.environ.pop("INDUCTOR_SAFE", None)

pytest.register_assert_rewrite(
    "tests.callers.checks", "tests.capture.checks", "tests.fusing", "tests.regressions.harness"
)

import torch  # noqa: E402


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    # Once torch's operator database is imported, it forbids assignments to these flags.
    torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = True


@pytest.fixture
def tuned(monkeypatch, tmp_path):
    """Our tuned kernels always win. Lists the problems that were timed."""
    from tests.tuning import let_ours_win

    return let_ours_win(monkeypatch, tmp_path)
