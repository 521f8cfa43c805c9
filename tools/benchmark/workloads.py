"""Fusion-sensitive CPU workloads, of the kind for which people turn on torch.compile.

Each builder returns (fn, args), and the same values on every call. `fn` is the thing to
compile. `adam_update` writes to its arguments, so build it once for each side of a comparison.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tools.benchmark.suite import Built, Suite

Tensors = list[Tensor]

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
def box_iou_thresholds() -> Built:
    def fn(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
        area_a, area_b = ((t[:, 2] - t[:, 0]) * (t[:, 3] - t[:, 1]) for t in (a, b))
        top_left = torch.maximum(a[:, None, :2], b[:, :2])
        extent = (torch.minimum(a[:, None, 2:], b[:, 2:]) - top_left).clamp(min=0)
        overlap = extent[..., 0] * extent[..., 1]
        iou = overlap / (area_a[:, None] + area_b - overlap)
        return iou, iou >= 0.5, iou < 0.4

    def boxes(n: int) -> Tensor:
        corner = torch.rand(n, 2) * 400
        return torch.cat((corner, corner + 10 + torch.rand(n, 2) * 200), 1)

    return fn, (boxes(3001), boxes(101))


@workload
def fake_quantise() -> Built:
    def fn(x: Tensor) -> Tensor:
        low, high = x.amin(1, keepdim=True), x.amax(1, keepdim=True)
        scale = ((high - low) / 255).clamp(min=1e-8)
        zero = (-low / scale).round()
        return ((x / scale + zero).round().clamp(0, 255) - zero) * scale

    return fn, (torch.randn(1000, 1003),)


@workload
def black_scholes() -> Built:
    def fn(spot: Tensor, strike: Tensor, years: Tensor, vol: Tensor) -> tuple[Tensor, ...]:
        def cdf(z: Tensor) -> Tensor:
            return 0.5 * (1 + torch.erf(z / math.sqrt(2)))

        spread = vol * years.sqrt()
        d1 = (torch.log(spot / strike) + (0.03 + 0.5 * vol * vol) * years) / spread
        discounted = strike * torch.exp(-0.03 * years)
        call = spot * cdf(d1) - discounted * cdf(d1 - spread)
        return call, call - spot + discounted

    ranges = ((50, 150), (50, 150), (0.1, 3), (0.1, 0.6))
    return fn, tuple(torch.empty(500_003).uniform_(*r) for r in ranges)


@workload
def heat_stencil_float64() -> Built:
    def fn(u: Tensor) -> tuple[Tensor, ...]:
        centre = u[1:-1, 1:-1]
        laplacian = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * centre
        new = u.clone()
        new[1:-1, 1:-1] = centre + 0.1 * laplacian / 0.7**2
        return new, (new - u).square().mean().sqrt()

    return fn, (torch.rand(771, 771, dtype=torch.float64),)


@workload
def nearest_centroid() -> Built:
    def fn(points: Tensor, centroids: Tensor) -> tuple[Tensor, ...]:
        distances = (points[:, None] - centroids).square().sum(-1)
        return distances.argmin(1), distances.amin(1).sqrt()

    return fn, (torch.randn(2003, 27), torch.randn(50, 27))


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
def modulate_bfloat16() -> Built:
    """The pointwise part of a diffusion transformer's block."""

    def fn(x: Tensor, update: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return (x + gate * update) * (1 + scale) + shift

    x, update = (torch.randn(4, 257, 1152).bfloat16() for _ in range(2))
    return fn, (x, update, *(torch.randn(4, 1, 1152).bfloat16() for _ in range(3)))


@workload
def normalise_uint8_images() -> Built:
    def fn(images: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        return ((images.permute(0, 3, 1, 2).float() / 255 - mean) / std).contiguous()

    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    images = torch.randint(256, (4, 299, 299, 3), dtype=torch.uint8)
    return fn, (images, mean.view(3, 1, 1), std.view(3, 1, 1))


@workload
def padded_mean_comparison() -> Built:
    def fn(x: Tensor) -> tuple[Tensor, ...]:
        padded = F.pad(x, (46, 0), value=0.3)
        return padded.bool(), padded.mean(0) > padded

    return fn, (torch.randn(1501, 955),)


@workload
def mask_from_comparisons() -> Built:
    def fn(x: Tensor, limit: Tensor) -> tuple[Tensor, ...]:
        return x.bool(), x > limit

    return fn, (torch.randn(1501, 1001).relu(), torch.randn(1001))
