"""One entry of the table of Python constructs that Dynamo gets wrong."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from inductor_safe.compat.core import tree_leaves
from inductor_safe.dynamo.patching import Patch

# Takes `wrap`, which stands for `torch.compile`, and returns what the program would see.
Probe = Callable[[Callable[..., Any]], Any]


class Remedy(enum.Enum):
    GUARD = "a guard, so that a change compiles the function again"
    BREAK = "a graph break, so that Python runs it; with fullgraph=True, a LimitWarning"
    TRACE = "it is traced as Python runs it"


@dataclass(frozen=True)
class Construct:
    name: str
    trigger: str
    remedy: Remedy
    report: str | None  # None where no public report is known
    patches: Sequence[Patch]
    probe: Probe
    shown_by: str  # the backend of torch's under which the probe shows the fault

    def differs(self, backend: Any) -> bool:
        """Whether the probe sees something else under `backend`. It resets Dynamo."""
        expected = self._outcome(lambda function, **_: function)
        torch.compiler.reset()
        try:
            actual = self._outcome(lambda f, **given: torch.compile(f, backend=backend, **given))
        finally:
            torch.compiler.reset()
        return actual != expected

    def is_in_this_torch(self) -> bool:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return self.differs(self.shown_by)

    def _outcome(self, wrap: Callable[..., Any]) -> str:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            try:
                seen = tree_leaves(self.probe(wrap))
            except Exception as error:
                return f"raises {type(error).__name__}"
        return repr([(v.dtype, v.tolist()) if isinstance(v, Tensor) else v for v in seen])


CONSTRUCTS: list[Construct] = []


def construct(
    trigger: str,
    remedy: Remedy,
    *patches: Patch,
    report: str | None = None,
    shown_by: str = "eager",
) -> Callable[[Probe], Construct]:
    """Make an entry of the decorated probe, and give it the probe's name."""

    def enter(probe: Probe) -> Construct:
        entry = Construct(probe.__name__, trigger, remedy, report, patches, probe, shown_by)
        CONSTRUCTS.append(entry)
        return entry

    return enter
