"""Rewrites around writes that change no value, so that in-place code fuses like any other."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from inductor_safe.forms import BY_OP, Access
from inductor_safe.forms.movement import with_box_written
from inductor_safe.forms.table import aten
from inductor_safe.ir.layout import Layout
from inductor_safe.selection.choices import Selection
from inductor_safe.selection.tensors import Tensors, is_aten

Box = list[tuple[int, int | None]]


_WRITES = (aten.copy_.default, aten.fill_.Scalar, aten.zero_.default)
# What an allocation may become once every element is known to be written before it is read.
_AS_FILL: dict[Any, Any] = {
    aten.empty_like.default: aten.zeros_like.default,
    aten.new_empty.default: aten.new_zeros.default,
}


def target_of(write: Node) -> Node:
    assert isinstance(write.args[0], Node)
    return write.args[0]


def source_of(write: Node) -> Node | None:
    """The tensor that a write copies, if it copies one."""
    source = write.args[1] if write.target is aten.copy_.default else None
    return source if isinstance(source, Node) else None


def _writes_in(graph: Graph) -> list[Node]:
    found = (node for op in _WRITES for node in graph.find_nodes(op="call_function", target=op))
    return sorted(
        node for node in found if node.target is not aten.copy_.default or source_of(node)
    )


def bypass_results(graph: Graph) -> None:
    """A write returns its target, so its users can name the target."""
    for write in _writes_in(graph):
        write.replace_all_uses_with(target_of(write))


def make_functional(graph: Graph, tensors: Tensors) -> None:
    """Turn a write over most of a fused result into a new value, which needs no pass of its own."""
    for write in _writes_in(graph) if tensors.keeps_metadata else ():
        target, source = target_of(write), source_of(write)
        root = tensors.root(target)
        layout = tensors.layout(root)
        if not (layout and layout.is_dense and _is_private(tensors, root, write)):
            continue
        op: Any
        if target is root:
            value = write.args[1] if len(write.args) > 1 else 0
            op, args = aten.copy.default if source else aten.fill.Scalar, (root, value)
            if min(user for user, _ in tensors.uses(root)) is write:
                root.target = _AS_FILL.get(root.target, root.target)
        elif source and (box := _box_of(tensors, target, source)):
            op, args = with_box_written, (root, source, box)  # type: ignore[assignment]
        else:
            continue
        if root.target not in BY_OP:
            continue
        with graph.inserting_before(write):
            written = graph.call_function(op, args)
        written.meta = {**write.meta, "val": root.meta["val"]}
        graph.erase_node(write)
        root.replace_all_uses_with(written, lambda user, at=written: user > at)  # type: ignore[misc]


def _is_private(tensors: Tensors, root: Node, write: Node) -> bool:
    """Whether nothing that exists before `write`, but `root` itself, could see it."""
    form = BY_OP.get(_AS_FILL.get(root.target, root.target))
    if form is None or form.access not in (Access.POINTWISE, Access.PIECEWISE):
        return False
    storages = tensors.storages(root)
    for user, argument in tensors.uses(root):
        if user > write:
            while argument is not root and argument.args[0] is not root:
                argument = argument.args[0]  # type: ignore[assignment]
            if argument is not root and argument < write:
                return False
        elif user is not write and user.target not in BY_OP:
            may_keep_alias = not is_aten(user) or storages & tensors.storages(user)
            if may_keep_alias:
                return False
    source = source_of(write)
    return source is None or not storages & tensors.storages(source)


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
            for seen in written.values() if choice.may_decline else ():
                seen.was_read = True  # by whoever catches the error
        elif choice:
            target, source = target_of(node), source_of(node)
            storage = tensors.storage(target)
            if source:
                earlier = forwarded(source)
                if storage not in tensors.storages(earlier):
                    node.update_arg(1, source := earlier)
                elif last := written.get(tensors.storage(source)):
                    last.was_read = True
            for other in written.values():
                if other.source and storage in tensors.storages(other.source):
                    other.source = None
            last = written.get(storage)
            if last and last.place == place(target) and not last.was_read:
                del selection.choices[last.write]
                graph.erase_node(last.write)
            shapes = {
                dataclasses.replace(place(x)[1], offset=0) for x in (target, source or target)
            }
            written[storage] = _Written(node, place(target), source if len(shapes) == 1 else None)
