"""What a generated wrapper may name, besides its kernels and constants."""

from __future__ import annotations

import math
from typing import Any

import torch

from inductor_safe.build.pages import embedding_gradient, in_huge_pages
from inductor_safe.compat.core import empty_strided_cpu, get_mkldnn_enabled, reinterpret_tensor
from inductor_safe.decisions import KernelDeclined, record
from inductor_safe.engines.native.products.sites import product_settings
from inductor_safe.engines.running import view_or_copy


def namespace() -> dict[str, Any]:
    return {
        "math": math,
        "torch": torch,
        "_declined": lambda kernel: record(KernelDeclined(kernel)),
        "_embedding_gradient": embedding_gradient,
        "_empty": empty_strided_cpu,
        "_huge": in_huge_pages,
        "_onednn_is_on": get_mkldnn_enabled,
        "_product_settings": product_settings,
        "_restride": reinterpret_tensor,
        "_view_or_copy": view_or_copy,
    }
