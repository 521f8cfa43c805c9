"""Private names of torch's profiler, and of the libraries behind its matrix products."""

from __future__ import annotations

import torch

from inductor_safe.compat import required_of_torch

with required_of_torch():
    RecordFunctionFast = torch._C._profiler._RecordFunctionFast
    get_fp32_precision = torch._C._get_fp32_precision_getter
    get_mkldnn_deterministic = torch._C._get_mkldnn_deterministic
    flash_attention = torch._scaled_dot_product_flash_attention_for_cpu
    flash_attention_op = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    flash_attention_backward_op = (
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    )
    int4_mm_op = torch.ops.aten._weight_int4pack_mm_for_cpu.default
    int_mm, int_mm_op = torch._int_mm, torch.ops.aten._int_mm.default
    get_nnpack_enabled = torch._C._get_nnpack_enabled
    profiler_enabled = torch._C._autograd._profiler_enabled
