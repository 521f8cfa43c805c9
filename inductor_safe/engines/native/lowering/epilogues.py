"""Finds the kernels that can run inside a tuned call, on each piece of its result."""

from __future__ import annotations

from torch.fx import Node

from inductor_safe.engines.native.codegen.transposes import transposed_for
from inductor_safe.engines.native.lowering.plan import KernelStep, Plan
from inductor_safe.ir.expr import Load, walk
from inductor_safe.ir.index import position_among
from inductor_safe.ir.nest import LoopKind


def is_epilogue(step: KernelStep, call: Node, plan: Plan) -> bool:
    """Whether each piece of the kernel needs the same piece of the call's result, and replaces it.

    So the kernel takes no memory while the operands are alive, and if anything declines halfway,
    only the call has to be made again.
    """
    kernel, tensors, layout = step.kernel, plan.tensors, plan.tensors.layout(call)
    if kernel.domain.sweep != LoopKind.FLAT or kernel.checks or kernel.outputs:
        return False
    if layout is None or not layout.is_dense or layout.numel != kernel.domain.elements:
        return False
    if any(tensors.storage(call) in tensors.storages(x) for x in step.leaves if x is not call):
        return False
    in_step = position_among(kernel.domain.elements)
    loads = [x for x in walk(kernel.roots) if isinstance(x, Load) and x.buffer == call.name]
    return (
        all(load.index == in_step and not load.args for load in loads)
        and all(store.buffer == call.name and store.index == in_step for store in kernel.stores)
        and transposed_for(kernel, tensors.hints) is None
    )
