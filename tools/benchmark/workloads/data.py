"""Images, masks and quantisation, which are rich in casts and comparisons."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from tools.benchmark.suite import Built, Suite

WORKLOADS = Suite()
workload = WORKLOADS.add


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
def blockwise_int8() -> Built:
    def fn(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        blocks = weight.view(-1, 64)
        scale = blocks.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
        codes = (blocks / scale).round().to(torch.int8)
        return codes, scale, (codes * scale - blocks).abs().mean()

    return fn, (torch.randn(1111, 1280),)
