"""Where in the user's program a node came from."""

from __future__ import annotations

import re

from torch.fx import GraphModule, Node

from inductor_safe.decisions import SourceLine

_SUBSCRIPT = re.compile(r"""\[['"]?([^\]'"]*)['"]?\]""")
# Dynamo's names for the module or function that was handed to it.
_ROOTS = {"self", "fn", "subject"}
_PLUMBING = {"_modules", "_parameters", "_buffers", "_orig_mod"}


def first_source_line(graph: GraphModule) -> SourceLine | None:
    calls = (node for node in graph.graph.nodes if node.op.startswith("call"))
    return next(filter(None, map(SourceLine.of, calls)), None)


def module_path(node: Node) -> str:
    """The path as `named_modules` spells it, such as `layers.0.mlp`."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    return _dotted(stack[-1][0]) if stack else ""


def input_name(node: Node) -> str:
    """What the user calls the value behind a placeholder."""
    source = getattr(node.meta.get("grapharg"), "source", None)
    return (_dotted(source.name) if source else "") or node.name


def _dotted(expression: str) -> str:
    steps = _SUBSCRIPT.sub(r".\1", expression).split(".")
    steps = steps[1:] if steps[0] in ("L", "G") else steps
    steps = steps[1:] if steps and steps[0] in _ROOTS else steps
    return ".".join(step for step in steps if step not in _PLUMBING)
