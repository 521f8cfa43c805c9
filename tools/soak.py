"""Uses the backend as a server would, for a set time, and compares every result with eager.

    python -m tools.soak --minutes 20 --seed 0

Threads call small models with changing sizes. Beside them, processes compile new programs into the
same small cache, and every other one is killed while it builds. The exit status is 1 on a
difference, a hang, a crash or growing memory.
"""

from __future__ import annotations

import argparse
import faulthandler
import multiprocessing
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from inductor_safe import decisions
from inductor_safe.cache import cache_folder
from inductor_safe.tensors.bits import same_bits

OURS = {"backend": "inductor_safe", "options": {"on_mismatch": "raise"}}
WIDTH = 48
# Nothing that works takes this long.
PATIENCE_SECONDS = 600
MOST_GROWTH_MIB = 32

Model = tuple[nn.Module, Callable[[random.Random], tuple[int, ...]]]


def models() -> list[Model]:
    """Each with the shape of its next input."""
    torch.manual_seed(0)
    mlp = nn.Sequential(nn.Linear(WIDTH, 96), nn.GELU("tanh"), nn.LayerNorm(96), nn.Softmax(-1))
    convolution = nn.Sequential(nn.Conv2d(3, 8, 3), nn.SiLU(), nn.AvgPool2d(2), nn.Sigmoid())
    encoder = nn.TransformerEncoderLayer(WIDTH, 4, 96, dropout=0.0, batch_first=True)
    return [
        (mlp, lambda rng: (rng.randint(2, 900), WIDTH)),
        (convolution, lambda rng: (rng.randint(2, 5), 3, 18, 18)),
        (encoder, lambda rng: (rng.randint(2, 6), rng.randint(2, 40), WIDTH)),
    ]


def agrees(compiled: Callable[..., Tensor], eager: Callable[..., Tensor], x: Tensor) -> bool:
    x.requires_grad_()
    ours, theirs = compiled(x), eager(x)
    gradients = [torch.autograd.grad(y, x, theirs.detach())[0] for y in (ours, theirs)]
    return same_bits(ours, theirs) and same_bits(*gradients)


def compile_something_new(seed: int, dies: bool) -> None:
    rng = random.Random(seed)
    # Few enough programs that processes also find each other's.
    scale, length = rng.randint(2, 9), rng.choice((99, 999, 9999))

    def program(x: Tensor) -> Tensor:
        return (x * scale + 1).tanh() * x

    if dies:
        steps = iter(range(rng.randint(0, 8), -1, -1))

        def die_in_time(event: str, _: object) -> None:
            if event in ("os.rename", "subprocess.Popen") and next(steps, None) == 0:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(die_in_time)
    sys.exit(0 if agrees(torch.compile(program, **OURS), program, torch.randn(length)) else 3)


class Soak:
    def __init__(self, seed: int, seconds: float) -> None:
        self.seed, self.end = seed, time.monotonic() + seconds
        self.counts: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._models = [(m, torch.compile(m, dynamic=True, **OURS), draw) for m, draw in models()]

    def _count(self, what: str) -> None:
        with self._lock:
            self.counts[what] += 1

    def call_models(self, number: int) -> None:
        rng = random.Random(f"{self.seed} {number}")
        generator = torch.Generator().manual_seed(rng.getrandbits(32))
        while time.monotonic() < self.end:
            eager, compiled, draw = rng.choice(self._models)
            try:
                same = agrees(compiled, eager, torch.randn(draw(rng), generator=generator))
            except Exception:
                traceback.print_exc()
                self._count("crashes")
                return
            self._count("calls" if same else "differences")
            time.sleep(rng.random() / 10)

    def run_processes(self, number: int) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo"])
        rng = random.Random(f"{self.seed} process {number}")
        outcomes = {0: "processes", -signal.SIGKILL: "killed processes", 3: "differences"}
        while time.monotonic() < self.end:
            arguments = rng.getrandbits(32), rng.random() < 0.5
            process = context.Process(target=compile_something_new, args=arguments)
            process.start()
            process.join(PATIENCE_SECONDS)
            self._count(
                "hangs" if process.is_alive() else outcomes.get(process.exitcode, "crashes")
            )
            process.kill()
            time.sleep(max(0, min(rng.random() * 40, self.end - time.monotonic())))


def resident_mib() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=3)
    parser.add_argument("--processes", type=int, default=2, help="how many run side by side")
    options = parser.parse_args()
    faulthandler.dump_traceback_later(options.minutes * 60 + 2 * PATIENCE_SECONDS, exit=True)
    with tempfile.TemporaryDirectory() as cache, decisions.listening(all_threads=True) as heard:
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": cache, "INDUCTOR_SAFE_CACHE_MIB": "1"}
        soak = Soak(options.seed, options.minutes * 60)
        jobs = [(soak.call_models, k) for k in range(options.threads)]
        jobs += [(soak.run_processes, k) for k in range(options.processes)]
        workers = [threading.Thread(target=job, args=(k,)) for job, k in jobs]
        for worker in workers:
            worker.start()
        memory, graphs = [], Counter[str]()
        while any(worker.is_alive() for worker in workers):
            time.sleep(min(10, options.minutes))
            memory.append(resident_mib())
            while heard:
                graphs[type(heard.pop()).__name__] += 1
            print(f"{dict(soak.counts)}, {memory[-1]:.0f} MiB", flush=True)
        cache_mib = cache_folder.size(cache_folder.chosen()) / 2**20
    # The first half is left out, since compiling takes memory.
    quarter = max(1, len(memory) // 4)
    growth = statistics.median(memory[-quarter:]) - statistics.median(
        memory[-2 * quarter : -quarter]
    )
    print(f"{dict(soak.counts)}; decisions {dict(graphs)}; a cache of {cache_mib:.1f} MiB")
    print(f"memory grew by {growth:.1f} MiB from the third quarter of the run to the fourth")
    failures = sum(soak.counts[kind] for kind in ("differences", "hangs", "crashes"))
    return int(failures > 0 or growth > MOST_GROWTH_MIB or not soak.counts["calls"])


if __name__ == "__main__":
    sys.exit(main())
