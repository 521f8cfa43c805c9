"""In-place updates, views, scatters and the layout of results."""

import torch

from tests.regressions.harness import case


def _grid():
    return torch.arange(1.0, 5 * 37 + 1).view(5, 37).clone()


@case("pytorch#198102")
def test_update_through_gapped_windows_spares_the_gaps():
    """Elements between unfold windows were zeroed."""
    return lambda x: x.unfold(1, 2, 5).mul_(3).sum(), (_grid(),)


@case("pytorch#165409")
def test_idempotent_update_through_overlapping_windows():
    """An in-place abs on overlapping windows was refused."""
    return lambda x: (x - 90).unfold(1, 3, 2).abs_(), (_grid(),)


@case("pytorch#152425")
def test_write_to_one_row_of_an_expansion_reaches_all():
    """A write through expand missed the rows that share its memory (also #114302)."""

    def fn(x):
        wide = x.expand(3, 37)
        wide[1, 4] = -1.0
        return wide + 1

    return fn, (torch.randn(37),)


@case("pytorch#198101")
def test_dtype_view_is_read_before_its_base_changes():
    """A read through a dtype view was moved after a write to its base."""

    def fn(x):
        halves = x.view(torch.int32) * 3
        halves.add_(1)
        x[:, 3:9] = 7
        return halves.view(torch.int64)

    return fn, (_grid().long(),)


@case("pytorch#198033")
def test_foreach_add_of_a_flipped_self():
    """An in-place foreach op read rows it had already written."""
    return lambda x: torch._foreach_add_([x], [x.flip(0)]), (_grid(),)


@case("pytorch#198094")
def test_scatter_result_outlives_a_cleared_input():
    """A functional scatter shared the buffer of an input that was then cleared."""

    def fn(x, rows):
        patched = x.slice_scatter(rows, 0, 2, 4)
        x.zero_()
        return patched

    return fn, (_grid(), torch.randn(2, 37))


@case("pytorch#197829", only_aten=True)
def test_shifting_rows_through_a_clone():
    """The clone was dropped and the first row filled all the others."""

    def fn(x):
        x[1:] = x[:-1].clone()

    return fn, (_grid(),)


@case("pytorch#191449")
def test_view_and_base_stay_two_objects():
    """A no-op view and its base came back as one object, so resizing one resized both."""

    def fn(x):
        base = x + 1
        same = base.view(37)
        same.resize_(2)
        return base, same

    return fn, (torch.randn(37),)


@case("pytorch#138908", dynamic=True)
def test_repeated_index_update_applies_once():
    """An indexed += with a repeated index was applied twice."""

    def fn(at, x):
        at = at + 4
        x[at] += x[at]

    return fn, (torch.full((1, 2), -4), _grid())


@case("pytorch#191571", only_aten=True)
def test_gather_sees_a_scatter_into_one_row():
    """A gather ran before the scatter it depends on (reported for GPUs; also #171493)."""

    def fn(x, at):
        total = x.new_zeros(1, 37).scatter_add_(0, at[:, None].expand(-1, 37), x)
        return total.index_select(0, at)

    return fn, (_grid(), torch.zeros(5).long())


@case("pytorch#168381")
def test_index_select_result_is_contiguous():
    """index_select kept the permuted layout of its input."""
    return lambda x, at: x.permute(1, 2, 0).relu().index_select(0, at), (
        torch.randn(6, 3, 37),
        torch.tensor([0, 2]),
    )


@case("pytorch#190765", dynamic=True)
def test_flip_of_a_repeated_flattened_transpose():
    """A negative index met C's remainder and read out of bounds."""
    return lambda x: (x.T + 1).flatten().repeat_interleave(2).flip(0), (torch.randn(7, 7),)
