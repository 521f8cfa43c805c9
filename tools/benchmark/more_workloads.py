"""More workloads of the same kinds as those in workloads.py."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from tools.benchmark.suite import Built, Suite

WORKLOADS = Suite()
workload = WORKLOADS.add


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
def nesterov_update() -> Built:
    def fn(params: list[Tensor], grads: list[Tensor], velocities: list[Tensor]) -> list[Tensor]:
        for p, g, v in zip(params, grads, velocities, strict=True):
            g = g.clamp(-1, 1).add(p, alpha=1e-4)
            v.mul_(0.9).add_(g)
            p.add_(g.add(v, alpha=0.9), alpha=-0.01)
        return params

    shapes = [(256, 128, 3, 3), (256,), (512, 256, 3, 3), (512,), (100, 512)]
    return fn, tuple([torch.randn(shape) for shape in shapes] for _ in range(3))


@workload
def distillation_loss() -> Built:
    def fn(student: Tensor, teacher: Tensor) -> Tensor:
        target = (teacher / 2).log_softmax(-1)
        return (target.exp() * (target - (student / 2).log_softmax(-1))).sum(-1).mean() * 4

    return fn, (torch.randn(509, 2003), torch.randn(509, 2003))


@workload
def gaussian_mixture_density() -> Built:
    def fn(x: Tensor, means: Tensor, log_scales: Tensor) -> Tensor:
        z = (x[:, None] - means) * torch.exp(-log_scales)
        return (-0.5 * z * z - log_scales).sum(-1).logsumexp(1)

    return fn, (torch.randn(1201, 40), torch.randn(33, 40), torch.randn(33, 40) * 0.2)


@workload
def haversine_neighbours() -> Built:
    def fn(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        half = (a[:, None] - b) / 2
        cosines = a[:, None, 0].cos() * b[:, 0].cos()
        chord = half[..., 0].sin() ** 2 + cosines * half[..., 1].sin() ** 2
        distance = 12742 * chord.sqrt().asin()
        return distance, (distance < 500).sum(1)

    return fn, (torch.rand(907, 2), torch.rand(613, 2))


@workload
def sobel_edges() -> Built:
    def fn(image: Tensor) -> tuple[Tensor, Tensor]:
        padded = F.pad(image, (1, 1, 1, 1))
        smooth_rows = padded[:, :-2] + 2 * padded[:, 1:-1] + padded[:, 2:]
        smooth_columns = padded[..., :-2] + 2 * padded[..., 1:-1] + padded[..., 2:]
        across = smooth_rows[..., 2:] - smooth_rows[..., :-2]
        down = smooth_columns[:, 2:] - smooth_columns[:, :-2]
        strength = across.abs() + down.abs()
        return strength, strength > 2

    return fn, (torch.rand(3, 481, 641),)


@workload
def dequantise_int4_to_float16() -> Built:
    def fn(packed: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        codes = torch.cat((packed & 15, packed >> 4), -1)
        return ((codes.half() - zeros) * scales).flatten(1)

    packed = torch.randint(256, (1024, 12, 64), dtype=torch.uint8)
    return fn, (packed, torch.rand(1024, 12, 1).half(), torch.rand(1024, 12, 1).half() * 15)


@workload
def masked_mean_pooling() -> Built:
    def fn(hidden: Tensor, mask: Tensor) -> Tensor:
        weights = mask[..., None].to(hidden.dtype)
        return F.normalize((hidden * weights).sum(1) / weights.sum(1).clamp(min=1e-9), dim=1)

    return fn, (torch.randn(24, 151, 384), torch.arange(151) < torch.randint(20, 151, (24, 1)))


@workload
def clipped_policy_gradient() -> Built:
    def loss(new: Tensor, old: Tensor, advantage: Tensor) -> Tensor:
        ratio = (new - old).exp()
        return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()

    def fn(new: Tensor, old: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor]:
        return torch.func.grad_and_value(loss)(new, old, advantage)

    return fn, tuple(torch.randn(601, 1001) * 0.3 for _ in range(3))
