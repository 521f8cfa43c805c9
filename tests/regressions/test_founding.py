"""The programs that the project was founded on, each in its CPU form."""

import torch
import torch.nn.functional as F

from tests.regressions.harness import case


def _padded(order, x):
    def fn(x):
        padded = F.pad(x, (46, 0), value=0.5)
        results = {"mask": padded.bool(), "above": padded.mean(0) > padded}
        return tuple(results[name] for name in order)

    return fn, (x,)


@case("pytorch#113014", fullgraph=True)
def test_padded_mean_mask_first():
    return _padded(("mask", "above"), (torch.rand(56, 1) * 4 + 3).half())


@case("pytorch#113014", fullgraph=True)
def test_padded_mean_comparison_first():
    return _padded(("above", "mask"), (torch.rand(56, 1) * 4 + 3).half())


@case("pytorch#113014", fullgraph=True)
def test_padded_mean_float32():
    return _padded(("mask", "above"), torch.randn(56, 1))


@case("pytorch#113014", fullgraph=True)
def test_padded_mean_other_fill_values():
    """With a fill that is no power of two, the tie hangs on the order of the sum."""

    def fn(x):
        pads = [F.pad(x, (46, 0), value=fill) for fill in (0.1, 0.3, 0.7, 1.1)]
        return [p.bool() for p in pads], [p.mean(0) > p for p in pads]

    return fn, [(torch.randn(56, 1, dtype=dtype),) for dtype in (torch.float32, torch.half)]


@case("pytorch#113014", fullgraph=True)
def test_the_founding_program_in_both_orders():
    """Stock Inductor flips 2,576 of these 2,632 comparisons."""

    def fn(mask_first, x):
        padded = F.pad(x, (46, 0), value=1.1)
        results = padded.bool(), padded.mean(0) > padded
        return results if mask_first else results[::-1]

    x = torch.randn(56, 1)
    return fn, [(True, x), (False, x)]


@case("pytorch#134951", fullgraph=True, only_aten=True)
def test_one_hot_then_sum():
    return lambda picks: F.one_hot(picks, 10).sum(-2), (torch.randint(10, (1, 5, 10)),)


@case("pytorch#134951", raises=True, fullgraph=True, only_aten=True)
def test_one_hot_refuses_a_class_out_of_range():
    return lambda picks: F.one_hot(picks, 10).sum(-2), (torch.tensor([[[1, 10, 3]]]),)


@case("pytorch#135706", fullgraph=True, only_aten=True)
def test_unfold_across_dtypes():
    def fn(image):
        return F.unfold(image, (3, 2), dilation=(2, 1), padding=(1, 2), stride=(1, 2))

    dtypes = (torch.float32, torch.half, torch.bfloat16, torch.complex64)
    batched = [(torch.randn(2, 3, 9, 11, dtype=dtype),) for dtype in dtypes]
    return fn, [*batched, (torch.randn(3, 9, 11),)]


@case("pytorch#135706", fullgraph=True, only_aten=True)
def test_unfold_gradient():
    return lambda image: F.unfold(image, 3, padding=1), (torch.randn(2, 3, 9, 11).requires_grad_(),)


@case("pytorch/xla#4258", fullgraph=True)
def test_data_dependent_sizes_added():
    def fn(grid, narrow):
        found = grid.nonzero()
        size = found.shape[0] + found.shape[1]
        return torch.ones(1).expand(size) * 2, narrow + size

    narrow = torch.tensor([1, 2**31 - 2], dtype=torch.int32)
    return fn, [((torch.rand(5, 2) > cut).float(), narrow) for cut in (0.8, 0.3, 2.0)]


@case("pytorch/xla#4258", dynamic=True, fullgraph=True)
def test_symbolic_sizes_added():
    def fn(x):
        size = x.shape[0] + x.shape[1]
        return x.sum().expand(size) / size

    return fn, [(torch.randn(rows, 37),) for rows in (5, 19, 300)]


@case("pytorch, sparse addmv without MKL")
def test_sparse_addmv_between_dense_steps():
    """Dynamo traces no sparse tensor: the dense steps on both sides are what gets compiled."""
    matrix = torch.randn(40, 40).relu().to_sparse_csr()

    def multiply(bias, v):
        return torch.addmv(bias, matrix, v)

    def fn(bias, v):
        return (multiply(bias, v.tanh() * 0.3) * 1.7 + bias).softmax(0)

    return fn, (torch.randn(40), torch.randn(40))


@case("pytorch, sparse triangular_solve without MKL", raises=not torch.backends.mkl.is_available())
def test_sparse_triangular_solve_between_dense_steps():
    matrix = (torch.randn(40, 40).relu() + 4 * torch.eye(40)).triu().to_sparse_csr()

    def solve(b):
        return torch.triangular_solve(b, matrix).solution

    return lambda b: solve(b.exp() / 3).sum(0), (torch.randn(40, 3),)


@case("pytorch, sparse product from gather and scatter", fullgraph=True)
def test_sparse_product_from_gather_and_scatter():
    def fn(rows, columns, values, dense):
        terms = values[:, None] * dense.index_select(0, columns)
        return dense.new_zeros(100, 8).scatter_add(0, rows[:, None].expand(-1, 8), terms)

    where = torch.randint(100, (2, 5000))
    return fn, (where[0], where[1], torch.randn(5000), torch.randn(100, 8))
