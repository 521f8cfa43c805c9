"""What an installed library is told when it asks `torch.compiler.is_compiling()`.

Libraries take other branches while compiling, with other bits: transformers keeps masks that eager
drops, and lays out grouped attention differently. So they hear what they would hear in eager, at
the price of a graph break if need be. They hear the truth where the question keeps Dynamo from a
`ContextVar` or a forbidden call, and where the graph may not break. The program's own code, and
torch's, always hear the truth.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

# Each takes a pass of Dynamo over the frame to find, so there is a limit to them.
_MOST_TRUTHS = 24
# A question is known by this many callers, since libraries ask through helpers of their own.
_CALLERS = 3
# transformers reads one in every layer, and has a stand-in for it while compiling.
_BOOKKEEPING = "ContextVar"

Site = tuple[tuple[Any, int], ...]
Function = tuple[str, str]  # its file and its name

# Questions found to guard bookkeeping, so that later frames need no pass to learn it.
_guards: dict[Site, Function | None] = {}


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
    """The answers within one frame, over all of Dynamo's passes.

    Each `revise` method is called after a pass has ended early, and says whether to try again.
    """

    asked: list[Site] = field(default_factory=list)  # in this pass
    # Questions that hear the truth, each with the function whose bookkeeping it guards, if any.
    truthful: dict[Site, Function | None] = field(default_factory=_guards.copy)
    breaks_anyway: set[Function] = field(default_factory=set)
    truths_found: int = 0
    is_all_truth: bool = False

    def hears_eager(self, translator: Any) -> bool:
        if self.is_all_truth or not _is_in_library(translator.f_code.co_filename):
            return False
        self.asked.append(_site(translator))
        return self.asked[-1] not in self.truthful

    def revise_after_break(self, reason: str, function: Function) -> bool:
        asked, self.asked = self.asked, []
        if not asked or _BOOKKEEPING not in reason or function in self.breaks_anyway:
            return False
        askers = {(code.co_filename, code.co_name) for code, _ in asked[-1]}
        may_guard = function in askers and _is_in_library(function[0])
        if may_guard and asked[-1] not in self.truthful and self.truths_found < _MOST_TRUTHS:
            self.truths_found += 1
            self.truthful[asked[-1]] = _guards[asked[-1]] = function
            return True
        if function not in self.truthful.values():
            return False
        # The truth did not help, so it is taken back.
        for site in [site for site, guarded in self.truthful.items() if guarded == function]:
            del self.truthful[site]
            _guards.pop(site, None)
        self.breaks_anyway.add(function)
        return True

    def revise_after_error(self) -> bool:
        asked, self.asked = self.asked, []
        suspect = next((site for site in reversed(asked) if site not in self.truthful), None)
        if suspect is None:
            return False
        self.truthful[suspect] = None
        self.truths_found += 1
        self.is_all_truth = self.truths_found >= _MOST_TRUTHS
        return True


def answers_of(translator: Any) -> Answers:
    # Dynamo keeps this log, and nothing else of the translator's, from pass to pass.
    return vars(translator.speculation_log).setdefault("inductor_safe_answers", Answers())
