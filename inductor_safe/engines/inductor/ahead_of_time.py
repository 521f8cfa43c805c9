"""A whole graph as AOTInductor's library: Inductor's kernels, with a way out to ATen's calls."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from inductor_safe.compat.core import tree_flatten
from inductor_safe.compat.inductor import AotCodeCompiler, V, ir
from inductor_safe.decisions import AtenCall, CompiledGraph, FusedKernel, Op
from inductor_safe.engines.inductor import SELF_CHECK, build
from inductor_safe.engines.inductor.aten_kernels import Embedded
from inductor_safe.engines.inductor.boxed import boxed, condition_text
from inductor_safe.engines.inductor.buffers import Value, contiguous, fixed
from inductor_safe.engines.inductor.embedding import EmbeddedPlans
from inductor_safe.engines.inductor.segment_lowering import SegmentLowering
from inductor_safe.engines.inductor.segments import NOTHING_WRITTEN, GraphSegment, cut, select
from inductor_safe.engines.inductor.wrappers import CppWrapper
from inductor_safe.host.generator import drawing_from
from inductor_safe.kernels.matmul.quantized import WidenedMatMul

_CONDITIONS, _EXPORTED_CALLS, _PLACES = "SAFE_CONDITIONS", "SAFE_EXPORTED_CALLS", "SAFE_PLACES"
_CONSTANTS_FIT = "SAFE_CONSTANTS_FIT"
_CLONED_OUTPUT = re.compile(r"aoti_torch_clone\((.*), &(output_handles\[\d+\])\);")


class NotOneSegment(Exception):
    """The graph needs Python between its kernels, which a package does not have."""


class PackageWrapper(CppWrapper):
    """Inductor's `run_impl`, which returns if its kernels took the call, and then the way out."""

    def write_header(self) -> None:
        super().write_header()
        self.header.writeline(_EXPORTED_CALLS)

    def _write_input_preamble(self) -> None:
        self.prefix.writeline(f"const safe::Given given(input_handles, {len(V.graph.examples)});")
        self.prefix.writeline("const safe::WithoutAutocast without_autocast;")
        move = f"safe::move_constants(*constants_, {{{_PLACES}}})"
        self.prefix.writeline(f"[[maybe_unused]] static const bool are_moved = {move};")
        self.prefix.writeline(f"const bool constants_fit = {_CONSTANTS_FIT};")
        self.prefix.writeline("[[maybe_unused]] const bool is_tuned = is_as_tuned();")
        self.prefix.writeline("std::string failure;")
        self.prefix.writeline("try {")
        super()._write_input_preamble()

    def write_wrapper_decl(self) -> None:
        super().write_wrapper_decl()
        self.prefix.writeline(f"    if ({_CONDITIONS}) {{")

    def generate_before_suffix(self, result: Any) -> None:
        # After a write, the calls cannot start again. Nothing but a lack of memory fails by then.
        late = f'if (std::string_view(error.what()) != "{NOTHING_WRITTEN}") throw;'
        handler = late if V.graph.segment.writes_to_inputs else "failure = error.what();"
        result.writeline(f"    return; }} }} catch (const std::exception& error) {{ {handler} }}")
        result.writeline("    run_exported_calls(given, *constants_, output_handles);")
        result.writeline("    safe::warn_unless_declined(failure);")
        super().generate_before_suffix(result)

    def _codegen_assert_size_stride(self, code: Any, name: str, *layout: str) -> None:
        """Inductor makes this check only on request, but the kernels rely on it."""
        code.writeline('assert_size_stride({}, {}, {}, "{}");'.format(name, *layout))


class PackageLowering(SegmentLowering):
    """The graph takes `examples` and then `state`. With no graph, there is only the way out."""

    def __init__(
        self,
        module: GraphModule | None,
        guards: Sequence[Any],
        examples: Sequence[Tensor],
        state: Mapping[str, Tensor],
        result_count: int,
    ) -> None:
        self.recorded, self.examples, self.state = module, examples, state
        self._plans, self._tuned = EmbeddedPlans(), set[Node]()
        self.result_count, self.constant_numbers = result_count, dict[str, int]()
        empty = Graph()
        empty.output(())
        graph = module.graph if module else empty
        self.whole, selection = select(graph, SELF_CHECK.variants, has_tuned_calls=True)
        steps = cut(self.whole, selection, inside=selection.tuned)
        segments = [step for step in steps if isinstance(step, GraphSegment)]
        if segments and len(steps) > 1:
            between = next((step for step in steps if isinstance(step, Node)), None)
            raise NotOneSegment(
                f"{Op.of(between).name} cannot run between its kernels"
                if between
                else "it writes to an input or a buffer, and also has ops that may fail"
            )
        self.has_kernels = bool(segments)
        segment = segments[0] if segments else GraphSegment(selection)
        super().__init__(segment, cpp_wrapper=True, aot_mode=True, is_inference=True)
        self._placeholders = self.whole.find_nodes(op="placeholder")
        inputs = self._placeholders[: len(examples)]
        if self.has_kernels and not all(map(self.tensors.layout, inputs)):
            raise NotOneSegment("an input is empty, or of a dtype that kernels do not take")
        if self.has_kernels and any(x.free_symbols - self.tensors.sources.keys() for x in guards):
            raise NotOneSegment("its trace depends on a size that is not that of an input")
        self.assumptions.update(dict.fromkeys(guards))

    def take_inputs(self) -> None:
        for k, example in enumerate(self.examples):
            if self.has_kernels:
                node = self._placeholders[k]
                self.take_input(node.name, self.tensors.known_layout(node))
            else:
                self.take_input(str(k), contiguous(example.dtype, example.shape))
        for k, (name, tensor) in enumerate(self.state.items(), len(self.examples)):
            node = self._placeholders[k] if self.has_kernels else None
            self.constant_numbers[name] = self._take_constant(node, name, tensor)
        for node in self.whole.find_nodes(op="get_attr", sort=False) if self.has_kernels else ():
            constant = getattr(self.recorded, node.target)
            self._take_constant(node, f"_tensor_constant{len(self.constants)}", constant)

    def _take_constant(self, node: Node | None, name: str, tensor: Tensor) -> int:
        name = self.allocate_non_dup_const_name(name, tensor)
        if node and (layout := self.tensors.layout(node)):
            buffer = ir.ConstantBuffer(name=name, layout=fixed(layout))
            self.values[node.name] = Value.in_buffer(buffer, layout)
        return list(self.constants).index(name)

    def give_outputs(self) -> list[Any]:
        results: Any = self.whole.output_node().args[0]
        if not self.has_kernels:
            results = [None] * self.result_count
        if not all(node is None or self.tensors.layout(node) for node in results):
            raise NotOneSegment("an output is empty, or of a dtype that kernels do not take")
        return [self.argument(node) if node else ir.NoneAsConstantBuffer() for node in results]

    def embedded(self, node: Node) -> Embedded | None:
        if (call := self.selection.tuned.get(node)) is None:
            return None
        state = zip(self._placeholders[len(self.examples) :], self.state.values(), strict=True)
        shifts = {constant: tensor.data_ptr() for constant, tensor in state}
        name = self._plans.name_of(call.as_traced(self.tensors, shifts))
        widens = call.family is WidenedMatMul
        if name:
            self._tuned.add(node)
        elif not widens:
            return None
        leaves = tree_flatten((node.args, dict(node.kwargs)))[0]
        return Embedded(name, [leaves.index(x) if x else None for x in call.operands], widens)

    def new_wrapper(self) -> Any:
        return PackageWrapper()

    def decisions(self) -> CompiledGraph:
        kernels = (FusedKernel(name, tuple(map(Op.of, ops))) for name, ops in self.kernels)
        reasons = self.selection.reasons.items()
        calls = (AtenCall(Op.of(node), why) for node, why in reasons if node not in self._tuned)
        tuned = tuple(map(Op.of, sorted(self._tuned)))
        return CompiledGraph("inference", tuple(kernels), tuple(calls), tuned)

    def _when_kernels_apply(self) -> str:
        if not self.has_kernels:
            return "false"
        tests = ["constants_fit", "is_the_same_eager()", "!why_not_exported_for(given)"]
        tests += map(condition_text, self.conditions())
        for k, buffer in enumerate(self.graph_inputs_original.values()):
            layout = buffer.get_layout()
            sizes, strides = (
                ", ".join(map(condition_text, x)) for x in (layout.size, layout.stride)
            )
            tests.append(f"given.is_laid_out({k}, {{{sizes}}}, {{{strides}}})")
        return " && ".join(tests + ["given.share_no_memory()"] * self.segment.writes_to_inputs)

    def _constants_fit(self) -> str:
        """Every test runs, since each raises for another dtype or shape."""
        tests = ["true"]
        for name, number in self.constant_numbers.items():
            tensor = self.state[name]
            layout = (f"{{{', '.join(map(str, x))}}}" for x in (tensor.shape, tensor.stride()))
            arguments = ", ".join([str(number), boxed(tensor.dtype, lambda _: None), *layout])
            tests.append(f"safe::is_as_traced(*constants_, {arguments})")
        return " & ".join(tests)

    def build(
        self,
        exported_calls: Callable[[Mapping[str, int]], str],
        written: Sequence[str],
        shifts: Mapping[str, int],
    ) -> list[Any]:
        """The files of the package.

        `written` names the state that a call changes. `shifts` gives the place in a cache line of
        the state that must be moved there.
        """
        with V.set_aot_compilation(True), self.as_current(), build.reporting_failures():
            self.lower()
            wrapper, kernels = (code.value for code in self.codegen())
            # Other constants lie in memory that cannot be written to.
            names = list(self.constants)
            self.mutated_buffers.update(names[self.constant_numbers[name]] for name in written)
            wrapper = _CLONED_OUTPUT.sub(r"\2 = safe::copied_out(\1);", wrapper)
            places = (f"{{{self.constant_numbers[name]}, {at}}}" for name, at in shifts.items())
            wrapper = wrapper.replace(_PLACES, ", ".join(places))
            wrapper = wrapper.replace(_CONSTANTS_FIT, self._constants_fit())
            wrapper = wrapper.replace(_CONDITIONS, self._when_kernels_apply())
            calls = exported_calls(self.constant_numbers) + self._plans.for_wrapper()
            wrapper = wrapper.replace(_EXPORTED_CALLS, calls)
            kernels += self._plans.for_kernels()
            # The machine that runs a package may have other threads than the one that built it.
            kernels = re.sub(r"(#pragma omp parallel) num_threads\(\d+\)", r"\1", kernels)
            build.announce(f"{wrapper}\n{kernels}")
            compile_library = build.with_exact_options(AotCodeCompiler.compile)
            with drawing_from(None):  # it draws a number for large weights
                return compile_library(
                    AotCodeCompiler,
                    self,
                    wrapper,
                    kernels,
                    None,
                    device_type="cpu",
                    additional_files=[],
                )
