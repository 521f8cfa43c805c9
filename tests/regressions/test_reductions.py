"""Reductions, their indices, and normalisations."""

import torch
import torch.nn.functional as F

from tests.regressions.harness import case


@case("pytorch#197739")
def test_flat_argmin_after_a_transpose_and_an_add():
    """The flat index followed memory order and not logical order."""
    return lambda x: (x.T + 0.25).argmin(), (torch.randn(5, 37),)


@case("pytorch#174073")
def test_flat_argmax_of_a_mutated_transposed_input():
    """The flat index was wrong after an in-place op and a transpose (also #183082)."""
    return lambda x: x.neg_().T.argmax(), (torch.randn(5, 37),)


@case("pytorch#184893", only_aten=True)
def test_bool_minimum_has_right_indices():
    """min and max over bools gave wrong indices."""
    return lambda m: (m.min(0), m.max(0)), (torch.rand(9, 37) > 0.5,)


@case("pytorch#118266")
def test_argmax_picks_the_first_nan_or_tie():
    """argmax skipped NaN (ties: #99879)."""
    x = torch.randint(3, (4, 37)).float()
    x[0, 5] = x[0, 20] = x[1, 36] = float("nan")
    return lambda x: (x.argmax(1), x.argmin(1)), (x,)


@case("pytorch#197089")
def test_std_of_huge_and_tiny_values():
    """The variance was accumulated in float32 and overflowed or vanished."""
    return lambda x: x.std(1), (torch.randn(2, 37) * torch.tensor([[1e28], [1e-28]]),)


@case("pytorch#173793")
def test_layer_norm_of_a_huge_constant_row():
    """layer_norm gave NaN near the top of the range (reported for GPUs; also #178084)."""
    return lambda x: F.layer_norm(x, (37,)), (torch.full((2, 37), 2.0**126),)


@case("pytorch#189787")
def test_floor_of_a_summed_softmax():
    """A softmax summed to 1 in other rows than in eager."""
    return lambda x: x.softmax(1).sum(1).floor(), (torch.randn(43, 37),)


@case("pytorch#196681")
def test_tiled_reduction_tail_stays_inside_its_row():
    """The tail of a reduction tiled on two axes stored a whole vector."""

    def fn(x):
        v = (x * 0.5) * ((x * 0.75).erf().round() + 1)
        columns = F.pad(v.permute(3, 2, 1, 0), (0, 0, 0, 26), value=0.5)
        return F.pad(v, (0, 0, 0, 0, 0, 26), value=0.5) @ columns

    return fn, (torch.randint(-3, 4, (1, 34, 34, 8)).float().permute(0, 3, 1, 2),)


@case("pytorch#191499")
def test_argmin_and_argmax_of_bytes_are_indices():
    """Row-wise argmin of uint8 and argmax of int8 returned garbage."""
    unsigned = torch.randint(1, 9, (3, 37), dtype=torch.uint8)
    return lambda u, s: (u.argmin(1), s.argmax(1)), (unsigned, -unsigned.char())
