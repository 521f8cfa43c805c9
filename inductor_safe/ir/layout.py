"""Where a tensor's elements lie, and the way between positions, indices and offsets."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from inductor_safe.ir.index import ZERO, Index, position_among, split_constant
from inductor_safe.ir.sizes import Size, exact_quotient, product, surely_less, tidy


@dataclass(frozen=True)
class Layout:
    dtype: torch.dtype
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    # The dimensions longer than 1, from the largest stride to the smallest.
    order: tuple[int, ...]
    # Counted from the first element of the tensor that this one is a view of.
    offset: Size = 0

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @functools.cached_property
    def numel(self) -> Size:
        return product(self.sizes)

    @functools.cached_property
    def span(self) -> Size:
        """How many elements lie from the first to the last."""
        return tidy(1 + sum((self.sizes[d] - 1) * self.strides[d] for d in self.order))

    def is_dense_over(self, dims: Sequence[int]) -> bool:
        """Whether `dims`, outermost first, fill a stretch of memory with no gap."""
        expected: Size = 1
        for d in reversed(dims):
            if self.strides[d] != expected:
                return False
            expected = tidy(expected * self.sizes[d])
        return True

    @functools.cached_property
    def is_dense(self) -> bool:
        return self.is_dense_over(self.order)

    @property
    def is_contiguous(self) -> bool:
        return self.is_dense and list(self.order) == sorted(self.order)

    @property
    def is_overlap_free(self) -> bool:
        reach: Size = 0
        for d in reversed(self.order):
            if not (self.is_dense or surely_less(reach, self.strides[d])):
                return False
            reach = reach + (self.sizes[d] - 1) * self.strides[d]
        return True

    def split(self, position: Index, dims: Sequence[int]) -> tuple[Index, ...]:
        """The index of element `position`, counting over `dims` with the last one fastest."""
        index = [ZERO] * self.rank
        inner: Size = 1
        for d in reversed(dims):
            count = position // inner
            inner = tidy(inner * self.sizes[d])
            index[d] = count if d == dims[0] else count - (position // inner) * self.sizes[d]
        return tuple(index)

    @functools.cached_property
    def own_index(self) -> tuple[Index, ...]:
        """The index in a loop that follows this tensor through memory."""
        return self.split(position_among(self.numel), self.order)

    def offset_of(self, index: Sequence[Index]) -> Index:
        return sum((index[d] * self.strides[d] for d in self.order), Index(constant=self.offset))

    def index_in(self, base: Layout, index: Sequence[Index]) -> tuple[Index, ...]:
        """The index in dense `base` of this view's element at `index`."""
        found = [ZERO] * base.rank
        outer = ZERO
        for d in base.order:
            count = self._whole_strides(index, base.strides[d])
            found[d] = count - outer * base.sizes[d]
            outer = count
        return tuple(found)

    def _whole_strides(self, index: Sequence[Index], stride: Size) -> Index:
        """`offset_of(index) // stride`, using that each index is less than its size."""
        times, left = split_constant(self.offset, stride)
        whole, rest, reach = Index(constant=times), Index(constant=left), left
        for d in self.order:
            times = exact_quotient(self.strides[d], stride)
            if times is None:
                rest += index[d] * self.strides[d]
                reach = reach + (self.sizes[d] - 1) * self.strides[d]
            else:
                whole += index[d] * times
        return whole if surely_less(reach, stride) else whole + rest // stride
