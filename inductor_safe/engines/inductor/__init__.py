"""The engine that wraps Inductor's scheduler, C++ code generator, wrapper and build.

`segments` cuts a graph, and `segment_lowering` turns each segment into Inductor's IR. Inductor
then fuses, tiles and plans memory, and `loops` and `operations` write the C++ that `build` builds.
"""

from __future__ import annotations

import functools
import hashlib

from torch.fx import GraphModule

from inductor_safe import selfcheck
from inductor_safe.compat.stock import inductor_config
from inductor_safe.decisions import Role
from inductor_safe.engines.inductor import build
from inductor_safe.engines.inductor.bench import InductorBench
from inductor_safe.engines.inductor.compiled import InductorProgram, ProgramDraft
from inductor_safe.engines.inductor.segments import select
from inductor_safe.host.plain_eager import plain_eager

SELF_CHECK = selfcheck.SelfCheck(InductorBench())

# These only say how to find and try the compiler, and an image without one sets them otherwise.
_ABOUT_THE_COMPILER = ("cpp.cxx", "cpp.vec_isa_ok")


class InductorEngine:
    def __init__(self, freezing: bool = False) -> None:
        self.freezing = freezing

    @functools.cached_property
    def key(self) -> str:
        every = inductor_config.save_config_portable().items()
        options = repr(sorted(pair for pair in every if pair[0] not in _ABOUT_THE_COMPILER))
        return f"inductor {self.freezing} {hashlib.sha256(options.encode()).hexdigest()}"

    def compile(self, graph: GraphModule, role: Role) -> InductorProgram:
        freezing = self.freezing and role == "inference"
        with plain_eager():
            has_tuned_calls = not inductor_config.cpp_wrapper
            selected = select(graph.graph, SELF_CHECK.variants, has_tuned_calls=has_tuned_calls)
            draft = ProgramDraft(*selected, graph, freezing)
            for segment in draft.segments:
                build.announce(segment.code.wrapper)
            return draft.program(role)
