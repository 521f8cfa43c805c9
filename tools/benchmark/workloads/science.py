"""Simulations, geometry, statistics and finance."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tools.benchmark.suite import Built, Suite

WORKLOADS = Suite()
workload = WORKLOADS.add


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
