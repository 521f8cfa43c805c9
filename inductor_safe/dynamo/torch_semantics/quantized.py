"""The dynamic int8 modules of `torch.ao`, at which Dynamo would cut the graph."""

from __future__ import annotations

import re
import warnings
from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    GraphArg,
    TensorVariable,
    TorchInGraphFunctionVariable,
    wrap_fx_proxy,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import can_guard, guard_that
from inductor_safe.dynamo.patching import before
from inductor_safe.dynamo.remedies import notes
from inductor_safe.tensors.packed import PACKED_LINEAR_OPS, features_of, packed_linear


def _call_with_packed_weights(function: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    op = getattr(function.value, "overloadpacket", function.value)
    if getattr(op, "_qualified_op_name", None) not in PACKED_LINEAR_OPS or len(args) < 2:
        return None
    x, packed, *rest = (argument.realize() for argument in args)
    features = features_of(getattr(packed, "value", None))
    is_constant = all(value.is_python_constant() for value in (*rest, *kwargs.values()))
    is_plain = type(x) is TensorVariable and not (x.requires_grad and torch.is_grad_enabled())
    is_outermost = translator.output.is_root_tracer()
    if not (features and is_constant and is_plain and is_outermost and can_guard(packed.source)):
        return None
    operands = op.__name__, features, x.as_proxy(), _input_for(translator, packed, features)
    proxy = translator.output.create_proxy(
        "call_function",
        packed_linear,
        (*operands, *(value.as_python_constant() for value in rest)),
        {name: value.as_python_constant() for name, value in kwargs.items()},
    )
    return wrap_fx_proxy(translator, proxy)


def _input_for(translator: Any, packed: Any, features: int) -> Any:
    """An input, so that the graph serves other weights too. Its example is None."""
    inputs: dict[Any, Any] = notes("packed weights", dict)
    if (source := packed.source) not in inputs:
        text = f"packed weights with {features} features"
        guard_that(source, lambda value: features_of(value) == features, text)
        name = re.sub(r"\W+", "_", source.name)
        inputs[source] = translator.output.root_tracer.create_graph_input(
            name, None, None, source=source
        )
        inputs[source].node.meta["grapharg"] = GraphArg(source, None, False, None, is_tensor=False)
    return inputs[source]


@construct(
    "A module from `torch.ao.quantization.quantize_dynamic` passes its weights as an object that "
    "Dynamo cannot put into a graph.",
    Remedy.TRACE,
    before(TorchInGraphFunctionVariable, "call_function", _call_with_packed_weights),
)
def packed_weights(wrap: Any) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they are deprecated
        model = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(4, 3)))
    return wrap(lambda x: model(x) * 2, fullgraph=True)(torch.randn(2, 4))
