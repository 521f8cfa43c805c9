"""A pretrained model as a package. `python -m tools.package_models` runs two more."""

import pytest

from tests.kernels.planting import needs_avx2
from tools import package_models

pytestmark = [pytest.mark.models, needs_avx2, pytest.mark.usefixtures("tuned")]


def test_minilm_gives_eagers_bits_without_us_or_a_compiler(tmp_path):
    package_models.build("minilm", tmp_path, num_hidden_layers=1)
    assert package_models.run("minilm", tmp_path) == [
        {"batch": 1, "exact": True, "fused": False, "tuned": False},
        {"batch": 3, "exact": True, "fused": True, "tuned": True},
        {"batch": 5, "exact": True, "fused": True, "tuned": False},
    ]
