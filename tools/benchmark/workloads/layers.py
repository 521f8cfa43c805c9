"""The parts of neural networks that lie between their matrix products."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tools.benchmark.suite import Built, Suite

WORKLOADS = Suite()
workload = WORKLOADS.add


@workload
def rms_norm() -> Built:
    def fn(x: Tensor, weight: Tensor) -> Tensor:
        return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    return fn, (torch.randn(4, 333, 1024), torch.randn(1024))


@workload
def rotary_embedding() -> Built:
    def fn(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        def turn(x: Tensor) -> Tensor:
            low, high = x.chunk(2, -1)
            return x * cos + torch.cat((-high, low), -1) * sin

        return turn(q), turn(k)

    angle = torch.outer(torch.arange(509.0), 1e4 ** (-torch.arange(32.0) / 32)).repeat(1, 2)
    q, k = (torch.randn(2, 509, heads, 64).transpose(1, 2) for heads in (12, 4))
    return fn, (q, k, angle.cos(), angle.sin())


@workload
def swiglu_gate() -> Built:
    def fn(x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    return fn, (torch.randn(517, 2 * 2730),)


@workload
def gelu_tanh_written_out() -> Built:
    def fn(x: Tensor) -> Tensor:
        inner = math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))
        return 0.5 * x * (1.0 + torch.tanh(inner))

    return fn, (torch.randn(2, 197, 3072),)


@workload
def bias_residual_layer_norm() -> Built:
    def fn(x: Tensor, bias: Tensor, residual: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        return F.layer_norm(x + bias + residual, (768,), gain, shift)

    x, residual = torch.randn(2, 8, 197, 768)
    bias, gain, shift = torch.randn(3, 768)
    return fn, tuple(t.clone() for t in (x, bias, residual, gain, shift))


@workload
def masked_softmax() -> Built:
    def fn(scores: Tensor, keep: Tensor) -> Tensor:
        return (scores / math.sqrt(80)).masked_fill(~keep, float("-inf")).softmax(-1)

    keep = torch.arange(197) < torch.tensor([197, 150, 101, 33])[:, None]
    return fn, (torch.randn(4, 12, 197, 197) * 8, keep[:, None, None, :])


@workload
def modulate_bfloat16() -> Built:
    """The pointwise part of a diffusion transformer's block."""

    def fn(x: Tensor, update: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return (x + gate * update) * (1 + scale) + shift

    x, update = (torch.randn(4, 257, 1152).bfloat16() for _ in range(2))
    return fn, (x, update, *(torch.randn(4, 1, 1152).bfloat16() for _ in range(3)))


@workload
def soft_capped_attention() -> Built:
    def fn(scores: Tensor, bias: Tensor) -> Tensor:
        return (30 * torch.tanh(scores * 0.125 / 30) + bias).softmax(-1)

    return fn, (torch.randn(2, 8, 211, 211) * 20, torch.randn(8, 211, 211))


@workload
def group_norm_silu() -> Built:
    def fn(x: Tensor, time: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        return F.silu(F.group_norm(x + time[:, :, None, None], 16, gain, shift))

    return fn, (
        torch.randn(2, 160, 57, 57),
        torch.randn(2, 160),
        torch.randn(160),
        torch.randn(160),
    )


@workload
def masked_mean_pooling() -> Built:
    def fn(hidden: Tensor, mask: Tensor) -> Tensor:
        weights = mask[..., None].to(hidden.dtype)
        return F.normalize((hidden * weights).sum(1) / weights.sum(1).clamp(min=1e-9), dim=1)

    return fn, (torch.randn(24, 151, 384), torch.arange(151) < torch.randint(20, 151, (24, 1)))


@workload
def per_head_query_key_norm() -> Built:
    def fn(packed: Tensor, gains: Tensor) -> tuple[Tensor, ...]:
        heads = packed.unflatten(-1, (2, 10, 96)).unbind(2)
        return tuple(
            (x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * (1 + gain)).transpose(1, 2)
            for x, gain in zip(heads, gains, strict=True)
        )

    return fn, (torch.randn(3, 283, 1920), torch.randn(2, 96))


@workload
def sliding_window_alibi() -> Built:
    def fn(scores: Tensor, slopes: Tensor) -> Tensor:
        places = torch.arange(scores.shape[-1])
        behind = places[:, None] - places
        biased = scores * 0.11 - slopes[:, None, None] * behind
        return torch.where((behind >= 0) & (behind < 128), biased, -torch.inf).softmax(-1)

    return fn, (torch.randn(2, 6, 347, 347) * 9, 2.0 ** -torch.arange(1.0, 7))


@workload
def gru_gates() -> Built:
    def fn(from_input: Tensor, from_state: Tensor, state: Tensor) -> Tensor:
        (xr, xz, xn), (hr, hz, hn) = from_input.chunk(3, 1), from_state.chunk(3, 1)
        candidate = torch.tanh(xn + torch.sigmoid(xr + hr) * hn)
        return candidate + torch.sigmoid(xz + hz) * (state - candidate)

    return fn, (torch.randn(389, 2700), torch.randn(389, 2700), torch.randn(389, 900))


@workload
def mix_experts_bfloat16() -> Built:
    def fn(residual: Tensor, outputs: Tensor, router: Tensor) -> Tensor:
        weights = router.float().softmax(-1).to(outputs.dtype)
        return residual + (outputs * weights[..., None]).sum(1)

    shapes = ((613, 896), (613, 4, 896), (613, 4))
    return fn, tuple(torch.randn(shape).bfloat16() for shape in shapes)
