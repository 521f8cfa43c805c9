"""Where x86 and ARM builds of ATen differ. `make test-arm` runs these under emulation."""

import torch

from tests.fusing import fused


def test_a_double_just_past_a_tie_of_float16():
    ties = (torch.arange(1024, 1024 + 99, dtype=torch.float64) * 2 + 1) / 2048
    x = (
        torch.stack([ties + step for step in (-(2.0**-40), 0, 2.0**-40)])
        * 2.0 ** torch.tensor([-16, 0, 9])[:, None, None]
    )
    # With SVE, ATen rounds once or twice by the layout, so the conversion is left to it.
    aten_calls = ["_to_copy"] * 2 * torch.backends.cpu.get_cpu_capability().startswith("SVE")
    fused(lambda x: ((x * -1).half(), (x * 1).half(), (x * 1).bfloat16()), x, aten_calls=aten_calls)


def test_zeros_of_both_signs_against_a_bound():
    def clamps(x, y):
        with_numbers = x.clamp_max(0), x.clamp_min(-0.0), x.clamp(-0.0, 0), x.relu()
        return *with_numbers, x.maximum(y), x.minimum(y), x.clamp(y, -y)

    fused(clamps, *(torch.randn(5, 78)[:, 1:].mul_(0) for _ in range(2)))
