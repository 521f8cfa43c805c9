"""The family of ATen's flash attention, which `scaled_dot_product_attention` calls on a CPU."""

from __future__ import annotations

import math
import struct
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from inductor_safe.compat.kernels import flash_attention, flash_attention_op
from inductor_safe.kernels.attention import trial
from inductor_safe.kernels.attention.trial import KEY_BLOCK, AttentionOrder, Block
from inductor_safe.kernels.family import Match, Problem, Recipe, Stage, octave
from inductor_safe.kernels.orders import steps
from inductor_safe.kernels.orders.order import Order
from inductor_safe.kernels.placement import Placement
from inductor_safe.kernels.plans import encode

_FEWEST_TERMS = 4
_ROWS_MET = 24  # as two orders may agree on one result by chance


class Options(NamedTuple):
    is_causal: bool
    scale: float | None
    wants_logs: bool  # of each row's sum, which a backward pass needs


def heads(x: Placement | None, rank: int = 4) -> dict[str, int]:
    """The fields of a `Heads`."""
    steps = (0, 0, 0, 0, *(x.steps if x else ()))[-rank:]
    return dict(zip(("batch", "head", "row"), steps, strict=False))


class Attention(Problem):
    """Its operands are the queries, the keys, the values and the mask."""

    family, returns_tuple, least_work = "attention", True, 2**16

    @classmethod
    def match(cls, node: Node) -> Match | None:
        if node.target is not flash_attention_op:
            return None
        names = ("query", "key", "value", "dropout_p", "is_causal")
        given: dict[str, Any] = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        is_causal, scale = given.get("is_causal", False), given.get("scale")
        if given.get("dropout_p") or isinstance(is_causal, Node) or isinstance(scale, Node):
            return None
        wants_logs = any(user.args[1:] != (0,) for user in node.users)
        operands = (*(given[name] for name in names[:3]), given.get("attn_mask"))
        return Match(operands, Options(bool(is_causal), scale, wants_logs))

    @staticmethod
    def reference(options: Options, *operands: Any) -> tuple[Tensor, ...]:
        query, key, value, mask = operands
        results = flash_attention(
            query, key, value, 0.0, options.is_causal, attn_mask=mask, scale=options.scale
        )
        return tuple(results) if options.wants_logs else (results[0],)

    @property
    def queries(self) -> int:
        return self.first.sizes[2]

    @property
    def keys(self) -> int:
        return self.second.sizes[2]

    @property
    def width(self) -> int:
        return self.first.sizes[3]

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.width) if self.options.scale is None else self.options.scale

    @property
    def work(self) -> int:
        return 2 * self.first.numel * self.keys

    @property
    def query_blocks(self) -> tuple[int, int]:
        """The length of ATen's blocks of queries, and that of its last."""
        block = min(self.queries, 256 if self.queries >= 768 else 64 if self.queries >= 192 else 32)
        return block, (self.queries - 1) % block + 1

    @property
    def key_blocks(self) -> tuple[int, int, int]:
        """The lengths of the first, of a later whole one, and of a short last one, or 0."""
        whole, rest = divmod(self.keys, KEY_BLOCK)
        return min(self.keys, KEY_BLOCK), KEY_BLOCK * (whole > 1), rest * (whole > 0)

    @property
    def range(self) -> Hashable:
        edges = (min(self.query_blocks[1], 4), *(min(n, 4) for n in self.key_blocks))
        is_single = self.first.sizes[0] * self.first.sizes[1] == 1  # then MKL may start threads
        has_mask = self.operands[3] is not None
        sizes = (octave(self.queries), octave(self.keys), self.width)
        return sizes, edges, is_single, has_mask

    def obstacle(self) -> str | None:
        query, key, value, mask = self.operands[:4]
        assert query and key and value
        if any(
            len(x.sizes) != 4 or x.strides[3] != 1 or x.overlaps(2) for x in (query, key, value)
        ):
            return "an operand's rows have gaps, or share memory"
        if (
            key.sizes != value.sizes
            or key.sizes[::3] != query.sizes[::3]
            or self.width < _FEWEST_TERMS
        ):
            return "its heads are too narrow, or differ in size"
        if query.sizes[1] % key.sizes[1] or not 2.0**-40 < self.scale < 2.0**40:
            return "its heads or its scale are unusual"
        if any(x and x.is_large for x in self.operands):
            return "probing it would take a second copy of a large operand"
        if mask is None:
            return None
        wanted = (*query.sizes[:3], self.keys)[-len(mask.sizes) :]
        fits = len(mask.sizes) in (2, 4) and all(map(lambda n, m: n in (1, m), mask.sizes, wanted))
        has_rows = mask.sizes[-1] == self.keys and (mask.strides[-1] == 1 or self.keys == 1)
        if self.options.is_causal or not fits or not has_rows or mask.overlaps(len(mask.sizes)):
            return "its mask is laid out in an unusual way, or comes on top of a causal one"
        return None

    def plan(self, recipe: Recipe, stage: Stage) -> bytes:
        order: AttentionOrder = stage.order
        out, logs = recipe.results[0], recipe.results[-1]
        before, after = (
            b"".join(map(self.encoded_block, side, self.key_blocks))
            for side in (order.before_edge, order.after_edge)
        )
        return encode(
            "attention/plan.h",
            "Plan",
            **self.fields_of_both_passes(),
            out=heads(out),
            logs=heads(logs, len(logs.sizes)),
            positive_zeros=recipe.positive_zeros,
            edge=self.queries - self.query_blocks[1] * (before != after),
            peels=self.peels(order),
            arithmetic=order.arithmetic._asdict(),
            block=before + after,
        )

    def peels(self, order: AttentionOrder) -> bool:
        """Whether MKL multiplies row by row, and so treats an unaligned start apart."""
        return self.queries < 4 and not order.after_edge[0].output.fused

    def fields_of_both_passes(self) -> dict[str, Any]:
        batch, count = self.first.sizes[:2]
        names = ("query", "key", "value", "mask")
        return {
            "batch": batch,
            "heads": count,
            "heads_per_key": count // self.second.sizes[1],
            "queries": self.queries,
            "keys": self.keys,
            "width": self.width,
            **dict(zip(names, map(heads, self.operands), strict=False)),
            "is_causal": self.options.is_causal,
            "scale_bits": struct.unpack("I", struct.pack("f", self.scale))[0],
        }

    def encoded_block(self, block: Block, keys: int) -> bytes:
        whole = keys // block.key_unit * block.key_unit
        orders = (block.scores, block.last_scores, block.second_scores or block.last_scores)
        order = b"".join(steps.encoded(order, self.width) for order in orders)
        order += steps.encoded(block.output, keys or 1)
        return encode("attention/plan.h", "Block", key_edge=whole, order=order)

    def trial(self, known_orders: list[Order]) -> trial.AttentionTrial:
        is_narrow = self.first.dtype.itemsize == 2
        return (trial.NarrowAttentionTrial if is_narrow else trial.AttentionTrial)(
            self, known_orders
        )

    @property
    def adds_zeros(self) -> bool:
        return self.operands[3] is not None

    @property
    def probe_calls(self) -> int:
        """Each thread has buffers of its own, whose place may change the order of one column."""
        heads = self.first.sizes[0] * self.first.sizes[1]
        rows = self.query_blocks[1] * heads // min(heads, self.settings.threads)
        rounds = math.ceil(_ROWS_MET / rows)
        return 2 * rounds + 1 if self.first.dtype.itemsize == 2 else rounds

    def describe(self, order: Any) -> str:
        return order.before_edge[0].output.described(self.key_blocks[0])

    def arithmetic(self, order: Any) -> Hashable:
        return order.before_edge[0].scores.lanes, order.before_edge[0].output.fused
