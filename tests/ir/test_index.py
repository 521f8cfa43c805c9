import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inductor_safe.ir.index import POSITION, Quotient
from inductor_safe.ir.layout import Layout

pytestmark = pytest.mark.quick

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)

STEPS = {
    "+": lambda x, n: x + (n - 6),
    "*": lambda x, n: x * (n - 6),
    "//": lambda x, n: x // n,
    "%": lambda x, n: x % n,
}


def value(index, position):
    def of(atom):
        return (
            value(atom.index, position) // atom.divisor if isinstance(atom, Quotient) else position
        )

    return index.constant + sum(of(atom) * factor for atom, factor in index.terms.items())


def layout_of(tensor):
    long = (d for d in range(tensor.dim()) if tensor.shape[d] != 1)
    order = tuple(sorted(long, key=lambda d: -tensor.stride(d)))
    return Layout(
        tensor.dtype, tuple(tensor.shape), tensor.stride(), order, tensor.storage_offset()
    )


@seeded
@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(1, 12)), max_size=7))
def test_simplifying_keeps_every_value(steps):
    index, numbers = POSITION, list(range(60))
    for name, n in steps:
        index, numbers = STEPS[name](index, n), [STEPS[name](x, n) for x in numbers]
    assert [value(index, p) for p in range(60)] == numbers
    assert [value(index.at(POSITION * 2 + 1), p) for p in range(30)] == numbers[1::2]


@seeded
@given(
    st.permutations(range(3)), st.integers(0, 3), st.integers(1, 3), st.sampled_from([2, 4, 6, 8])
)
def test_a_views_element_is_found_in_its_base(order, start, step, rows):
    base = torch.arange(4 * 6 * 10).view(4, 6, 10)
    view = base.view(rows, -1, 5).permute(order)[:, start // 2 :, ::step]
    layout, elements = layout_of(view), view.flatten().tolist()
    at = layout.index_in(layout_of(base), layout.split(POSITION, sorted(layout.order)))
    found = [base[tuple(value(x, p) for x in at)].item() for p in range(0, len(elements), 7)]
    assert found == elements[::7]


def test_a_dense_tensor_is_read_at_the_position_itself():
    layout = layout_of(torch.empty(3, 1, 5, 7).permute(2, 0, 3, 1))
    assert layout.offset_of(layout.own_index) == POSITION
