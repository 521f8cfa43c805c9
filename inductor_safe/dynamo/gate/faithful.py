"""The native functions, methods and classes that Dynamo models faithfully, and for which arguments.

A method's first argument is its object. Functions that are written in Python need no entry, since
their bytecode passes the gate. `tests/dynamo/test_gate.py` compares each entry with CPython.
"""

from __future__ import annotations

import enum
import math
import types
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from inductor_safe.compat.dynamo import SymNodeVariable
from inductor_safe.dynamo.gate.kinds import (
    Kind,
    Rule,
    anything,
    both,
    each,
    either,
    has_nan,
    is_bound_of_slice,
    is_comparable,
    is_data,
    is_hashable,
    is_read_as_python_does,
    kind_of,
    leaves,
    members,
    takes,
)
from inductor_safe.dynamo.gate.texts import can_be_formatted, reads_no_attribute
from inductor_safe.dynamo.guarding import defines, function_of, is_plain, is_programs, type_of

ANY, KNOWN, INT, NUMBER, SCALAR = Kind.ANY, Kind.KNOWN, Kind.INT, Kind.NUMBER, Kind.SCALAR
TENSOR, OBJECT, CALLABLE, ITERABLE = Kind.TENSOR, Kind.OBJECT, Kind.CALLABLE, Kind.ITERABLE
SEQUENCE, CONTAINER, STR, CONSTANT = Kind.SEQUENCE, Kind.CONTAINER, Kind.STR, Kind.CONSTANT
FUNCTION = CALLABLE | OBJECT

_data = each(is_data)
_numbers = takes(rest=NUMBER | TENSOR)
_comparable = each(is_comparable)


def _has_object(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Its own method decides, and is traced."""
    kinds = list(map(kind_of, args))
    is_own = any(kind is OBJECT and members(a) is None for kind, a in zip(kinds, args, strict=True))
    return is_own and Kind.OTHER not in kinds and kinds[0] is not STR


def _is_flat(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Dynamo computes with copies of constants, so the result would share no list with them."""
    parts = (members(args[0]) or ()) if len(args) == 1 else args
    return not any(is_data(part) and not is_plain(part) for part in parts)


def _adds_flat(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    parts = (*(members(args[0]) or ()), *args[1:]) if args else ()
    return all(_is_flat([part], {}) for part in parts)


def _has_one_type(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    is_symbolic = any(isinstance(arg.realize(), SymNodeVariable) for arg in args)
    return not is_symbolic or len(set(map(kind_of, args)) - {TENSOR}) == 1


def _differ_in_kind(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    kinds = set(map(kind_of, args))
    return len(kinds) == 2 and Kind.OTHER not in kinds and not all(k in CONTAINER for k in kinds)


def _meets_no_object(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Dynamo compares an object, such as an `IntEnum`, with a value of the graph by identity."""
    parts = [leaf for arg in args for leaf in leaves(arg)]
    is_in_graph = any(isinstance(part, SymNodeVariable) or part.is_tensor() for part in parts)
    return not (is_in_graph and OBJECT in map(kind_of, parts))


def _has_true_type(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Dynamo has generators and closures in place of `itertools`' and `operator`'s classes."""
    made = args[0].realize() if args else None
    if made is not None and "dv_dict" in vars(made):  # It has one class for the views of all dicts.
        return not isinstance(made.dv_dict.items, OrderedDict) or len(args) > 1
    has_code = made is not None and not made.source and hasattr(type(made), "get_filename")
    return not (has_code and "polyfills" in made.get_filename())  # type: ignore[union-attr]


def _are_unbound(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Two bound methods may be equal and not the same."""
    is_bound = any("obj" in vars(a.realize()) or type_of(a) is types.MethodType for a in args)
    return not is_bound and all(kind_of(arg) is CALLABLE for arg in args)


def _is_natural_power(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Sympy takes the base of a power for positive if the exponent is a symbol."""
    is_symbolic = len(args) > 1 and isinstance(args[1].realize(), SymNodeVariable)
    if not is_symbolic or kind_of(args[0]) not in NUMBER:
        return True
    return is_plain(args[0]) and args[0].as_python_constant() > 0


def _reads_dicts(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return all(map(is_read_as_python_does, args))


def _updates(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """An `OrderedDict` goes through the methods of its subclass, and Dynamo past them."""
    cls = type_of(args[0]) if args else dict
    is_passed_by = issubclass(cls, OrderedDict) and defines(cls, "__setitem__")
    return not (is_passed_by and (args[1:] or kwargs)) and _reads_dicts(args[1:], {})


def _updates_no_copy(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Dynamo would update a copy of a set, a list's subclass, or a list that meets an enum."""
    cls, *others = [*map(type_of, args)] or [object]
    if cls is list:
        return not any(issubclass(other, enum.Enum) for other in others)
    return not issubclass(cls, set | list)


def _is_no_count_of_repeats(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Python refuses `count *= sequence` if the count's class is written in Python."""
    is_count = len(args) == 2 and defines(type_of(args[0]), "__index__")
    return not (is_count and issubclass(type_of(args[1]), Sequence))


def _is_no_enum_of_sequences(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Dynamo gives `NotImplemented` for the `+` that a member has from `str` or `tuple`."""
    cls = type_of(args[0]) if args else object
    return not (issubclass(cls, enum.Enum) and issubclass(cls, Sequence))


def _makes_no_frozenset(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """As a constant it would leave the graph with its members in another order."""
    return not (args and type_of(args[0]) is frozenset)


def _is_of_subclass(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Dynamo would put off the check of `super`'s arguments until after the graph."""
    if len(args) != 2 or not isinstance(cls := function_of(args[0]), type):
        return not args
    given = function_of(args[1])
    return cls in (*type_of(args[1]).__mro__, *(given.__mro__ if isinstance(given, type) else ()))


def _calls_first(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return bool(args) and any("__call__" in vars(owner) for owner in type_of(args[0]).__mro__)


def _has_key(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Dynamo takes a key that has no hash for one that is missing."""
    return len(args) > 1 and not kwargs and is_hashable(args[1])


def _has_no_nan_key(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """A dict finds NaN by its identity, and a `defaultdict` would add it."""
    return not (len(args) > 1 and issubclass(type_of(args[0]), dict) and has_nan(args[1:2]))


def _repeats_by_no_tensor(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Dynamo forgets the class of a sequence that a tensor repeats."""
    return not {TENSOR, SEQUENCE} <= set(map(kind_of, args))


def _is_named(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return len(args) == 1 and issubclass(type_of(args[0]), enum.Enum)


def _is_given(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return len(args) == 1 and args[0].source is not None


def _is_new(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return bool(args) and args[0].source is None


def _is_only_attributes(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Dynamo copies `__dict__`, and nothing else."""
    cls = type_of(args[0])
    own = {name for owner in cls.__mro__ if is_programs(owner) for name in vars(owner)}
    has_members = issubclass(cls, list | dict | set | tuple) or bool(
        getattr(cls, "__slots__", None)
    )
    controls = {"__getstate__", "__reduce__", "__getnewargs__", "__getnewargs_ex__"}
    return not has_members and not own & controls


def _is_sortable(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if not args or "key" in kwargs or members(args[0]) is None:
        return True  # Dynamo sorts by keys that are constants, and refuses any other.
    found = members(args[0]) or []
    if issubclass(type_of(args[0]), dict | type({}.keys()) | type({}.items())):
        found = found[: len(found) // 2]  # The keys differ, so they decide.
    firsts = ((members(member) or [member])[0] for member in found)
    return all(
        kind_of(leaf) in SCALAR and is_comparable(leaf) for f in firsts for leaf in leaves(f)
    )


def _entries(names: str, rule: Rule, home: str = "") -> dict[str, Rule]:
    return {f"{home}.{name}" if home else name: rule for name in names.split()}


def _operators(names: str, rule: Rule) -> dict[str, Rule]:
    in_place = " ".join(f"i{name.rstrip('_')}" for name in names.split())
    rule = both(either(rule, _has_object), _is_no_enum_of_sequences)
    return _entries(names, rule, "_operator") | _entries(
        in_place, both(rule, _updates_no_copy, _is_no_count_of_repeats), "_operator"
    )


def _methods(cls: type, rule: Rule) -> dict[str, Rule]:
    return _entries(" ".join(n for n in vars(cls) if not n.startswith("_")), rule, cls.__name__)


_arithmetic = either(
    _numbers, both(_data, _makes_no_frozenset), takes(TENSOR, KNOWN), takes(KNOWN, TENSOR)
)
_of_sets = both(takes(Kind.SET | Kind.DICT, Kind.SET | Kind.DICT), _makes_no_frozenset)
_bitwise = either(both(_arithmetic, _has_one_type), _of_sets, takes(rest=CALLABLE | CONSTANT))
_ordering = either(takes(rest=SCALAR | TENSOR), _comparable, _has_object)
_equality = either(_ordering, _differ_in_kind, _are_unbound)
_subscript = both(takes(KNOWN, KNOWN, ANY), _has_no_nan_key)
_product = both(_arithmetic, _repeats_by_no_tensor)
_one_iterable = takes(ITERABLE | CALLABLE)
_lazy_function = takes(FUNCTION | CONSTANT, rest=ITERABLE)
_ACCESS = "__getitem__ __setitem__ __delitem__"
_INSPECTION = "__len__ __iter__ __new__"
_with_members = both(
    takes(KNOWN, rest=Kind.SET | SEQUENCE),
    each(lambda given: kind_of(given) is Kind.SET or is_comparable(given)),
)
_keyed = both(_has_key, takes(ANY, ANY, ANY))
_OF_DICTS = {
    **_entries(f"get pop __contains__ {_ACCESS}", _keyed),
    **_entries("keys values items clear", takes(ANY)),
    **_entries(f"fromkeys {_INSPECTION}", anything),
    "popitem": takes(ANY, Kind.BOOL, last=Kind.BOOL),
}

# Given only constants, these depend on nothing else and change nothing.
PURE: dict[str, Rule] = {
    **_entries("abs divmod", either(_arithmetic, _has_object)),
    "pow": either(both(_arithmetic, _is_natural_power), _has_object),
    **_entries("int float", either(_numbers, _data)),
    "bool": takes(KNOWN),
    "round": either(takes(NUMBER, INT | CONSTANT, ndigits=INT | CONSTANT), _data),
    **_entries("min max", both(takes(rest=KNOWN, default=ANY), _is_flat)),
    **_entries("repr ascii bin hex oct chr ord complex", _data),
    "str": either(_data, takes(INT), _is_named),
    "format": either(_data, takes(NUMBER, STR)),
    "range": takes(INT, INT, INT),
    **{f"math.{name}": _data for name in vars(math) if not name.startswith("_")},
    **_entries(
        "sqrt ceil floor trunc log2 isnan isinf isfinite", either(_data, takes(NUMBER)), "math"
    ),
    **_entries("log exp sin cos tanh pow", either(_data, takes(rest=NUMBER)), "math"),
    "math.prod": either(_data, takes(SEQUENCE)),
    **_methods(str, _data),
    **_methods(int, _data),
    **_methods(float, _data),
    "bytes.decode": _data,  # as `os.environ` does
    "str.format": both(reads_no_attribute, either(_data, can_be_formatted)),
    "str.join": takes(STR, ITERABLE),
    **_operators("sub", either(_arithmetic, _of_sets)),
    **_operators("add", either(_arithmetic, takes(SEQUENCE | OBJECT, ITERABLE))),
    **_operators("mul", either(_product, takes(SEQUENCE | STR, INT), takes(INT, SEQUENCE))),
    **_operators("truediv floordiv matmul", _arithmetic),
    **_operators("pow", both(_arithmetic, _is_natural_power)),
    **_operators("mod", either(_numbers, _data)),
    **_operators("and_ or_ xor lshift rshift", _bitwise),
    **_entries("neg pos invert abs index", either(_numbers, _data, _has_object), "_operator"),
    **_entries("not_ truth", takes(KNOWN), "_operator"),
    **_entries("lt le gt ge", both(_ordering, _meets_no_object), "_operator"),
    **_entries("eq ne", both(_equality, _meets_no_object), "_operator"),
}

FAITHFUL: dict[str, Rule] = {
    **PURE,
    # Objects.
    **_entries("isinstance type", both(takes(ANY, ANY), _has_true_type)),
    **_entries("issubclass callable", anything),
    **_entries("getattr hasattr setattr", takes(ANY, STR, ANY)),
    "object": takes(),
    "super": _is_of_subclass,
    **_entries("__init__ __new__ __getattribute__ __setattr__", anything, "object"),
    **_entries("_operator.is_ _operator.is_not typing.cast BaseException.__init__", anything),
    "functools.partial": _calls_first,
    "method": both(_calls_first, takes(ANY, OBJECT | CALLABLE), lambda args, _: len(args) == 2),
    "types.SimpleNamespace": lambda args, _: not args,
    "id": _is_given,
    **_entries("delattr object.__delattr__", both(takes(OBJECT, STR), _is_new)),
    "vars": both(takes(OBJECT), lambda args, _: len(args) == 1),
    **_entries("get set reset", anything, "ContextVar"),
    **_entries(
        "match fullmatch search sub split findall", takes(OBJECT, rest=STR | INT), "Pattern"
    ),
    # Containers. `keys` has the gate for what they hash.
    **_entries("list tuple set iter all any", _one_iterable),
    "reversed": takes(CONTAINER | TENSOR | OBJECT),
    **_entries("dict collections.OrderedDict collections.defaultdict", _reads_dicts),
    "mappingproxy": lambda args, _: len(args) == 1 and issubclass(type_of(args[0]), dict),
    "len": takes(KNOWN),
    "slice": each(is_bound_of_slice),
    **_entries("getitem setitem delitem", _subscript, "_operator"),
    **_entries("attrgetter itemgetter", _data, "operator"),
    **_entries(f"append insert clear copy reverse {_INSPECTION}", anything, "list"),
    "list.pop": either(takes(KNOWN), both(takes(KNOWN, INT), lambda args, _: is_plain(args[1]))),
    **_entries(_ACCESS, _subscript, "list"),
    **_entries("list.__init__ dict.__init__ OrderedDict.__init__", both(_is_new, _updates)),
    "list.extend": takes(KNOWN, ITERABLE),
    "list.sort": both(takes(KNOWN, key=FUNCTION | CONSTANT, reverse=NUMBER), _is_sortable),
    "sorted": both(takes(ITERABLE, key=FUNCTION | CONSTANT, reverse=NUMBER), _is_sortable),
    **_entries("list.index list.count list.remove tuple.index tuple.count", _data),
    **_entries(f"__getitem__ {_INSPECTION}", anything, "tuple"),
    **{
        f"{cls}.{name}": rule for cls in ("dict", "OrderedDict") for name, rule in _OF_DICTS.items()
    },
    "dict.setdefault": _keyed,
    "dict.copy": takes(ANY),
    "OrderedDict.move_to_end": takes(ANY, ANY, Kind.BOOL, last=Kind.BOOL),
    **_entries("dict.update OrderedDict.update OrderedDict.setdefault", _updates),
    "OrderedDict.copy": each(lambda entries: type_of(entries) is OrderedDict),
    **_entries("keys values items", takes(ANY), "mappingproxy"),
    "mappingproxy.get": _keyed,
    **_entries("set.__contains__ frozenset.__contains__", _keyed),
    **_methods(set, _with_members),
    **_entries("issubset issuperset isdisjoint", _with_members, "frozenset"),
    **_entries("add discard remove", both(_has_key, takes(KNOWN, KNOWN)), "set"),
    "set.update": both(takes(KNOWN, CONTAINER | Kind.ITERATOR), lambda args, _: len(args) == 2),
    # Iterators. `iterators` has the gate for those that outlive a graph.
    "next": takes(Kind.ITERATOR | OBJECT, ANY),
    "sum": both(takes(ITERABLE, NUMBER | TENSOR | SEQUENCE, start=NUMBER | TENSOR), _adds_flat),
    "zip": takes(rest=ITERABLE, strict=Kind.BOOL),
    "enumerate": takes(ITERABLE, INT, start=INT),
    **_entries("map filter itertools.starmap", _lazy_function),
    "_functools.reduce": takes(FUNCTION, ITERABLE, ANY),
    **_entries("chain pairwise cycle", takes(rest=ITERABLE), "itertools"),
    "chain.from_iterable": takes(ITERABLE),
    "itertools.product": takes(rest=ITERABLE, repeat=INT),
    "itertools.zip_longest": takes(rest=ITERABLE, fillvalue=ANY),
    "itertools.accumulate": takes(ITERABLE, FUNCTION, initial=KNOWN),
    **_entries(
        "islice combinations permutations", takes(ITERABLE, rest=INT | CONSTANT), "itertools"
    ),
    "itertools.repeat": takes(ANY, INT),
    "itertools.count": takes(INT, INT),
    **_entries("send throw", takes(ANY, ANY), "generator"),
    **_entries("close __next__", takes(ANY), "generator"),
}
# The standard library and torch use these in ways that their flaws do not reach: `copy` keeps ids
# only as keys, for example.
FAITHFUL_IN_LIBRARIES: dict[str, Rule] = {
    **_entries("id hash sys.getrecursionlimit sys.exc_info weakref.ReferenceType", anything),
    **_entries("collections.deque deque.append deque.pop deque.popleft deque.extend", anything),
    "frozenset": _one_iterable,
    "object.__reduce_ex__": _is_only_attributes,
}
