"""How the self-check gets this engine's kernels for a graph of probes."""

from __future__ import annotations

from collections.abc import Sequence

from torch.fx import Graph, GraphModule

from inductor_safe.build.library import load_kernels
from inductor_safe.decisions import CompiledGraph
from inductor_safe.engines.native.codegen.program import NativeProgram
from inductor_safe.engines.native.codegen.wrapper import write_wrapper
from inductor_safe.engines.native.lowering.plan import plan_graph
from inductor_safe.forms.variants import Variant


class NativeDraft:
    def __init__(self, graph: Graph, variant: Variant) -> None:
        plan = plan_graph(
            graph,
            lambda keys: dict.fromkeys(keys, variant),
            first_guess=variant,
            fuse_lone_ops=True,
        )
        self.refusals = [str(reason) for reason in plan.reasons.values()]
        self.wrapper = write_wrapper(plan, GraphModule({}, Graph()))
        self.kernel_names = tuple(kernel.name for kernel in self.wrapper.kernels)

    def program(self) -> NativeProgram:
        return NativeProgram(self.wrapper, CompiledGraph("inference", (), ()))


class NativeBench:
    name = "native"

    def draft(self, graph: Graph, variant: Variant) -> NativeDraft:
        return NativeDraft(graph, variant)

    def build(self, drafts: Sequence[NativeDraft]) -> None:
        load_kernels(kernel for draft in drafts for kernel in draft.wrapper.kernels)
