"""Backends with known faults. They build no C++, so they are fast."""

import copy
import inspect
import itertools

import torch
from torch.fx import Interpreter

from inductor_safe.verification.replay.effects import op_name


def next_float(tensor):
    """One ULP up, with the gradient unchanged."""
    value = tensor.detach()
    return tensor + (torch.nextafter(value, torch.full_like(value, torch.inf)) - value)


def wrong_gradient(tensor):
    if tensor.requires_grad:
        tensor = tensor.clone()
        tensor.register_hook(lambda gradient: gradient * 2)
    return tensor


def faulty(spoil, applies):
    """A backend that passes the result of each node for which `applies` through `spoil`."""

    class Spoiler(Interpreter):
        def run_node(self, node):
            value = super().run_node(node)
            return spoil(value) if node.op.startswith("call") and applies(node) else value

    def planted(graph, example_inputs, **_):
        graph = copy.deepcopy(graph)
        return lambda *inputs: Spoiler(graph).run(*inputs)

    return planted


def filling_anew():
    """Never the same value twice: eager may be handed the memory that the last call filled."""
    values = itertools.count(7)
    return lambda tensor: tensor.fill_(next(values))


def named(*names):
    return lambda node: op_name(node) in names


def chain(*names):
    """True for the last op of a chain, as a fault that needs those ops fused would be."""

    def applies(node, names=names):
        if not node.op.startswith("call") or op_name(node) != names[-1]:
            return False
        return len(names) == 1 or any(applies(n, names[:-1]) for n in node.all_input_nodes)

    return applies


def returned_second(name):
    def applies(node):
        return op_name(node) == name and node in node.graph.output_node().args[0][1:2]

    return applies


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    (number,) = (first + i for i, line in enumerate(lines) if text in line)
    return number


def culprits(report):
    return [culprit for graph in report.graphs for culprit in graph.culprits]


def summary(report):
    return [(c.ops, [s.line for s in c.sources], c.direction) for c in culprits(report)]
