"""ATen's own kernels, as calls in Inductor's wrapper, on tensors with eager's strides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from inductor_safe.compat.core import tree_flatten, tree_unflatten
from inductor_safe.compat.inductor import V, ir, ops_with_shims
from inductor_safe.engines.inductor.boxed import boxed_call
from inductor_safe.engines.inductor.buffers import CPU
from inductor_safe.engines.python_wrapper import TAKE_OUT
from inductor_safe.selection.tensors import schema_of


class Embedded(NamedTuple):
    """A plan that a package tries before ATen."""

    name: str | None
    operands: Sequence[int | None]  # the place of each among the call's flattened arguments
    widens: bool  # then ATen needs the second operand in the dtype of the first


class AtenKernel(ir.FallbackKernel):
    """In C++ it goes through the op's C shim if that is faithful, and else to the dispatcher."""

    embedded: Embedded | None = None

    def codegen(self, wrapper: Any) -> None:
        args, kwargs = self.unflatten_args(self.inputs, self.constant_args)
        is_plain = not self.embedded and _fits_a_shim(self.op_overload, args, kwargs)
        if not V.graph.cpp_wrapper or is_plain:
            return super().codegen(wrapper)
        leaves, widened = tree_flatten((args, kwargs))[0], {}
        if self.embedded and self.embedded.widens:
            left, right = (leaves[k] for k in self.embedded.operands[:2] if k is not None)
            both = ", ".join(map(wrapper.boxed_argument, (right, left)))
            widened[id(right)] = f"safe::widened({both})"
        variable = lambda x: widened.get(id(x)) or wrapper.boxed_argument(x)  # noqa: E731
        call = boxed_call(self.op_overload, args, kwargs, variable)
        if self.embedded and self.embedded.name:
            places = self.embedded.operands
            given = ("nullptr" if k is None else wrapper.boxed_argument(leaves[k]) for k in places)
            ours = f"{self.embedded.name}.run({self.get_name()}, {{{', '.join(given)}}})"
            wrapper.writeline(f"safe::Results {self.get_name()};")
            wrapper.writeline(f"if (!(is_tuned && {ours})) safe::take({self.get_name()}, {call});")
        else:
            wrapper.writeline(f"const auto {self.get_name()} = {call};")
        for k, output in enumerate(self.outputs):
            if output is not None:
                handle = f"safe::handle_of({self.get_name()}, {k})"
                wrapper.writeline(f"RAIIAtenTensorHandle {output.get_name()}({handle});")
        wrapper.writeline(f"{self.get_name()}.forget();")


def _fits_a_shim(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """A shim takes every Scalar as a double, and has no wrapped numbers for Tensor arguments."""
    schema = op._schema
    if str(op) not in ops_with_shims or schema.is_mutable:
        return False
    given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
    for argument in schema.arguments:
        kind, value = str(argument.type), given.get(argument.name)
        is_number = not isinstance(value, (ir.IRNode, list, tuple, type(None)))
        is_special = isinstance(value, float) and not abs(value) < float("inf")
        if "number" in kind or ("Tensor" in kind and is_number) or is_special:
            return False
    return all(str(result.type) == "Tensor" for result in schema.returns)


def call_aten(
    node: Node, args: Any, kwargs: Any, layouts: Sequence[Any], embedded: Embedded | None
) -> list[Any]:
    """The buffer of each result that has a layout. Unlike Inductor, this trusts the trace."""
    op: Any = node.target
    is_single = torch.is_tensor(node.meta.get("val"))
    is_plain = not kwargs and is_single and layouts[0].dtype.is_floating_point
    # So Inductor can plan their memory. Their C shims come only in this form.
    if op in TAKE_OUT and is_plain and layouts[0].is_contiguous() and not embedded:
        name = op.overloadpacket.__name__
        scales = {"beta": 1, "alpha": 1} if len(args) == 3 else {}
        return [
            ir.ExternKernelOut(
                layouts[0],
                args,
                kwargs=scales,
                python_kernel_name=f"torch.ops.aten.{name}.out",  # `torch.mm` can be replaced
                cpp_kernel_name=f"at::{name}_out",
                op_overload=op.overloadpacket.out,
            )
        ]
    leaves, structure = tree_flatten((args, kwargs))
    is_tensor = [isinstance(leaf, ir.IRNode) for leaf in leaves]

    def unflatten(tensors: Any, others: Any) -> Any:
        tensors, others = iter(tensors), iter(others)
        return tree_unflatten([next(tensors if yes else others) for yes in is_tensor], structure)

    kernel = AtenKernel(
        ir.MultiOutputLayout(device=CPU) if any(layouts) else ir.NoneLayout(device=CPU),
        op,
        [leaf for leaf in leaves if isinstance(leaf, ir.IRNode)],
        [leaf for leaf in leaves if not isinstance(leaf, ir.IRNode)],
        unflatten,
        dict(kwargs),
    )
    kernel.embedded = embedded
    kernel.outputs = [
        layout and ir.MultiOutput(layout, kernel, [] if is_single else [(list, k)])
        for k, layout in enumerate(layouts)
    ]
    # Only an op with one result surely keeps no other view of it.
    for output in filter(None, kernel.outputs) if len(schema_of(node).returns) > 1 else ():
        V.graph.never_reuse_buffers.add(output.get_name())
    return kernel.outputs
