"""Calls that Dynamo replaces by others, or leaves out."""

from __future__ import annotations

import contextlib
import math
import operator
import re
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from inductor_safe.capture import composites
from inductor_safe.capture.autocast_cache import is_cached_by_autocast
from inductor_safe.compat.core import tree_leaves
from inductor_safe.compat.dynamo import (
    InstructionTranslator,
    OutputGraph,
    SideEffects,
    TensorVariable,
    VariableBuilder,
    config,
    foreach_lerp_,
    foreach_pow,
    function_handlers,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import value_at
from inductor_safe.dynamo.patching import GETATTR, HANDLERS, after, around, before, needs, once
from inductor_safe.dynamo.remedies import leave_to_python, limit_here, may_break_graph, notes, tell

# A release that has no handler for one of these makes the call as it is written.
_HANDLED = [
    function
    for function in (torch.addcdiv, foreach_lerp_, foreach_pow, torch.full, math.radians)
    if function in function_handlers()
]


def _set_option(name: str, value: bool, *, needs_breaks: bool = False) -> Any:
    """The backend is called after tracing, too late to set Dynamo's options."""

    def run_with_option(run: Any, translator: Any) -> Any:
        applies = not (needs_breaks and translator.one_graph)
        with config.patch({name: value}) if applies else contextlib.nullcontext():
            return run(translator)

    return needs(config, name), around(InstructionTranslator, "run", run_with_option)


@construct(
    "`addcmul_`, `addcdiv`, `lerp` and a few more become other ops, which round differently.",
    Remedy.TRACE,
    *_set_option("enable_dynamo_decompositions", False),
    *(around(HANDLERS, function, lambda *_, **__: None) for function in _HANDLED),
)
def decomposed_calls(wrap: Any) -> Any:
    a, b = torch.randn(2, 99)
    return wrap(lambda a, b: torch.addcdiv(a, a, b, value=0.3))(a, b)


@construct(
    "With sizes that change, torch's Python dispatcher decomposes dropout, resizing and more.",
    Remedy.TRACE,
    once(composites.install),
    shown_by="aot_eager",
)
def decomposed_composites(wrap: Any) -> Any:
    resize = wrap(lambda x: F.interpolate(x, size=(7, 9), mode="bicubic"), dynamic=True)
    return resize(torch.randn(2, 3, 5, 4))


@construct(
    "Dynamo marks its own bytecode for the profiler, which costs a small graph a fifth of a call.",
    Remedy.TRACE,
    *_set_option("record_runtime_overhead", False)
    if hasattr(config, "record_runtime_overhead")
    else (),
)
def profiler_marks(wrap: Any) -> Any:
    run = wrap(lambda x: x + 1)
    run(torch.ones(2))
    with torch.profiler.profile() as profile:
        run(torch.ones(2))
    return any("Pregraph" in event.name for event in profile.events())


def _warn_of_numpy(variable: Any, builder: Any, value: Any) -> None:
    is_numpy = type(variable).__name__ in ("NumpyVariable", "NumpyNdarrayVariable")
    if is_numpy and not may_break_graph() and not isinstance(value, type):
        tell(limit_here("Dynamo turns NumPy calls into torch calls"))


def _warn_of_conversion(variable: Any, translator: Any, name: str, *_: Any, **__: Any) -> None:
    if name == "numpy" and not may_break_graph():
        tell(limit_here("Dynamo turns NumPy calls into torch calls"))


@construct(
    "NumPy calls become torch calls.",
    Remedy.BREAK,
    *_set_option("trace_numpy", False, needs_breaks=True),
    after(VariableBuilder, "_wrap", _warn_of_numpy),
    before(TensorVariable, "call_method", _warn_of_conversion),
)
def numpy_calls(wrap: Any) -> Any:
    return wrap(lambda x: torch.from_numpy(x.numpy().sum(0)))(torch.randn(99, 99))


@construct(
    "A failed `assert` on a tensor raises `RuntimeError`.",
    Remedy.BREAK,
    *_set_option("rewrite_assert_with_torch_assert", False, needs_breaks=True),
)
def assertions(wrap: Any) -> Any:
    def checked(x: Any) -> Any:
        assert x.sum() < 0
        return x

    return wrap(checked)(torch.ones(2))


def _forget_source(found: Any, variable: Any, translator: Any, name: str) -> None:
    if name in ("T", "mT", "H", "mH") and isinstance(found, TensorVariable) and found.requires_grad:
        found.source = None


@construct(
    "An input's `.T` is returned. Dynamo takes it after the graph, which moves its gradient.",
    Remedy.TRACE,
    after(TensorVariable, GETATTR, _forget_source),
)
def returned_transposes(wrap: Any) -> Any:
    x = torch.randn(9, 9, requires_grad=True)
    outputs = wrap(lambda x: (x.T, x.sin(), x.exp()))(x)
    return torch.autograd.grad(outputs, x, [torch.randn(9, 9) for _ in outputs])


def _refuse_setting(effects: Any, item: Any, *_: Any, **__: Any) -> None:
    owner = getattr(item, "value", None)
    if isinstance(owner, types.ModuleType) and owner.__name__.startswith("torch.backends"):
        leave_to_python("a change to a setting of `torch.backends`")


@construct(
    "An attribute of `torch.backends` is set. Dynamo sets it after the graph, or not at all.",
    Remedy.BREAK,
    before(SideEffects, "store_attr", _refuse_setting),
)
def backend_settings(wrap: Any) -> Any:
    onednn: Any = torch.backends.mkldnn

    def without_onednn(x: Any) -> Any:
        onednn.enabled = False
        result = F.gelu(x)
        onednn.enabled = True
        return result

    was_enabled = onednn.enabled
    try:
        return wrap(without_onednn)(torch.randn(999))
    finally:
        onednn.enabled = was_enabled


def _keep_indexing(remove_unused: Any, output: Any) -> None:
    def has_tensor_index(node: Any) -> bool:
        indices = (getattr(i, "meta", {}).get("example_value") for i in tree_leaves(node.args[1]))
        return any(isinstance(index, Tensor) for index in indices)

    lookups = output.graph.find_nodes(op="call_function", target=operator.getitem)
    kept = [node for node in lookups if not node.users and has_tensor_index(node)]
    for node in kept:
        node.users[_keep_indexing] = None  # a stand-in for a user
    try:
        remove_unused(output)
    finally:
        for node in kept:
            del node.users[_keep_indexing]


@construct(
    "Indexing with a tensor is dropped if nothing uses it, and with it an `IndexError`.",
    Remedy.TRACE,
    around(OutputGraph, "remove_unused_graphargs", _keep_indexing),
)
def unused_indexing(wrap: Any) -> Any:
    return wrap(lambda x, at: (x[at], x + 1)[1])(torch.ones(3), torch.tensor([5]))


def _warn_of_stale_item(variable: Any, translator: Any, name: str, *_: Any, **__: Any) -> None:
    if name == "item" and variable.dtype == torch.float64 and not may_break_graph():
        fake = variable.as_proxy().node.meta["example_value"]
        if not fake.is_inference() and fake._version and notes("items", set[int]) & {id(fake)}:
            tell(limit_here("a float64 scalar that was written to may not be read again"))
        notes("items", set[int]).add(id(fake))


@construct(
    "With `fullgraph=True`, `item()` of a float64 scalar gives the value from before a write.",
    Remedy.WARN,
    before(TensorVariable, "call_method", _warn_of_stale_item),
)
def stale_items(wrap: Any) -> Any:
    run = wrap(lambda x, step: x * step.item() + step.add_(1).item(), fullgraph=True)
    return run(torch.ones(1), torch.tensor(0.5, dtype=torch.float64))


# For each weight, the pieces of functions that cast it in a region which a graph break cut.
_cast_by = WeakIdKeyDictionary()


def _base_name(code: types.CodeType) -> tuple[str, str]:
    """The same for a function and for the pieces in which Dynamo resumes it."""
    return code.co_filename, re.sub(r"^.*?resume_in_|_at_\d+$", "", code.co_name)


def _warn_of_second_cast(_: Any, output: Any, translator: Any, *args: Any, **kwargs: Any) -> None:
    nodes, code = output.graph.nodes, output.root_tx.f_code
    if not any(getattr(node.target, "__name__", "") == "_enter_autocast" for node in nodes):
        return
    if torch.is_autocast_enabled("cpu"):  # A region around the function keeps the casts.
        return
    blocks = (type(block.with_context).__name__ for block in translator.block_stack)
    is_cut = "AutocastModeVariable" in blocks
    for source in output.input_source_to_var if torch.is_grad_enabled() else ():
        weight = value_at(source)
        if isinstance(weight, Tensor) and weight.requires_grad and is_cached_by_autocast(weight):
            pieces = _cast_by.setdefault(weight, set())
            if any(piece is not code and _base_name(piece) == _base_name(code) for piece in pieces):
                what = "a graph break ends the autocast region, so a weight is cast twice"
                tell(limit_here(what, "Open the region outside the compiled function"))
            pieces.update([code] * is_cut)


@construct(
    "A weight is used on both sides of a graph break, in an autocast region that the function "
    "opens. Dynamo closes the region at the break, so the gradient is summed in float32.",
    Remedy.WARN,
    after(OutputGraph, "compile_subgraph", _warn_of_second_cast),
)
def breaks_in_autocast(wrap: Any) -> Any:
    def twice(x: Any, weight: Any) -> Any:
        with torch.autocast("cpu", torch.bfloat16):
            hidden = x @ weight
            torch.compiler.disable(len)(hidden)
            return hidden @ weight

    weight = torch.randn(9, 9, requires_grad=True)
    return torch.autograd.grad(wrap(twice)(torch.randn(9, 9), weight).sum(), weight)
