"""Runs Dynamo's graph on fake tensors, as eager would run the program."""

from __future__ import annotations

import bisect
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from inductor_safe.capture.aliasing import owner_of, writes
from inductor_safe.capture.layouts import SYMBOLIC, hint
from inductor_safe.capture.recorder import Recorder
from inductor_safe.capture.refusal import Untraceable
from inductor_safe.compat.core import (
    exit_dual_level,
    get_sequence_nr,
    set_grad_enabled,
    tree_leaves,
)
from inductor_safe.decisions import SourceLine
from inductor_safe.fallback.eager_graph import as_reentrant_operands
from inductor_safe.host import jobs
from inductor_safe.host.ambient import ProcessState
from inductor_safe.tensors.packed import packed_linear

# Their effects, or their answers, are not ATen calls.
_UNRECORDABLE = frozenset(
    {"_set_deterministic_algorithms", "_unsafe_set_version_counter", "_tensor_version"}
    | {"storage_offset", "untyped_storage", "data_ptr", "share_memory_", "register_hook"}
    | {"manual_seed", "get_rng_state", "set_rng_state", "accumulate_grad_"}
    | {"_set_mkldnn_enabled"}
)


class Provenance:
    """Which line of the program made each autograd node."""

    def __init__(self) -> None:
        self._first_numbers: list[int] = []
        self._stack_traces: list[str | None] = []

    def start(self, stack_trace: str | None) -> None:
        self._first_numbers.append(get_sequence_nr())
        self._stack_traces.append(stack_trace)

    def stack_trace(self, autograd_node: Any) -> str | None:
        index = bisect.bisect_right(self._first_numbers, autograd_node._sequence_nr())
        return self._stack_traces[index - 1]


class GraphRunner(Interpreter):
    def __init__(
        self, graph: GraphModule, recorder: Recorder, provenance: Provenance, floats: dict[int, Any]
    ) -> None:
        """`floats` maps the id of each tensor that stands for a Python float to that float."""
        super().__init__(graph)
        self.extra_traceback = False
        self._dual_level: int | None = None
        self.recorder, self.provenance, self.floats = recorder, provenance, floats

    def run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().run(*args, **kwargs)
        except BaseException:
            if self._dual_level is not None:  # Eager could not enter the level again.
                exit_dual_level(level=self._dual_level)
            raise

    def run_node(self, node: Node) -> Any:
        jobs.stop_if_cancelled()
        self.recorder.meta["stack_trace"] = node.meta.get("stack_trace")
        self.provenance.start(node.meta.get("stack_trace"))
        try:
            if node.op == "call_module":
                raise Untraceable(f"it calls the module {node.target}")
            return super().run_node(node)
        except Untraceable as refusal:
            refusal.source = refusal.source or SourceLine.of(node)
            raise

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target in _UNRECORDABLE:
            raise Untraceable(f"it calls {target}")
        if target == "item" and id(args[0]) in self.floats:
            return self.floats[id(args[0])]
        return super().call_method(target, args, kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(target, "__name__", "").partition(".")[0]
        if name in _UNRECORDABLE:
            raise Untraceable(f"it calls {name}")
        if name == "tag_activation_checkpoint":
            return self._checkpoint(args[0], args[1:], kwargs)
        if target is packed_linear:
            with self.recorder.paused():
                result = target(*args, **kwargs)
            self.recorder.emit(target, args, kwargs, result)
            return result
        if name == "invoke_subgraph":
            return self._inline(args[0], args[2:])
        if name == "_enter_inference_mode":
            return self._enter_inference_mode(*args)
        if name == "_exit_inference_mode":
            self.recorder.meta["inference"] = args[0][1]
            return set_grad_enabled(args[0][0])
        last = self.recorder.last_node()
        # Only a call that takes no tensor can be one that changes a setting.
        settings = None if any(isinstance(a, Tensor) for a in args) else ProcessState.current()
        result = target(*args, **kwargs)
        if name in ("_enter_dual_level", "_exit_dual_level"):
            self._dual_level = result
        if settings and settings != ProcessState.current():
            self.recorder.settings_before = self.recorder.settings_before or settings
        if self.recorder.last_node() is last and _is_scalar_code(args, kwargs, result):
            # Copied as written, since sympy would rearrange float arithmetic.
            plain_args = [arg for arg in args if not callable(arg)]  # a check's lazy message
            self.recorder.emit(target, plain_args, {}, result)
        return result

    def _inline(self, body: GraphModule, args: Any) -> Any:
        return GraphRunner(body, self.recorder, self.provenance, self.floats).run(*args)

    def _checkpoint(self, body: GraphModule, args: Any, options: Any) -> Any:
        recorder = self.recorder
        if options.get("use_reentrant"):
            args = as_reentrant_operands(args)
        last, draws = recorder.last_node(), recorder.random_calls
        outer = recorder.meta.get("checkpointed", False)
        recorder.meta["checkpointed"] = True
        result = self._inline(body, args)
        recorder.meta["checkpointed"] = outer
        if any(getattr(value, "grad_fn", None) for value in tree_leaves(result)):
            # Eager runs the body a second time, with all of its effects.
            if recorder.random_calls > draws and not options.get("preserve_rng_state", True):
                raise Untraceable("a checkpoint draws other random numbers when it is repeated")
            if _writes_to_older_memory(set(recorder.nodes_after(last))):
                raise Untraceable("a checkpoint writes to a tensor again when it is repeated")
        return result

    def _enter_inference_mode(self, enabled: bool) -> tuple[bool, bool]:
        """Real inference mode would hand the recorder composite ops whole."""
        before = torch.is_grad_enabled(), self.recorder.meta.get("inference", False)
        self.recorder.meta["inference"] = enabled
        set_grad_enabled(not enabled)
        return before


def _writes_to_older_memory(nodes: set[Node]) -> bool:
    written = [target for node in nodes for target in writes(node)]
    return any(owner_of(target) not in nodes for target in written)


def _is_scalar_code(args: Any, kwargs: Any, result: Any) -> bool:
    operands = tree_leaves((args, kwargs))
    if any(isinstance(value, Tensor) or value is result for value in operands):
        return False
    symbolic = [value for value in operands if isinstance(value, SYMBOLIC)]
    if result is None:
        # A check on a size becomes a guard. One on data has to run.
        return any(hint(value) is None for value in symbolic)
    return bool(symbolic) and isinstance(result, SYMBOLIC)
