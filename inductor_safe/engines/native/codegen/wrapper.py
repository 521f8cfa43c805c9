"""The wrapper of a plan: the statements that launch its kernels, and ATen's way round each."""

from __future__ import annotations

from dataclasses import dataclass

import sympy
from torch.fx import GraphModule, Node

from inductor_safe.engines.native.codegen.comparison import Launch
from inductor_safe.engines.native.codegen.grains import most_on_one_thread
from inductor_safe.engines.native.codegen.kernel import KernelSource, generate
from inductor_safe.engines.native.lowering.epilogues import is_epilogue
from inductor_safe.engines.native.lowering.plan import KernelStep, Plan
from inductor_safe.engines.native.lowering.reuse import IN_PLACE_OPS
from inductor_safe.engines.python_wrapper import Function, WrapperWriter
from inductor_safe.engines.running import Script

# The address of the tuned call that a kernel is the epilogue of, or 0.
_PENDING = sympy.Symbol("_pending", integer=True)


@dataclass
class Wrapper:
    script: Script  # it names each kernel too
    kernels: list[KernelSource]  # one for each kernel step
    launches: list[Launch]

    @property
    def source(self) -> str:
        return self.script.source


def write_wrapper(plan: Plan, module: GraphModule, freezing: bool = False) -> Wrapper:
    return _NativeWriter(plan, module, freezing).write()


class _NativeWriter(WrapperWriter):
    def __init__(self, plan: Plan, module: GraphModule, freezing: bool) -> None:
        super().__init__(plan.tensors, module, plan.graph.find_nodes(op="placeholder"))
        self.plan, self.freezing = plan, freezing
        self.kernels: list[KernelSource] = []
        self.launches: list[Launch] = []

    def write(self) -> Wrapper:
        plan, waiting = self.plan, self.plan.steps[::-1]
        while waiting:
            step = waiting.pop()
            if isinstance(step, KernelStep):
                self._launch(step)
            elif step not in plan.tuned:
                self.call(self.run, step)
            elif (
                waiting
                and isinstance(next_step := waiting[-1], KernelStep)
                and is_epilogue(next_step, step, plan)
            ):
                self._launch(next_step, after=step)
                waiting.pop()
            else:
                self.call_tuned(step, plan.tuned[step], self.freezing)
        return Wrapper(self.finish(plan.graph.output_node().args[0]), self.kernels, self.launches)

    def op_call(self, node: Node, args: list[str]) -> str:
        call = super().op_call(node, args)
        if node not in self.plan.in_place:
            return call
        # The operand may be a view, and the result must not be one.
        result = self.tensors.known_layout(node)
        memory = ", ".join([f"_restride({args[0]}, {self.place(result)}, 0)", *args[1:]])
        in_place = f"{self.function_of(node, IN_PLACE_OPS[node.target])}({memory})"
        return f"{in_place} if {args[0]}.stride() == {self.sizes(result.strides)} else {call}"

    def _launch(self, step: KernelStep, after: Node | None = None) -> None:
        """With `after`, the kernel is the epilogue of that tuned call."""
        producer = _PENDING if after else None
        source = generate(step.kernel, self.tensors.hints, most_on_one_thread(step.ops), producer)
        self.kernels.append(source)
        others = [leaf for leaf in step.leaves if leaf is not after]
        for leaf in others:
            self.need(self.run, leaf, by_op=False)
        # The sizes make sense only if the assumptions hold, so the allocations come after them.
        tests = [f"({self.size(condition)})" for condition in step.assumptions]
        arguments = list(step.kernel.inputs)
        for name, layout in step.kernel.outputs.items():
            fresh = f"_empty({self.place(layout)}, {layout.dtype})"
            arguments.append(f"{name} := {f'_huge({fresh})' if self.is_large(layout) else fresh}")
        arguments += map(self.size, source.numbers)
        tests.append(f"_{source.name}({', '.join(arguments)})")
        taken_over = []
        for result, spare in step.reuses.items():
            wanted, given = map(self.tensors.known_layout, (result, spare))
            memory = (
                spare.name
                if wanted == given
                else f"_restride({spare.name}, {self.place(wanted)}, 0)"
            )
            taken_over.append(f"    {result.name} = {memory}")
        results = f"[{', '.join(node.name for node in step.results)}]"
        has_run = " and ".join(tests)
        lines = [
            f"if not ({'_has_run' if after else has_run}):",
            f"    {results} = {self._fallback(step, source, results)}",
            *(["else:", *taken_over] if taken_over else []),
        ]
        if after:

            def epilogue(alone: list[str]) -> list[str]:
                """If either declines, the tuned call runs alone, and then the kernel."""
                again = [*alone, "_pending = 0", f"_has_run = {has_run}"]
                return [
                    f"if not (_has_run := {has_run}) and _pending:",
                    *(f"    {x}" for x in again),
                ]

            self.call_tuned(after, self.plan.tuned[after], self.freezing, epilogue, others)
        self.run.add(lines, step.leaves, step.results)

    def _fallback(self, step: KernelStep, source: KernelSource, results: str) -> str:
        """Writes the function that does a kernel's work with ATen calls, and returns its call."""
        call = f"_by_aten_{len(self.kernels)}({', '.join(leaf.name for leaf in step.leaves)})"
        self.launches.append(Launch.of(step, source.name, call.partition("(")[0]))
        function = Function()
        function.add([f"_declined({source.name!r})"], [], step.leaves)
        for member in step.members:
            self.call(function, member)
        function.add([f"return {results}"], step.results, [])
        self.helpers += ["", f"def {call}:", *function.lines()]
        return call
