"""Remembers all state that a function can reach, and puts it back after the function has run."""

from __future__ import annotations

import collections
import functools
import random
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from inductor_safe.compat.core import unsafe_set_version_counter
from inductor_safe.host.ambient import set_generator
from inductor_safe.host.environment import is_installed
from inductor_safe.tensors.bits import inner_tensors, same_bits
from inductor_safe.verification.replay.effects import bytes_of, is_plain, storage_key
from inductor_safe.verification.values.nesting import attributes

_CONTAINERS = (dict, list, set, collections.deque)


def reachable(roots: Mapping[str, Any], *, with_scalars: bool = False) -> list[tuple[str, Any]]:
    """Each object that can be reached from `roots`, under the shortest path to it."""
    found = []
    seen: set[int] = set()
    queue = collections.deque(roots.items())
    while queue:
        label, value = queue.popleft()
        if isinstance(value, str | bytes | int | float | None):
            found += [(label, value)] * (with_scalars and value is not None)
            continue
        if id(value) in seen:
            continue
        seen.add(id(value))
        found.append((label, value))
        queue.extend(_neighbours(label, value))
    return found


def reachable_tensors(roots: Mapping[str, Any]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for label, value in reachable(roots):
        if isinstance(value, Tensor):
            tensors[f"{label} ({len(tensors)})" if label in tensors else label] = value
    return tensors


def _neighbours(label: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor):
        if value.is_leaf:
            yield f"{label}.grad", value.grad
        yield from ((f"{label}.{name}", part) for name, part in inner_tensors(value).items())
    elif isinstance(value, types.MethodType):
        yield from ((label, value.__self__), (label, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((label, part) for part in (value.func, value.args, value.keywords))
    elif isinstance(value, types.FunctionType):
        yield from _function_neighbours(value)
    elif isinstance(value, types.CellType):
        yield label, _contents(value)
    elif isinstance(value, dict):
        for place, (key, item) in enumerate(list(value.items())):
            yield f"{label}.{key if isinstance(key, str | int) else place}", item
    elif isinstance(value, list | tuple | set | collections.deque):
        yield from ((f"{label}[{place}]", item) for place, item in enumerate(list(value)))
    if _is_open(value):
        for name, item in attributes(value).items():
            own_level = name in ("_parameters", "_buffers", "_modules")
            yield label if own_level else f"{label}.{name}", item
        for cls in type(value).__mro__:
            if _is_users(sys.modules.get(cls.__module__)):
                yield from ((f"{cls.__name__}.{k}", item) for k, item in vars(cls).items())


def _function_neighbours(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    if function.__globals__.get("__name__", "").startswith(("torch._", "inductor_safe.")):
        yield function.__name__, getattr(function, "__wrapped__", None)
        return
    yield from zip(code.co_freevars, function.__closure__ or (), strict=True)
    yield f"{function.__name__} defaults", (function.__defaults__, function.__kwdefaults__)
    yield from ((name, space[name]) for space, name in _globals_used(function) if name in space)


def _globals_used(function: types.FunctionType) -> list[tuple[dict[str, Any], str]]:
    """The globals that the user's own code names, those of the user's other modules included."""
    if is_installed(function.__code__.co_filename):
        return []
    names, space = sorted(_names(function.__code__)), function.__globals__
    modules = [space[n] for n in names if isinstance(space.get(n), types.ModuleType)]
    spaces = [space, *(vars(module) for module in modules if _is_users(module))]
    return [(space, name) for space in spaces for name in names if name in space]


def _names(code: types.CodeType) -> set[str]:
    inner = (
        _names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)
    )
    return set(code.co_names).union(*inner)


def _is_users(module: types.ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return True
    file = vars(module).get("__file__")
    return bool(file) and not is_installed(str(file))


def _is_open(value: Any) -> bool:
    """Whether an object's attributes are program state, unlike a logger's or a thread's."""
    if isinstance(value, torch.nn.Module | types.SimpleNamespace):
        return True
    if isinstance(value, Tensor | type | types.ModuleType):
        return False
    home = type(value).__module__
    is_machinery = home.startswith(("torch._", "_pytest", "inductor_safe."))
    return not is_machinery and home.partition(".")[0] not in sys.stdlib_module_names


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


class Snapshot:
    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._storages: dict[int, tuple[UntypedStorage, UntypedStorage]] = {}
        self._undo: list[Callable[[], Any]] = [
            functools.partial(set_generator, torch.get_rng_state()),
            functools.partial(random.setstate, random.getstate()),
        ]
        if numpy := sys.modules.get("numpy"):
            self._undo.append(functools.partial(numpy.random.set_state, numpy.random.get_state()))
        for label, value in reachable(roots):
            if torch.nn.parameter.is_lazy(value):
                raise ValueError(f"{label} is not initialised; call the lazy module once first")
            self._remember(value)

    def has_changed(self, tensor: Tensor) -> bool:
        """Whether `restore` would change the values of `tensor`."""
        pair = self._storages.get(storage_key(tensor))
        return pair is not None and not torch.equal(*map(bytes_of, pair))

    def restore(self) -> None:
        for storage, saved in self._storages.values():
            if not torch.equal(bytes_of(storage), bytes_of(saved)):
                if storage.nbytes() != saved.nbytes():
                    storage.resize_(saved.nbytes())
                storage.copy_(saved)
        for undo in self._undo:
            undo()

    def _remember(self, value: Any) -> None:
        def later(undo: Callable[..., Any], *args: Any) -> None:
            self._undo.append(functools.partial(undo, *args))

        numpys = sys.modules.get("numpy.random")
        if isinstance(value, Tensor):
            self._remember_tensor(value)
        elif isinstance(value, torch.Generator):
            later(value.set_state, value.get_state())
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            later(value.setstate, value.getstate())
        elif numpys and isinstance(value, numpys.RandomState):
            later(value.set_state, value.get_state(legacy=False))
        elif numpys and isinstance(value, numpys.Generator):
            later(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif isinstance(value, types.CellType):
            later(setattr, value, "cell_contents", _contents(value))
        elif isinstance(value, types.FunctionType):
            for space, name in _globals_used(value):
                later(space.__setitem__, name, space[name])
        elif isinstance(value, _CONTAINERS):
            later(_refill, value, _items(value))
        elif type(value).__name__ == "ndarray" and value.flags.writeable:
            later(value.__setitem__, ..., value.copy())
        if _is_open(value):
            later(_reset_attributes, value, attributes(value))

    def _remember_tensor(self, tensor: Tensor) -> None:
        if is_plain(tensor):
            storage = tensor.untyped_storage()
            if storage_key(tensor) not in self._storages:
                self._storages[storage_key(tensor)] = storage, storage.clone()
        saved = None  # A wrapper's values are those of its inner tensors, which are reached too.
        if not inner_tensors(tensor):
            saved = tensor.detach() if is_plain(tensor) else tensor.detach().clone()
        version = None if tensor.is_inference() else tensor._version
        autograd = (tensor.requires_grad, tensor.grad) if tensor.is_leaf else None
        self._undo.append(functools.partial(_reset_tensor, tensor, saved, version, autograd))


def _items(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for pair in container.items() for part in pair]
    return list(container)


def _refill(container: Any, items: list[Any]) -> None:
    if list(map(id, _items(container))) == list(map(id, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, item in zip(items[::2], items[1::2], strict=True):
            container[key] = item
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _reset_attributes(value: Any, saved: dict[str, Any]) -> None:
    present = attributes(value)
    for name in present.keys() - saved.keys():
        object.__delattr__(value, name)
    for name, item in saved.items():
        if name not in present or present[name] is not item:
            object.__setattr__(value, name, item)


def _reset_tensor(
    tensor: Tensor, saved: Tensor | None, version: int | None, autograd: tuple[bool, Any] | None
) -> None:
    def placement(t: Tensor) -> tuple[Any, ...]:
        return storage_key(t), t.dtype, t.shape, t.stride(), t.storage_offset()

    if saved is not None and not is_plain(tensor):
        if not same_bits(tensor, saved):
            tensor.detach().copy_(saved)
    elif saved is not None and placement(tensor) != placement(saved):
        tensor.data = saved
    if autograd is not None:
        if not tensor.is_leaf and tensor._base is None:
            tensor.detach_()
        if tensor.is_leaf and tensor.requires_grad != autograd[0]:
            tensor.requires_grad_(autograd[0])
        if tensor.is_leaf and tensor.grad is not autograd[1]:
            tensor.grad = autograd[1]
    if version is not None and tensor._version != version:
        # The values are back, so a backward pass that is still pending remains valid.
        unsafe_set_version_counter((tensor,), (version,))
