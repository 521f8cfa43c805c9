"""Private names of Dynamo."""

# ruff: noqa: F401

from __future__ import annotations

import dis
import inspect
import math
import zlib
from collections.abc import Callable
from types import CodeType
from typing import Any

from inductor_safe.compat import required_of_torch

with required_of_torch():
    # They register the Python forms of composite ops.
    import torch._refs
    from torch._decomp import decompositions
    from torch._dynamo import (
        config,
        convert_frame,
        decorators,
        eval_frame,
        external_utils,
        guards,
        lookup_backend,
        output_graph,
        pgo,
        polyfills,
        trace_rules,
        utils,
    )
    from torch._dynamo.bytecode_transformation import (
        create_call_function,
        create_dup_top,
        create_instruction,
    )
    from torch._dynamo.code_context import code_context
    from torch._dynamo.codegen import PyCodegen
    from torch._dynamo.convert_frame import CatchErrorsWrapper, input_codes
    from torch._dynamo.exc import (
        BackendCompilerFailed,
        InternalTorchDynamoError,
        ObservedException,
        RestartAnalysis,
        TorchDynamoException,
        TorchRuntimeError,
        UncapturedHigherOrderOpError,
        Unsupported,
        raise_observed_exception,
        unimplemented,
    )
    from torch._dynamo.guards import (
        GuardBuilder,
        GuardManagerWrapper,
        install_guard,
        install_no_tensor_aliasing_guard,
    )
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.side_effects import SideEffects
    from torch._dynamo.source import (
        AttrSource,
        CallFunctionNoArgsSource,
        ConstantSource,
        DictGetItemSource,
        GetItemSource,
        GlobalSource,
        LocalSource,
        SkipGuardSource,
        TypeDictSource,
    )
    from torch._dynamo.symbolic_convert import (
        InliningInstructionTranslator,
        InstructionTranslator,
        InstructionTranslatorBase,
        break_graph_if_unsupported,
    )
    from torch._dynamo.types import (
        ConvertFrameReturn,
        FrameAction,
        FrameExecStrategy,
        GuardedCode,
        wrap_guarded_code,
    )
    from torch._dynamo.variables import (
        BuiltinVariable,
        ConstantVariable,
        ConstDictVariable,
        GradModeVariable,
        ListIteratorVariable,
        ListVariable,
        PythonModuleVariable,
        SkipFunctionVariable,
        StringFormatVariable,
        SymNodeVariable,
        TensorVariable,
        TorchInGraphFunctionVariable,
        UnspecializedNNModuleVariable,
        UserDefinedClassVariable,
        UserDefinedObjectVariable,
        UserFunctionVariable,
        VariableTracker,
        builder,
        object_protocol,
    )
    from torch._dynamo.variables import base as variables_base
    from torch._dynamo.variables import builtin as builtin_variables
    from torch._dynamo.variables import misc as misc_variables
    from torch._dynamo.variables.builder import GraphArg, VariableBuilder, wrap_fx_proxy
    from torch._dynamo.variables.builtin import GetAttrBuiltinVariable, SetAttrBuiltinVariable
    from torch._dynamo.variables.dicts import DictItemsVariable
    from torch._dynamo.variables.functions import (
        LocalGeneratorObjectVariable,
        NestedUserFunctionVariable,
        PolyfilledFunctionVariable,
        WrapperUserFunctionVariable,
    )
    from torch._dynamo.variables.hashable import HashableTracker
    from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
    from torch._dynamo.variables.invoke_subgraph import InvokeSubgraphHigherOrderVariable
    from torch._dynamo.variables.lists import BaseListVariable, RangeVariable
    from torch._dynamo.variables.misc import (
        AutogradFunctionVariable,
        GetAttrVariable,
        SuperVariable,
    )
    from torch._dynamo.variables.sets import SetVariable
    from torch._functorch import config as functorch_config
    from torch._guards import CompileId
    from torch._prims_common import is_contiguous_or_false
    from torch.utils._sympy.printers import PythonPrinter

    function_handlers = TorchInGraphFunctionVariable._get_handlers
    debug_get_cache_entry_list = eval_frame._debug_get_cache_entry_list
    foreach_lerp_, foreach_pow = torch._foreach_lerp_, torch._foreach_pow
    nonrecursive_disable_code = decorators._nonrecursive_disable_wrapper_code
    DynamoContext = eval_frame._TorchDynamoContext
    get_eval_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
    OptimizeContext = eval_frame.OptimizeContext
    OptimizedModule = eval_frame.OptimizedModule
    dict_version = torch._C._dynamo.guards.dict_version
    assert_async = torch._assert_async
    new_cache_region = eval_frame._next_isolate_recompiles_id.__next__
    shape_as_tensor = torch._shape_as_tensor
    mark_static_address = torch._dynamo.mark_static_address
    # From torch 2.14 on, a `ContextVar` has a class of its own.
    ContextVarVariable = getattr(misc_variables, "ContextVarVariable", UserDefinedObjectVariable)
    # It has its new name from torch 2.14 on.
    truth_of = vars(object_protocol).get("generic_is_true") or object_protocol.generic_bool
    is_make_fx_tracing = torch.nn.modules.activation._is_make_fx_tracing
    # Every spelling that Dynamo answers with True.
    IS_COMPILING = (
        torch.compiler.is_compiling,
        torch.compiler.is_dynamo_compiling,
        torch._utils.is_compiling,
        external_utils.is_compiling,
    )
    pop_function_mode = torch._C._pop_torch_function_stack
    push_function_mode = torch._C._push_on_torch_function_stack
    count_function_modes = torch._C._len_torch_function_stack


def distributions_validate() -> bool:
    return torch.distributions.Distribution._validate_args


def has_ended(generator: Any) -> bool:
    inner = generator.inline_tracer
    if hasattr(inner, "frame_state"):  # from torch 2.14 on
        return inner.frame_state.name in ("FRAME_COMPLETED", "FRAME_CLEARED")
    return inner.generator_exhausted


def formatted(translator: Any, template: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    create: Any = StringFormatVariable.create
    leading = [translator] if "tx" in inspect.signature(create).parameters else []
    return create(*leading, template, args, kwargs)


def innermost_compiled_call() -> Any:
    """What compiles the frames of the nearest compiled function on the stack, if there is one."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name == "compile_wrapper" and frame.f_globals is vars(eval_frame):
            return eval_frame._stance.backend or frame.f_locals["callback"]
        frame = frame.f_back
    return None


def always_run(code: CodeType, instead_of: CodeType) -> ConvertFrameReturn:
    """Has Dynamo run `code` in place of another, for this backend and with no guard."""
    input_codes.add(instead_of)  # so that `torch.compiler.reset` forgets it
    guards: Any = GuardManagerWrapper()
    guards.global_scope, guards.closure_vars = {"G": {}}, {}  # another backend reads them
    guards.finalize()
    return wrap_guarded_code(
        GuardedCode(code, guards, CompileId(frame_id=None, frame_compile_id=None))
    )


def size_hint(size: Any) -> float:
    """Its value in the call that is being traced, without a guard. Infinity if data decides it."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return float("inf") if hint is None else hint


def return_call_if_none(codegen: Any, function: str, code: CodeType) -> None:
    """Emits `if top is None: return function(*cells, *parameters)`, for a frame of `code`."""
    starred = sum(bool(code.co_flags & f) for f in (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS))
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]
    jump = next(n for n in ("POP_JUMP_FORWARD_IF_FALSE", "POP_JUMP_IF_FALSE") if n in dis.opmap)
    go_on = create_instruction("NOP")
    codegen.extend_output(
        [
            *(create_dup_top(), codegen.create_load_const(None)),
            *(create_instruction("IS_OP", arg=0), create_instruction(jump, target=go_on)),
            create_instruction("POP_TOP"),
            *codegen.load_function_name(function, True),
            *map(codegen.create_load_closure, code.co_freevars),
            *(
                (codegen.create_load_deref if name in code.co_cellvars else codegen.create_load)(
                    name
                )
                for name in parameters
            ),
            *create_call_function(len(code.co_freevars) + len(parameters), False),
            *(create_instruction("RETURN_VALUE"), go_on),
        ]
    )


def formula_of(size: torch.SymInt) -> tuple[str, list[Any]]:
    """The text of a function that computes a symbolic size, and the sources of its arguments."""
    expression, known = size.node.expr, size.node.shape_env.var_to_sources
    symbols = sorted(expression.free_symbols, key=str)
    text = f"lambda {', '.join(map(str, symbols))}: {PythonPrinter().doprint(expression)}"
    return text, [(known.get(symbol) or [None])[0] for symbol in symbols]


def keys_of_modes() -> list[tuple[Any, bool, bool]]:
    """Whether this thread includes, and excludes, the dispatch keys of autocast and inference."""
    names = ("AutocastCPU", "ADInplaceOrView", "AutogradFunctionality", "AutogradOther")
    included = torch._C._dispatch_tls_is_dispatch_key_included
    excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
    keys = (getattr(torch.DispatchKey, name) for name in (*names, "AutogradNestedTensor"))
    return [(key, included(key), excluded(key)) for key in keys]


def set_keys_of_modes(keys: list[tuple[Any, bool, bool]]) -> None:
    for key, is_included, is_excluded in keys:
        torch._C._dispatch_tls_set_dispatch_key_included(key, is_included)
        torch._C._dispatch_tls_set_dispatch_key_excluded(key, is_excluded)


def has_default_stance() -> bool:
    return eval_frame._stance.stance == "default" and eval_frame._stance.backend is None


def raised_error(translator: Any) -> Any:
    errors = translator.exn_vt_stack  # The method has its new name from torch 2.14 on.
    return (getattr(errors, "get_raised_exception", None) or errors.get_current_exception)()
