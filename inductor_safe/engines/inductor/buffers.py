"""The tensors of a segment in Inductor's IR, each laid out as eager lays it out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from inductor_safe.compat.inductor import OrderedSet, V, ir
from inductor_safe.engines.inductor.elements import Element
from inductor_safe.ir.expr import BlockCall, cost, walk
from inductor_safe.ir.layout import Layout
from inductor_safe.ir.sizes import Size

CPU = torch.device("cpu")


def symbolic(sizes: Sequence[Size]) -> list[sympy.Expr]:
    return [sympy.sympify(size) for size in sizes]


def fixed(layout: Layout) -> Any:
    place = symbolic(layout.sizes), symbolic(layout.strides), sympy.sympify(layout.offset)
    return ir.FixedLayout(CPU, layout.dtype, *place)


def contiguous(dtype: torch.dtype, sizes: Sequence[Size]) -> Layout:
    strides = [sympy.expand(sympy.prod(sizes[d + 1 :])) for d in range(len(sizes))]
    plain = tuple(int(step) if step.is_Integer else step for step in strides)
    return Layout(dtype, tuple(sizes), plain, tuple(d for d, n in enumerate(sizes) if n != 1))


class EagerStorage(ir.StorageBox):
    """Whenever Inductor decides to store this value, it gets eager's strides."""

    eager_layout: Layout

    def realize(self) -> str | None:
        name = super().realize()
        buffer: Any = self.data
        if isinstance(buffer.layout, ir.FlexibleLayout):
            buffer.layout = fixed(self.eager_layout)
        return name


@dataclass(frozen=True)
class ValueAtRead:
    """A value at one point of the program. One that is stored later is still computed here."""

    layout: Layout
    name: str | None
    element: Callable[[Sequence[sympy.Expr]], Any]
    # Of a value that is not stored, with all that is computed in its place:
    cost: int = 0
    has_tiles: bool = False
    reads: frozenset[str] = frozenset()
    origins: tuple[torch.fx.Node, ...] = ()


class Value:
    def __init__(self, storage: Any, layout: Layout, unstored: ValueAtRead | None = None) -> None:
        self.storage, self.layout, self._unstored = storage, layout, unstored

    @classmethod
    def in_buffer(cls, buffer: Any, layout: Layout) -> Value:
        return cls(ir.StorageBox(buffer), layout)

    @classmethod
    def computed(cls, element: Element, layout: Layout, loops: Any, **fields: Any) -> Value:
        """`loops` is Inductor's `Pointwise` or `Reduction`."""
        sources: list[Any] = list(element.sources.values())
        origins = OrderedSet([*(op for x in sources for op in x.origins), V.graph.current_node])
        with ir.IRNode.current_origins(origins):
            ranges = symbolic(layout.sizes)
            made = loops(device=CPU, dtype=layout.dtype, inner_fn=element, ranges=ranges, **fields)
            storage = EagerStorage(made)
        storage.eager_layout = layout
        unstored = ValueAtRead(
            layout,
            None,
            element,
            cost=cost([element.value]) + sum(x.cost - 1 for x in sources if not x.name),
            has_tiles=any(x.has_tiles for x in sources)
            or any(isinstance(part, BlockCall) for part in walk([element.value])),
            reads=frozenset().union(*(x.reads for x in sources)),
            origins=tuple(origins),
        )
        return cls(storage, layout, unstored)

    @property
    def now(self) -> ValueAtRead:
        if self._unstored and not ir.IRNode.is_realized_node(self.storage.data):
            return self._unstored
        name = self.storage.get_name()
        return ValueAtRead(self.layout, name, self.storage.make_loader(), reads=frozenset({name}))

    def stored(self) -> Value:
        self.storage.realize()
        return self

    def view(self, layout: Any) -> Any:
        """The stored value as Inductor's calls and outputs take it, with a `FixedLayout`."""
        buffer = self.stored().storage.data
        is_whole = buffer.get_layout() == layout
        return self.storage if is_whole else ir.ReinterpretView(data=self.storage, layout=layout)
