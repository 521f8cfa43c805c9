"""A pretrained model as a package. `python -m tools.package_models` runs two more."""

import pytest

from tools import package_models

pytestmark = pytest.mark.models


def test_minilm_gives_eagers_bits_without_us_or_a_compiler(tmp_path):
    package_models.build("minilm", tmp_path, num_hidden_layers=1)
    rows = package_models.run("minilm", tmp_path)
    assert rows == [{"batch": batch, "exact": True} for batch in package_models.BATCHES]
