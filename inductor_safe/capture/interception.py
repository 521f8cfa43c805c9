"""Which torch functions are not traced into, and why."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from inductor_safe.capture.aliasing import owner_of
from inductor_safe.capture.eager_calls import record_eager_call
from inductor_safe.capture.layouts import SYMBOLIC, hint, hints, is_symbolic
from inductor_safe.capture.plans import Policy
from inductor_safe.capture.recorder import Recorder
from inductor_safe.capture.refusal import Untraceable, raise_if_our_fault
from inductor_safe.capture.signature import Symbols
from inductor_safe.compat.core import (
    HigherOrderOperator,
    are_functorch_transforms_active,
    asks_subclasses,
    enable_python_dispatcher,
    select_conv_backend,
    tree_leaves,
)
from inductor_safe.host.plain_eager import plain_eager

log = logging.getLogger("inductor_safe")
aten = torch.ops.aten

# Composite functions, by name, whose C++ does something else when traced.
_NEVER_TRACED = frozenset(
    # They skip their checks on the values of an argument.
    {"one_hot", "quantile", "nanquantile", "cov", "ctc_loss", "istft"}
    # They choose between oneDNN and native cells, and keep a workspace that is no tensor.
    | {"lstm", "gru", "rnn_tanh", "rnn_relu"}
)

# Any function that reaches one of these is run by eager. Traced, norms, ranks and condition
# numbers ask them for the vectors as well, which takes another LAPACK routine.
_DECOMPOSITIONS = frozenset(
    {aten._linalg_svd.default, aten._linalg_eigh.default, aten.linalg_eig.default}
)

# So is any function that reaches one of these and is differentiated.
_TRACED_DERIVATIVE_DIFFERS = frozenset(
    # It assumes that there are zeros, and avoids the division.
    {aten.prod.default, aten.prod.dim_int, aten.cumprod.default, aten.cumprod_.default}
    # It multiplies by a mask instead of filling through it, which signs the zeros.
    | {aten.max.default, aten.min.default, aten.median.default, aten.nanmedian.default}
    # The fill value's gradient sums zeros too, and so in another order.
    | {aten.masked_fill.Tensor, aten.masked_fill_.Tensor}
    # It builds its result out of place, in another layout.
    | {aten.linalg_householder_product.default, aten.ormqr.default, aten.masked_select.default}
    # It takes the route for singular matrices, or does not reuse the factors.
    | {aten._linalg_det.default, aten._linalg_slogdet.default, aten._linalg_solve_ex.default}
)

_SCALAR_POWERS = frozenset({aten.pow.Tensor_Scalar, aten.pow.Scalar, aten.pow_.Scalar})

# Neither they nor their derivatives ask for the value of a scalar.
_BLIND_TO_FLOATS = frozenset(
    {"add", "sub", "mul", "div", "radd", "rsub", "rmul", "rdiv", "truediv", "rtruediv"}
    | {"lerp", "addcmul", "addcdiv"}
)


def _name_of(function: Any) -> str:
    # `aten.prod.dim_int` is named "prod.dim_int".
    return getattr(function, "__name__", type(function).__name__).partition(".")[0]


def _sizes_vary(arguments: list[Any]) -> bool:
    return any(
        is_symbolic(a) if isinstance(a, Tensor) else isinstance(a, SYMBOLIC) for a in arguments
    )


def _may_read_float(name: str, args: Any, kwargs: Any) -> bool:
    if name.strip("_") in _BLIND_TO_FLOATS:
        return False
    arguments = tree_leaves((args, kwargs))
    return all(any(isinstance(a, kind) for a in arguments) for kind in (Tensor, torch.SymFloat))


def _broadcasts_a_batch_of_one(arguments: list[Any]) -> bool:
    batches = {hint(a.shape[0]) for a in arguments if isinstance(a, Tensor) and a.dim() == 3}
    return 1 in batches and len(batches) > 1


def _has_another_layout(name: str, result: Any) -> bool:
    """Traced, `max_pool1d` pools in two dimensions. Eager's own kernel gives contiguous results."""
    if name != "max_pool1d" or result.requires_grad:
        return False
    sizes = hints(result.shape)
    return None in sizes or hints(result.stride()) != tuple(
        math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))
    )


def _is_depthwise_3x3(node: Node) -> bool:
    is_convolution = node.target is aten.convolution.default
    return is_convolution and hints(node.args[1].meta["val"].shape)[1:] == (1, 3, 3)  # type: ignore[union-attr]


@functools.cache
def _picks_winograd_without_gradients() -> bool:
    """As ATen does on a Mac. A compiled forward pass runs with gradients off, even in training."""
    with plain_eager():
        x, weight = (torch.zeros(n, m, 3, 3, dtype=torch.float32) for n, m in ((1, 2), (2, 1)))
        ones, zeros = [1, 1], [0, 0]
        backend = select_conv_backend(x, weight, None, ones, zeros, ones, False, zeros, 2, None)
    return "Winograd" in backend.name


class Interceptor(TorchFunctionMode):
    def __init__(self, recorder: Recorder, symbols: Symbols, policy: Policy) -> None:
        super().__init__()
        self.recorder, self.symbols, self.policy = recorder, symbols, policy
        self.fix_sizes: set[str] = set()  # the functions that turned a symbol into a constant

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(hasattr(kind, "__tensor_flatten__") for kind in types) and asks_subclasses():
            return NotImplemented  # The subclass comes back here with calls of its own.
        if self.recorder.is_paused:
            return func(*args, **kwargs)
        name = _name_of(func)
        needs_sizes = name == "interpolate" and _sizes_vary(tree_leaves((args, kwargs)))
        if needs_sizes or isinstance(func, HigherOrderOperator):
            return record_eager_call(self.recorder, name, func, args, kwargs, one_node=True)
        reads_float = self.policy.hides_floats and _may_read_float(name, args, kwargs)
        if not (reads_float or name in _NEVER_TRACED or name in self.policy.fix_sizes):
            last, fixed = self.recorder.last_node(), self.symbols.count_fixed_sizes()
            # Traced, the C++ of `matmul` drops a batch of one that eager keeps. Python's does not.
            broadcasts = _broadcasts_a_batch_of_one([*args, *kwargs.values()])
            try:
                with enable_python_dispatcher() if broadcasts else contextlib.nullcontext():
                    result = func(*args, **kwargs)
            except Exception as error:
                raise_if_our_fault(error)
                # Its C++ reads data, or needs concrete sizes. An error of the program's own is
                # raised again, by the second attempt or by eager at run time.
                log.debug("%s is left to eager, since tracing it raised %r", name, error)
            else:
                nodes = self.recorder.nodes_after(last)
                differs = any(self._differs_when_traced(node, broadcasts) for node in nodes)
                if not (differs or _has_another_layout(name, result)):
                    return result
            finally:
                if self.symbols.count_fixed_sizes() > fixed:
                    self.fix_sizes.add(name)
            self.recorder.forget_after(last)
        return record_eager_call(self.recorder, name, func, args, kwargs, one_node=False)

    def _require_known_offset(self, node: Node) -> None:
        """The derivative subtracts the operand's own offset, which a trace takes to be zero."""
        operand = node.all_input_nodes[0]
        has_offset = len(node.args) > 3 or node.kwargs.get("storage_offset") is not None
        is_differentiated = self.recorder.tensor_of[node].grad_fn is not None
        if has_offset and is_differentiated and owner_of(operand).op == "placeholder":
            raise Untraceable("it differentiates as_strided of an input, with a storage offset")

    def _differs_when_traced(self, node: Node, broadcasts: bool) -> bool:
        if node.target in _DECOMPOSITIONS:
            return True
        if broadcasts and node.target in (aten.mm.default, aten.bmm.default):
            # Eager's choice between them then depends on which operand a transform has wrapped.
            return are_functorch_transforms_active()
        if node.target in (aten.as_strided.default, aten.as_strided_copy.default):
            self._require_known_offset(node)
        # Some torch versions turn a symbolic exponent into a tensor to differentiate the power.
        has_varying_power = node.target in _SCALAR_POWERS and len(node.all_input_nodes) > 1
        is_suspect = has_varying_power or node.target in _TRACED_DERIVATIVE_DIFFERS
        is_suspect |= _is_depthwise_3x3(node) and _picks_winograd_without_gradients()
        if not (is_suspect and torch.is_grad_enabled()):
            return False
        is_fill = node.target in (aten.masked_fill.Tensor, aten.masked_fill_.Tensor)
        operands = node.all_input_nodes[-1:] if is_fill else node.all_input_nodes
        # Under `torch.func`, what requires a gradient is a wrapper that the recorder never sees.
        tensors = [self.recorder.tensor_of.get(operand) for operand in operands]
        return are_functorch_transforms_active() or any(
            tensor is not None and tensor.requires_grad for tensor in tensors
        )
