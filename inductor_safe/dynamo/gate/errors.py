"""Errors that Dynamo makes up where Python would raise one. Only their classes are trusted."""

from __future__ import annotations

import types
from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    ConstantVariable,
    ConstDictVariable,
    GetAttrBuiltinVariable,
    InstructionTranslatorBase,
    ObservedException,
    raise_observed_exception,
    raised_error,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.gate.kinds import Kind, kind_of
from inductor_safe.dynamo.gate.values import is_native
from inductor_safe.dynamo.guarding import (
    function_of,
    is_in_program,
    is_plain,
    next_opname,
    package_of,
    type_of,
)
from inductor_safe.dynamo.patching import around, before
from inductor_safe.dynamo.remedies import leave_to_python, notes

_FAITHFUL_CLASSES = (LookupError, AttributeError, StopIteration, ZeroDivisionError, GeneratorExit)
_KEEP_THEIR_ARGUMENTS = (KeyError, IndexError, ValueError, TypeError, RuntimeError)
# Programs ask these whether a value is of some sort.
_PROBES = (len, iter, int, float)


def _is_made_up() -> dict[Any, bool]:
    return notes("errors", dict)


def _note_callee(translator: Any, function: Any, *_: Any) -> None:
    translator.inductor_safe_callee = function


def _note_missing_key(look_up: Any, entries: Any, translator: Any, key: Any) -> Any:
    """This error has Python's arguments."""
    try:
        return look_up(entries, translator, key)
    except ObservedException:
        notes("missing keys", list).append(raised_error(translator))
        raise


def text_of_error(show: Any, args: Any) -> Any:
    if (show is not str and show is not repr) or len(args) != 1:
        return None
    error, cls = args[0].realize(), type_of(args[0])
    if cls not in _KEEP_THEIR_ARGUMENTS or error.source or _is_made_up().get(error):
        return None
    if not all(map(is_plain, error.args)):
        return None
    real = cls(*(argument.as_python_constant() for argument in error.args))
    return ConstantVariable.create(show(real))


def _check_class(translator: Any, raised: Exception) -> None:
    error = raised_error(translator)
    if error in _is_made_up():
        return
    name = translator.current_instruction.opname
    is_own = name == "RAISE_VARARGS" and "polyfills" not in translator.f_code.co_filename
    is_missing_key = type_of(error) is KeyError and error in notes("missing keys", list)
    _is_made_up()[error] = not (is_own or is_missing_key)
    found = vars(translator).get("inductor_safe_callee")
    if type(raised).__name__ == "FakeTensorObservedException":  # `exceptions` looks after these.
        return
    callee = function_of(found) if name.startswith("CALL") and found else None
    is_probe = any(callee is probe for probe in _PROBES) or package_of(callee) == "torch"
    if not (is_own or is_probe or issubclass(type_of(error), _FAITHFUL_CLASSES)):
        leave_to_python(f"the raising of a `{type_of(error).__name__}`")


def _refuse_reading(translator: Any) -> None:
    """Its text, its arguments and its traceback are not Python's. It may only be raised again."""
    if _is_made_up() and translator.stack and _is_made_up().get(translator.stack[-1]):
        was_loaded = translator.current_instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
        if was_loaded and next_opname(translator) != "RAISE_VARARGS" and is_in_program(translator):
            leave_to_python("a look at an error that a builtin has raised")


def _check_attribute(builtin: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo puts off a lookup that it knows nothing about, and with it the `AttributeError`."""
    if len(args) < 2 or not args[1].is_python_constant():
        return None
    owner, name = args[0].realize(), args[1].as_python_constant()
    cls = type_of(owner)
    if issubclass(cls, BaseException) and name.startswith("__") and is_in_program(translator):
        return leave_to_python(f"`{name}` of an error") if name != "__class__" else None
    real = function_of(owner) if cls in (type, types.BuiltinFunctionType) else None
    if type(real) is types.BuiltinFunctionType or (isinstance(real, type) and is_native(real)):
        is_missing = not hasattr(real, name)
    else:
        is_closed = (
            is_native(cls)
            and not cls.__dictoffset__
            and kind_of(owner) in Kind.SCALAR | Kind.CONTAINER | Kind.ITERATOR
        )
        is_missing = is_closed and not any(name in vars(base) for base in cls.__mro__)
    if not is_missing or not isinstance(name, str):
        return None
    return args[2] if len(args) > 2 else raise_observed_exception(AttributeError, translator)


def _check_instruction(translator: Any, name: str) -> None:
    """From torch 2.14 on, the instruction does not go through `getattr`."""
    _check_attribute(getattr, translator, [translator.stack[-1], ConstantVariable.create(name)], {})


@construct(
    "A builtin raises inside `try`. Dynamo misses the error, or words it otherwise.",
    Remedy.BREAK,
    before(InstructionTranslatorBase, "call_function", _note_callee),
    before(InstructionTranslatorBase, "exception_handler", _check_class),
    before(InstructionTranslatorBase, "step", _refuse_reading),
    before(GetAttrBuiltinVariable, "call_function", _check_attribute),
    before(InstructionTranslatorBase, "_load_attr", _check_instruction),
    around(ConstDictVariable, "getitem_const_raise_exception_if_absent", _note_missing_key),
    report="pytorch#198197",
)
def errors_of_builtins(wrap: Any) -> Any:
    def weigh(x: Any, batch: Any) -> Any:
        try:
            return x * batch["weight"]
        except KeyError as error:
            return x + 1, str(error)

    return wrap(weigh)(torch.ones(2), {})
