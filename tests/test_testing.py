import dataclasses
import re

import numpy
import pytest
import torch

from inductor_safe.testing import assert_matches_eager, assert_same_bits
from tests.verification.planted import faulty, named, next_float

pytestmark = pytest.mark.quick


@dataclasses.dataclass(slots=True)
class Output:
    logits: torch.Tensor
    extras: dict


def nested(zero):
    return [Output(torch.ones(2), {"cache": (None, torch.tensor([torch.nan, zero]))}), "text", 3]


def test_nested_values_are_compared_and_the_path_is_named():
    assert_same_bits(nested(0.0), nested(0.0))
    path = re.escape("value[0].extras['cache'][1]: sign of zero")
    with pytest.raises(AssertionError, match=path):
        assert_same_bits(nested(0.0), nested(-0.0))


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([], ()),
        ([1], [1, 2]),
        ({"a": 1}, {"b": 1}),
        (0.0, -0.0),
        (1, True),
        (torch.tensor(1.0), 1.0),
        (None, torch.zeros(1)),
        (numpy.zeros(2), -numpy.zeros(2)),
        (numpy.zeros(2), numpy.zeros(2, dtype=numpy.float32)),
    ],
)
def test_what_differs(actual, expected):
    assert_same_bits(actual, actual)
    with pytest.raises(AssertionError):
        assert_same_bits(actual, expected)


def test_transformers_outputs_and_their_caches():
    transformers = pytest.importorskip("transformers")

    def output(value):
        cache = transformers.DynamicCache()
        cache.update(torch.ones(1, 1, 2, 2), torch.full((1, 1, 2, 2), value), 0)
        kind = transformers.modeling_outputs.CausalLMOutputWithPast
        return kind(logits=torch.ones(2), past_key_values=cache)

    assert_same_bits(output(1.0), output(1.0))
    with pytest.raises(AssertionError, match="wrong value, 4 of 4"):
        assert_same_bits(output(1.0), output(2.0))


def test_assert_matches_eager_fails_with_the_report():
    def fn(x, *, scale):
        return {"wave": x.sin() * scale}

    arguments = (torch.randn(9),), {"scale": 3}
    assert_matches_eager(fn, *arguments)
    with pytest.raises(AssertionError, match=r"sin \(forward\)"):
        assert_matches_eager(fn, *arguments, backend=faulty(next_float, named("sin")))
