"""A way to compute one problem, and the function that follows it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from inductor_safe.build import pages
from inductor_safe.compat import core, kernels
from inductor_safe.engines.native.products import frozen
from inductor_safe.engines.native.products.launch import (
    KernelPlan,
    Method,
    can_follow,
    kernel_for,
    panel_width,
    vector_lanes,
)
from inductor_safe.engines.native.products.problems import Placement, Problem, Rectangle
from inductor_safe.engines.native.products.summation import Order
from inductor_safe.host import environment
from inductor_safe.host.plain_eager import flushes_denormals

# Takes `left`, `right`, the bias and the tensor that owns frozen weights. None declines the call.
Runner = Callable[[Tensor, Tensor, Tensor | None, Tensor | None], Tensor | None]

_MOST_ROWS = {"dots": 4, "sweeps": 16, "ribbons": 112}


@dataclass(frozen=True)
class Recipe:
    out: Placement
    method: Method
    order: Order | None
    # Libraries sum the last rows or columns in other orders. These are then computed again.
    patches: tuple[tuple[Rectangle, Order], ...] = ()

    def __str__(self) -> str:
        text = f"{self.method}, adding in {self.order}" if self.order else str(self.method)
        return text + (", and in other orders at the edges" if self.patches else "")


def candidates(problem: Problem, out: Placement, order: Order | None) -> Iterator[Recipe]:
    """The short list that is worth timing."""
    if order:
        for method in _methods(problem, out):
            if can_follow(method, order):
                yield Recipe(out, method, order)
    if problem.is_frozen and _torch_packs(problem):
        yield Recipe(out, Method("packed by torch", prepacked=True), None)


def _methods(problem: Problem, out: Placement) -> Iterator[Method]:
    if problem.window:
        is_depthwise = problem.left.sizes[1] == 1 and problem.window.groups > 1
        yield from [Method("planes")] if is_depthwise else []
        yield Method()
        return
    whole = problem.geometry(out)
    for turned, geometry in ((False, whole), (True, whole.turned())):
        lies_in_pairs = geometry.left.across == 1 and geometry.left.line % 2 == 0
        if lies_in_pairs and problem.dtype == torch.bfloat16 and environment.has_bfloat16_pairs():
            yield Method("pairs", turned)
        if geometry.columns < 4:
            continue
        if geometry.rows <= _MOST_ROWS["dots"] and geometry.right.across == 1:
            yield Method("dots", turned)
        if geometry.rows <= _MOST_ROWS["sweeps"] and geometry.right.line == 1:
            yield Method("sweeps", turned)
        yield Method("tiles", turned)
    if problem.is_frozen and problem.dtype == torch.float32 and len(out.sizes) == 2:
        yield Method(prepacked=True)
        if vector_lanes() == 16 and whole.rows <= _MOST_ROWS["ribbons"]:
            yield Method("ribbons", prepacked=True)


def _torch_packs(problem: Problem) -> bool:
    if not torch.backends.mkldnn.is_available() or not core.get_mkldnn_enabled():
        return False
    if problem.window:
        return len(problem.left.sizes) == 4 and problem.dtype == torch.float32
    is_linear = problem.right.strides == (1, problem.right.sizes[0])
    has_plain_bias = not problem.bias or problem.bias.sizes == problem.right.sizes[1:]
    return is_linear and has_plain_bias and can_pack_linear(problem.dtype)


def can_pack_linear(dtype: torch.dtype) -> bool:
    """Eager multiplies float32 with MKL, and 16-bit floats with oneDNN if the CPU suits it."""
    if dtype == torch.float32:
        return bool(torch.backends.mkl.is_available())
    return environment.onednn_takes(dtype)


def runner(problem: Problem, recipe: Recipe) -> Runner:
    if recipe.order is None:
        return _packed_by_torch(problem)
    return OwnKernels(problem, recipe, recipe.order)


class OwnKernels:
    def __init__(self, problem: Problem, recipe: Recipe, order: Order) -> None:
        self._problem, self._order, self._method = problem, order, recipe.method
        self.kernel = kernel_for(problem.dtype)
        self._geometry = whole = problem.geometry(recipe.out)
        geometry = whole.turned() if recipe.method.turned else whole
        self.plan = KernelPlan(problem, geometry, recipe.method, order, problem.threads)
        self.patches = []
        for part, other in recipe.patches:
            within = whole.within(part, bool(problem.window))
            is_dots = within.rows <= _MOST_ROWS["dots"] and within.right.across == 1
            is_dots = is_dots and not problem.window and can_follow(Method("dots"), other)
            method = Method("dots" if is_dots else "tiles")
            self.patches.append(KernelPlan(problem, within, method, other, problem.threads))
        self._out = (recipe.out.sizes, recipe.out.strides, problem.dtype)
        self._is_large = recipe.out.span * problem.dtype.itemsize >= pages.FEWEST_BYTES
        # Every plain chain takes the terms as they come, so all such orders share one copy.
        turns = (order.lanes > 1 or order.swaps_pairs) and order
        self._form = (*problem.right[:2], recipe.method.route, turns)

    def __call__(
        self, left: Tensor, right: Tensor, bias: Tensor | None, owner: Tensor | None
    ) -> Tensor | None:
        if self._problem.window:
            left = left.contiguous()
        if (operands := self.operands(left, right, owner)) is None:
            return None
        out = self.new_result()
        if not self.kernel(self.plan.address, *operands, bias, out):
            return None
        for patch in self.patches:
            if not self.kernel(patch.address, left, right, bias, out):
                return None
        return out

    def operands(
        self, left: Tensor, right: Tensor, owner: Tensor | None
    ) -> tuple[Tensor, Tensor] | None:
        """As the plan takes them."""
        if self._method.prepacked:
            assert owner is not None
            if flushes_denormals():  # every kernel declines then, the one that packs too
                return None
            return left, frozen.packed(owner, right, self._form, self._pack)
        if self._problem.window:
            return left.contiguous(), right
        return (right, left) if self._method.turned else (left, right)

    def new_result(self) -> Tensor:
        out = core.empty_strided_cpu(*self._out)
        return pages.in_huge_pages(out) if self._is_large else out

    def _pack(self, right: Tensor) -> Tensor:
        geometry = self._geometry
        size = math.ceil(geometry.columns / panel_width()) * panel_width() * geometry.terms
        panels = pages.in_huge_pages(core.empty_strided_cpu((size,), (1,), torch.float32))
        method = Method("pack ribbons" if self._method.route == "ribbons" else "pack only")
        plan = KernelPlan(self._problem, geometry, method, self._order, 1)
        if not self.kernel(plan.address, right, right, None, panels):
            raise MemoryError("there is no memory left to pack frozen weights in")
        return panels


def _packed_by_torch(problem: Problem) -> Runner:
    window, rows = problem.window, problem.left.sizes[0]
    form = ("torch", problem.left[:2], problem.right[:2], window, problem.threads)

    def linear(
        left: Tensor, right: Tensor, bias: Tensor | None, owner: Tensor | None
    ) -> Tensor | None:
        assert owner is not None
        if not frozen.has_room(owner, right, form):
            return None
        pack = lambda view: kernels.pack_linear(view.detach().t(), rows)  # noqa: E731
        weights = frozen.packed(owner, right, form, pack)
        return kernels.packed_linear(left, weights, right.t(), bias)

    def convolution(
        left: Tensor, right: Tensor, bias: Tensor | None, owner: Tensor | None
    ) -> Tensor | None:
        assert owner is not None and window is not None
        if not frozen.has_room(owner, left, form):
            return None
        options = (window.padding, window.stride, window.dilation, window.groups)
        weights = frozen.packed(
            owner, left, form, functools.partial(_blocked, options, right.shape)
        )
        return torch.mkldnn_convolution(right, weights, bias, *options)

    return convolution if window else linear


def _blocked(options: tuple[object, ...], sizes: torch.Size, weights: Tensor) -> Tensor:
    return torch.ops.aten.mkldnn_reorder_conv2d_weight(
        weights.detach().to_mkldnn(), *options, sizes
    )
