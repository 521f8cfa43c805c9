"""Measures this machine's peak FMA rate and read bandwidth, and the share that products reach.

    python -m tools.product_limits --threads 2

Each row is a stack of linear layers whose weights are too large for any cache. Its limit is the
longer of two times: its multiply-adds at the peak rate, and its weights at the read bandwidth.
The exit status is 1 if a result's bits differ from eager's.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from inductor_safe.host import environment
from inductor_safe.tensors.bits import same_bits
from tools.benchmark.results import Results, this_machine
from tools.benchmark.sides import compiled_for
from tools.benchmark.timing import medians_in_turns

LAYERS, INPUTS, OUTPUTS = 24, 768, 3072
SIDES = ("eager", "ours", "ours frozen")
CHAINS, STREAMS, STEPS = 12, 4, 2**24

# Enough chains to hide the latency of an FMA, and enough streams to keep the prefetcher busy.
_LOOPS = """
typedef float Vector __attribute__((vector_size(BYTES), aligned(4)));
extern "C" void multiply(float* data, long steps) {
  Vector* at = (Vector*)data;
  Vector sums[CHAINS], a = at[CHAINS], b = at[CHAINS + 1];
  for (int k = 0; k < CHAINS; ++k) sums[k] = at[k];
  for (long step = 0; step < steps; ++step)
    for (int k = 0; k < CHAINS; ++k) sums[k] = sums[k] * a + b;
  for (int k = 0; k < CHAINS; ++k) at[k] = sums[k];
}
extern "C" void sweep(float* data, long bytes) {
  Vector *at = (Vector*)data, sums[STREAMS] = {};
  const long length = bytes / BYTES / STREAMS;
  for (long i = 0; i < length; ++i)
    for (int k = 0; k < STREAMS; ++k) sums[k] += at[k * length + i];
  for (int k = 0; k < STREAMS; ++k) at[k] = sums[k];
}
"""


def _loops() -> ctypes.CDLL:
    sizes = {"BYTES": environment.register_bytes(), "CHAINS": CHAINS, "STREAMS": STREAMS}
    flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
    flags += [f"-D{name}={value}" for name, value in sizes.items()]
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder) / "loops.so")
        command = [os.environ.get("CXX", "g++"), *flags, "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=_LOOPS, text=True, check=True)
        return ctypes.CDLL(library)


def machine_limits(threads: int) -> tuple[float, float]:
    """Float32 operations and bytes read, each per second, at their best."""
    loops, memory = _loops(), torch.zeros(threads, LAYERS * INPUTS * OUTPUTS // threads)

    def least_seconds(loop: Callable[..., None], amount: int) -> float:
        def run(part: Tensor) -> None:
            loop(ctypes.c_void_p(part.data_ptr()), ctypes.c_long(amount))

        with ThreadPoolExecutor(threads) as pool:
            return min(timeit.repeat(lambda: list(pool.map(run, memory)), number=1, repeat=30))

    operations = 2 * threads * STEPS * CHAINS * environment.register_bytes() // 4
    peak = operations / least_seconds(loops.multiply, STEPS)
    return peak, memory.nbytes / least_seconds(loops.sweep, memory[0].nbytes)


def _apply_each(layers: list[nn.Linear], x: Tensor) -> list[Tensor]:
    return [layer(x) for layer in layers]


@torch.no_grad()
def _measure(rows: int, dtype: torch.dtype, seconds: float) -> tuple[dict[str, float], bool]:
    torch.compiler.reset()
    layers = [nn.Linear(INPUTS, OUTPUTS, dtype=dtype) for _ in range(LAYERS)]
    x = torch.randn(rows, INPUTS, dtype=dtype)
    calls = {side: partial(compiled_for(side, _apply_each), layers, x) for side in SIDES}
    expected, *ours = (torch.stack(call()) for call in calls.values())
    return medians_in_turns(calls, seconds), all(same_bits(one, expected) for one in ours)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 48, 256])
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--seconds", type=float, default=2.0, help="to time each row for")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    peak, bandwidth = machine_limits(args.threads)
    print(f"{Results(this_machine()).setting()}: ", end="")
    print(f"{peak / 1e9:.0f} GFLOPS in float32, and {bandwidth / 1e9:.0f} GB/s.\n")
    print(f"| dtype | rows | bound by | {' | '.join(SIDES)} |\n|---|--:|---|--:|--:|--:|")
    weights, all_exact = LAYERS * INPUTS * OUTPUTS, True
    for name in args.dtype:
        dtype = getattr(torch, name)
        for rows in args.rows:
            limits = {
                "FMA rate": 2 * rows * weights / peak,
                "bandwidth": weights * dtype.itemsize / bandwidth,
            }
            bound = max(limits, key=limits.__getitem__)
            times, is_exact = _measure(rows, dtype, args.seconds)
            all_exact &= is_exact
            shares = " | ".join(f"{limits[bound] / times[side]:.0%}" for side in SIDES)
            print(f"| {name} | {rows}{'' if is_exact else ' ≠'} | {bound} | {shares} |", flush=True)
    return 0 if all_exact else 1


if __name__ == "__main__":
    sys.exit(main())
