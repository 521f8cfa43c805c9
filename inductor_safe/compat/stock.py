"""What we need of `torch.compile` even where our own compiler cannot run."""

# ruff: noqa: F401

from __future__ import annotations

import torch

from inductor_safe.compat import required_of_torch

with required_of_torch():
    from torch._dynamo.exc import SkipFrame
    from torch._inductor import config as inductor_config
    from torch._inductor import list_mode_options, list_options

    StockInductor = torch._TorchCompileInductorWrapper
