"""Finds the products of a plan that can share a pass, and the kernel that can run inside it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch.fx import Node

from inductor_safe.engines.native.codegen.transposes import transposed_for
from inductor_safe.engines.native.lowering.plan import KernelStep, Plan
from inductor_safe.engines.native.products.passes import MOST_JOBS
from inductor_safe.engines.native.products.spotting import Spotted, spot
from inductor_safe.ir.expr import Load, walk
from inductor_safe.ir.index import position_among
from inductor_safe.ir.nest import LoopKind
from inductor_safe.selection.tensors import Tensors


@dataclass
class Joined:
    products: dict[Node, Spotted] = field(default_factory=dict)
    follower: KernelStep | None = None


def joined_steps(plan: Plan, freezing: bool) -> Iterator[KernelStep | Node | Joined]:
    """The plan's steps in their order. Each product that is worth tuning is in a `Joined`."""
    tensors, joined = plan.tensors, Joined()
    for step in plan.steps:
        product = spot(step, tensors, freezing) if isinstance(step, Node) else None
        if isinstance(step, KernelStep) and joined.products and _can_follow(step, joined, tensors):
            yield Joined(joined.products, step)
            joined = Joined()
            continue
        if joined.products and not (product and _can_join(product, joined, tensors)):
            yield joined
            joined = Joined()
        if isinstance(step, Node) and product:
            joined.products[step] = product
        else:
            yield step
    if joined.products:
        yield joined


def _roots(product: Spotted, tensors: Tensors) -> set[Node]:
    return {tensors.root(operand) for operand in product.operands if operand is not None}


def _can_join(product: Spotted, joined: Joined, tensors: Tensors) -> bool:
    """Besides the input that they share, they read only the graph's own, so none lives longer."""
    products = [*joined.products.values(), product]
    roots = [_roots(each, tensors) for each in products]
    shared = set.intersection(*roots)
    return (
        len(products) <= MOST_JOBS
        and bool(shared)
        and all(root.op == "placeholder" for root in set.union(*roots) - shared)
        and product.site.dtype == products[0].site.dtype
    )


def _can_follow(step: KernelStep, joined: Joined, tensors: Tensors) -> bool:
    """Whether each piece of the kernel needs the same piece of the products, and replaces it.

    So the kernel takes no memory while the operands are alive, and if anything declines halfway,
    only the products have to be computed again.
    """
    kernel = step.kernel
    if kernel.domain.sweep != LoopKind.FLAT or kernel.checks or kernel.outputs:
        return False
    names = {node.name for node in joined.products}
    if any(store.buffer not in names for store in kernel.stores):
        return False
    storages = {tensors.storage(node) for node in joined.products}
    if any(tensors.storages(leaf) & storages for leaf in step.leaves if leaf.name not in names):
        return False
    layouts = map(tensors.known_layout, joined.products)
    if not all(x.is_dense and x.numel == kernel.domain.elements for x in layouts):
        return False
    in_step = position_among(kernel.domain.elements)
    loads = [x for x in walk(kernel.roots) if isinstance(x, Load) and x.buffer in names]
    return (
        all(load.index == in_step and not load.args for load in loads)
        and all(store.index == in_step for store in kernel.stores)
        and transposed_for(kernel, tensors.hints) is None
    )
