"""Workloads of the same kinds that the compiler was not tuned on. Keep it that way.

They show whether speed carries over to other programs. To work on one, move it to
more_workloads.py and write a new one here.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from tools.benchmark.suite import Built, Suite

WORKLOADS = Suite()
workload = WORKLOADS.add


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
def lion_update_with_clipping() -> Built:
    def fn(params: list[Tensor], grads: list[Tensor], moments: list[Tensor]) -> list[Tensor]:
        norm = torch.stack([g.square().sum() for g in grads]).sum().sqrt()
        shrink = (1 / (norm + 1e-6)).clamp(max=1)
        for p, g, m in zip(params, grads, moments, strict=True):
            g = g * shrink
            p.mul_(1 - 1e-5).sub_((0.9 * m + 0.1 * g).sign(), alpha=1e-4)
            m.mul_(0.99).add_(g, alpha=0.01)
        return params

    shapes = [(907, 512), (512,), (512, 1365), (1365,), (97, 512)]
    return fn, tuple([torch.randn(shape) for shape in shapes] for _ in range(3))


@workload
def rays_against_spheres() -> Built:
    def fn(directions: Tensor, centres: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
        along = (directions[:, None] * centres).sum(-1)
        depth = along**2 - centres.square().sum(-1) + radii**2
        distance = along - depth.clamp(min=0).sqrt()
        nearest = distance.masked_fill((depth < 0) | (distance < 0), torch.inf).min(1)
        return nearest.values, nearest.indices

    directions = F.normalize(torch.randn(9001, 3))
    return fn, (directions, torch.randn(71, 3) * 5, torch.rand(71) + 0.2)


@workload
def blockwise_int8() -> Built:
    def fn(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        blocks = weight.view(-1, 64)
        scale = blocks.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
        codes = (blocks / scale).round().to(torch.int8)
        return codes, scale, (codes * scale - blocks).abs().mean()

    return fn, (torch.randn(1111, 1280),)


@workload
def lennard_jones_float64() -> Built:
    def fn(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        dx, dy = x[:, None] - x, y[:, None] - y
        dx, dy = dx - 30 * (dx / 30).round(), dy - 30 * (dy / 30).round()
        squared = dx * dx + dy * dy
        is_near = (squared > 0) & (squared < 9)
        sixth = squared.reciprocal() ** 3
        return torch.where(is_near, 4 * sixth * (sixth - 1), 0).sum(1), is_near.sum(1)

    return fn, tuple(torch.rand(797, dtype=torch.float64) * 30 for _ in range(2))


@workload
def reaction_diffusion() -> Built:
    def fn(u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        def spread(a: Tensor) -> Tensor:
            return a.roll(1, 0) + a.roll(-1, 0) + a.roll(1, 1) + a.roll(-1, 1) - 4 * a

        reacted = u * v * v
        return (
            u + 0.16 * spread(u) - reacted + 0.035 * (1 - u),
            v + 0.08 * spread(v) + reacted - 0.1 * v,
        )

    return fn, (torch.rand(733, 811), torch.rand(733, 811))


@workload
def dice_loss_forward_backward() -> Built:
    def loss(logits: Tensor, target: Tensor) -> Tensor:
        chance = logits.sigmoid()
        shared = (chance * target).sum((2, 3))
        return (1 - (2 * shared + 1) / (chance.sum((2, 3)) + target.sum((2, 3)) + 1)).mean()

    def fn(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return torch.func.grad_and_value(loss)(logits, target)

    return fn, (torch.randn(4, 5, 213, 213), (torch.rand(4, 5, 213, 213) < 0.3).float())


@workload
def mix_experts_bfloat16() -> Built:
    def fn(residual: Tensor, outputs: Tensor, router: Tensor) -> Tensor:
        weights = router.float().softmax(-1).to(outputs.dtype)
        return residual + (outputs * weights[..., None]).sum(1)

    shapes = ((613, 896), (613, 4, 896), (613, 4))
    return fn, tuple(torch.randn(shape).bfloat16() for shape in shapes)
