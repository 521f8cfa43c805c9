"""Guards that Dynamo lacks, and what must be known of a traced value to put one on it."""

from __future__ import annotations

import functools
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from inductor_safe.compat.core import has_storage, storage_address, tree_leaves
from inductor_safe.compat.dynamo import (
    AttrSource,
    GetAttrBuiltinVariable,
    GetAttrVariable,
    GlobalSource,
    GuardBuilder,
    InstructionTranslatorBase,
    LocalSource,
    SkipGuardSource,
    SymNodeVariable,
    UserDefinedClassVariable,
    UserFunctionVariable,
    install_guard,
    install_no_tensor_aliasing_guard,
)
from inductor_safe.dynamo.patching import Patch, before, conversion, our_translator
from inductor_safe.dynamo.remedies import current_translator, notes

UNKNOWN = object()
_ATOMS = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_IMMUTABLE_TYPE = 1 << 8


def package_of(value: Any) -> str:
    """Where a function or a class was written. `functools.wraps` copies only `__module__`."""
    global_values = {} if isinstance(value, type) else getattr(value, "__globals__", {})
    home = global_values.get("__name__") or getattr(value, "__module__", None)
    return str(home).partition(".")[0]


def is_torchs(value: Any) -> bool:
    return package_of(value) == "torch"


def is_programs(value: Any) -> bool:
    """Whether a function or a class is the program's own or a library's, and so may change."""
    if isinstance(value, type) and package_of(value) == "builtins":  # as one made by `exec`
        return not value.__flags__ & _IMMUTABLE_TYPE
    return not is_torchs(value) and package_of(value) not in sys.stdlib_module_names


def defines(cls: type, name: str) -> bool:
    return any(name in vars(owner) for owner in cls.__mro__ if is_programs(owner))


def is_in_torch(translator: Any) -> bool:
    return str(translator.f_globals.get("__name__")).partition(".")[0] == "torch"


def is_in_program(translator: Any) -> bool:
    package = str(translator.f_globals.get("__name__")).partition(".")[0]
    return package != "torch" and package not in sys.stdlib_module_names


def next_opname(translator: Any) -> str:
    pointer = translator.instruction_pointer
    return "" if pointer is None else translator.instructions[pointer].opname


def type_of(variable: Any) -> type:
    # Dynamo would find the type of a container's method by guarding on all that it holds.
    is_method = type(variable).__name__ == "CallMethodVariable"  # from torch 2.14 on
    if is_method or (type(variable) is GetAttrVariable and variable.py_type is None):
        name = variable.method_name if is_method else variable.name
        owner = type_of(variable.obj)
        method = getattr(owner, name, None) if owner in (dict, list) else None
        if type(method) is types.MethodDescriptorType:
            return types.BuiltinMethodType
    try:
        return variable.python_type()
    except NotImplementedError:
        return object


def is_immutable(value: Any) -> bool:
    if type(value) in (tuple, frozenset, torch.Size):
        return all(map(is_immutable, value))
    if type(value) is slice:
        return is_immutable((value.start, value.stop, value.step))
    # Containers find NaN by its identity, which Dynamo does not keep.
    return (type(value) in _ATOMS and value == value) or isinstance(value, type)


def number_of(variable: Any) -> Any:
    """The value of a constant, or that of a symbol, on which the compiled code then depends."""
    is_symbolic = isinstance(variable, SymNodeVariable)
    return variable.evaluate_expr() if is_symbolic else variable.as_python_constant()


def item_types(value: Any) -> Any:
    return tuple(map(item_types, value)) if type(value) is tuple else type(value)


def is_plain(variable: Any) -> bool:
    """Whether it is a constant that nothing can change, and that runs no code of the program's."""
    cls = type_of(variable)
    may_be = cls in (*_ATOMS, tuple, frozenset, torch.Size, slice) or issubclass(cls, type)
    return may_be and variable.is_python_constant() and is_immutable(variable.as_python_constant())


def fakes_of(node: Node) -> list[Tensor]:
    return [v for v in tree_leaves(node.meta.get("example_value")) if isinstance(v, Tensor)]


def shares_memory(one: Tensor, other: Tensor) -> bool:
    if not (has_storage(one) and has_storage(other)):
        return one is other
    return storage_address(one) == storage_address(other)


def has_effects(output: Any) -> bool:
    """Whether the trace has written to something that was there before it."""
    effects = output.side_effects
    return any(effects.is_modified(v) for v in effects.id_to_variable.values() if v.source)


def function_of(variable: Any) -> Any:
    """The function or class behind a callable variable, where there is one."""
    fields = vars(variable.realize())
    return fields.get("fn", fields.get("value", getattr(type(variable.realize()), "_fn", None)))


def trace_instead(function: Any, *args: Any) -> Any:
    """The result of a function of ours that does what Python does, in a way that Dynamo traces."""
    stand_in = UserFunctionVariable(function)
    return current_translator().inline_user_function_return(stand_in, list(args), {})


def before_class_lookup(action: Callable[[type, str], object]) -> list[Patch]:
    """`action` gets the class and the name whenever a class is asked for an attribute.

    A refusal must come before Dynamo's lookup, which would answer it by reading the class once.
    """

    def in_instruction(translator: Any, name: str) -> None:
        if isinstance(translator.stack[-1], UserDefinedClassVariable):
            action(translator.stack[-1].value, name)

    def in_getattr(builtin: Any, translator: Any, args: Any, kwargs: Any) -> None:
        is_of_class = len(args) > 1 and isinstance(args[0], UserDefinedClassVariable)
        if is_of_class and args[1].is_python_constant():
            action(args[0].value, args[1].as_python_constant())

    return [
        before(InstructionTranslatorBase, "_load_attr", in_instruction),
        before(GetAttrBuiltinVariable, "call_function", in_getattr),
    ]


def moves_in(entries: dict[Any, Any]) -> list[int]:
    """`move_to_end` leaves the underlying dict, whose order Dynamo guards, as it was."""
    places = {key: place for place, key in enumerate(dict.keys(entries))}
    keys = OrderedDict.keys(entries) if isinstance(entries, OrderedDict) else places
    return [places[key] for key in keys]


def can_guard(source: Any) -> bool:
    while hasattr(source, "base") and not isinstance(source, SkipGuardSource):
        source = source.base
    return isinstance(source, LocalSource | GlobalSource)


def value_at(source: Any) -> Any:
    if not can_guard(source):
        return UNKNOWN
    root = our_translator.get()
    try:
        return read(source, root.f_locals, root.f_globals)
    except (AttributeError, LookupError, TypeError):  # Dynamo makes some sources up.
        return UNKNOWN


def read(source: Any, local_values: Any, global_values: Any) -> Any:
    return eval(_code_of(source.name), {"L": local_values, "G": global_values})


@functools.lru_cache(maxsize=4096)
def _code_of(path: str) -> types.CodeType:
    """Dynamo's own way to read a source parses each of its links anew, every time."""
    return compile(path, "<source>", "eval")


def source_for(value: Any) -> Any:
    """A way for guards to reach an object for which Dynamo has no path from the frame."""
    if type(value) is dict:  # Dynamo walks into the dicts among the globals, and would not return.
        holders: dict[int, Any] = notes("holders", dict)
        holder = holders.setdefault(id(value), types.SimpleNamespace(entries=value))
        return AttrSource(source_for(holder), "entries")
    return GlobalSource(our_translator.get().output.install_global_by_id("__held", value))


def _install(source: Any, build: Callable[..., Any]) -> None:
    made = source.make_guard(build)
    conversion().guards.append(made)
    install_guard(made)


def guard(source: Any, kind: str, **arguments: Any) -> None:
    """Install one of Dynamo's own kinds of guard."""
    key = source, kind, *arguments.values()
    installed: set[Any] = notes("guards", set)
    if key not in installed and can_guard(source):
        installed.add(key)
        build = getattr(GuardBuilder, kind)
        _install(source, functools.partial(build, **arguments) if arguments else build)


def guard_that(source: Any, holds: Callable[[Any], bool], text: str) -> None:
    def add(builder: Any, made: Any) -> None:
        made.code_list = [text]
        builder.get_guard_manager(made).add_lambda_guard(holds, [text], made.user_stack)

    _install(source, add)


def guard_together(sources: Sequence[Any], holds: Callable[..., bool], text: str) -> None:
    """`holds` gets the sources' values. It runs last, when all other guards have passed."""
    global_values = our_translator.get().f_globals

    def check(local_values: Any) -> bool:
        return holds(*(read(source, local_values, global_values) for source in sources))

    def add(builder: Any, made: Any) -> None:
        made.code_list = [text]
        builder.guard_manager.root.add_epilogue_lambda_guard(check, [text], made.user_stack)

    _install(sources[0], add)


def guard_distinct(sources: Sequence[Any]) -> None:
    """No two of the sources may lead to one object."""

    def add(builder: Any, made: Any) -> None:
        names = [source.name for source in sources]
        made.code_list = [f"distinct: {', '.join(names)}"]
        if isinstance(
            builder.get(made), dict
        ):  # A dict's node in the guard tree takes no such guard.
            addresses = ", ".join(f"id({builder.arg_ref(name)})" for name in names)
            code = [f"len({{{addresses}}}) == {len(names)}"]
            builder.add_python_lambda_leaf_guard_to_root(code, made.code_list)
            return
        managers = [builder.get_guard_manager_from_source(source) for source in sources]
        # Despite its name, it compares the addresses of any objects.
        install_no_tensor_aliasing_guard(managers, names, made.code_list, None)

    _install(sources[0], add)


def guard_same(first: Any, second: Any) -> None:
    if first != second and can_guard(first) and can_guard(second):
        guard(first, "DUPLICATE_INPUT", source_b=second)
