"""Which of a kernel's tensors are worth fetching ahead of its loops.

A block goes through several stages, and the hardware's prefetcher stops while a stage touches no
tensor. Asking for the next block's lines keeps memory busy in the meantime.
"""

from __future__ import annotations

from inductor_safe.ir.expr import OnBlock, cost, walk
from inductor_safe.ir.nest import Kernel, LoopKind
from inductor_safe.ir.sizes import Hints, hint

# Anything smaller is likely to be in the cache already.
_FEWEST_BYTES = 256 * 1024
# One short loop runs far enough ahead by itself, while its tensors fit the last cache.
_MOST_SHORT_COST, _MOST_CACHED_BYTES = 24, 16 * 2**20


def _needs_no_help(kernel: Kernel, hints: Hints) -> bool:
    layouts = (*kernel.inputs.values(), *kernel.outputs.values())
    return (
        not any(isinstance(part, OnBlock) for part in walk(kernel.roots))
        and cost(kernel.roots) <= _MOST_SHORT_COST
        and sum(hint(x.numel, hints) * x.dtype.itemsize for x in layouts) <= _MOST_CACHED_BYTES
    )


def streamed_buffers(kernel: Kernel, hints: Hints) -> frozenset[str]:
    """The large tensors of which a sweep in order of memory visits a good part."""
    if kernel.domain.sweep in (LoopKind.COLUMNS, LoopKind.LAYERS) or _needs_no_help(kernel, hints):
        return frozenset()
    elements = hint(kernel.domain.elements, hints)
    return frozenset(
        name
        for name, layout in {**kernel.inputs, **kernel.outputs}.items()
        if _FEWEST_BYTES // layout.dtype.itemsize
        <= hint(layout.span, hints)
        <= 2 * min(elements, hint(layout.numel, hints))
    )
