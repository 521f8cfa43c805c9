"""State that Dynamo reads once and does not guard."""

from __future__ import annotations

import enum
import inspect
import os
import sys
import types
import uuid
from typing import Any
from unittest import mock

import torch
from torch import nn

from inductor_safe.compat.dynamo import (
    AttrSource,
    BuiltinVariable,
    DictGetItemSource,
    InliningInstructionTranslator,
    InstructionTranslator,
    InstructionTranslatorBase,
    OptimizedModule,
    OutputGraph,
    PythonModuleVariable,
    SkipGuardSource,
    SuperVariable,
    UnspecializedNNModuleVariable,
    UserDefinedClassVariable,
    UserDefinedObjectVariable,
    UserFunctionVariable,
    VariableBuilder,
    VariableTracker,
    object_protocol,
    variables_base,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import (
    before_class_lookup,
    guard,
    guard_that,
    is_in_program,
    is_in_torch,
    is_programs,
    moves_in,
    source_for,
    type_of,
    value_at,
)
from inductor_safe.dynamo.guards.dict_versions import (
    HOOKS,
    guard_class_entry,
    guard_item_types,
    guard_no_attribute,
    guard_no_hooks,
    install_guards,
)
from inductor_safe.dynamo.patching import GETATTR, after, around, before, our_translator
from inductor_safe.dynamo.remedies import leave_to_python

_DESCRIPTORS = (
    *(types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
)
# Python asks for these without naming them, and Dynamo only looks whether the class has them.
_IMPLICIT = (
    "__bool__",
    "__len__",
    "__eq__",
    "__getattr__",
    "__setattr__",
    "__call__",
    "__contains__",
    "__iter__",
)


def _guard_hook_order(source: Any, name: str, moves: list[int]) -> None:
    text = f"{source.name}.{name} keeps its order"
    guard_that(source, lambda found: moves_in(getattr(found, name, {})) == moves, text)


def _guard_hooks(variable: Any, builder: Any, value: Any) -> None:
    value = getattr(variable, "value", None) if type(value) is OptimizedModule else value
    if not isinstance(value, nn.Module) or not variable.source:
        return
    if all(vars(value).get(name) == {} for name in HOOKS) and value_at(variable.source) is value:
        return guard_no_hooks(variable.source)
    for name in (name for name in HOOKS if name in vars(value)):
        guard(AttrSource(variable.source, name), "SEQUENCE_LENGTH")
        if len(hooks := vars(value)[name]) > 1 and value_at(variable.source) is value:
            _guard_hook_order(variable.source, name, moves_in(hooks))


def _check_wrapper(builder: Any, value: Any) -> None:
    """Dynamo goes straight to the module inside what `torch.compile` returned."""
    for name in HOOKS if type(value) is OptimizedModule else ():
        guard(AttrSource(builder.source, name), "SEQUENCE_LENGTH")
        if vars(value).get(name):
            leave_to_python("the hooks on a compiled module that another compiled function calls")


def _guard_global_hooks(*_: Any) -> None:
    for name in HOOKS:
        guard(AttrSource(source_for(nn.modules.module), f"_global{name}"), "SEQUENCE_LENGTH")


@construct(
    "A hook is put on a module that had none, or on all modules, after the first call.",
    Remedy.GUARD,
    before(VariableBuilder, "_wrap", _check_wrapper),
    after(VariableBuilder, "_wrap", _guard_hooks),
    before(UnspecializedNNModuleVariable, "call_function", _guard_global_hooks),
    report="pytorch#117758",
)
def module_hooks(wrap: Any) -> Any:
    model = nn.Sequential(nn.Tanh())
    run = wrap(lambda x: model(x))
    run(torch.ones(2))
    model[0].register_forward_hook(lambda module, args, output: output * 2)
    return run(torch.ones(2))


def _is_layer(cls: type) -> bool:
    return issubclass(cls, nn.Module) and cls is not nn.Module


def guard_classes(cls: type, name: str, start: int = 0) -> Any:
    """Guard the way along which Python looks for `name`. Returns what the function set there."""
    output = our_translator.get().output
    effects = output.side_effects
    # Programs patch the methods of torch's layers too.
    is_method = isinstance(inspect.getattr_static(cls, name, None), types.FunctionType)
    for owner in cls.__mro__[start:]:
        if owner in effects and effects.has_pending_mutation_of_attr(effects[owner], name):
            pending = effects.load_attr(effects[owner], name)
            if hasattr(type_of(pending), "__get__"):
                leave_to_python("a method that the function has set on a class")
            return pending
        is_here = name in vars(owner)
        if is_programs(owner) or (is_method and _is_layer(owner)):
            if is_here and not hasattr(type(vars(owner)[name]), "__get__"):
                # Dynamo would read equal constants of two classes from the first of them.
                getattr(output, "mro_source_cache", {}).pop((id(vars(owner)[name]), name), None)
            else:
                guard_class_entry(owner, name)
        if is_here:
            break
    return None


def _guard_lookup(variable: Any, translator: Any, name: str, *_: Any, **__: Any) -> Any:
    value = variable.value
    is_member = isinstance(type(value), enum.EnumMeta) and is_programs(type(value))
    if is_member and not variable.source and name in vars(value):  # as a call of its class gives
        source = AttrSource(source_for(value), name)
        return VariableTracker.build(translator, vars(value)[name], source)
    set_on_class = guard_classes(type(value), name)
    if not type(value).__dictoffset__ or isinstance(value, type | types.MethodType):
        return set_on_class
    names = list(own := object.__getattribute__(value, "__dict__"))
    is_layers_tuple = isinstance(value, nn.Module) and type(own.get(name)) is tuple
    if is_layers_tuple and value_at(variable.source) is value:
        guard_item_types(variable.source, name, own[name])
    if name in names or translator.output.side_effects.has_pending_mutation_of_attr(variable, name):
        return None
    if name == "__dict__" and not is_in_torch(translator) and value_at(variable.source) is value:
        guard_that(
            variable.source,
            lambda found: list(object.__getattribute__(found, "__dict__")) == names,
            f"{variable.source.name} has the attributes {names}",
        )
    elif not name.endswith("__") and value_at(variable.source) is value:
        if isinstance(value, nn.Module):
            guard_no_attribute(variable.source, name)
        else:
            guard(variable.source, "NOT_PRESENT_IN_GENERIC_DICT", attr=name)
    return set_on_class


def _guard_method(variable: Any, name: str) -> None:
    if isinstance(variable, UserDefinedObjectVariable):
        guard_classes(type(variable.value), name)


def _guard_class_lookup(variable: Any, translator: Any, name: str, *_: Any, **__: Any) -> Any:
    return guard_classes(variable.value, name)


def _guard_forward(variable: Any, *_: Any) -> None:
    guard_classes(type(variable.value), "forward")


def _guard_inherited(variable: Any, translator: Any, name: str, *_: Any, **__: Any) -> None:
    if not variable.typevar.is_python_constant():
        leave_to_python("`super()` in a class that Dynamo treats specially")
    elif variable.objvar is not None:
        cls, own = type_of(variable.objvar), variable.typevar.as_python_constant()
        cls = variable.objvar.value if issubclass(cls, type) else cls
        if own in cls.__mro__:
            guard_classes(cls, name, cls.__mro__.index(own) + 1)


def _guard_operator(_: Any, builtin: Any, translator: Any, args: Any, kwargs: Any) -> None:
    if getattr(builtin.fn, "__module__", None) == "_operator":
        name = builtin.fn.__name__.rstrip("_")
        for operand in (arg for arg in args if arg.is_realized()):
            for method in (f"__{name}__", f"__r{name}__"):
                if isinstance(operand, UserDefinedObjectVariable):
                    guard_classes(type(operand.value), method)


def _guard_implicit_methods(variable: Any, builder: Any, value: Any) -> None:
    if isinstance(variable, UserDefinedObjectVariable):
        for name in _IMPLICIT:
            guard_classes(type(value), name)


def _forget_slots(run: Any, translator: Any) -> Any:
    """Dynamo remembers for good which special methods a class has."""
    for module in (object_protocol, variables_base):
        for function in vars(module).values():
            if hasattr(function, "cache_clear") and function.__module__ == module.__name__:
                function.cache_clear()
    return run(translator)


@construct(
    "An attribute comes to hide another: on an instance, a subclass, a module or a proxy.",
    Remedy.GUARD,
    before(UserDefinedObjectVariable, GETATTR, _guard_lookup),
    before(UserDefinedObjectVariable, "_maybe_get_baseclass_method", _guard_method),
    before(UserDefinedClassVariable, GETATTR, _guard_class_lookup),
    *before_class_lookup(guard_classes),
    before(UnspecializedNNModuleVariable, "call_function", _guard_forward),
    before(SuperVariable, GETATTR, _guard_inherited),
    before(SuperVariable, "call_method", _guard_inherited),
    after(BuiltinVariable, "call_function", _guard_operator),
    after(VariableBuilder, "_wrap", _guard_implicit_methods),
    around(InstructionTranslator, "run", _forget_slots),
    after(OutputGraph, "compile_subgraph", install_guards),
    report="pytorch#197859",
)
def hidden_attributes(wrap: Any) -> Any:
    model = nn.Module()
    model.act = nn.Tanh()
    run = wrap(lambda x: model.act(x))
    run(torch.ones(2))
    vars(model)["act"] = nn.Sigmoid()
    return run(torch.ones(2))


def _guard_presence(variable: Any, translator: Any, name: str, *_: Any, **__: Any) -> None:
    owner = getattr(variable, "value", None) or variable.fn
    is_method = getattr(variable, "obj", None) is not None
    is_torch = getattr(variable, "is_torch", False)
    if variable.source and not (is_method or is_torch) and value_at(variable.source) is owner:
        guard(variable.source, "HASATTR", attr=name)


def _guard_absence(variable: Any, translator: Any, name: str, *_: Any, **__: Any) -> None:
    if not hasattr(getattr(variable, "value", None) or variable.fn, name):
        _guard_presence(variable, translator, name)


def _guard_builtin(translator: Any, instruction: Any) -> None:
    if not is_in_torch(translator):
        guard(source_for(translator.f_globals), "DICT_NOT_CONTAINS", key=instruction.argval)


@construct(
    "A Python module or a function gains an attribute, or a global comes to hide a builtin.",
    Remedy.GUARD,
    before(PythonModuleVariable, "call_obj_hasattr", _guard_presence),
    before(UserFunctionVariable, "call_obj_hasattr", _guard_presence),
    before(PythonModuleVariable, GETATTR, _guard_absence),
    before(UserFunctionVariable, GETATTR, _guard_absence),
    before(InstructionTranslatorBase, "load_builtin", _guard_builtin),
)
def new_names(wrap: Any) -> Any:
    options = types.ModuleType("options")
    run = wrap(lambda x: x + hasattr(options, "shift"))
    run(torch.ones(2))
    vars(options)["shift"] = True
    return run(torch.ones(2))


def _guard_import(goes_on: bool, translator: Any) -> None:
    if not goes_on or translator.current_instruction.opname != "IMPORT_NAME":
        return
    name, module = translator.current_instruction.argval, translator.stack[-1]
    is_programs_own = name.partition(".")[0] not in ("torch", *sys.stdlib_module_names)
    if is_in_program(translator) and is_programs_own and name in sys.modules:
        if value_at(module.source) is not module.value:  # Dynamo keeps the first that it saw.
            leave_to_python("the import of a module that was exchanged")
        guard(DictGetItemSource(source_for(sys.modules), name), "ID_MATCH")


@construct(
    "The function imports a module, and `sys.modules` comes to hold another by that name.",
    Remedy.GUARD,
    after(InstructionTranslatorBase, "step", _guard_import),
)
def exchanged_modules(wrap: Any) -> Any:
    name, space = f"probe_{uuid.uuid4().hex}", dict[str, Any]()
    exec(f"def run(x):\n  import {name}\n  return x * {name}.gain", space)
    run, results = wrap(space["run"]), []
    for gain in (2, 5):
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name])["gain"] = gain
        results.append(run(torch.ones(2)))
    del sys.modules[name]
    return results


def _guard_code(variable: Any, parent: Any, args: Any, kwargs: Any) -> Any:
    function = variable.fn
    if not isinstance(function, types.FunctionType) or not is_programs(function):
        return None
    if value_at(source := variable.get_source()) is function:
        guard(source, "CLOSURE_MATCH")
        if "__file__" not in function.__globals__:  # `exec` can give one code other globals.
            guard(AttrSource(source, "__globals__"), "ID_MATCH")
        return None
    # With no source, its defaults and its closure would be constants, and writes to them lost.
    held = UserFunctionVariable(function, source=source_for(function))
    return held.bind_args(parent, args, kwargs)


@construct(
    "A method's code is replaced, or it belongs to an object that the function makes.",
    Remedy.GUARD,
    before(UserFunctionVariable, "bind_args", _guard_code),
    report="pytorch#197860, pytorch#197896",
)
def replaced_code(wrap: Any) -> Any:
    class Loss:
        def of(self, x: Any) -> Any:
            return x * 2

    loss = Loss()
    run = wrap(lambda x: loss.of(x))
    run(torch.ones(2))
    Loss.of.__code__ = (lambda self, x: x * 3).__code__
    return run(torch.ones(2))


def _guard_callable(variable: Any, builder: Any, value: Any) -> None:
    if isinstance(value, (type, *_DESCRIPTORS)) and value_at(builder.source) is value:
        guard(builder.source, "ID_MATCH")


@construct(
    "A variable that held one class, or one method of a builtin type, comes to hold another.",
    Remedy.GUARD,
    after(VariableBuilder, "_wrap", _guard_callable),
    report="pytorch#197811",
)
def exchanged_callables(wrap: Any) -> Any:
    run, x = wrap(lambda how, x: how(x, x).relu()), torch.ones(2)
    return [run(how, x) for how in (torch.Tensor.__sub__, torch.Tensor.__truediv__)]


def _guard_environment(find: Any, translator: Any, name: str) -> Any:
    *found, source = find(translator, name)
    is_skipped = isinstance(source, SkipGuardSource) and name == "environ"
    return (*found, source.base if is_skipped else source)


@construct(
    "An environment variable that `os.getenv` read has changed.",
    Remedy.GUARD,
    around(InliningInstructionTranslator, "get_globals_source_and_value", _guard_environment),
    report="pytorch#189027",
)
def environment_variables(wrap: Any) -> Any:
    run, results = wrap(lambda x: x * int(os.getenv("PROBE_GAIN", "1"))), []
    for value in ("2", "5"):
        with mock.patch.dict(os.environ, PROBE_GAIN=value):
            results.append(run(torch.ones(2)))
    return results
