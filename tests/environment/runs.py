"""One training step in a process of its own, with default settings, and what came of it."""

import contextlib
import multiprocessing
import os
import warnings
from dataclasses import dataclass, field
from unittest import mock

import torch

from inductor_safe import decisions
from inductor_safe.host.plain_eager import flushes_denormals
from inductor_safe.tensors.bits import same_bits

# Only a process that hangs takes this long.
PATIENCE = 300

# A fork of a process that has imported torch and compiled nothing is as good as a new one.
_FORKED = multiprocessing.get_context("forkserver")
_FORKED.set_forkserver_preload(["torch._inductor.compile_fx", "inductor_safe.backend", "pytest"])


def program(x, y):
    """Fast math would reassociate, contract and take a reciprocal here, forward and backward."""
    return ((x + 1000) - 1000) * y + x / 3


def step(function):
    """Some values are denormal, and some products of the others are."""
    values = torch.randn(3, 999, generator=torch.Generator().manual_seed(0))
    values[:, ::7] *= 1e-39
    x, y = (row.clone().requires_grad_() for row in values[:2])
    result = function(x, y)
    return [result, *torch.autograd.grad(result, (x, y), values[2])]


def agree(actual, expected):
    return all(same_bits(a, b) for a, b in zip(actual, expected, strict=True))


@dataclass
class Result:
    exact: bool = False
    fused: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    flushes_denormals: bool = False


HEALTHY = Result(exact=True, fused=["forward", "backward"])


def observed(compiled, take_step=step):
    expected, result = step(program), Result()
    with (
        decisions.listening(all_threads=True) as heard,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", RuntimeWarning)
        try:
            result.exact = all(agree(take_step(compiled), expected) for _ in range(2))
        except (Exception, KeyboardInterrupt) as error:
            result.error = f"{type(error).__name__}: {error}"
    result.fused = [graph.role for graph in heard if getattr(graph, "kernels", None)]
    result.warnings = list(dict.fromkeys(str(warning.message) for warning in caught))
    result.flushes_denormals = flushes_denormals()
    return result


def ours():
    return torch.compile(program, backend="inductor_safe")


def plain_run():
    return observed(ours())


def _child(pipe, variables, scenario, args):
    os.environ.update(variables)
    torch.set_num_threads(1)
    pipe.send(scenario(*args))


class Run:
    """`reimport` is for variables that torch reads while it is imported."""

    def __init__(self, variables, scenario, args, reimport):
        context = multiprocessing.get_context("spawn") if reimport else _FORKED
        self._pipe, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=_child, args=(theirs, variables, scenario, args))
        with mock.patch.dict(os.environ, variables) if reimport else contextlib.nullcontext():
            self.process.start()
        theirs.close()

    def result(self):
        """None if the process died."""
        assert self._pipe.poll(PATIENCE), "the process hangs"
        try:
            return self._pipe.recv()
        except EOFError:
            return None
        finally:
            self.process.join(PATIENCE)


class Machine:
    """A cache, and a compiler that logs each build and runs the shell code in $FAULT first."""

    def __init__(self, folder, compiler):
        self.cache, self._log = folder / "cache", folder / "builds"
        self.ours = self.cache / "inductor-safe-cache"
        self.runs = []
        self._variables = {
            "TORCHINDUCTOR_CACHE_DIR": str(self.cache),
            "TMPDIR": str(folder),
            "CXX": str(compiler),
            "BUILD_LOG": str(self._log),
            "INDUCTOR_SAFE_ON_MISMATCH": "fallback",
        }

    def start(self, scenario=plain_run, *args, reimport=False, **variables):
        self.runs.append(Run(self._variables | variables, scenario, args, reimport))
        return self.runs[-1]

    def run(self, *args, **options):
        return self.start(*args, **options).result()

    def builds(self):
        """The compiler's command lines since this was last asked."""
        lines = self._log.read_text().splitlines() if self._log.exists() else []
        self._log.unlink(missing_ok=True)
        return lines

    def files(self, pattern):
        found = [path for path in self.ours.rglob(pattern) if not path.is_symlink()]
        assert found
        return found

    def forget(self, *patterns):
        for path in [path for pattern in patterns for path in self.files(pattern)]:
            path.unlink()
