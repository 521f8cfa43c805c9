"""Private names of Dynamo."""

# ruff: noqa: F401

from __future__ import annotations

from inductor_safe.compat import required_of_torch

with required_of_torch():
    # They register the Python forms of composite ops.
    import torch._decomp.decompositions
    import torch._refs
    from torch._dynamo import (
        config,
        eval_frame,
        external_utils,
        lookup_backend,
        output_graph,
        pgo,
        utils,
    )
    from torch._dynamo.convert_frame import CatchErrorsWrapper
    from torch._dynamo.exc import (
        BackendCompilerFailed,
        RestartAnalysis,
        SpeculationRestartAnalysis,
        TorchDynamoException,
        UncapturedHigherOrderOpError,
        Unsupported,
        raise_observed_exception,
        unimplemented,
    )
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.side_effects import SideEffects
    from torch._dynamo.source import ConstantSource
    from torch._dynamo.symbolic_convert import InliningInstructionTranslator, InstructionTranslator
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
    from torch._dynamo.utils import counters
    from torch._dynamo.variables import (
        BuiltinVariable,
        ConstantVariable,
        SkipFunctionVariable,
        SymNodeVariable,
        TensorVariable,
        TorchInGraphFunctionVariable,
    )
    from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
    from torch._functorch import config as functorch_config

    function_handlers = TorchInGraphFunctionVariable._get_handlers
    debug_get_cache_entry_list = eval_frame._debug_get_cache_entry_list
    foreach_lerp_, foreach_pow = torch._foreach_lerp_, torch._foreach_pow
