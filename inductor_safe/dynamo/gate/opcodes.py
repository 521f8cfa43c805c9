"""Which instructions Dynamo may trace. At any other, the graph breaks."""

from __future__ import annotations

import dis
import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    BuiltinVariable,
    ConstantVariable,
    ConstDictVariable,
    InstructionTranslator,
    InstructionTranslatorBase,
    OutputGraph,
    VariableTracker,
    break_graph_if_unsupported,
    variables_base,
)
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.gate.kinds import (
    Kind,
    is_bound_of_slice,
    is_comparable,
    is_data,
    is_hashable,
    is_read_as_python_does,
    kind_of,
    refuse_call,
    takes_indices,
)
from inductor_safe.dynamo.gate.values import OpaqueVariable
from inductor_safe.dynamo.guarding import (
    defines,
    function_of,
    is_plain,
    is_programs,
    number_of,
    trace_instead,
    type_of,
)
from inductor_safe.dynamo.patching import before, our_translator
from inductor_safe.dynamo.remedies import attempt, leave_frame_to_python, leave_to_python

Handler = Callable[[Any, Any], None]

# Their names, or the starts of those, in Python 3.10 and later.
FAITHFUL_OPCODES = (
    *("NOP", "NOT_TAKEN", "RESUME", "CACHE", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "KW_NAMES"),
    *("POP_", "ROT_", "DUP_TOP", "SWAP", "COPY", "JUMP", "RETURN_", "TO_BOOL", "IS_OP"),
    *("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT", "LOAD_ASSERTION_ERROR"),
    *("LOAD_FAST", "STORE_FAST", "DELETE_FAST", "LOAD_GLOBAL", "STORE_GLOBAL", "MAKE_CELL"),
    *("LOAD_CLOSURE", "LOAD_DEREF", "STORE_DEREF", "MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"),
    *("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_SPECIAL", "STORE_ATTR", "DELETE_ATTR"),
    *("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE", "UNARY_", "BINARY_", "INPLACE_"),
    *("COMPARE_OP", "CONTAINS_OP", "CALL", "IMPORT_NAME", "IMPORT_FROM", "UNPACK_", "GET_LEN"),
    *("BUILD_TUPLE", "BUILD_LIST", "BUILD_SET", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "BUILD_SLICE"),
    *("LIST_", "SET_ADD", "SET_UPDATE", "MAP_ADD", "DICT_", "BUILD_STRING", "FORMAT_"),
    *("CONVERT_VALUE", "GET_ITER", "FOR_ITER", "END_FOR", "GEN_START", "GET_YIELD_FROM_ITER"),
    *("YIELD_", "SEND", "END_SEND", "CLEANUP_THROW", "RAISE_VARARGS", "RERAISE", "PUSH_EXC_INFO"),
    *("CHECK_EXC_MATCH", "SETUP_FINALLY", "SETUP_WITH", "BEFORE_WITH", "WITH_EXCEPT_START"),
    *("MATCH_SEQUENCE", "MATCH_MAPPING", "MATCH_KEYS", "MATCH_CLASS"),
)
_COMPARISONS = {
    **{"<": operator.lt, "<=": operator.le, "==": operator.eq},
    **{">": operator.gt, ">=": operator.ge, "!=": operator.ne},
}
_APPROXIMATED = "Dynamo only approximates a search among values that are not constants"
_GONE_THROUGH = Kind.CONTAINER | Kind.ITERATOR | Kind.TENSOR | Kind.OBJECT
_SEE_THE_LOCALS = ("locals", "eval", "exec")


def _refuse(handler: Handler, translator: Any, instruction: Any) -> None:
    leave_to_python(f"the instruction `{instruction.opname}`")
    handler(translator, instruction)


def _compare(translator: Any, instruction: Any) -> None:
    """Dynamo's own handler is bound to its builtins as they were before any patch."""
    builtin = BuiltinVariable(_COMPARISONS[instruction.argval])
    translator.push(builtin.call_function(translator, translator.popn(2), {}))


def _contains(items: Iterable[Any], sought: Any) -> bool:
    for item in items:  # noqa: SIM110 (a generator would be traced less faithfully)
        if item == sought:
            return True
    return False


def _search(handler: Handler, translator: Any, instruction: Any) -> None:
    sought, items = translator.stack[-2:]
    kind, cls = kind_of(items), type_of(items)
    is_by_hash = kind in Kind.SET | Kind.DICT and not cls.__name__.endswith(("values", "items"))
    raises = is_by_hash and not is_hashable(sought)
    is_by_hash &= not raises
    is_by_method = kind in Kind.TENSOR | Kind.OBJECT and hasattr(cls, "__contains__")
    is_by_method &= defines(cls, "__contains__") or not issubclass(cls, list | tuple)
    is_searchable = is_plain(sought) if kind is Kind.SET else is_comparable(sought)
    if is_data(sought) and is_data(items) and kind is Kind.SEQUENCE and cls is not slice:
        found = sought.as_python_constant() in items.as_python_constant()
        translator.stack[-2:] = [ConstantVariable.create(found != instruction.arg)]
    elif is_by_hash or is_by_method or kind is kind_of(sought) is Kind.STR:
        handler(translator, instruction)
    elif is_searchable and not raises and kind in _GONE_THROUGH and attempt(_APPROXIMATED):
        # Python asks `is` before `==`, which for such a value changes nothing.
        found = trace_instead(_contains, items, sought)
        translator.stack[-2:] = [
            ConstantVariable.create(found.as_python_constant() != instruction.arg)
        ]
    else:
        refuse_call(
            f"a search for a `{type_of(sought).__name__}` in a `{cls.__name__}`", [sought, items]
        )
        handler(translator, instruction)


def _build_slice(handler: Handler, translator: Any, instruction: Any) -> None:
    for place in range(-instruction.arg, 0):
        bound = translator.stack[place]
        is_numpys = type_of(bound).__module__ == "numpy"
        is_index = is_numpys and takes_indices(translator.stack[-instruction.arg - 1])
        if is_index and isinstance(bound.realize(), OpaqueVariable):
            translator.stack[place] = bound.nb_index_impl(translator)
        elif not is_bound_of_slice(bound):
            leave_to_python(f"a slice with a `{type_of(bound).__name__}`")
    handler(translator, instruction)


def _match_class(handler: Handler, translator: Any, instruction: Any) -> None:
    """Dynamo goes wrong where an attribute of the pattern is missing."""
    cls, names = function_of(translator.stack[-2]), translator.stack[-1].as_python_constant()
    if (
        isinstance(cls, type)
        and is_programs(cls)
        and issubclass(type_of(translator.stack[-3]), cls)
    ):
        fields = (*getattr(cls, "_fields", ()), *getattr(cls, "__dataclass_fields__", ()))
        positional = getattr(cls, "__match_args__", ())[: instruction.arg]
        if len(positional) < instruction.arg or not {*positional, *names} <= {*fields}:
            leave_to_python("a class pattern that may not fit")
    handler(translator, instruction)


def _merge_keywords(handler: Handler, translator: Any, instruction: Any) -> None:
    """Dynamo lets the later of two keywords win, and takes pairs for a mapping."""
    more, entries = translator.stack[-1].realize(), translator.stack[-1 - instruction.arg].realize()
    if not (hasattr(type_of(more), "keys") and is_read_as_python_does(more)):
        leave_to_python(f"`**` of a `{type_of(more).__name__}`")
    if instruction.opname != "DICT_MERGE" or not entries.items:
        return handler(translator, instruction)
    added = ConstDictVariable({}, mutation_type=variables_base.ValueMutationNew())
    added.call_method(translator, "update", [more], {})
    if any(key in entries.items for key in added.items):
        leave_to_python("a keyword that is given twice")
    translator.stack[-1] = added
    return handler(translator, instruction)


def _spread(handler: Handler, translator: Any, instruction: Any) -> None:
    """For `f(*range(n))`, Dynamo would pass the range's start, stop and step."""
    place = -2 if instruction.arg in (1, None) else -1
    if type_of(given := translator.stack[place]) is range:
        bounds = (number_of(bound) for bound in given.items)
        translator.stack[place] = VariableTracker.build(translator, tuple(range(*bounds)))
    handler(translator, instruction)


_LOOK_AT_OPERANDS = {
    "BUILD_SLICE": _build_slice,
    "CALL_FUNCTION_EX": _spread,
    "DICT_MERGE": _merge_keywords,
    "DICT_UPDATE": _merge_keywords,
    "MATCH_CLASS": _match_class,
}


def _resumable(handler: Handler, *, push: bool = True) -> Handler:
    """Dynamo would leave the rest of the function to Python."""
    return break_graph_if_unsupported(push=push, msg_prefix="Python applies this operator")(handler)


@functools.cache
def _table(cls: Any) -> list[Handler]:
    table = list(cls.dispatch_table)
    for name, opcode in dis.opmap.items():
        if opcode >= len(table):
            continue
        if not name.startswith(FAITHFUL_OPCODES):
            table[opcode] = functools.partial(_refuse, table[opcode])
        elif name == "COMPARE_OP":
            table[opcode] = _resumable(_compare)
        elif name == "CONTAINS_OP":
            table[opcode] = _resumable(functools.partial(_search, table[opcode]))
        elif name == "DELETE_ATTR":
            table[opcode] = _resumable(table[opcode], push=False)
        elif name in _LOOK_AT_OPERANDS:
            table[opcode] = functools.partial(_LOOK_AT_OPERANDS[name], table[opcode])
        elif name == "BINARY_OP" or name.startswith("UNARY_"):
            table[opcode] = _resumable(table[opcode])
    return table


def _use_table(translator: Any) -> None:
    translator.dispatch_table = _table(translator.__class__)


def _refuse_pieces(*_: Any, **__: Any) -> None:
    """A graph break drops the variables that look unused."""
    root = our_translator.get()
    if not root.current_instruction.opname.startswith("RETURN"):
        for step, following in itertools.pairwise(root.instructions):
            is_builtin = step.opname == "LOAD_GLOBAL" and step.argval not in root.f_globals
            is_bare = step.argval in ("vars", "dir") and "CALL" in following.opname
            if is_builtin and (is_bare or step.argval in _SEE_THE_LOCALS):
                leave_frame_to_python("a function that looks at its own variables")


@construct(
    "An instruction is not listed, or not for these operands.",
    Remedy.BREAK,
    before(InstructionTranslatorBase, "run", _use_table),
    before(InstructionTranslator, "run", _use_table),
    before(OutputGraph, "compile_subgraph", _refuse_pieces),
)
def unlisted_instructions(wrap: Any) -> Any:
    run = wrap(lambda x, n: (x + 1, 2 in [n, 7], 2 in [x], 1 in range(3)), dynamic=True)
    return run(torch.full((1,), 2), 2)
