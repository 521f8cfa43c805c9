"""Saves a graph and its tensors as a script that needs only torch."""

from __future__ import annotations

import itertools
import operator
import os
import re
import types
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.fx import GraphModule

from inductor_safe.fallback.eager_graph import copy_graph, run_eagerly
from inductor_safe.verification.replay.effects import op_name
from inductor_safe.verification.replay.graph_call import GraphCall
from inductor_safe.verification.replay.observation import observe
from inductor_safe.verification.replay.standins import StandIns

FORMAT_VERSION = 1

_TEMPLATE = Path(__file__).with_name("repro_script.py")
_SLOT = re.compile(r"# The graph goes here\..*# The graph ends here\.", re.DOTALL)


@dataclass(frozen=True)
class Repro:
    """A graph as text, and the data for one call of it. It owns its tensors."""

    code: str
    data: dict[str, Any]

    @classmethod
    def of(cls, graph: GraphModule, call: GraphCall, compile_arguments: Mapping[str, Any]) -> Repro:
        inputs = StandIns(call.inputs, range(len(call.inputs))).values
        constants: dict[str, Tensor] = {}
        imports: set[str] = set()
        functions = _functions(copy_graph(graph), "graph", constants, imports)
        data = {
            "version": FORMAT_VERSION,
            "inputs": [t.detach() if isinstance(t, Tensor) else t for t in inputs],
            "needs_gradient": {
                i: t.is_leaf for i, t in enumerate(inputs) if getattr(t, "requires_grad", False)
            },
            "seeds": observe(run_eagerly(graph), call).seeds,
            "constants": constants,
            "generator": call.generator,
            "grad": call.ambient.grad_enabled,
            "autocast": call.ambient.autocast.dtype if call.ambient.autocast.enabled else None,
            "threads": torch.get_num_threads(),
            "compile_arguments": dict(compile_arguments),
        }
        return cls("\n".join([*sorted(imports), *functions]), data)

    def save(self, folder: Path, backend: str, report: str) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        stems = itertools.chain(["repro"], (f"repro_{n}" for n in itertools.count(2)))
        pairs = ((folder / f"{stem}.py", folder / f"{stem}.pt") for stem in stems)
        script, tensors = next(pair for pair in pairs if not any(map(os.path.lexists, pair)))
        # The report quotes the user's names and source, so it goes in as string literals.
        quoted = "".join(f"    {line!a},\n" for line in report.splitlines())
        filling = (
            f"FORMAT_VERSION = {FORMAT_VERSION}\nBACKEND = {backend!a}\n"
            f"TENSORS = {tensors.name!a}\nREPORT = [\n{quoted}]\n{self.code}"
        )
        with tensors.open("xb") as binary:
            torch.save(self.data, binary)
        with script.open("x", encoding="utf-8") as text:
            text.write(_SLOT.sub(lambda _: filling, _TEMPLATE.read_text("utf-8")))
        return script


def _functions(
    graph: GraphModule, name: str, constants: dict[str, Tensor], imports: set[str]
) -> list[str]:
    """The source of `graph` as a function, after that of its subgraphs and constants."""
    before, held = [], {}
    for number, node in enumerate(graph.graph.nodes):
        if node.op == "placeholder":
            node.name = node.target = f"arg{number}"
        elif node.op == "get_attr":
            value, held_name = operator.attrgetter(node.target)(graph), f"{name}_{number}"
            node.target = held[held_name] = held_name
            if isinstance(value, GraphModule):
                before += _functions(value, held_name, constants, imports)
            else:
                constants[held_name] = value.detach().clone()
                stored = "torch.load(Path(__file__).with_name(TENSORS), weights_only=True)"
                before.append(f"{held_name} = {stored}['constants'][{held_name!r}]")
        elif op_name(node) == "tag_activation_checkpoint":
            node.target, node.kwargs = torch.utils.checkpoint.checkpoint, {"use_reentrant": False}
    code = graph.graph.python_code("self")
    for alias, value in code.globals.items():
        if alias != "torch" and re.search(rf"(?<![\w.]){re.escape(alias)}\b", code.src):
            imports.add(_import(alias, value))
    source = re.sub(r"def forward\(self,? ?", f"def {name}(", code.src.strip(), count=1)
    for held_name in held:
        source = source.replace(f"self.{held_name}", held_name)
    # Generated code frees each value after its last use, which only clutters a bug report.
    return [*before, "\n\n" + re.sub(r";  (\w+ = )+None$", "", source, flags=re.MULTILINE) + "\n"]


def _import(alias: str, value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return f"import {value.__name__} as {alias}"
    if isinstance(value, float):
        return f"{alias} = float({str(value)!r})"
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", alias)
    if module and module.replace(".", "_").isidentifier() and name.isidentifier():
        return f"from {module} import {name} as {alias}"
    return f"# Define {alias} here: it cannot be imported."
