"""Gives the gradient of a convolution's images a call of its own, which a tuned kernel may take.

ATen computes it apart from the gradients of the weights and the bias anyway.
"""

from __future__ import annotations

import operator
from typing import Any

from torch.fx import Graph

from inductor_safe.forms.table import aten
from inductor_safe.kernels.conv.transposed import ONLY_IMAGES
from inductor_safe.selection.tensors import Tensors
from inductor_safe.selection.tuned_calls import tuned_call


def split_input_gradients(graph: Graph) -> None:
    nodes = graph.find_nodes(op="call_function", target=aten.convolution_backward.default)
    if not nodes:
        return
    tensors = Tensors(graph)
    for node in nodes:
        args: Any = node.args
        *given, (of_images, *of_others) = args
        is_taken_apart = all(user.target is operator.getitem for user in node.users)
        if not (of_images and any(of_others) and is_taken_apart):
            continue
        with graph.inserting_before(node):
            own = graph.call_function(node.target, (*given, list(ONLY_IMAGES)))
        gradient, *others = node.meta["val"]
        own.meta = node.meta | {"val": (gradient, None, None)}
        if tuned_call(own, tensors) is None:
            graph.erase_node(own)
            continue
        node.replace_all_uses_with(own, lambda user: user.args[1] == 0)
        node.args = (*given, [False, *of_others])
        node.meta = node.meta | {"val": (None, *others)}
