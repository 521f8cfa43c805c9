"""One object that is reached by two names."""

from __future__ import annotations

import operator
import types
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from inductor_safe.compat.dynamo import (
    AttrSource,
    BuiltinVariable,
    ConstantVariable,
    GetAttrVariable,
    GetItemSource,
    HashableTracker,
    InstructionTranslatorBase,
    OutputGraph,
    PythonModuleVariable,
    UserFunctionVariable,
    VariableBuilder,
    object_protocol,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import (
    UNKNOWN,
    can_guard,
    guard,
    guard_distinct,
    guard_same,
    guard_together,
    is_in_torch,
    is_plain,
    is_programs,
    next_opname,
    number_of,
    type_of,
    value_at,
)
from inductor_safe.dynamo.patching import GETATTR, after, before, our_translator
from inductor_safe.dynamo.remedies import leave_frame_to_python, leave_to_python, notes

_CONTAINERS = (dict, list, set, tuple)
_COPIED = (tuple, torch.Size, frozenset, str, bytes, bool, int, float)
_DICTS_OF_MODULES = ("_parameters", "_buffers", "_modules")
# Other guards fix these by value or by address.
_FIXED = (Tensor, type, types.ModuleType, types.CellType, str, int, float, type(None))


def _is_fixed(value: Any) -> bool:
    """Dynamo keeps tensors apart, but not parameters."""
    return isinstance(value, _FIXED) and not issubclass(type(value), nn.Parameter)


def _guard_second_name(builder: Any, value: Any) -> None:
    """Dynamo does so itself, unless one name is a global and the other is not."""
    effects = builder.tx.output.side_effects
    if value in effects and not isinstance(value, type | types.ModuleType):
        first = effects[value].source
        if value_at(first) is value and value_at(builder.source) is value:
            guard_same(builder.source, first)


def _guard_apart(_: Any, output: Any, *__: Any, **___: Any) -> None:
    effects = output.side_effects
    sources: dict[type, list[Any]] = defaultdict(list)
    written = set()
    for value in {id(value): value for value in effects.keepalive}.values():
        if value in effects and not _is_fixed(value):
            variable = effects[value]
            is_written = effects.is_modified(variable)
            # A call's own `**kwargs` has no second name, and hardly ever has a module's own dict.
            is_private = getattr(variable.source, "is_varkw", False) or (
                not is_written and getattr(variable.source, "member", "") in _DICTS_OF_MODULES
            )
            if not is_private and value_at(variable.source) is value:
                sources[type(value)].append(variable.source)
                if is_written:
                    written.add(type(value))
    for kind, found in sources.items():
        # Other objects are compared and hashed by their addresses, even if nothing is written.
        is_only_read = kind not in written and issubclass(kind, (*_CONTAINERS, nn.Module, Tensor))
        if len(found) > 1 and not is_only_read:
            guard_distinct(found)


@construct(
    "Two names that led to two lists, dicts or objects come to lead to one, or the reverse.",
    Remedy.GUARD,
    before(VariableBuilder, "__call__", _guard_second_name),
    after(OutputGraph, "compile_subgraph", _guard_apart),
    report="pytorch#111562",
)
def shared_objects(wrap: Any) -> Any:
    def record(written: Any, read: Any, x: Any) -> Any:
        written.append(1)
        return x + len(read)

    run, both = wrap(record), list[int]()
    return run([], [], torch.ones(2)), run(both, both, torch.ones(2))


def _refuse_shared_entries(output: Any, *_: Any, **__: Any) -> None:
    effects, root = output.side_effects, our_translator.get()
    given = [value for value in effects.keepalive if value in effects and effects[value].source]
    owners: dict[int, Any] = {}
    for value in (v for v in given if type(v).__dictoffset__ and not isinstance(v, _FIXED)):
        owner = effects[value]
        first = owners.setdefault(id(object.__getattribute__(value, "__dict__")), owner)
        if first is not owner and (effects.is_modified(first) or effects.is_modified(owner)):
            leave_frame_to_python("a write to one of two objects that share their attributes")
    for entries in (value for value in given if isinstance(value, dict)):
        if entries is root.f_globals:
            is_owner_written = bool(root.symbolic_globals)
        elif id(entries) in owners:
            is_owner_written = effects.is_modified(owners[id(entries)])
        else:
            continue
        if is_owner_written or effects.is_modified(effects[entries]):
            leave_frame_to_python("a write to an object that is also reached through its dict")


@construct(
    "An object's attributes, or the globals, are also reached as a dict, and one is written.",
    Remedy.BREAK,
    before(OutputGraph, "compile_subgraph", _refuse_shared_entries),
)
def attributes_as_dicts(wrap: Any) -> Any:
    def step(options: Any, entries: Any, x: Any) -> Any:
        entries["gain"] = 2
        return x * options.gain

    options = types.SimpleNamespace(gain=1)
    return wrap(step)(options, vars(options), torch.ones(2))


def _refuse_unread(*operands: Any) -> None:
    """Dynamo puts off an attribute that it has no model of, and takes it for a new object."""
    for unread in (operand for operand in operands if type(operand) is GetAttrVariable):
        of_class = getattr(type_of(unread.obj), unread.name, None)
        if not (callable(of_class) or callable(value_at(unread.source))):
            leave_to_python(f"`is` with the attribute `{unread.name}`")


def _guard_comparison(translator: Any) -> None:
    name = next_opname(translator)
    if name == "IS_OP" or name.endswith("_NONE"):
        _refuse_unread(*translator.stack[-2 if name == "IS_OP" else -1 :])
    if name == "IS_OP" and not is_in_torch(translator):
        if (is_same := _are_one_value(*translator.stack[-2:])) is not None:
            translator.stack[-2:] = map(ConstantVariable.create, (is_same, True))
        _guard_identity(*translator.stack[-2:])


def _guard_call(builtin: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    if builtin.fn in (operator.is_, operator.is_not) and len(args) == 2:
        _refuse_unread(*args)
        if (is_same := _are_one_value(*args)) is not None:
            return ConstantVariable.create(builtin.fn(is_same, True))
        _guard_identity(*args)
    return None


def _are_one_value(left: Any, right: Any) -> bool | None:
    """Dynamo copies immutable values as it likes, where Python hands them on."""
    if left is right or type_of(left) not in _COPIED or type_of(left) is not type_of(right):
        return None
    if type_of(left) is bool:
        return bool(number_of(left)) is bool(number_of(right))
    sources = [left.source, right.source]
    first, second = map(value_at, sources)
    if first is UNKNOWN or second is UNKNOWN:
        if not (is_plain(left) and is_plain(right)) or (
            left.as_python_constant() == right.as_python_constant()
        ):
            leave_to_python(f"`is` between two values of the type `{type_of(left).__name__}`")
        return None
    is_same = first is second
    text = f"({sources[0].name} is {sources[1].name}) is {is_same}"
    guard_together(sources, lambda first, second: (first is second) is is_same, text)
    return is_same


def _guard_identity(*operands: Any) -> None:
    sources = [operand.source for operand in operands]
    if not all(map(can_guard, sources)):
        return
    left, right = map(value_at, sources)
    is_bound = isinstance(left, types.MethodType | types.BuiltinMethodType)
    if left is UNKNOWN or type(left) is not type(right) or is_bound or _is_fixed(left):
        return
    if left is right:
        guard_same(*sources)
    else:
        guard_distinct(sources)


@construct(
    "`is` compares two objects, and later one name is bound to the other's object.",
    Remedy.GUARD,
    before(InstructionTranslatorBase, "step", _guard_comparison),
    before(object_protocol, "vt_identity_compare", _guard_identity),
    before(BuiltinVariable, "call_function", _guard_call),
    report="pytorch#196173",
)
def identity_tests(wrap: Any) -> Any:
    run, one = wrap(lambda a, b, x: x + (a is b)), list[int]()
    return run([], [], torch.ones(2)), run(one, one, torch.ones(2))


def _note_hashed(tracker: Any, variable: Any) -> None:
    if isinstance(value := value_at(variable.source), nn.Module | nn.Parameter):
        notes("hashed", dict).setdefault(id(value), variable.source)


def _guard_hashed(*_: Any, **__: Any) -> None:
    if len(sources := list(notes("hashed", dict).values())) > 1:
        guard_distinct(sources)


@construct(
    "Layers or weights are put in a set, as `parameters()` does, and later two of them are tied.",
    Remedy.GUARD,
    before(HashableTracker, "__init__", _note_hashed),
    after(OutputGraph, "compile_subgraph", _guard_hashed),
)
def tied_weights(wrap: Any) -> Any:
    model = nn.Sequential(nn.PReLU(), nn.PReLU())
    run = wrap(lambda x: x + sum(model.parameters()))
    run(torch.ones(2))
    model[1].weight = model[0].weight
    return run(torch.ones(2))


def _note_cells(_: Any, variable: Any, *__: Any) -> None:
    function, source = variable.fn, variable.get_source()
    if not (is_programs(function) and function.__closure__ and value_at(source) is function):
        return
    # A function keeps its cells for life, so where it is met again one guard stands for them all.
    first = notes("closures", dict).setdefault(function, source)
    guard_same(source, first)
    for index, cell in enumerate(function.__closure__):
        place = GetItemSource(AttrSource(first, "__closure__"), index)
        notes("cells", dict)[place] = cell, function.__code__.co_freevars[index]


def _guard_cells(_: Any, output: Any, *__: Any, **___: Any) -> None:
    effects, root = output.side_effects, our_translator.get()
    cells: dict[Any, tuple[Any, str]] = notes("cells", dict)
    own = dict(zip(root.f_code.co_freevars, root.closure or (), strict=True))
    named = [*cells.values(), *((cell, name) for name, cell in own.items())]
    # Closures can share a cell only under one name.
    written = {n for cell, n in named if cell in effects and effects.is_modified(effects[cell])}
    first: dict[str, dict[int, Any]] = defaultdict(dict)
    for place, (cell, name) in cells.items():
        if name in own and name in written:  # No guard can reach the frame's own cells.
            guard(place, "ID_MATCH")
        elif cell is own.get(name):
            contents = effects[cell].pre_existing_contents.source
            guard_same(AttrSource(place, "cell_contents"), contents)
        else:
            guard_same(place, first[name].setdefault(id(cell), place))
    for name in written:
        if len(first[name]) > 1:
            guard_distinct(list(first[name].values()))


@construct(
    "Two closures that had a variable each come to share one, or the reverse.",
    Remedy.GUARD,
    after(UserFunctionVariable, "bind_args", _note_cells),
    after(OutputGraph, "compile_subgraph", _guard_cells),
)
def shared_cells(wrap: Any) -> Any:
    def counter() -> Any:
        count = 0

        def bump() -> None:
            nonlocal count
            count += 1

        return bump, lambda: count

    run, x = wrap(lambda bump, read, x: (bump(), x + read())), torch.ones(2)
    return run(counter()[0], counter()[1], x), run(*counter(), x)


def _refuse_read(variable: Any, translator: Any, name: str, *_: Any, **__: Any) -> None:
    if (
        vars(variable.value) is our_translator.get().f_globals
        and name in translator.symbolic_globals
    ):
        leave_frame_to_python("a global that is set, and then read as an attribute of its module")


@construct(
    "A global of the function's module is reached both by its name and through the module.",
    Remedy.BREAK,
    before(PythonModuleVariable, GETATTR, _refuse_read),
)
def globals_as_attributes(wrap: Any) -> Any:
    module = types.ModuleType("program")
    exec(
        "gain = 1\ndef run(x, own):\n  global gain\n  gain = 2\n  return x * own.gain", vars(module)
    )
    return wrap(module.run)(torch.ones(2), module)
