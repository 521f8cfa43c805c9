"""What was decided about each graph, as records that `explain`, the log and the tests read."""

from __future__ import annotations

import contextlib
import enum
import logging
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch.fx import Node

log = logging.getLogger("inductor_safe")

Role = Literal["inference", "forward", "backward"]

_FRAME = re.compile(r'File "(?P<file>.+)", line (?P<line>\d+), in .*\n(?P<text>(?!\s*File ").*)?')


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int
    text: str

    @classmethod
    def of(cls, node: Node) -> SourceLine | None:
        """The innermost line of the program that made `node`."""
        frames = list(_FRAME.finditer((node.meta.get("stack_trace") or "") + "\n"))
        if not frames:
            return None
        frame = frames[-1]
        return cls(frame["file"], int(frame["line"]), (frame["text"] or "").strip())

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

    def __str__(self) -> str:
        lines = [f"{self.role} graph"]
        lines += [f"  {k.name} fuses {', '.join(op.name for op in k.ops)}" for k in self.kernels]
        lines += [f"  ATen runs {call.op.name}: {call.reason}" for call in self.aten_calls]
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


Decision = CompiledGraph | EagerGraph | KernelDeclined

_listeners: dict[int, tuple[int | None, list[Decision]]] = {}


def record(decision: Decision) -> None:
    log.debug("%s", decision)
    for thread, heard in list(_listeners.values()):
        if thread in (None, threading.get_ident()):
            heard.append(decision)


@contextlib.contextmanager
def listening(*, all_threads: bool = False) -> Iterator[list[Decision]]:
    """Collect the decisions made inside the block."""
    heard: list[Decision] = []
    _listeners[id(heard)] = (None if all_threads else threading.get_ident(), heard)
    try:
        yield heard
    finally:
        del _listeners[id(heard)]
