"""Saves page faults, by asking Linux for huge pages and by keeping freed memory at hand.

Fresh memory faults once for each page that is written, which on a large tensor takes longer than
most kernels do. Every byte of these results is written at once, so larger pages waste nothing.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
from collections.abc import Callable

import torch
from torch import Tensor

from inductor_safe.decisions import log

HUGE_PAGE = 2 * 2**20
# From this size on, a tensor spans a whole huge page wherever it starts.
FEWEST_BYTES = 2 * HUGE_PAGE
_RESULTS_KEPT, _LARGEST_THRESHOLD = 8, 31 * 2**20


@functools.cache
def _advise() -> Callable[[int, int], int] | None:
    advice = getattr(mmap, "MADV_HUGEPAGE", None)
    if advice is None:
        return None
    madvise = ctypes.PyDLL(None, use_errno=True).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return lambda start, length: madvise(start, length, advice)


def in_huge_pages(fresh: Tensor) -> Tensor:
    """`fresh`, a dense tensor that nothing has written to yet."""
    address = fresh.data_ptr()
    start, end = address + -address % HUGE_PAGE, (address + fresh.nbytes) // HUGE_PAGE * HUGE_PAGE
    advise = _advise()
    if advise and start < end and advise(start, end - start):
        log.debug("the system gives no huge pages: errno %d", ctypes.get_errno())
    return fresh


@functools.cache
def _libc() -> ctypes.PyDLL:
    """A block from torch's own allocator would show in a profile of memory."""
    libc = ctypes.PyDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    return libc


def keep_room_for(nbytes: int) -> None:
    """Lets the heap keep a few results of this size between calls, rather than fault them in anew.

    glibc gives freed memory back beyond twice the largest mapped block that it has seen freed; see
    `M_MMAP_THRESHOLD` in mallopt(3). This frees such a block, whose pages are never touched.
    """
    libc, size = _libc(), min(_RESULTS_KEPT * nbytes // 2, _LARGEST_THRESHOLD)
    libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(size))))


def embedding_gradient(
    grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool
) -> Tensor:
    """`embedding_dense_backward` takes no `out`, so it is run on the rows in use alone."""
    aten_op = torch.ops.aten.embedding_dense_backward.default
    used, places = indices.unique(return_inverse=True)
    if not 0 < 4 * len(used) <= rows or used[0] < 0 or used[-1] >= rows:
        return aten_op(grad, indices, rows, padding, by_frequency)
    sums = aten_op(grad, places, len(used), -1, by_frequency)
    table = in_huge_pages(sums.new_empty(rows, sums.shape[1])).zero_()
    table.index_copy_(0, used.long(), sums)
    if 0 <= padding < rows:
        table[padding].zero_()
    return table
