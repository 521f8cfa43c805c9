"""Where a tensor's elements lie, as far as that may decide eager's order of additions."""

from __future__ import annotations

import math
import mmap
from typing import NamedTuple

import torch
from torch import Tensor

from inductor_safe.tensors.overlap import may_overlap

ALIGNMENT = 64
# Tuning fills no more than a piece of an operand that is larger than this.
LARGE_BYTES, PIECES = 48 << 20, 4


class Placement(NamedTuple):
    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int = 0  # in bytes

    @classmethod
    def of(cls, tensor: Tensor) -> Placement:
        where = tensor.data_ptr() % ALIGNMENT
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), where)

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def span(self) -> int:
        return 1 + sum((n - 1) * step for n, step in zip(self.sizes, self.strides, strict=True))

    @property
    def nbytes(self) -> int:
        return self.span * self.dtype.itemsize

    @property
    def is_large(self) -> bool:
        return self.nbytes > LARGE_BYTES

    @property
    def is_contiguous(self) -> bool:
        sizes = self.sizes
        return all(
            sizes[d] == 1 or s == math.prod(sizes[d + 1 :]) for d, s in enumerate(self.strides)
        )

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, with 0 for a dimension that is one element long."""
        return tuple(s if n > 1 else 0 for n, s in zip(self.sizes, self.strides, strict=True))

    def overlaps(self, first_dim: int) -> bool:
        """Whether elements share memory. A dimension before `first_dim` may be expanded."""
        dims = enumerate(zip(self.strides, self.sizes, strict=True))
        return may_overlap(dim for d, dim in dims if d >= first_dim or dim[0])

    def empty(self) -> Tensor:
        if not self.misalignment:
            return torch.empty_strided(self.sizes, self.strides, dtype=self.dtype, device="cpu")
        return self._in(torch.UntypedStorage(self.nbytes + ALIGNMENT, device="cpu"))

    def zeros(self) -> Tensor:
        """Its pages cost no memory until they are written."""
        pages = mmap.mmap(-1, self.nbytes + ALIGNMENT, flags=mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_NOHUGEPAGE"):  # or a write would take megabytes around it
            pages.madvise(mmap.MADV_NOHUGEPAGE)
        return self._in(torch.frombuffer(pages, dtype=torch.uint8).untyped_storage())

    def _in(self, memory: torch.UntypedStorage) -> Tensor:
        """Weights that are mapped from a file may start at any byte."""
        shifted = memory[(self.misalignment - memory.data_ptr()) % ALIGNMENT :]
        tensor = torch.empty(0, dtype=self.dtype, device="cpu")
        return tensor.set_(shifted, 0, self.sizes, self.strides)


def unexpanded(tensor: Tensor) -> Tensor:
    sizes = [size if step else 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(sizes, tensor.stride())
