"""Keeps one byte for each of dropout's draws until the backward pass, where eager keeps a float."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from inductor_safe.capture.recorder import Recorder, looks_contiguous

aten = torch.ops.aten


def save_dropout_as_masks(recorder: Recorder) -> None:
    """Call it between the recordings of the forward and the backward pass."""
    for noise in recorder.graph.find_nodes(op="call_function", target=aten.div_.Scalar):
        if _is_dropouts_noise(noise):
            recorder.redirect(noise, _by_way_of_a_mask(recorder, noise))


def _is_dropouts_noise(node: Node) -> bool:
    """Draws of 0 or 1 over the chance to stay, which nothing but one product ever sees."""
    draws, chance = node.args
    if not isinstance(draws, Node) or draws.target is not aten.bernoulli_.float:
        return False
    fresh = draws.all_input_nodes[0]
    return (
        fresh.target is aten.empty_like.default
        and len(fresh.users) == len(draws.users) == 1
        and [user.target for user in node.users] == [aten.mul.Tensor]
        and isinstance(chance, float)
        and 2**-14 <= chance <= 1
        and looks_contiguous(node.meta["val"])
    )


def _by_way_of_a_mask(recorder: Recorder, noise: Node) -> Node:
    def after(source: Node, op: Any, *args: Any, **options: Any) -> Node:
        with recorder.graph.inserting_after(source):
            node = recorder.graph.call_function(op, (source, *args), options)
        value = recorder.evaluate(op, (source.meta["val"], *args), options)
        node.meta = {**noise.meta, "val": value, "only_for_backward": True}
        return node

    mask = after(noise, aten._to_copy.default, dtype=torch.bool)
    draws = after(mask, aten._to_copy.default, dtype=noise.meta["val"].dtype)
    again = after(draws, aten.div.Scalar, noise.args[1])
    draws.meta["checkpointed"] = again.meta["checkpointed"] = True
    return again
