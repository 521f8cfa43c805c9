"""Inductor's `GraphLowering`, with the table of forms in place of Inductor's own lowerings."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from inductor_safe.compat.core import FakeTensorMode, ShapeEnv
from inductor_safe.compat.inductor import (
    DebugContext,
    GraphLowering,
    OrderedSet,
    V,
    ValueRanges,
    ir,
)
from inductor_safe.compat.stock import inductor_config
from inductor_safe.engines.inductor.aten_kernels import Embedded, call_aten
from inductor_safe.engines.inductor.buffers import CPU, Value, ValueAtRead, contiguous, fixed
from inductor_safe.engines.inductor.elements import Element, axes_of
from inductor_safe.engines.inductor.scheduling import ExactScheduler
from inductor_safe.engines.inductor.segments import GraphSegment, is_size
from inductor_safe.engines.inductor.splitting import COSTLY, ReductionSplitter
from inductor_safe.engines.inductor.wrappers import CppWrapper, PythonWrapper
from inductor_safe.forms import Access
from inductor_safe.ir.expr import Expr
from inductor_safe.ir.index import Index
from inductor_safe.ir.layout import Layout
from inductor_safe.ir.sizes import hint
from inductor_safe.selection import calls
from inductor_safe.selection.writes import target_of

# These would change results, or turn on parts of Inductor that know nothing of our kernels.
# Every other option is the user's.
FIXED_OPTIONS = {
    "constant_and_index_propagation": False,  # sympy has no negative zero
    "use_dce": False,  # an op whose result is unused may still raise
    "size_asserts": True,  # how we learn that a tensor does not have the traced strides
    "alignment_asserts": False,
    "nan_asserts": False,
    "comprehensive_padding": False,
    "memory_planning": False,  # the outputs would share one storage
    "graph_partition": False,
    "combo_kernels": False,
    "_pre_fusion_custom_pass": None,
    "_post_fusion_custom_pass": None,
    "aot_inductor.allow_stack_allocation": False,
    "benchmark_fusion": False,
    "benchmark_harness": False,
    "cpp_wrapper_build_separate": True,  # kernels and wrapper have different headers
    "triton.autotune_at_compile_time": False,
}
# A value this cheap is computed again wherever it is read: a fill, or a load and one op.
_FREE_COST = 2


class SegmentLowering(GraphLowering):
    def __init__(self, segment: GraphSegment, **modes: Any) -> None:
        self.segment, self.selection = segment, segment.selection
        self.tensors = segment.selection.tensors
        self.values: dict[str, Value] = {}
        self.kernels: list[tuple[str, list[Node]]] = []
        self.assumptions: dict[Any, None] = {}
        self._inside = set(segment.nodes)
        self._unstored: dict[Node, Value] = {}
        empty = Graph()
        empty.output(())
        super().__init__(
            GraphModule({}, empty), [], self._own_shape_env(), layout_opt=False, **modes
        )

    def _own_shape_env(self) -> ShapeEnv:
        """What Inductor assumes about sizes must not leak into the trace, which may go on."""
        env = ShapeEnv()
        for symbol, value in self.tensors.hints.items():
            env.add_backed_var_to_val(symbol, value)
            lowest = 2 if value >= 2 and symbol.is_positive else None
            env.var_to_range[symbol] = ValueRanges.unknown_int()
            if lowest:
                env.var_to_range[symbol] &= ValueRanges(lowest, env.var_to_range[symbol].upper)
                self.assumptions[sympy.Ge(symbol, lowest)] = None
        return env

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        fake_mode = FakeTensorMode(shape_env=self.sizevars.shape_env)
        with (
            inductor_config.patch(FIXED_OPTIONS),
            DebugContext(),
            V.set_fake_mode(fake_mode),
            V.set_graph_handler(self),
            V.set_extern_kernel_nodes([]),
        ):
            yield

    def lower(self) -> None:
        self.add_device_info(CPU)
        self.take_inputs()
        for node in self.segment.nodes:
            with (
                ir.IRNode.current_origins(OrderedSet([node])),
                self.set_current_node(node),
                V.set_current_node(node),
            ):
                self.lower_node(node)
        self.graph_outputs = self.give_outputs()
        self.finalize()

    def conditions(self) -> list[Any]:
        """What must hold of the sizes. Inductor may add to this until it has generated the code."""
        guards = (guard.expr for guard in self.sizevars.shape_env.guards)
        return [x for x in dict.fromkeys([*self.assumptions, *guards]) if x != sympy.true]

    def take_inputs(self) -> None:
        """First the symbols, then the segment's inputs. A number comes as a tensor."""
        for symbol in self.tensors.sources:
            self._name_input(symbol)
        for node in self.segment.inputs:
            is_tensor = torch.is_tensor(node.meta["val"])
            is_whole = is_tensor or calls.number_symbol(node).is_integer
            number = contiguous(torch.int64 if is_whole else torch.float64, ())
            self.take_input(node.name, self.tensors.known_layout(node) if is_tensor else number)

    def take_input(self, name: str, layout: Layout) -> None:
        buffer = ir.InputBuffer(name=f"arg{len(self.graph_inputs)}_1", layout=fixed(layout))
        self.values[name] = value = Value.in_buffer(buffer, layout)
        self.graph_inputs_original[self._name_input(ir.TensorBox(value.storage))] = buffer

    def _name_input(self, given: Any) -> str:
        name = f"arg{len(self.graph_inputs)}_1"
        self.graph_inputs[name] = given
        self.graph_input_names.append(name)
        return name

    def give_outputs(self) -> list[Any]:
        return [self.values[node.name].stored().storage for node in self.segment.outputs]

    def lower_node(self, node: Node) -> None:
        if node.target is operator.getitem:
            return  # made together with the op that it unpacks
        node.meta["original_aten"] = node.target  # Inductor names kernels by it
        if node in self.selection.choices:
            self._lower_form(node)
        else:
            self.lower_call(node)

    def results_of(self, node: Node) -> list[tuple[int, Node]]:
        if torch.is_tensor(node.meta.get("val")):
            return [(0, node)]
        return [(user.args[1], user) for user in node.users]  # type: ignore[misc]

    def argument(self, node: Node) -> Any:
        """A size, or a stored tensor with eager's strides."""
        if is_size(self.tensors, node):
            return sympy.sympify(self.tensors.size(node.meta["val"]))
        root = self.values[self.tensors.root(node).name]
        return root.view(fixed(self.tensors.known_layout(node)))

    def lower_call(self, node: Node) -> None:
        value = node.meta["val"]
        layouts = [self.traced_layout(x) for x in ([value] if torch.is_tensor(value) else value)]
        results = self.results_of(node)
        for k, result in results:
            layouts[k] = fixed(self.tensors.known_layout(result))
        embedded = self.embedded(node)
        if embedded and all(k == 0 for k, _ in results):  # it makes no unused result
            layouts[1:] = [None] * len(layouts[1:])
        args, kwargs = map_arg((node.args, node.kwargs), self.argument)
        buffers = call_aten(node, args, kwargs, layouts, embedded)
        for k, result in results:
            self.values[result.name] = Value.in_buffer(
                buffers[k], self.tensors.known_layout(result)
            )

    def embedded(self, node: Node) -> Embedded | None:
        return None

    def traced_layout(self, value: Any) -> Any:
        if value is None:
            return None
        sizes, strides = ([*map(self.tensors.size, part)] for part in (value.shape, value.stride()))
        return fixed(Layout(value.dtype, tuple(sizes), tuple(strides), ()))

    def _lower_form(self, node: Node) -> None:
        tensors, choice = self.tensors, self.selection.choices[node]
        self.assumptions.update(dict.fromkeys(choice.assumptions))
        self._store_operands(node)
        first, access = choice.outputs[0], choice.form.access
        index = None if access == Access.REDUCTION else axes_of(first.sizes)
        call = calls.new_call(tensors, choice.outputs, choice.dtype, choice.variant, index)
        arguments = calls.arguments(tensors, node, lambda x, at: calls.load(tensors, x, at))
        lowered = calls.run_form(choice.form, call, *arguments)
        if access == Access.WRITE:
            return self._write(node, lowered.values[0])
        results = self.results_of(node)
        values = {k: lowered.values[k] for k, _ in results}
        if lowered.domain:
            splitter = ReductionSplitter(lowered.domain, choice.outputs, self._keep)
            values = splitter.without_reductions(values)
        for k, result in results:
            layout = choice.outputs[k]
            value = self.values[result.name] = self._computed(values[k], layout, layout)
            self._store_or_inline(result, value, must_store=choice.may_decline)

    def _computed(
        self, value: Expr, layout: Layout, counted: Layout, loops: Any = ir.Pointwise, **fields: Any
    ) -> Value:
        """The expression's position runs through `counted`, in the order of its memory."""
        position, axes = Index(), axes_of(counted.sizes)
        for d in counted.order:
            position = position * counted.sizes[d] + axes[d]
        return Value.computed(Element(value, position, self._source), layout, loops, **fields)

    def _source(self, name: str) -> ValueAtRead | None:
        return self.values[name].now if name in self.values else None

    def _keep(self, *description: Any, **fields: Any) -> str:
        name = f"kept {len(self.values)}"
        self.values[name] = self._computed(*description, **fields).stored()
        return name

    def _store_operands(self, node: Node) -> None:
        access = self.selection.choices[node].form.access
        for operand in node.all_input_nodes:
            value = self.values.get(self.tensors.root(operand).name)
            needs_memory = access in (Access.GATHER, Access.WRITE) and operand is node.args[0]
            # Under a mask a routine would be called on one vector at a time.
            if value and (needs_memory or (access == Access.PIECEWISE and value.now.has_tiles)):
                value.stored()

    def _store_or_inline(self, node: Node, value: Value, *, must_store: bool) -> None:
        """Inductor's rules decide, but for the costs that they cannot see inside our operations."""
        choices, uses = self.selection.choices, list(self.tensors.uses(node))
        if must_store or any(user not in choices or user not in self._inside for user, _ in uses):
            value.stored()
            return
        once, cost = hint(value.layout.numel, self.tensors.hints), value.now.cost
        reads = [self._elements_read(user, argument) for user, argument in uses]
        is_spread = max(reads, default=0) > once and cost > _FREE_COST
        if is_spread or (sum(reads) > once and cost >= COSTLY):
            value.stored()
        value.storage.mark_reuse(len(uses))
        if value.storage.has_exceeded_max_reads():
            value.stored()
        self._unstored[node] = value

    def _elements_read(self, user: Node, argument: Node) -> int:
        choice, hints = self.selection.choices[user], self.tensors.hints
        own = hint(self.tensors.known_layout(argument).numel, hints)
        if choice.form.access == Access.PIECEWISE:
            return own
        made = hint(choice.outputs[0].numel, hints)
        goes_over_it_again = choice.form.access == Access.REDUCTION and made >= own
        return own + made if goes_over_it_again else max(own, made)

    def _write(self, node: Node, value: Expr) -> None:
        target, layout = target_of(node), self.selection.choices[node].outputs[0]
        source = self._computed(value, contiguous(layout.dtype, layout.sizes), layout)
        name = self.values[self.tensors.root(target).name].now.name
        if name in source.now.reads:
            source.stored()  # the scheduler fuses it back if each element reads only itself
        self.before_writing(node, [name])
        destination = ir.ReinterpretView(
            data=self.values[self.tensors.root(target).name].storage, layout=fixed(layout)
        )
        origins = OrderedSet([*source.now.origins, node])
        with ir.IRNode.current_origins(origins):
            ir.MutationLayoutSHOULDREMOVE.realize_into(source.storage, destination)

    def before_writing(self, write: Node, buffers: Sequence[str | None]) -> None:
        """Store what is still needed and would otherwise be computed from the new contents."""
        for node, value in list(self._unstored.items()):
            if not any(user > write for user, _ in self.tensors.uses(node)):
                del self._unstored[node]
            elif value.now.reads.intersection(buffers):
                value.stored()

    def init_wrapper_code(self, *args: Any, **kwargs: Any) -> None:
        super().init_wrapper_code(*args, **kwargs)
        self.wrapper_code = self.new_wrapper()

    def new_wrapper(self) -> Any:
        return CppWrapper() if self.cpp_wrapper else PythonWrapper()

    def _update_scheduler(self) -> None:
        self.scheduler = ExactScheduler(self.operations)
