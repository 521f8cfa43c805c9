"""Calls that Dynamo replaces by others, or leaves out."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from inductor_safe.capture import composites
from inductor_safe.compat.core import tree_leaves
from inductor_safe.compat.dynamo import (
    CallFunctionNoArgsSource,
    InstructionTranslator,
    InstructionTranslatorBase,
    OutputGraph,
    TensorVariable,
    config,
    foreach_lerp_,
    foreach_pow,
    function_handlers,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import function_of, guard, source_for
from inductor_safe.dynamo.patching import GETATTR, HANDLERS, after, around, before, needs, once
from inductor_safe.dynamo.remedies import (
    leave_frame_to_python,
    limit_here,
    may_break_graph,
    tell,
)

# A release that has no handler for one of these makes the call as it is written.
_HANDLED = [
    function
    for function in (torch.addcdiv, foreach_lerp_, foreach_pow, torch.full, math.radians)
    if function in function_handlers()
]
_autocast_dtype = functools.partial(torch.get_autocast_dtype, "cpu")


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


def _warn_of_conversion(variable: Any, translator: Any, name: str, *_: Any, **__: Any) -> None:
    if name == "numpy" and not may_break_graph():
        tell(limit_here("Dynamo turns NumPy calls into torch calls"))


@construct(
    "NumPy calls become torch calls.",
    Remedy.BREAK,
    *_set_option("trace_numpy", False, needs_breaks=True),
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


def _read_anew(variable: Any, translator: Any, name: str, *_: Any, **__: Any) -> Any:
    if name == "item" and variable.dtype == torch.float64 and not may_break_graph():
        fake = variable.as_proxy().node.meta["example_value"]
        if not fake.is_inference() and fake._version:
            copy = variable.call_method(translator, "clone", [], {})
            return copy.call_method(translator, "item", [], {})
    return None


@construct(
    "With `fullgraph=True`, `item()` of a float64 scalar gives the value from before a write.",
    Remedy.TRACE,
    before(TensorVariable, "call_method", _read_anew),
)
def stale_items(wrap: Any) -> Any:
    run = wrap(lambda x, step: x * step.item() + step.add_(1).item(), fullgraph=True)
    return run(torch.ones(1), torch.tensor(0.5, dtype=torch.float64))


def _refuse_cut_region(output: Any, translator: Any, *_: Any, **__: Any) -> None:
    """Python opens the region instead, and the functions that it calls inside are compiled."""
    regions = [type(block.with_context).__name__ for block in translator.block_stack]
    is_cut = "AutocastModeVariable" in regions and torch.is_autocast_cache_enabled()
    if is_cut and (torch.is_grad_enabled() or "GradModeVariable" in regions):
        leave_frame_to_python("a graph break in a region of autocast")


@construct(
    "A weight is used on both sides of a graph break, in an autocast region that the function "
    "opens. Dynamo closes the region at the break, so the gradient is summed in float32.",
    Remedy.BREAK,
    before(OutputGraph, "compile_subgraph", _refuse_cut_region),
)
def breaks_in_autocast(wrap: Any) -> Any:
    def twice(x: Any, weight: Any) -> Any:
        with torch.autocast("cpu", torch.bfloat16):
            hidden = x @ weight
            torch.compiler.disable(len)(hidden)
            return hidden @ weight

    weight = torch.randn(9, 9, requires_grad=True)
    return torch.autograd.grad(wrap(twice)(torch.randn(9, 9), weight).sum(), weight)


def _guard_autocast_dtype(translator: Any, function: Any, *_: Any) -> None:
    if function_of(function) is torch.get_autocast_dtype or function_of(function) is torch.autocast:
        guard(CallFunctionNoArgsSource(source_for(_autocast_dtype)), "ID_MATCH")


@construct(
    "The function asks for autocast's dtype, which changes while autocast is off.",
    Remedy.GUARD,
    before(InstructionTranslatorBase, "call_function", _guard_autocast_dtype),
)
def dtype_of_autocast(wrap: Any) -> Any:
    run = wrap(lambda x: x.to(torch.get_autocast_dtype("cpu")))
    run(torch.ones(2))
    with torch.autocast("cpu", torch.float16, enabled=False):
        return run(torch.ones(2))
