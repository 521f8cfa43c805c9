"""What every engine does to a recorded graph before it chooses forms."""

from __future__ import annotations

import operator

from torch.fx import Graph

from inductor_safe.selection import foreach, writes
from inductor_safe.selection.tensors import Tensors


def prepared(original: Graph) -> Graph:
    """A copy with one op for each tensor of a `foreach`, and elementwise writes made functional."""
    graph = Graph()
    graph.output(graph.graph_copy(original, {}))
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        if not node.users:
            graph.erase_node(node)
    foreach.expand(graph, Tensors(graph))
    writes.bypass_results(graph)
    writes.make_functional(graph, Tensors(graph))
    return graph
