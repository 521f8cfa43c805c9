"""The microkernels. Each is one record here and one header in `codegen_templates/`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from inductor_safe.host import environment
from inductor_safe.kernels.orders.order import Order
from inductor_safe.kernels.orders.steps import Unit

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Microkernel:
    """Its entry is the function template `name` in the namespace of its family."""

    name: str
    family: str
    header: str
    dtypes: tuple[torch.dtype, ...]
    instruction_sets: tuple[str, ...]  # it needs one of these
    # Is it worth timing on this problem, and can it follow this order?
    applies: Callable[[Any, Any], bool]
    unit: Unit = "terms"
    packer: str | None = None  # the function that packs frozen weights for it
    entry: str | None = None  # if it is not `name`
    needless_with: str | None = None  # an instruction set that has a faster kernel for its orders

    @property
    def function(self) -> str:
        return f"{self.family}::{self.entry or self.name}"

    def takes(self, dtype: torch.dtype) -> bool:
        if environment.is_arm() and dtype != torch.float32:  # 16 bits have not been run there
            return False
        offered = environment.instruction_sets()
        can_run = dtype in self.dtypes and not offered.isdisjoint(self.instruction_sets)
        return can_run and self.needless_with not in offered


def _is_wide(shape: Any, order: Order) -> bool:
    return shape.columns >= 4 and not order.swaps_pairs


def _adds_pairs(shape: Any, order: Order) -> bool:
    is_even = all(length % 2 == 0 for share in order.blocks(shape.terms) for length in share)
    return order.swaps_pairs and order.lanes == 1 and order.fused and is_even


def _sums_in_lanes(shape: Any, order: Order) -> bool:
    in_lanes = order.lanes >= 4 and order.blocks(shape.terms) == [(shape.terms,)]
    fits = in_lanes and order.bias != "start" and order.head <= shape.terms
    return fits and shape.right.term == 1


def _is_dot(shape: Any, order: Order) -> bool:
    return _sums_in_lanes(shape, order) and shape.rows <= 4 and not order.swaps_pairs


def _has_pairs_in_lanes(shape: Any, order: Order) -> bool:
    return _sums_in_lanes(shape, order) and order.swaps_pairs and order.fused and order.lanes == 16


def _is_axpy(shape: Any, order: Order) -> bool:
    return shape.rows <= 16 and shape.right.line == 1


def _is_skinny(shape: Any, order: Order) -> bool:
    return shape.rows <= 16 and shape.right.term == 1


def _is_skinny_chain(shape: Any, order: Order) -> bool:
    is_chain = order.lanes == 1 and order.fused and not order.swaps_pairs
    return is_chain and _is_skinny(shape, order)


def _is_skinny_dot(shape: Any, order: Order) -> bool:
    return order.lanes == 4 and not order.fused and _is_dot(shape, order)


def _adds_skinny_pairs(shape: Any, order: Order) -> bool:
    return _adds_pairs(shape, order) and _is_skinny(shape, order)


def _has_few_rows(shape: Any, order: Order) -> bool:
    lies_in_rows = shape.left.term == 1 and shape.left.line != 1
    return shape.rows <= 112 and lies_in_rows and order.is_fused and order.lanes == 1


def _has_words_of(count: int) -> Callable[[Any, Any], bool]:
    return lambda problem, _: problem.terms % count == 0


def _takes_channels_as_lanes(problem: Any, order: Order) -> bool:
    is_chain = order.lanes == 1 and not order.head and order.is_fused and not order.swaps_pairs
    *blocks, _ = (length for share in order.blocks(problem.terms) for length in share)
    lanes = environment.register_bytes() // 4
    return is_chain and problem.fits_blocks and all(length % lanes == 0 for length in blocks)


def _decodes(problem: Any, _: Any) -> bool:
    return problem.queries <= 4 and problem.width % 16 == 0 and not problem.options.is_causal


def _needs_no_peeling(problem: Any, order: Any) -> bool:
    """Only `decode_attention` peels. Without it, an aligned call can still be ours."""
    is_float32 = problem.first.dtype == torch.float32
    return not (problem.peels(order) and is_float32 and _decodes(problem, order))


def _as_given(test: Callable[[Any, Order], bool]) -> Callable[[Any, Order], bool]:
    return lambda problem, order: test(problem.shape, order)


def _turned(test: Callable[[Any, Order], bool]) -> Callable[[Any, Order], bool]:
    return lambda problem, order: test(problem.shape.turned(), order)


def _frozen(test: Callable[[Any, Order], bool]) -> Callable[[Any, Order], bool]:
    return lambda problem, order: problem.can_pack and test(problem.shape, order)


def _swapping(
    family: str, entry: str, applies: Callable[[Any, Order], bool], unit: Unit = "swapped terms"
) -> Microkernel:
    """oneDNN imitates the instruction for bfloat16 pairs only with AVX-512."""
    name, header = (entry, _SWAPPED) if family == "matmul" else (f"{family}_{entry}", _WIDENED)
    return Microkernel(
        name, family, header, _BFLOAT16, ("avx512",), applies, unit,
        entry=entry, needless_with="avx512_bf16",
    )  # fmt: skip


_X86, _ANY, _BF16 = ("avx2",), ("avx2", "neon"), ("avx512_bf16",)
_FLOAT32, _BFLOAT16 = (torch.float32,), (torch.bfloat16,)
_GEMM, _PAIRS = "matmul/gemm.h", "matmul/gemm_bf16_dot.h"
_DOT, _AXPY, _TALL = "matmul/gemv_dot.h", "matmul/gemv_axpy.h", "matmul/gemm_packed_14x32.h"
_SKINNY, _WIDENED, _INTEGERS = "matmul/gemm_skinny.h", "matmul/widened.h", "matmul/gemm_int8.h"
_INT8, _VNNI, _SWAPPED = (torch.int8,), ("avx512_vnni",), "matmul/gemm_swapped.h"

MICROKERNELS = {kernel.name: kernel for kernel in (
    Microkernel("gemm", "matmul", _GEMM, FLOATS, _ANY, _as_given(_is_wide)),
    Microkernel("gemm_transposed", "matmul", _GEMM, FLOATS, _ANY, _turned(_is_wide)),
    Microkernel("gemm_packed", "matmul", _GEMM, _FLOAT32, _ANY, _frozen(_is_wide), packer="pack_panels", entry="gemm"),
    Microkernel("gemm_packed_14x32", "matmul", _TALL, _FLOAT32, ("avx512",), _frozen(_has_few_rows), packer="pack_panels"),
    Microkernel("gemm_bf16_dot", "matmul", _PAIRS, _BFLOAT16, _BF16, _as_given(_adds_pairs), "pairs"),
    Microkernel("gemm_bf16_dot_transposed", "matmul", _PAIRS, _BFLOAT16, _BF16, _turned(_adds_pairs), "pairs"),
    Microkernel("gemm_bf16_dot_packed", "matmul", _PAIRS, _BFLOAT16, _BF16, _frozen(_adds_pairs), "pairs", "pack_pairs", "gemm_bf16_dot"),
    Microkernel("gemm_bf16_dot_skinny", "matmul", _PAIRS, _BFLOAT16, _BF16, _as_given(_adds_skinny_pairs), "pairs"),
    _swapping("matmul", "gemm_swapped", _as_given(_adds_pairs)),
    _swapping("matmul", "gemm_swapped_transposed", _turned(_adds_pairs)),
    _swapping("matmul", "gemm_swapped_skinny", _as_given(_adds_skinny_pairs)),
    _swapping("matmul", "gemv_swapped", _as_given(_has_pairs_in_lanes), "lanes"),
    Microkernel("gemm_skinny", "matmul", _SKINNY, FLOATS, _X86, _as_given(_is_skinny_chain)),
    Microkernel("gemm_skinny_lanes", "matmul", _SKINNY, FLOATS, _X86, _as_given(_is_skinny_dot), "lanes", entry="gemm_skinny"),
    Microkernel("gemv_dot", "matmul", _DOT, FLOATS, _X86, _as_given(_is_dot), "lanes"),
    Microkernel("gemv_dot_transposed", "matmul", _DOT, FLOATS, _X86, _turned(_is_dot), "lanes"),
    Microkernel("gemv_axpy", "matmul", _AXPY, FLOATS, _X86, _as_given(_is_axpy)),
    Microkernel("gemv_axpy_transposed", "matmul", _AXPY, FLOATS, _X86, _turned(_is_axpy)),
    Microkernel("widened_gemm", "widened", _WIDENED, FLOATS, _X86, _as_given(_is_wide), entry="gemm"),
    Microkernel("widened_gemm_transposed", "widened", _WIDENED, FLOATS, _X86, _turned(_is_wide), entry="gemm_transposed"),
    Microkernel("widened_gemm_bf16_dot_transposed", "widened", _WIDENED, _BFLOAT16, _BF16, _turned(_adds_pairs), "pairs", entry="gemm_bf16_dot_transposed"),
    _swapping("widened", "gemm_swapped", _as_given(_adds_pairs)),
    _swapping("widened", "gemm_swapped_transposed", _turned(_adds_pairs)),
    _swapping("widened", "gemm_swapped_skinny", _as_given(_adds_skinny_pairs)),
    _swapping("widened", "gemv_swapped", _as_given(_has_pairs_in_lanes), "lanes"),
    Microkernel("widened_gemm_skinny", "widened", _WIDENED, FLOATS, _X86, _as_given(_is_skinny_chain), entry="gemm_skinny"),
    Microkernel("widened_gemm_skinny_lanes", "widened", _WIDENED, FLOATS, _X86, _as_given(_is_skinny_dot), "lanes", entry="gemm_skinny"),
    Microkernel("widened_gemv_dot", "widened", _WIDENED, FLOATS, _X86, _as_given(_is_dot), "lanes", entry="gemv_dot"),
    Microkernel("widened_gemv_axpy", "widened", _WIDENED, FLOATS, _X86, _as_given(_is_axpy), entry="gemv_axpy"),
    Microkernel("gemm_int16", "int8", _INTEGERS, _INT8, _X86, _has_words_of(2), "pairs"),
    Microkernel("gemm_int16_transposed", "int8", _INTEGERS, _INT8, _X86, _has_words_of(2), "pairs"),
    Microkernel("gemm_vnni", "int8", _INTEGERS, _INT8, _VNNI, _has_words_of(4), "quads"),
    Microkernel("gemm_vnni_transposed", "int8", _INTEGERS, _INT8, _VNNI, _has_words_of(4), "quads"),
    Microkernel("gemm_int4", "int4", "matmul/int4.h", FLOATS, _X86, lambda *_: True),
    Microkernel("conv_direct", "conv", "conv/direct.h", FLOATS, _X86, lambda problem, _: problem.rows > 1 and not problem.is_transposed),
    Microkernel("conv_sparse", "conv", "conv/sparse.h", _FLOAT32, _X86, _takes_channels_as_lanes),
    Microkernel("conv_sparse_packed", "conv", "conv/sparse.h", _FLOAT32, _X86, lambda problem, order: problem.is_frozen and _takes_channels_as_lanes(problem, order), packer="pack_filters", entry="conv_sparse"),
    Microkernel("dwconv", "conv", "conv/dwconv.h", FLOATS, _X86, lambda problem, _: problem.rows <= 2 and not problem.is_transposed),
    Microkernel("flash_attention", "attention", "attention/flash.h", FLOATS, _X86, _needs_no_peeling),
    Microkernel("decode_attention", "attention", "attention/decode.h", _FLOAT32, _X86, _decodes),
    Microkernel("flash_attention_backward", "attention_backward", "attention/backward.h", _FLOAT32, _X86, lambda *_: True),
)}  # fmt: skip


def microkernels(family: str, dtype: torch.dtype) -> list[Microkernel]:
    """Those that this machine can run."""
    return [x for x in MICROKERNELS.values() if x.family == family and x.takes(dtype)]
