"""How the self-check gets this engine's kernels for a graph of probes."""

from __future__ import annotations

import contextvars
import dataclasses
import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from torch.fx import Graph

from inductor_safe.compat.inductor import metrics
from inductor_safe.compat.stock import inductor_config
from inductor_safe.engines.inductor.compiled import InductorProgram, ProgramDraft
from inductor_safe.engines.inductor.segments import select
from inductor_safe.forms.variants import Variant


class InductorDraft:
    def __init__(self, graph: Graph, variant: Variant) -> None:
        graph, selection = select(
            graph, lambda keys: dict.fromkeys(keys, variant), variant, fuse_lone_ops=True
        )
        counter = metrics.CachedMetricsHelper()
        with inductor_config.patch(cpp_wrapper=False):
            self._draft = ProgramDraft(graph, selection, None)
        # Inductor's metrics are about the user's graphs.
        counted = counter.get_deltas()
        undone = {name: -count for name, count in dataclasses.asdict(counted).items()}
        counter.apply_deltas(dataclasses.replace(counted, **undone))
        self.refusals = [str(reason) for reason in selection.reasons.values()]
        wrappers = (segment.code.wrapper for segment in self._draft.segments)
        self.kernel_names = tuple(hashlib.sha256(text.encode()).hexdigest() for text in wrappers)
        self._program: InductorProgram | None = None

    def program(self) -> InductorProgram:
        self._program = self._program or self._draft.program("inference")
        return self._program


class InductorBench:
    name = "inductor"

    def draft(self, graph: Graph, variant: Variant) -> InductorDraft:
        return InductorDraft(graph, variant)

    def build(self, drafts: Sequence[InductorDraft]) -> None:
        with ThreadPoolExecutor(inductor_config.compile_threads or 1) as pool:
            # Inductor keeps its settings in context variables.
            for built in [pool.submit(contextvars.copy_context().run, x.program) for x in drafts]:
                built.result()
