"""What every engine does to a recorded graph before it chooses forms."""

from __future__ import annotations

import operator

from torch.fx import Graph

from inductor_safe.selection import foreach, writes
from inductor_safe.selection.input_gradients import split_input_gradients
from inductor_safe.selection.tensors import Tensors
from inductor_safe.selection.widening import widen_inside_products


def prepared(original: Graph, *, has_tuned_calls: bool = True) -> Graph:
    """A copy with one op for each tensor of a `foreach`, and elementwise writes made functional.

    Without `has_tuned_calls`, every call stays one that ATen can make.
    """
    graph = Graph()
    graph.output(graph.graph_copy(original, {}))
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        if not node.users:
            graph.erase_node(node)
    foreach.expand(graph, Tensors(graph))
    writes.bypass_results(graph)
    writes.make_functional(graph, Tensors(graph))
    if has_tuned_calls:
        widen_inside_products(graph)
        split_input_gradients(graph)
    return graph
