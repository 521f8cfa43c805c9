"""Private names of torch's dispatcher, autograd, fake tensors and symbolic sizes."""

# ruff: noqa: F401

from __future__ import annotations

import operator

import torch

from inductor_safe.compat import required_of_torch

# Private attributes that other modules read from torch's objects, by the class that has them.
ATTRIBUTES = {
    "Tensor": ("_base", "_cdata", "_is_view", "_post_accumulate_grad_hooks", "_version"),
    "UntypedStorage": ("_cdata",),
    "ops.aten.add.Tensor": ("_dispatch_cache", "_op_dk", "_opname", "_schema"),
    "ops.aten.add": ("_op", "_qualified_op_name"),
    "_C._FunctionBase": ("_raw_saved_tensors", "_sequence_nr", "maybe_clear_saved_tensors"),
    "autograd.function.BackwardCFunction": ("_register_hook_dict", "_set_sequence_nr"),
    "autograd.Function": ("boxed_grads_call",),
    "autograd.forward_ad": ("_current_level",),
}

with required_of_torch():
    from torch._dispatch.python import enable_python_dispatcher
    from torch._guards import TracingContext, tracing
    from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
    from torch._prims_common import is_non_overlapping_and_dense_or_false
    from torch._subclasses.fake_impls import fast_detach
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import (
        SYMPY_INTERP,
        DimDynamic,
        GuardOnDataDependentSymNode,
        ShapeEnv,
        guard_or_false,
        statically_known_true,
        sym_eq,
    )
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
    from torch.utils._sympy.printers import PythonPrinter

    # Modes and the dispatcher
    DisableAutocast = torch._C._DisableAutocast
    DisableFuncTorch = torch._C._DisableFuncTorch
    DisablePythonDispatcher = torch._C._DisablePythonDispatcher
    DisableTorchFunction = torch._C.DisableTorchFunction
    DispatchKey = torch._C.DispatchKey
    all_op_names = torch._C._dispatch_get_all_op_names
    all_schemas = torch._C._jit_get_all_schemas
    are_functorch_transforms_active = torch._C._are_functorch_transforms_active
    asks_subclasses = torch._C._is_torch_function_enabled
    count_dispatch_modes = torch._C._len_torch_dispatch_stack
    disable_current_modes = torch.utils._python_dispatch._disable_current_modes
    dispatch_dump = torch._C._dispatch_dump
    dispatch_library = torch._C._dispatch_library
    function_mode_stack = torch.overrides._get_current_function_mode_stack
    get_current_dispatch_mode = torch.utils._python_dispatch._get_current_dispatch_mode
    has_kernel_for = torch._C._dispatch_has_kernel_for_dispatch_key
    has_storage = torch._C._has_storage
    is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
    is_functorch_wrapped_tensor = torch._C._functorch.is_functorch_wrapped_tensor
    is_key_included = torch._C._dispatch_tls_is_dispatch_key_included
    parse_dispatch_key = torch._C._parse_dispatch_key
    python_registrations = torch.library._impls
    set_key_included = torch._C._dispatch_tls_set_dispatch_key_included

    # Settings
    get_mkldnn_enabled = torch._C._get_mkldnn_enabled
    set_deterministic_algorithms = torch._C._set_deterministic_algorithms
    set_grad_enabled = torch._C._set_grad_enabled
    set_mkldnn_enabled = torch._C._set_mkldnn_enabled

    select_conv_backend = torch._C._select_conv_backend

    # Tensors
    empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
    has_storage = torch._C._has_storage
    neg_view = torch._neg_view
    reinterpret_tensor = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
    set_conj = torch._C._set_conj
    set_neg = torch._C._set_neg
    storage_address = torch._C._storage_address  # type: ignore[attr-defined]

    # Autograd
    CreationMeta = torch._C._autograd.CreationMeta
    engine_run_backward = torch.autograd.graph._engine_run_backward
    current_graph_task_id = torch._C._current_graph_task_id
    exit_dual_level = torch._C._exit_dual_level
    is_checkpoint_valid = torch.autograd._is_checkpoint_valid
    will_engine_execute_node = torch._C._will_engine_execute_node
    get_creation_meta = torch._C._autograd._get_creation_meta
    get_current_graph_task_keep_graph = torch._C._autograd._get_current_graph_task_keep_graph
    get_sequence_nr = torch.autograd._get_sequence_nr
    top_saved_tensors_default_hooks = torch._C._autograd._top_saved_tensors_default_hooks
    unsafe_set_version_counter = torch._C._autograd._unsafe_set_version_counter

    # Where the Python bindings of ATen's ops live, by the name that generated code gives each.
    BINDINGS = {
        "torch._C._VariableFunctions": torch._C._VariableFunctions,
        "torch._C._nn": torch._C._nn,
        "torch._C.TensorBase": torch._C.TensorBase,
    }

    for _owner, _names in ATTRIBUTES.items():
        operator.attrgetter(*(f"{_owner}.{name}" for name in _names))(torch)


def dual_level() -> int:
    """The level of forward-mode differentiation, or -1 outside it."""
    return torch.autograd.forward_ad._current_level


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def in_function_transform() -> bool:
    return are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def has_leaf_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks) and tensor.is_leaf
