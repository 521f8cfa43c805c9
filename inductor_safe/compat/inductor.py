"""Private names of Inductor's lowering, scheduler, C++ code generator and build.

Importing them takes seconds, so only the engine that wraps them imports this module.
"""

# ruff: noqa: F401

from __future__ import annotations

import importlib
import operator
import types
from collections.abc import Callable
from typing import Any

from inductor_safe.compat import required_of_torch
from inductor_safe.errors import UnsupportedTorchError

with required_of_torch():
    from torch._C._dynamo.guards import assert_size_stride
    from torch._inductor import ir, metrics, virtualized
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import (
        AotCodeCompiler,
        CppCodeCache,
        CppPythonBindingsCodeCache,
        CppWrapperCodeCache,
        LambdaFuture,
        output_code_log,
    )
    from torch._inductor.codecache import _precompile_header as precompile_header
    from torch._inductor.codecache import write as write_source
    from torch._inductor.codegen.common import BracesBuffer, DeferredLine
    from torch._inductor.codegen.cpp import (
        CppKernel,
        CppKernelProxy,
        CppOverrides,
        CppScheduling,
        CppTile2DKernel,
        CppVecKernel,
        KernelGroup,
        KernelOpStats,
        ParallelDepth,
        TilingSelect,
    )
    from torch._inductor.codegen.cpp_utils import LocalBufferContext, cexpr, cexpr_index
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.cpp_builder import CppTorchDeviceOptions
    from torch._inductor.debug import DebugContext
    from torch._inductor.exc import CppCompileError, InvalidCxxCompiler
    from torch._inductor.graph import GraphLowering
    from torch._inductor.scheduler import Scheduler
    from torch._inductor.utils import IndentedBuffer, Placeholder
    from torch.utils._ordered_set import OrderedSet
    from torch.utils._sympy.functions import FloorDiv, ModularIndexing
    from torch.utils._sympy.symbol import SymT, symbol_is_type
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

    ops_with_shims = importlib.import_module("torchgen.aoti.fallback_ops").inductor_fallback_ops
    V: Any = virtualized.V  # its graph and kernel are of our subclasses
    ops: Any = virtualized.ops

    # The private methods that our subclasses replace or call.
    for _owner, _names in {
        CppCodeCache: ("_get_uncompiled_header", "_load_library"),
        CppVecKernel: ("_get_vec_load_line", "_try_get_const_stride"),
        CppWrapperCpu: ("_codegen_assert_size_stride", "_write_input_preamble"),
        GraphLowering: ("_update_scheduler",),
        TilingSelect: ("_select_tiling_indices",),
    }.items():
        operator.attrgetter(*_names)(_owner)


def seeing(function: Any, **names: Any) -> Callable[..., Any]:
    """`function`, but seeing `names` in place of its module's own.

    Inductor names some of its classes outright, which leaves a subclass no way in. This is the
    same code with other globals, so nothing changes for stock Inductor.
    """
    function = getattr(function, "__func__", function)
    if missing := names.keys() - set(function.__code__.co_names):
        raise UnsupportedTorchError(f"{function.__qualname__} no longer uses {sorted(missing)}")
    scope = function.__globals__ | names
    copy = types.FunctionType(
        function.__code__, scope, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def body_of(node: Any) -> Any:
    """The loop body of a scheduler's node."""
    return node._body
