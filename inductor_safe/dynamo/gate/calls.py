"""Which calls Dynamo may trace. Python makes any other."""

from __future__ import annotations

import functools
import gc
import inspect
import itertools
import types
import typing
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    BuiltinVariable,
    CatchErrorsWrapper,
    InstructionTranslatorBase,
    PolyfilledFunctionVariable,
    SuperVariable,
    UserFunctionVariable,
    trace_rules,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.gate import numpy_scalars
from inductor_safe.dynamo.gate.errors import text_of_error
from inductor_safe.dynamo.gate.faithful import FAITHFUL, FAITHFUL_IN_LIBRARIES, PURE
from inductor_safe.dynamo.gate.kinds import Kind, is_data, kind_of, members, refuse_call
from inductor_safe.dynamo.gate.values import (
    NUMPY_LIMIT,
    has_listed_bases,
    is_native,
    is_of_torch,
    native_name,
)
from inductor_safe.dynamo.guarding import (
    defines,
    function_of,
    is_in_program,
    package_of,
    trace_instead,
    type_of,
)
from inductor_safe.dynamo.patching import after, always, before, is_converting
from inductor_safe.dynamo.remedies import (
    current_translator,
    leave_frame_to_python,
    leave_to_python,
    limit_here,
    may_break_graph,
    tell,
)


def _method(owner: Any, name: str) -> tuple[Any, list[Any]]:
    """What a call of `owner.name` runs, and the argument that Python puts in front."""
    if isinstance(owner, SuperVariable) and owner.objvar and owner.typevar.is_python_constant():
        cls, own = type_of(owner.objvar), owner.typevar.as_python_constant()
        classes = (function_of(owner.objvar) if issubclass(cls, type) else cls).__mro__
        later = classes[classes.index(own) + 1 :] if own in classes else ()
        return next((vars(c)[name] for c in later if name in vars(c)), None), [owner.objvar]
    if isinstance(cls := function_of(owner), type):
        return inspect.getattr_static(cls, name, None), []
    return inspect.getattr_static(type_of(owner), name, None), [owner]


def _callee(function: Any, args: Sequence[Any]) -> tuple[Any, list[Any]]:
    fields = vars(function.realize())
    if type_of(function) is functools.partial and "func" in fields:
        return _callee(fields["func"], [*fields["args"], *args])
    if "descriptor" in fields:
        is_bound = "obj" in fields and not issubclass(type_of(fields["obj"]), type)
        return fields["descriptor"], [*([fields["obj"]] if is_bound else []), *args]
    if "obj" in fields and (name := fields.get("name") or fields.get("method_name")):
        found, first = _method(fields["obj"].realize(), name)
        return found, [*first, *args]
    return function_of(function), list(args)


def _check_class(cls: type) -> None:
    if defines(type(cls), "__call__"):
        leave_to_python("a call of a class whose metaclass defines `__call__`")
    elif defines(cls, "__del__"):  # The piece after a break would keep it alive.
        leave_frame_to_python("an object that has a `__del__`")
    elif not has_listed_bases(cls) and not issubclass(cls, BaseException):
        leave_to_python(f"the making of a `{cls.__qualname__}`")


def _free_traced_objects(
    convert: Any, converter: Any, frame: Any, *args: Any, **kwargs: Any
) -> Any:
    """A trace leaves the frame's values in cycles, which would put off their `__del__`."""
    converted = convert(converter, frame, *args, **kwargs)
    if is_converting() and any(
        defines(type(value), "__del__") for value in frame.f_locals.values()
    ):
        gc.collect()
    return converted


def _refuse(callee: Any, name: str, args: Sequence[Any]) -> None:
    if package_of(callee) == "numpy" and not may_break_graph():
        return tell(limit_here(NUMPY_LIMIT))
    if name in ("vars", "dir") and not args:
        return leave_frame_to_python("a function that looks at its own variables")
    if name in ("isinstance", "type", "weakref.ReferenceType") and len(args) < 3:
        # Their argument would not be itself after a graph break.
        return leave_frame_to_python(f"`{name}` of an object that the function makes")
    is_method = name in FAITHFUL and type(callee) is types.MethodDescriptorType and args
    if is_method and type_of(args[0]) is not callee.__objclass__:  # A break rewords its errors.
        return leave_frame_to_python(f"`{name}` of a `{type_of(args[0]).__name__}`")
    kinds = ", ".join(type_of(arg).__name__ for arg in args) if name in FAITHFUL else ""
    # A look at the arguments would put guards on them.
    return refuse_call(f"`{name.removeprefix('_')}({kinds})`", args if name in FAITHFUL else ())


def _extend(items: Any, more: Iterable[Any]) -> Any:
    for item in more:
        items.append(item)


def _add_in_place(items: Any, more: Iterable[Any]) -> Any:
    _extend(items, more)
    return items


def _update_set(items: Any, more: Iterable[Any]) -> None:
    for item in more:
        items.add(item)


def _update_dict(entries: Any, more: Iterable[Any]) -> None:
    for key, value in more:
        entries[key] = value


# Python adds each member before it asks for the next. Dynamo would ask for all of them first.
_ONE_BY_ONE = {
    "list.extend": _extend,
    "_operator.iadd": _add_in_place,
    "set.update": _update_set,
    "dict.update": _update_dict,
    "OrderedDict.update": _update_dict,
}


def _add_one_by_one(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if (
        not any(kind_of(arg) is Kind.ITERATOR for arg in args[1:])
        or kind_of(args[0]) is Kind.TENSOR
    ):
        return None
    if (
        len(args) != 2
        or kwargs
        or type_of(args[0]) not in (list, set, dict, OrderedDict, defaultdict)
    ):
        return leave_to_python(f"`{name}` with an iterator")
    return trace_instead(_ONE_BY_ONE[name], *args)


@functools.lru_cache(maxsize=1024)
def _signature(callee: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(callee)
    except ValueError:  # CPython does not give one for every native function.
        return None


def _is_well_formed(callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Dynamo's models often pass over arguments that Python would refuse."""
    is_function = isinstance(getattr(callee, "__self__", None), types.ModuleType)
    is_method = type(callee) in (types.MethodDescriptorType, types.WrapperDescriptorType)
    if (is_function or is_method) and (signature := _signature(callee)):
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            return False
    return True


def _gate(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """None if Dynamo may go on, or else the result of the call."""
    callee, operands = _callee(function, args)
    is_polyfill = isinstance(function.realize(), PolyfilledFunctionVariable)
    name = native_name(callee, is_native_anyway=is_polyfill)
    if found := numpy_scalars.call(function, callee, name in PURE, operands, args, kwargs):
        return found
    if found := text_of_error(callee, operands):
        return found
    if callee is typing.cast and len(operands) == 2 and not kwargs:
        return operands[1]  # Dynamo would give a copy of a list of constants.
    if callee is tuple.__new__ and len(args) == 2 and type_of(args[1]) is not tuple:
        # Dynamo would go through the argument again after the graph.
        items = BuiltinVariable(tuple).call_function(current_translator(), [args[1]], {})
        return function.call_function(current_translator(), [args[0], items], kwargs)
    if isinstance(callee, type) and (not is_native(callee) or issubclass(callee, BaseException)):
        return None if is_of_torch(callee) else _check_class(callee)
    if package_of(callee) == "numpy":
        return _refuse(callee, name or getattr(callee, "__name__", type(callee).__name__), ())
    if name is None or is_of_torch(callee) or trace_rules.is_callable_allowed(callee):
        return None
    if name in FAITHFUL and not _is_well_formed(callee, operands, kwargs):
        return leave_frame_to_python(f"`{name}` with arguments that it does not take")
    if name in FAITHFUL and FAITHFUL[name](operands, kwargs):
        return _add_one_by_one(name, operands, kwargs) if name in _ONE_BY_ONE else None
    rule = None if is_in_program(current_translator()) else FAITHFUL_IN_LIBRARIES.get(name)
    if rule and rule(operands, kwargs):
        return None
    return _refuse(callee, name, operands)


def _gate_call(translator: Any, function: Any, args: Any, kwargs: Any) -> bool | None:
    if type(function.realize()) is BuiltinVariable or not (found := _gate(function, args, kwargs)):
        return None
    translator.push(found)
    return True


def _gate_builtin(builtin: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    """Operators come this way, and so do the calls that `map` and its kin make."""
    return _gate(builtin, args, kwargs)


def _fold_only_data(builtin: Any, args: Any, kwargs: Any) -> bool | None:
    """Where its model gives up, Dynamo computes with copies, which lack a subclass's methods."""
    containers = (arg for arg in (*args, *kwargs.values()) if members(arg) is not None)
    return None if all(map(is_data, containers)) else False


def _check_result(_: Any, translator: Any, function: Any, *__: Any) -> None:
    code = getattr(vars(function.realize()).get("fn"), "__code__", None)
    if code and code.co_name == "__init__" and type_of(translator.stack[-1]) is not type(None):
        leave_to_python("an `__init__` that returns a value")


def _check_keywords(function: Any, translator: Any, args: Any, kwargs: Any) -> None:
    """Dynamo would put a keyword that repeats a positional argument among the `**kwargs`."""
    code = function.get_code()
    if kwargs.keys() & code.co_varnames[code.co_posonlyargcount : min(code.co_argcount, len(args))]:
        leave_to_python("a call that gives an argument twice")


@construct(
    "A native function is not listed, or a function is not for these arguments.",
    Remedy.BREAK,
    after(InstructionTranslatorBase, "call_function", _check_result),
    before(UserFunctionVariable, "bind_args", _check_keywords),
    before(InstructionTranslatorBase, "call_function", _gate_call),
    before(BuiltinVariable, "call_function", _gate_builtin),
    always(CatchErrorsWrapper, "__call__", _free_traced_objects),
    before(BuiltinVariable, "has_constant_handler", _fold_only_data),
)
def unlisted_calls(wrap: Any) -> Any:
    def count(x: Any) -> Any:
        groups = list(itertools.groupby("aab"))
        return x + len(list(groups[0][1]))

    return wrap(count)(torch.ones(2))
