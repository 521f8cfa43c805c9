"""A graph that raises because of its values is undone, and Python runs the call again.

Dynamo changes Python objects after the graph, and leaves `except`, `finally` and `__exit__` out.
So until the graph has returned, nothing has happened but its draws and its writes to inputs.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import re
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from inductor_safe.compat.core import has_storage, storage_address, tree_leaves
from inductor_safe.compat.dynamo import OutputGraph, PyCodegen, return_call_if_none, size_hint
from inductor_safe.decisions import Cause, log
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import has_effects, is_in_torch
from inductor_safe.dynamo.patching import after, around, before
from inductor_safe.dynamo.remedies import (
    callers,
    current_translator,
    leave_to_python,
    notes,
    report_fallback,
)
from inductor_safe.errors import InductorSafeError
from inductor_safe.fallback.eager_graph import run_eagerly
from inductor_safe.fallback.fallback import because
from inductor_safe.fallback.limits import Limit, callers_line
from inductor_safe.host.ambient import Autocast, ProcessState, is_in_checkpoint, set_generator
from inductor_safe.host.interruptions import comes_from_a_handler
from inductor_safe.tensors.bits import same_bits

# A tensor's values do not make these raise, nor ATen's pointwise ops, reductions and views.
_NEVER_RAISE = re.compile(
    r"linear|matmul|[ab]?mm|addmm|baddbmm|einsum|scaled_dot_product_attention|conv\w*[123]d"
    r"|(batch|layer|group|instance|rms)_norm|\w*(avg|max)_pool[123]d|(log_)?softmax|dropout|pad"
    r"|interpolate|cat|stack|repeat|tri[lu]|cumsum|gelu|(new_)?(zeros|ones|full|empty)(_like)?"
    r"|copy|fill|zero|float|half|bfloat16|double|long|int|bool|type_as|size|truediv|invert|and|x?or"
    r"|getattr|item|sort|topk|flip|roll|[lr]shift"
)
_RAISE_ON_INTEGERS = re.compile(r"[ir]?(floordiv|mod|pow)|div(ide)?|floor_divide|remainder|fmod")
# Making one of these again does no harm.
_OVERWRITE = ("copy_", "index_copy_", "setitem", "fill_", "zero_", "masked_fill_")
_CHANGE_THE_TENSOR_ITSELF = (
    *("resize_", "resize_as_", "set_", "as_strided_", "squeeze_", "unsqueeze_", "t_", "transpose_"),
    *("swapaxes_", "swapdims_", "detach_", "requires_grad_"),
)
_MOST_COPIED_ELEMENTS = 1 << 16
_STOPS_EARLY = because(
    Cause.UNSAFE_TO_TRACE, "it has effects, and a checkpoint's recomputation may stop among them"
)


def _name(target: Any) -> str:
    return target if isinstance(target, str) else getattr(target, "__name__", "")


def memory_of(node: Node) -> int | None:
    fake = node.meta.get("example_value")
    if not isinstance(fake, Tensor):
        return None
    return storage_address(fake) if has_storage(fake) else id(fake)


def written_memory(graph: Graph) -> set[int | None]:
    written = set()
    for node in graph.nodes:
        fake = node.meta.get("example_value")
        if isinstance(fake, Tensor) and not fake.is_inference() and fake._version:
            written.add(memory_of(node))
        is_norm = _name(node.target).endswith(("batch_norm", "instance_norm"))
        if is_norm and any(arg is True for arg in (*node.args, *node.kwargs.values())):
            # Running statistics change with no trace on their versions.
            statistics = (n for n in node.all_input_nodes[1:] if memory_of(n) is not None)
            written |= {
                memory_of(n) for n in statistics if not n.meta["example_value"].requires_grad
            }
    return written


def written_inputs(graph: Graph) -> list[Node]:
    written = written_memory(graph)
    return [node for node in graph.find_nodes(op="placeholder") if memory_of(node) in written]


def _can_be_restored(node: Node) -> bool:
    fake = node.meta["example_value"]
    is_reshaped = any(_name(user.target) in _CHANGE_THE_TENSOR_ITSELF for user in node.users)
    is_small = size_hint(fake.numel()) <= _MOST_COPIED_ELEMENTS
    return is_small and fake.grad_fn is None and not is_reshaped


def _is_only_overwritten(node: Node) -> bool:
    fake, first = node.meta["example_value"], next(iter(node.users), None)
    is_overwritten = first and _name(first.target) in _OVERWRITE and first.args[0] is node
    return bool(is_overwritten) and fake._version == 1 and fake.grad_fn is None


def rely_on_replay() -> bool:
    """Whether what has been traced so far can be undone. If so, the graph gets ready to."""
    output = current_translator().output
    written = written_inputs(output.root_tracer.graph)
    if output.export or not all(_can_be_restored(n) or _is_only_overwritten(n) for n in written):
        return False
    notes("replay", set).add("is needed")
    return True


@functools.cache
def _overloads(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    return [getattr(packet, overload) for overload in packet.overloads()] if packet else []


def _has_list(index: Any) -> bool:
    return any(map(_has_list, index)) if isinstance(index, tuple) else isinstance(index, list)


def _may_raise(target: Any, args: Any) -> bool:
    name = _name(target).strip("_")
    nodes = [arg.node for arg in tree_leaves(args) if isinstance(arg, torch.fx.Proxy)]
    fakes = [node.meta.get("example_value") for node in nodes]
    if not (tensors := [fake for fake in fakes if isinstance(fake, Tensor)]):
        return bool(fakes) and any(part in name for part in ("div", "mod", "pow", "sqrt", "log"))
    if name in ("getitem", "setitem"):
        return len(tensors) > 1 or _has_list(args[0][1])
    if _RAISE_ON_INTEGERS.fullmatch(name):
        return not any(tensor.is_floating_point() for tensor in tensors)
    if getattr(target, "namespace", "aten") != "aten" or name == "norm":  # It may take an SVD.
        return True
    is_in_place = target in vars(operator).values() and name[1:] in vars(operator)
    name = name[1:] if is_in_place else name
    return not _NEVER_RAISE.fullmatch(name) and not any(
        {torch.Tag.pointwise, torch.Tag.reduction} & {*op.tags}
        or (op.is_view and len(tensors) == 1)
        for op in _overloads(name)
    )


def _is_handled(translator: Any) -> bool:
    """Whether a `try`, or a `with` that is not one of torch's modes, is around the instruction."""
    if is_in_torch(translator):
        return False
    modes = [block.target for block in translator.block_stack if block.with_context is not None]
    handlers = [block.target for block in translator.block_stack if block.with_context is None]
    entry = getattr(translator.current_instruction, "exn_tab_entry", None)
    while entry is not None:
        handlers += [entry.target] if entry.target.opname == "PUSH_EXC_INFO" else []
        entry = entry.target.exn_tab_entry
    is_in_try = any(all(handler is not mode for mode in modes) for handler in handlers)
    return is_in_try or bool(translator.active_generic_context_managers)


def _note_call(
    output: Any, kind: str, target: Any, args: Any, kwargs: Any = None, *_: Any, **__: Any
) -> None:
    if not kind.startswith("call"):
        return
    is_handled = any(map(_is_handled, callers(current_translator())))
    if is_handled:
        notes("replay", set).add("is needed")
    is_at_stake = _may_raise(target, (args, kwargs)) and (is_handled or has_effects(output))
    if is_at_stake and not rely_on_replay():
        leave_to_python("a call that may raise after a write that cannot be undone")


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


class _UndoableGraph:
    """Returns None where the graph raises, with all put back as it was before the call."""

    def __init__(
        self, compiled: Callable[..., Any], graph: GraphModule, backend: Any, needs_replay: bool
    ) -> None:
        self._compiled, self._graph = compiled, graph
        self._needs_replay = needs_replay
        self._report = functools.cache(lambda: report_fallback(backend, _STOPS_EARLY))
        inputs, written = graph.graph.find_nodes(op="placeholder"), written_inputs(graph.graph)
        self._written = [index for index, node in enumerate(inputs) if node in written]
        self._restored = [index for index in self._written if _can_be_restored(inputs[index])]
        harmless = {*self._restored, *(i for i in self._written if _is_only_overwritten(inputs[i]))}
        self._lasting = set(self._written) - harmless
        calls = {_name(node.target) for node in graph.graph.nodes if node.op == "call_function"}
        self._sets_modes = any(name.startswith(("_enter_", "_set_", "set_")) for name in calls)

    def __call__(self, *inputs: Any) -> Any:
        if torch.is_grad_enabled() and is_in_checkpoint():
            return self._report()
        if not self._needs_replay:
            return self._compiled(*inputs)
        copies = [inputs[index].detach().clone() for index in self._restored]
        generator = torch.default_generator.get_state()
        modes = self._modes() if self._sets_modes else None
        try:
            return self._compiled(*inputs)
        except Exception as error:
            if isinstance(error, InductorSafeError) or comes_from_a_handler(error):
                raise
            with self._undone(inputs, copies, generator, modes):
                is_programs_own = self._raises_in_eager(inputs)
            if not is_programs_own:
                raise
            log.debug("a graph raised %r, so Python runs the call again", error)
            return None

    @staticmethod
    def _modes() -> tuple[Any, ...]:
        return (
            torch.is_grad_enabled(),
            Autocast.current(),
            _autocast_depth(),
            ProcessState.current(),
        )

    @contextlib.contextmanager
    def _undone(
        self, inputs: Sequence[Any], copies: list[Tensor], generator: Tensor, modes: Any
    ) -> Iterator[None]:
        def undo() -> None:
            set_generator(generator)
            if modes:
                torch.set_grad_enabled(modes[0])
                modes[1].set()
                while _autocast_depth() > modes[2]:
                    if not torch.autocast_decrement_nesting():
                        torch.clear_autocast_cache()
                modes[3].set()

        for index, copy in zip(self._restored, copies, strict=True):
            with torch.inference_mode(inputs[index].is_inference()):
                inputs[index].data.copy_(copy)
        undo()
        try:
            yield
        finally:
            undo()

    def _raises_in_eager(self, inputs: Sequence[Any]) -> bool:
        """An error that eager does not share is a failure of ours, which no replay may hide."""
        given = list(inputs)
        with torch.inference_mode(False):
            for index in self._written:
                given[index] = inputs[index].detach().clone()
        try:
            run_eagerly(self._graph)(*given)
        except Exception:  # The replay raises it again.
            # An op that raises halfway counts no version.
            pairs = ((given[index], inputs[index]) for index in self._lasting)
            if not any(again._version or not same_bits(again, now) for again, now in pairs):
                return True
            what = "a call raised after a write that cannot be undone, so Python's changes are lost"
            Limit(what, "Put a graph break before the call", callers_line()).warn()
        return False


def _with_replay(compile_graph: Any, output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
    compiled = compile_graph(output, graph, *args, **kwargs)
    may_be_checkpointed = torch.is_grad_enabled() and written_inputs(graph.graph)
    needs_replay = bool(notes("replay", set) or has_effects(output))
    if output.export or not (needs_replay or may_be_checkpointed):
        return compiled
    notes("replay", set).add("is ready")
    return _UndoableGraph(compiled, graph, output.compiler_fn, needs_replay).__call__


def _replay_of(code: types.CodeType, global_values: dict[str, Any]) -> Callable[..., Any]:
    """Takes the frame's cells, and then the values of its parameters in their order."""
    positional, named = code.co_argcount, code.co_argcount + code.co_kwonlyargcount

    def replay(*given: Any) -> Any:
        cells, values = given[: len(code.co_freevars)], list(given[len(code.co_freevars) :])
        kwargs = values.pop() if code.co_flags & inspect.CO_VARKEYWORDS else {}
        args = values.pop() if code.co_flags & inspect.CO_VARARGS else ()
        keywords = dict(zip(code.co_varnames[positional:named], values[positional:], strict=True))
        function = types.FunctionType(code, global_values, closure=cells)
        return function(*values[:positional], *args, **keywords, **kwargs)

    return torch.compiler.disable(replay)


def _add_replay(_: None, codegen: Any, name: str) -> None:
    if "is ready" in notes("replay", set):
        root = codegen.tx.output.root_tx
        replay = _replay_of(root.f_code, root.f_globals)
        return_call_if_none(codegen, root.output.install_global("__replay", replay), root.f_code)


@construct(
    "A call raises because of a tensor's values. The error passes the function's `except` by, "
    "and the function's earlier changes to Python objects are lost.",
    Remedy.TRACE,
    before(OutputGraph, "create_proxy", _note_call),
    around(OutputGraph, "call_user_compiler", _with_replay),
    after(PyCodegen, "make_call_generated_code", _add_replay),
)
def errors_that_values_cause(wrap: Any) -> Any:
    def factor(x: Any) -> Any:
        try:
            return torch.linalg.cholesky(x)
        except RuntimeError:
            return x

    return wrap(factor)(-torch.eye(2))
