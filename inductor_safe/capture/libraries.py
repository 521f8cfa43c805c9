"""What an installed library is told when it asks `torch.compiler.is_compiling()`.

Libraries take other branches while compiling, with other bits: transformers keeps masks that eager
drops, and lays out grouped attention differently. So they hear what they would hear in eager, at
the price of a graph break if need be. They hear the truth where the question only guards a call
that Dynamo cannot trace, and where the graph may not break. The program's own code, and torch's,
always hear the truth.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

# Each is a pass of Dynamo over the frame, so there is a limit to them.
_MOST_RETRIES = 24
# A question is known by this many callers, since libraries ask through helpers of their own.
_CALLERS = 3
# A branch on values, such as whether a mask is all ones, picks the arithmetic: it is worth a break.
_LOOKS_AT_VALUES = ("Data-dependent", "generic_jump", "Tensor.item()")

Site = tuple[tuple[Any, int], ...]

# Questions found to guard a call that cannot be traced. Later frames need no pass to learn that.
_guards: set[Site] = set()


@functools.cache
def _is_in_library(file: str) -> bool:
    path = Path(file)
    is_installed = bool({"site-packages", "dist-packages"} & set(path.parts))
    return is_installed and not path.is_relative_to(Path(torch.__file__).parent)


def _site(translator: Any) -> Site:
    callers: list[tuple[Any, int]] = []
    while translator is not None and len(callers) < _CALLERS:
        callers.append((translator.f_code, translator.instruction_pointer))
        translator = getattr(translator, "parent", None)
    return tuple(callers)


@dataclass
class Answers:
    """The answers within one frame, over all of Dynamo's passes."""

    truthful: set[Site] = field(default_factory=lambda: set(_guards))
    retries: int = 0
    asked: list[Site] = field(default_factory=list)  # in this pass
    # The graph break that ended the pass before, and the question that was blamed for it.
    blamed: tuple[str | None, Site] | None = None
    unavoidable: set[str] = field(default_factory=set)

    def hears_eager(self, translator: Any) -> bool:
        if self.retries >= _MOST_RETRIES or not _is_in_library(translator.f_code.co_filename):
            return False
        self.asked.append(_site(translator))
        return self.asked[-1] not in self.truthful

    def revise(self, graph_break: str | None) -> bool:
        """After a pass has failed or broken the graph: whether to try other answers."""
        asked, blamed, self.asked, self.blamed = self.asked, self.blamed, [], None
        if not asked or graph_break in self.unavoidable:
            return False
        suspect = next((site for site in reversed(asked) if site not in self.truthful), None)
        if graph_break is not None:
            if blamed == (graph_break, asked[-1]):  # the truth did not help
                self.truthful.discard(asked[-1])
                _guards.discard(asked[-1])
                self.unavoidable.add(graph_break)
                return True
            if suspect != asked[-1] or any(why in graph_break for why in _LOOKS_AT_VALUES):
                return False
            _guards.add(asked[-1])
        if suspect is None:
            return False
        self.truthful.add(suspect)
        self.blamed = (graph_break, suspect)
        self.retries += 1
        return True


def answers_of(translator: Any) -> Answers:
    # Dynamo keeps this log, and nothing else of the translator's, from pass to pass.
    return vars(translator.speculation_log).setdefault("inductor_safe_answers", Answers())
