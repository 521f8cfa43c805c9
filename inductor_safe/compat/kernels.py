"""Private names of torch's profiler, and of the libraries behind its matrix products."""

from __future__ import annotations

import torch
from torch import Tensor

from inductor_safe.compat import required_of_torch

with required_of_torch():
    RecordFunctionFast = torch._C._profiler._RecordFunctionFast
    get_fp32_precision = torch._C._get_fp32_precision_getter
    get_nnpack_enabled = torch._C._get_nnpack_enabled
    profiler_enabled = torch._C._autograd._profiler_enabled


# These ops exist only in a torch that was built with MKL and oneDNN.
def pack_linear(weights: Tensor, rows: int) -> Tensor:
    if weights.dtype == torch.float32:
        return torch.ops.mkl._mkl_reorder_linear_weight(weights, rows)
    return torch.ops.mkldnn._reorder_linear_weight(weights, rows)


def packed_linear(x: Tensor, packed: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    if weights.dtype == torch.float32:
        return torch.ops.mkl._mkl_linear(x, packed, weights, bias, len(x))
    return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


def memory_of_opaque(tensor: Tensor) -> tuple[int, int]:
    """The address and the size of a tensor in oneDNN's own layout."""
    return torch.ops.mkldnn.data_ptr(tensor), torch.ops.mkldnn._nbytes(tensor)
