"""Uses the backend as a server would, and compares every result with eager.

    python -m tools.soak --requests 20000 --seed 0

Threads call small models with changing sizes, from an empty cache. The main thread's requests time
out at random moments, and now and then it forks a worker that serves one. Beside them, processes
compile new programs into the same small cache, and every other one is killed while it builds. The
exit status is 1 on a difference, a hang, a crash, a fallback, a lost timeout or growing memory.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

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
_SHARE_OF_FORKS = 0.01
_DEPTH = 6
# What Dynamo's C++ calls while it looks for compiled code: guards, and the backend's `__eq__`.
_IS_A_GUARD = re.compile(
    r"^<string> guard$|dynamo/guard\S+ (fn|check|lack_the_same)$|torch/__init__.py __eq__$"
)
_FAILURES = ("differences", "hangs", "crashes", "lost timeouts")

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
    """The gradients are compared too, if `x` requires them."""
    with torch.set_grad_enabled(x.requires_grad):
        ours, theirs = compiled(x), eager(x)
    roots = (ours, theirs) if x.requires_grad else ()
    gradients = [torch.autograd.grad(y, x, theirs.detach())[0] for y in roots]
    return same_bits(ours, theirs) and (not gradients or same_bits(*gradients))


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
    sys.exit(
        0
        if agrees(torch.compile(program, **OURS), program, torch.randn(length, requires_grad=True))
        else 3
    )


class RequestTimeout(TimeoutError, RuntimeError):
    """Of the two classes that an `except` is likeliest to take for an error of its own."""


class Soak:
    def __init__(self, seed: int, requests: int) -> None:
        self.seed, self.requests = seed, requests
        self.counts: Counter[str] = Counter()
        self.memory: dict[int, float] = {}  # by the number of requests served
        self.has_ended = threading.Event()
        self._lock = threading.Lock()
        self._models = [(m, torch.compile(m, dynamic=True, **OURS), draw) for m, draw in models()]

    def _count(self, what: str) -> None:
        with self._lock:
            self.counts[what] += 1
            served = self.counts["requests"]
            if what == "requests" and served % max(1, self.requests // 10) == 0:
                self.memory[served] = resident_mib()
                print(f"{dict(self.counts)}, {self.memory[served]:.0f} MiB", flush=True)
            if served >= self.requests or what == "crashes":
                self.has_ended.set()

    def _request(self, rng: random.Random) -> Callable[[], bool]:
        eager, compiled, draw = rng.choice(self._models)
        generator = torch.Generator().manual_seed(rng.getrandbits(32))
        x = torch.randn(draw(rng), generator=generator).requires_grad_(rng.random() < 0.3)
        return functools.partial(agrees, compiled, eager, x)

    def serve(self, number: int) -> None:
        rng = random.Random(f"{self.seed} {number}")
        is_main = threading.current_thread() is threading.main_thread()
        while not self.has_ended.is_set():
            request = self._request(rng)
            try:
                if is_main and rng.random() < _SHARE_OF_FORKS:
                    self._count(_in_a_fork(request))
                elif is_main:
                    self._count(self._with_timeout(request, 10 ** rng.uniform(-3, 1)))
                else:
                    self._count("requests" if request() else "differences")
            except Exception:
                traceback.print_exc()
                self._count("crashes")

    def _with_timeout(self, request: Callable[[], bool], seconds: float) -> str:
        """Python drops an exception in a finalizer, and so do Dynamo's guards under any backend."""
        fired: list[traceback.StackSummary] = []

        def time_out(_: int, frame: Any) -> None:
            frames = traceback.walk_stack(frame)
            fired.append(traceback.StackSummary.extract(frames, limit=_DEPTH, lookup_lines=False))
            raise RequestTimeout

        signal.signal(signal.SIGALRM, time_out)
        sys.unraisablehook = lambda _: fired.clear()
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            same = request()
            signal.setitimer(signal.ITIMER_REAL, 0)
        except RequestTimeout:
            torch.set_grad_enabled(True)  # It may have struck inside torch's own `__exit__`.
            return "timeouts"
        if not fired:
            return "requests" if same else "differences"
        if any(_IS_A_GUARD.search(f"{frame.filename} {frame.name}") for frame in fired[0]):
            return "timeouts dropped by guards"
        print("A timeout was lost, innermost frame first:\n", *fired[0].format(), file=sys.stderr)
        return "lost timeouts"

    def run_processes(self, number: int) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo"])
        rng = random.Random(f"{self.seed} process {number}")
        outcomes = {0: "processes", -signal.SIGKILL: "killed processes", 3: "differences"}
        while not self.has_ended.is_set():
            arguments = rng.getrandbits(32), rng.random() < 0.5
            process = context.Process(target=compile_something_new, args=arguments)
            process.start()
            process.join(PATIENCE_SECONDS)
            self._count(
                "hangs" if process.is_alive() else outcomes.get(process.exitcode, "crashes")
            )
            process.kill()
            self.has_ended.wait(rng.random() * 40)


def _in_a_fork(request: Callable[[], bool]) -> str:
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(PATIENCE_SECONDS)
            status = 0 if request() else 3
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return {0: "forks", 3: "differences", -signal.SIGALRM: "hangs"}.get(status, "crashes")


def resident_mib() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--processes", type=int, default=1, help="how many run side by side")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache, decisions.listening(all_threads=True) as heard:
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": cache, "INDUCTOR_SAFE_CACHE_MIB": "1"}
        # Dynamo compiles again after each timeout that one of its guards has dropped.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
        soak = Soak(options.seed, options.requests)
        jobs = [(soak.serve, k) for k in range(1, options.threads)]
        jobs += [(soak.run_processes, k) for k in range(options.processes)]
        workers = [threading.Thread(target=job, args=(k,), daemon=True) for job, k in jobs]
        for worker in workers:
            worker.start()
        soak.serve(0)
        for worker in workers:
            worker.join(PATIENCE_SECONDS)
            soak.counts["hangs"] += worker.is_alive()
        cache_mib = cache_folder.size(cache_folder.chosen()) / 2**20
    kinds = Counter(type(decision).__name__ for decision in heard)
    print(f"{dict(soak.counts)}; decisions {dict(kinds)}; a cache of {cache_mib:.1f} MiB")
    # The first half is left out, since compiling takes memory.
    later = list(soak.memory.values())[len(soak.memory) // 2 :] or [0.0]
    print(f"memory grew by {later[-1] - later[0]:.1f} MiB in the second half of the run")
    failures = sum(soak.counts[kind] for kind in _FAILURES) + kinds["EagerGraph"]
    return int(failures > 0 or later[-1] - later[0] > MOST_GROWTH_MIB)


if __name__ == "__main__":
    sys.exit(main())
