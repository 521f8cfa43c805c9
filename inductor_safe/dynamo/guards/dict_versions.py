"""Many small guards on classes and layers as one, which only asks whether their dicts have changed.

A call of a model leaves none of Dynamo's tree of guards in the CPU's caches, so each of its nodes
costs several misses. Here the facts are looked at again only when a dict has a new version.
"""

from __future__ import annotations

import functools
import gc
import operator
import re
import weakref
from collections import defaultdict
from typing import Any

from inductor_safe.compat.dynamo import (
    AttrSource,
    DictGetItemSource,
    TypeDictSource,
    dict_version,
)
from inductor_safe.dynamo.guarding import guard, guard_that, item_types, source_for
from inductor_safe.dynamo.remedies import notes

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Below this many facts, Dynamo's own guards cost less than a call of Python.
_MANY = 64
_MOST_INSTANCES = 256
_STEP = re.compile(r"\._modules\['(\w+)'\]")
_STEPS_AT_END = re.compile(f"(?:{_STEP.pattern})*$")
_ABSENT = object()
_children = operator.itemgetter("_modules")
# It stands for all of `HOOKS` among the names that a layer lacks.
_ANY_HOOK = ""


def guard_class_entry(owner: type, name: str) -> None:
    """The class keeps what it has under this name, or keeps having nothing."""
    notes("entries of classes", dict)[owner, name] = vars(owner).get(name, _ABSENT)


def guard_no_attribute(layer: Any, name: str) -> None:
    """`layer` is the source of an `nn.Module`, as below."""
    notes("what layers lack", dict).setdefault(layer, set()).add(name)


def guard_no_hooks(layer: Any) -> None:
    guard_no_attribute(layer, _ANY_HOOK)


def guard_item_types(layer: Any, name: str, items: tuple[Any, ...]) -> None:
    """Dynamo's guard on the tuple takes 1 and 1.0 for the same."""
    notes("what layers lack", dict).setdefault(layer, set()).add((name, item_types(items)))


def _keeps_item_types(facts: set[Any], layer: Any) -> bool:
    tuples = (fact for fact in facts if type(fact) is tuple)
    return all(item_types(getattr(layer, name, None)) == types for name, types in tuples)


class _Classes:
    def __init__(self, entries: dict[tuple[type, str], Any]) -> None:
        self._entries = entries
        # `vars` gives a proxy of a class's dict.
        self._dicts = [gc.get_referents(vars(cls))[0] for cls in {cls for cls, _ in entries}]
        self._versions: list[int] = []

    def are_unchanged(self, _: Any) -> bool:
        versions = list(map(dict_version, self._dicts))
        if versions != self._versions:
            pairs = self._entries.items()
            if not all(vars(cls).get(name, _ABSENT) is then for (cls, name), then in pairs):
                return False
            self._versions = versions
        return True


class _Seen:
    """One model that has passed. It keeps none of the model's layers alive."""

    def __init__(self, layers: list[Any], parents: list[Any], hooks: list[Any]) -> None:
        self._layers, self._hooks = list(map(weakref.ref, [*parents, *layers])), hooks
        self._parent_count = len(parents)
        self._versions = self._versions_now()

    def _versions_now(self) -> list[int]:
        dicts = list(map(vars, map(weakref.ref.__call__, self._layers)))
        dicts += map(_children, dicts[: self._parent_count])
        return list(map(dict_version, dicts))

    def is_unchanged(self, root: Any) -> bool:
        try:
            is_same = self._layers[0]() is root and self._versions_now() == self._versions
        except (TypeError, KeyError):  # One of the layers is gone.
            return False
        return is_same and not any(self._hooks)


class _Layers:
    def __init__(self, lacks: dict[tuple[str, ...], set[str]]) -> None:
        self._lacks = lacks
        self._seen: dict[int, _Seen] = {}

    def lack_the_same(self, root: Any) -> bool:
        if (seen := self._seen.get(id(root))) and seen.is_unchanged(root):
            return True
        parents, layers, hooks = {id(root): root}, {}, []
        try:
            for path, names in self._lacks.items():
                layer = root
                for key in path:
                    parents[id(layer)] = layer
                    layer = _children(vars(layer))[key]
                layers[id(layer)] = layer
                hooks += [vars(layer)[name] for name in HOOKS if _ANY_HOOK in names]
                if not (names.isdisjoint(vars(layer)) and _keeps_item_types(names, layer)):
                    return False
            others = [layer for key, layer in layers.items() if key not in parents]
            seen = _Seen(others, list(parents.values()), hooks)
        except (TypeError, KeyError):  # It is another kind of model.
            return False
        if len(self._seen) >= _MOST_INSTANCES:
            self._seen.clear()
        self._seen[id(root)] = seen
        return not any(hooks)


def _root_and_path(source: Any) -> tuple[Any, tuple[str, ...]]:
    steps = _STEPS_AT_END.search(source.name)
    assert steps is not None
    root = source
    while root.name != source.name[: steps.start()]:
        if not hasattr(root, "base"):
            return source, ()
        root = root.base
    return root, tuple(_STEP.findall(steps[0]))


def install_guards(*_: Any, **__: Any) -> None:
    entries = notes("entries of classes", dict)
    if len(entries) >= _MANY:
        classes = _Classes(entries)
        guard_that(source_for(classes), classes.are_unchanged, "the classes keep their methods")
    for (owner, name), value in entries.items() if len(entries) < _MANY else ():
        if value is _ABSENT:
            guard(TypeDictSource(source_for(owner)), "DICT_NOT_CONTAINS", key=name)
        else:
            guard(DictGetItemSource(TypeDictSource(source_for(owner)), name), "ID_MATCH")
    models: dict[Any, dict[Any, Any]] = defaultdict(dict)
    for source, names in notes("what layers lack", dict).items():
        root, path = _root_and_path(source)
        models[root][source] = path, names
    for root, layers in models.items():
        if sum(len(names) + len(HOOKS) for _, names in layers.values()) >= _MANY:
            lacks: dict[tuple[str, ...], set[str]] = defaultdict(set)
            for path, names in layers.values():
                lacks[path] |= names
            text = f"the layers of {root.name} have no new hooks or attributes"
            guard_that(root, _Layers(lacks).lack_the_same, text)
            continue
        for source, (_, names) in layers.items():
            if tuples := {fact for fact in names if type(fact) is tuple}:
                text = f"the tuples of {source.name} keep their items' types"
                guard_that(source, functools.partial(_keeps_item_types, tuples), text)
            for name in names - tuples - {_ANY_HOOK}:
                guard(source, "NOT_PRESENT_IN_GENERIC_DICT", attr=name)
            for name in HOOKS if _ANY_HOOK in names else ():
                guard(AttrSource(source, name), "SEQUENCE_LENGTH")
