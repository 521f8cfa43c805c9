"""Rewrites around `copy_` that change no value, so that in-place code fuses like any other."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from torch.fx import Graph, Node

from inductor_safe.forms import BY_OP, Access
from inductor_safe.forms.movement import with_box_written
from inductor_safe.forms.table import aten
from inductor_safe.ir.layout import Layout
from inductor_safe.lowering.selection import Selection
from inductor_safe.lowering.tensors import Tensors, is_aten

Box = list[tuple[int, int | None]]


def operands_of(write: Node) -> tuple[Node, Node]:
    target, source = write.args[:2]
    assert isinstance(target, Node) and isinstance(source, Node)
    return target, source


def writes_in(graph: Graph) -> list[Node]:
    found = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return [node for node in found if all(isinstance(x, Node) for x in node.args[:2])]


def bypass_results(graph: Graph) -> None:
    """`copy_` returns its target, so its users can name the target."""
    for write in writes_in(graph):
        write.replace_all_uses_with(operands_of(write)[0])


def make_boxes_functional(graph: Graph, tensors: Tensors) -> None:
    """Turn a write over most of a fused result into a new value, which needs no pass of its own."""
    for write in writes_in(graph):
        target, source = operands_of(write)
        root = tensors.root(target)
        box = _box_of(tensors, target, source) if _is_private(graph, tensors, root, write) else None
        if box is None:
            continue
        with graph.inserting_before(write):
            written = graph.call_function(with_box_written, (root, source, box))
        written.meta = {**write.meta, "val": root.meta["val"]}
        graph.erase_node(write)
        root.replace_all_uses_with(written, lambda user, at=written: user > at)  # type: ignore[misc]


def _is_private(graph: Graph, tensors: Tensors, root: Node, write: Node) -> bool:
    """Whether nothing that exists before `write`, but `root` itself, could see it."""
    form = BY_OP.get(root.target) if root.op == "call_function" else None
    if form is None or form.access not in (Access.POINTWISE, Access.PIECEWISE):
        return False
    storages = tensors.storages(root)
    for user, argument in tensors.uses(root):
        if user > write:
            while argument is not root and argument.args[0] is not root:
                argument = argument.args[0]  # type: ignore[assignment]
            if argument is not root and argument < write:
                return False
        elif user is not write and user.target is not with_box_written:
            if not is_aten(user) or storages & tensors.storages(user):
                return False
    return not storages & tensors.storages(operands_of(write)[1])


def _box_of(tensors: Tensors, target: Node, source: Node) -> Box | None:
    root = tensors.root(target)
    whole, part, given = (tensors.layout(node) for node in (root, target, source))
    if not (whole and part and given and whole.is_dense and given.sizes == part.sizes):
        return None
    numbers = (*whole.sizes, *part.sizes, *part.strides, part.offset)
    if not all(isinstance(number, int) for number in numbers) or 2 * part.numel < whole.numel:
        return None
    kept = list(range(whole.rank))
    steps = []
    while target is not root:
        steps.append(target)
        target = target.args[0]  # type: ignore[assignment]
    for step in reversed(steps):
        if step.target is aten.select.int:
            del kept[step.args[1]]  # type: ignore[arg-type]
        elif step.target not in (aten.slice.Tensor, aten.alias.default):
            return None
    box: Box = []
    for d, (size, stride) in enumerate(zip(whole.sizes, whole.strides, strict=True)):
        start = part.offset // stride % size if size > 1 else 0
        if d not in kept:
            box.append((start, None))
        else:
            at = kept.index(d)
            box.append((start, part.strides[at] // stride if part.sizes[at] > 1 else 1))
    return box


@dataclass
class _Written:
    write: Node
    place: tuple[Node, Layout]
    source: Node | None  # if it has the target's layout, and so can be read in its place
    was_read: bool = False


def forward_writes(graph: Graph, selection: Selection) -> None:
    """Between two ATen calls, read what was written from its source, and drop dead writes."""
    tensors = selection.tensors
    written: dict[int, _Written] = {}

    def place(node: Node) -> tuple[Node, Layout]:
        return tensors.root(node), tensors.known_layout(node)

    def forwarded(argument: Node) -> Node:
        last = written.get(tensors.storage(argument)) if tensors.layout(argument) else None
        if last and last.source and last.place == place(argument):
            return last.source
        if last:
            last.was_read = True
        return argument

    for node in list(graph.nodes):
        choice = selection.choices.get(node)
        if node in selection.reasons:
            written.clear()
        elif choice and choice.form.access != Access.WRITE:
            for argument in node.all_input_nodes if written else ():
                node.replace_input_with(argument, forwarded(argument))
        elif choice:
            target, source = operands_of(node)
            storage = tensors.storage(target)
            if storage not in tensors.storages(forwarded(source)):
                source = forwarded(source)
                node.update_arg(1, source)
            for other in written.values():
                if other.source and storage in tensors.storages(other.source):
                    other.source = None
                other.was_read |= bool(tensors.storages(other.write) & tensors.storages(source))
            last = written.get(storage)
            if last and last.place == place(target) and not last.was_read:
                del selection.choices[last.write]
                graph.erase_node(last.write)
            shapes = {dataclasses.replace(place(x)[1], offset=0) for x in (target, source)}
            written[storage] = _Written(node, place(target), source if len(shapes) == 1 else None)
