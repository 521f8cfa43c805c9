"""What was decided about each graph, as records that `explain`, the log and the tests read."""

from __future__ import annotations

import contextlib
import enum
import logging
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

import torch
from torch.fx import Node

import inductor_safe

log = logging.getLogger("inductor_safe")

Role = Literal["inference", "forward", "backward"]

# The compiled time over eager's, above which a function runs uncompiled.
SLOWER = 1.02

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n((?!\s*File ").*)?')
_OUR_FOLDER = f"{os.path.dirname(inductor_safe.__file__)}{os.sep}"
_TORCH_FOLDER = f"{os.path.dirname(torch.__file__)}{os.sep}"


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int
    text: str

    @classmethod
    def of(cls, node: Node) -> SourceLine | None:
        """The innermost line that made `node`: outside torch if there is one, and never ours."""
        frames = _FRAME.findall((node.meta.get("stack_trace") or "") + "\n")
        return cls.innermost([cls(file, int(line), text.strip()) for file, line, text in frames])

    @staticmethod
    def innermost(lines: list[SourceLine]) -> SourceLine | None:
        lines = [line for line in lines if not line.file.startswith(_OUR_FOLDER)]
        own = [line for line in lines if not line.file.startswith(_TORCH_FOLDER)]
        return (own or lines)[-1] if lines else None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.text}"


class Cause(enum.Enum):
    """Why an op is an ATen call, or why a whole graph runs eagerly."""

    NO_FORM = "no form gives this op's bits"
    OUTSIDE_FORM = "its form does not cover this call"
    SELF_CHECK = "its form differs from ATen on this machine"
    NOT_FASTER = "a kernel would be no faster"
    NOT_ON_CPU = "a tensor is not on the CPU"
    UNSAFE_TO_TRACE = "tracing would change its results"
    COMPILE_FAILED = "compiling it failed"
    UNSUPPORTED_TORCH = "this torch lacks a hook that exactness needs"
    RECOMPILE_LIMIT = "its function has reached the recompile limit"
    UNSUPPORTED_PLATFORM = "this operating system is not supported"
    NO_FASTER_COMPILED = "compiling does not make it faster"
    MISMATCH = "the run-time check found a difference"


@dataclass(frozen=True)
class Reason:
    cause: Cause
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.cause.value} ({self.detail})" if self.detail else self.cause.value


@dataclass(frozen=True)
class Op:
    name: str
    source: SourceLine | None

    @classmethod
    def of(cls, node: Node) -> Op:
        is_op = hasattr(node.target, "overloadpacket")
        name = str(node.target) if is_op else getattr(node.target, "__name__", str(node.target))
        return cls(name, SourceLine.of(node))


@dataclass(frozen=True)
class FusedKernel:
    name: str
    ops: tuple[Op, ...]


@dataclass(frozen=True)
class AtenCall:
    op: Op
    reason: Reason


@dataclass(frozen=True)
class CompiledGraph:
    """Views are free and appear in neither list."""

    role: Role
    kernels: tuple[FusedKernel, ...]
    aten_calls: tuple[AtenCall, ...]
    # What runs each of these is chosen at the call, and recorded as a `ProductChoice`.
    products: tuple[Op, ...] = ()

    def __str__(self) -> str:
        lines = [f"{self.role} graph"]
        lines += [f"  {k.name} fuses {', '.join(op.name for op in k.ops)}" for k in self.kernels]
        lines += [f"  ATen runs {call.op.name}: {call.reason}" for call in self.aten_calls]
        lines += [f"  {op.name} is tuned" for op in self.products]
        return "\n".join(lines)


@dataclass(frozen=True)
class EagerGraph:
    reason: Reason
    source: SourceLine | None = None

    def __str__(self) -> str:
        return f"graph runs eagerly: {self.reason}" + (f" at {self.source}" if self.source else "")


@dataclass(frozen=True)
class KernelDeclined:
    """A call that a kernel could not make exact, so that its ops ran as ATen calls."""

    kernel: str

    def __str__(self) -> str:
        return f"{self.kernel} declined a call (strides, sizes or values); ATen ran its ops"


@dataclass(frozen=True)
class ProductChoice:
    """What runs a matrix product or a convolution, for one layout of its operands."""

    op: Op
    name: str
    method: str | None  # None: ATen
    why: str

    def __str__(self) -> str:
        return f"{self.name} runs on {self.method or 'ATen'}, because {self.why}"


@dataclass(frozen=True)
class Unchecked:
    """A graph that runs compiled, although the run-time check could not compare all of it."""

    why: str
    source: SourceLine | None

    def __str__(self) -> str:
        place = f" at {self.source.file}:{self.source.line}" if self.source else ""
        return f"the graph{place} was not wholly checked. {self.why}"


@dataclass(frozen=True)
class GraphBreak:
    what: str
    source: SourceLine | None
    way_round: str
    is_ours: bool  # or else Dynamo's, under any backend


Decision = CompiledGraph | EagerGraph | KernelDeclined | ProductChoice | Unchecked

# A compilation's own thread inherits the context of the thread that waits for it.
_listeners: ContextVar[tuple[list[Decision], ...]] = ContextVar("listeners", default=())
_listeners_to_all: dict[int, list[Decision]] = {}


def record(decision: Decision) -> None:
    log.debug("%s", decision)
    for heard in (*_listeners.get(), *list(_listeners_to_all.values())):
        heard.append(decision)


def has_listener() -> bool:
    return bool(_listeners.get() or _listeners_to_all)


@contextlib.contextmanager
def listening(*, all_threads: bool = False) -> Iterator[list[Decision]]:
    """Collect the decisions made inside the block."""
    heard: list[Decision] = []
    with contextlib.ExitStack() as stack:
        if all_threads:
            _listeners_to_all[id(heard)] = heard
            stack.callback(_listeners_to_all.pop, id(heard))
        else:
            stack.callback(_listeners.reset, _listeners.set((*_listeners.get(), heard)))
        yield heard
