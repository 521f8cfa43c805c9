"""Losses, their gradients, and updates of weights. An update writes to its arguments."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from tools.benchmark.suite import Built, Suite

Tensors = list[Tensor]

WORKLOADS = Suite()
workload = WORKLOADS.add


@workload
def adam_update() -> Built:
    def fn(
        params: Tensors, grads: Tensors, means: Tensors, squares: Tensors, step: Tensor
    ) -> tuple[Tensors, ...]:
        step += 1
        first, second = 1 - 0.9**step, 1 - 0.999**step
        for p, g, m, v in zip(params, grads, means, squares, strict=True):
            p.mul_(1 - 1e-3 * 0.01)
            m.lerp_(g, 0.1)
            v.mul_(0.999).addcmul_(g, g, value=0.001)
            p.addcdiv_(m / first, (v / second).sqrt().add_(1e-8), value=-1e-3)
        return params, means, squares

    shapes = [(1001, 384), (384,), (1152, 384), (1152,), (384, 384), (384,), (10, 384), (10,)]
    params, grads, means = ([torch.randn(s) * 0.02 for s in shapes] for _ in range(3))
    return fn, (params, grads, means, [torch.rand(s) * 1e-3 for s in shapes], torch.tensor(7.0))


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
def focal_loss_forward_backward() -> Built:
    def loss(logits: Tensor, target: Tensor) -> Tensor:
        p = logits.sigmoid()
        entropy = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        hit = p * target + (1 - p) * (1 - target)
        return ((0.25 * target + 0.75 * (1 - target)) * entropy * (1 - hit) ** 2).mean()

    def fn(logits: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        return torch.func.grad_and_value(loss)(logits, target)

    return fn, (torch.randn(4001, 91) * 2, (torch.rand(4001, 91) < 0.02).float())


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
def distillation_loss() -> Built:
    def fn(student: Tensor, teacher: Tensor) -> Tensor:
        target = (teacher / 2).log_softmax(-1)
        return (target.exp() * (target - (student / 2).log_softmax(-1))).sum(-1).mean() * 4

    return fn, (torch.randn(509, 2003), torch.randn(509, 2003))


@workload
def clipped_policy_gradient() -> Built:
    def loss(new: Tensor, old: Tensor, advantage: Tensor) -> Tensor:
        ratio = (new - old).exp()
        return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()

    def fn(new: Tensor, old: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor]:
        return torch.func.grad_and_value(loss)(new, old, advantage)

    return fn, tuple(torch.randn(601, 1001) * 0.3 for _ in range(3))
