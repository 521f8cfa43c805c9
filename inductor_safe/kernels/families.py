"""The families of tuned calls."""

from __future__ import annotations

from inductor_safe.kernels.attention.backward import AttentionBackward
from inductor_safe.kernels.attention.problem import Attention
from inductor_safe.kernels.conv.problem import Convolution
from inductor_safe.kernels.conv.transposed import InputGradient, TransposedConvolution
from inductor_safe.kernels.family import Problem
from inductor_safe.kernels.matmul.int4 import Int4MatMul
from inductor_safe.kernels.matmul.problem import MatMul
from inductor_safe.kernels.matmul.quantized import Int8MatMul, WidenedMatMul

FAMILIES: tuple[type[Problem], ...] = (
    *(MatMul, WidenedMatMul, Int8MatMul, Int4MatMul),
    *(Convolution, TransposedConvolution, InputGradient),
    *(Attention, AttentionBackward),
)
