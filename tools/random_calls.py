"""Random programs that call builtins, listed or not, with values of every kind.

`fuzz_programs.py` runs them. Arguments are drawn until Python accepts them, most of the time.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import random
import re
import warnings
from collections.abc import Iterator
from typing import Any

from inductor_safe.dynamo.gate.faithful import FAITHFUL

WORLD = """
import _functools, _operator, array, bisect, collections, contextvars, copy, dataclasses, datetime
import decimal, enum, fractions, functools, heapq, itertools, math, operator, pathlib, re
import statistics, types, typing, weakref
import numpy as np, torch
class Mode(enum.Enum): FAST = 1; SLOW = 2
class Level(enum.IntEnum): LOW = 1; HIGH = 2
class Name(str, enum.Enum): A = 'a'
class Bits(enum.IntFlag): ONE = 1; TWO = 2
class Box:
    def __init__(self, size=1): self.size = size
    def __repr__(self): return f'Box{vars(self)}'
class Meters:
    def __init__(self, n): self.n = n
    def __add__(self, other): log.append('add'); return Meters(self.n + 1)
    def __rmul__(self, other): log.append('rmul'); return self.n
    def __eq__(self, other): log.append('eq'); return self.n == getattr(other, 'n', other)
    def __lt__(self, other): log.append('lt'); return self.n < getattr(other, 'n', other)
    def __hash__(self): return self.n
    def __len__(self): return self.n
    def __index__(self): return self.n
    def __repr__(self): return f'Meters({self.n})'
class Items(list): pass
class Table(dict):
    def __missing__(self, key): return 9
@dataclasses.dataclass(frozen=True)
class Point: a: int; b: int
Pair = collections.namedtuple('Pair', 'a b')
def noted(value):
    log.append(len(log))
    return value
def counted(items):
    for item in items: yield noted(item)
def double(value, *more): return noted(value) * 2
log, cv = [], contextvars.ContextVar('cv', default=2)
"""
# Each is a global. Between calls, some take the other value.
VALUES = {
    "i": ("2", "3"),
    "j": ("0", "-1"),
    "r": ("0.5", "-2.5"),
    "nan": ("math.nan", "math.inf"),
    "yes": ("True", "1"),
    "s": ("'a b'", "'{}'"),
    "key": ("'a'", "'size'"),
    "none": ("None", "1.0"),
    "raw": ("b'ab'", "bytearray(b'c')"),
    "li": ("[3, 1, 2]", "[2, 2.0]"),
    "nest": ("[[1], [2, 3]]", "[('a', 1), ('c', 2)]"),
    "tu": ("(1, 2)", "(1.0, 'a')"),
    "di": ("{'a': 1, 'b': [2]}", "{'b': 1, 2: 3}"),
    "od": ("collections.OrderedDict(a=1, b=2)", "collections.OrderedDict(b=1)"),
    "dd": ("collections.defaultdict(list, a=[1])", "collections.Counter('aab')"),
    "st": ("{8, 0, 2}", "{'a', 2}"),
    "fs": ("frozenset({1, 2})", "frozenset()"),
    "proxy": ("types.MappingProxyType({'a': 1})", "collections.ChainMap({'a': 2})"),
    "dq": ("collections.deque([1, 2], 2)", "array.array('i', [3])"),
    "it": ("iter([1, 2, 3])", "iter((4, 5))"),
    "t": ("torch.tensor([1.0, 2.5])", "torch.tensor([3, 1, 2])"),
    "t0": ("torch.tensor(2)", "torch.tensor(0.5).bfloat16()"),
    "ts": ("[torch.ones(1), torch.zeros(1)]", "torch.Size([2, 3])"),
    "box": ("Box()", "types.SimpleNamespace(a=2)"),
    "m": ("Meters(2)", "Meters(1)"),
    "items": ("Items([2, 1])", "Table(a=1)"),
    "pair": ("Pair(1, [2])", "Point(1, 2)"),
    "mode": ("Mode.FAST", "Level.HIGH"),
    "member": ("Name.A", "Bits.TWO"),
    "exact": ("fractions.Fraction(1, 3)", "decimal.Decimal('1.5')"),
    "when": ("datetime.timedelta(2)", "pathlib.PurePosixPath('a/b')"),
    "pattern": ("re.compile('a')", "re.compile('b| ')"),
    "arr": ("np.array([1.5, 2.0])", "np.array([[3], [1]])"),
    "f64": ("np.float64(0.3)", "np.float64(2)"),
    "f32": ("np.float32(0.1)", "np.float16(3)"),
    "i64": ("np.int64(1)", "np.uint8(2)"),
    "flag": ("np.True_", "np.array(0.0)"),
}
WORLD += "".join(f"{name} = {first}\n" for name, (first, _) in VALUES.items())
MADE = (
    *(
        "1",
        "2",
        "-1.5",
        "'a'",
        "None",
        "n",
        "len(x)",
        "x",
        "x.shape",
        "x.dtype",
        "(n, 2)",
        "[n, i]",
    ),
    *("[x, x]", "[2, 1]", "{'a': x}", "{1, n}", "range(3)", "slice(1, None)", "f'{n}'", "Box(n)"),
    *("counted(li)", "counted(nest)", "iter(li)", "(v for v in di)", "di.keys()", "di.items()"),
    *("od.values()", "map(double, li)", "zip(li, s)", "double", "abs", "int", "list", "Box", "cv"),
    *("operator.add", "np.sqrt(i)", "ValueError('v')", "cv.set(1)", "noted(i)", "noted(li)"),
)
UNLISTED = (
    *("hash", "dir", "bytes", "bytearray", "copy.copy", "copy.deepcopy", "heapq.heappush"),
    *("heapq.nlargest", "bisect.bisect", "statistics.mean", "itertools.groupby", "itertools.tee"),
    *("itertools.takewhile", "operator.contains", "operator.countOf", "operator.methodcaller"),
    *("collections.deque", "collections.Counter", "dataclasses.replace", "dataclasses.astuple"),
    *("np.log", "np.prod", "np.maximum", "np.float32", "np.asarray", "np.round", "np.mean"),
    *("torch.tensor", "torch.as_tensor", "torch.add", "torch.full_like", "torch.clamp", "x.pow"),
    *("x.new_tensor", "x.view", "x.fill_", "torch.arange", "torch.nn.functional.leaky_relu"),
)
SYNTAX = (
    *(f"A {sign} A" for sign in "+ - * / // % ** & | ^ << == != < >= in is and or".split()),  # noqa: SIM905
    *("-A", "~A", "not A", "A[A]", "A[A:]", "A.shape", "A.a", "[*A]", "{**A}", "{*A}", "{A: A}"),
    *("f'{V}'", "f'{V!r:>5}'", "f'{V:.2f}'", "1 if A else 2", "[v for v in A]", "double(*A)"),
)
_KEYWORDS = {
    **dict.fromkeys(("min", "max", "sorted", "list.sort"), ("key", "default", "reverse")),
    **{"zip": ("strict",), "sum": ("start",), "dict": ("a",), "dict.update": ("a",)},
}
# Where a class or a method has another name in a program.
_SPELLINGS = {
    "method": "types.MethodType",
    "mappingproxy": "types.MappingProxyType",
    "chain.from_iterable": "itertools.chain.from_iterable",
}
_OBJECTS = {
    **{
        "str": ("s", "'a,b'", "key"),
        "int": ("i", "n"),
        "float": ("r", "2.0"),
        "tuple": ("tu", "pair"),
    },
    **{"list": ("li", "nest", "ts", "items", "[n, 1]"), "dict": ("di", "dd", "{'a': x}")},
    **{
        "OrderedDict": ("od",),
        "set": ("st", "{1, 9}"),
        "frozenset": ("fs",),
        "Pattern": ("pattern",),
    },
    **{"mappingproxy": ("proxy",), "ContextVar": ("cv",), "generator": ("counted(li)",)},
    **{"function": ("double",), "object": ("box", "Box()"), "BaseException": ("KeyError()",)},
}
ENTRIES = (*FAITHFUL, *UNLISTED, *SYNTAX * 6)
_OF_THE_GRAPH = ("x", "n", "n / 2", "x.shape")
_TRIES = 40


def _call(entry: str, source: random.Random) -> str:
    def value(_: Any = None) -> str:
        return source.choice([*VALUES, *MADE])

    if entry in SYNTAX:
        text = re.sub(r"\bA\b", lambda _: f"({value()})", entry)
        return re.sub(r"\bV\b", lambda _: source.choice([*VALUES, "n", "x"]), text)
    owner, _, method = entry.partition(".")
    is_method = method and owner in _OBJECTS
    callee = f"({source.choice(_OBJECTS[owner])}).{method}" if is_method else entry
    arguments = [value() for _ in range(source.choice([0, 1, 1, 1, 2, 2, 2, 3]))]
    if entry in _KEYWORDS and source.random() < 0.4:
        arguments.append(f"{source.choice(_KEYWORDS[entry])}={value()}")
    return f"{_SPELLINGS.get(entry, callee)}({', '.join(arguments)})"


@functools.cache
def _scratch_world() -> dict[str, Any]:
    exec(compile(WORLD, "<string>", "exec", dont_inherit=True), world := dict[str, Any]())
    return world


def _is_accepted(call: str, which: int = 0) -> bool:
    """With the first or the second of each global's values."""
    world = _scratch_world()
    values = {name: eval(both[which], world) for name, both in VALUES.items() if name in call}
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        try:
            eval(call, world | values | {"n": 2, "x": world["torch"].ones(2)})
        except Exception:
            return False
    return True


def call_of(entry: str, source: random.Random, *, may_raise: bool) -> str:
    calls = (_call(entry, source) for _ in range(_TRIES * (1 if may_raise else 10)))
    accepted = (call for call in calls if may_raise or _is_accepted(call))
    return next(accepted, None) or _call(entry, source)


def pairs() -> Iterator[tuple[list[str], str]]:
    """Every operator between a value of the graph and each other value, and how to set that one.

    Chance hardly ever draws one such pair, as a tensor and a member of an `IntEnum` at `==`.
    """
    others = [(name, which) for name in VALUES for which in (0, 1)] + [(made, 0) for made in MADE]
    forms = [form for form in SYNTAX if len(re.findall(r"\bA\b", form)) == 2]
    for form, own, (other, which) in itertools.product(forms, _OF_THE_GRAPH, others):
        orders = ((own, other), (other, own))
        calls = [re.sub(r"\bA\b", "(%s)", form.replace("%", "%%")) % order for order in orders]
        if accepted := [call for call in calls if _is_accepted(call, which)]:
            yield accepted, f"{other} = {VALUES[other][1]}" if which else "pass"


def function_with(calls: list[str], source: random.Random) -> tuple[str, list[str]]:
    """The text of `f(x, n)`, and the changes to make between its calls."""
    lines = ["def f(x, n):", "    y, kept = x + 1, []"]
    for call in calls:
        if source.random() < 0.3:
            shown = source.choice(["None", "None", "str(error)", "error.args"])
            lines += ["    try:", f"        kept.append({call})"]
            lines += ["    except Exception as error:", f"        kept.append({shown})"]
        else:
            lines.append(f"    kept.append({call})")
    used = [name for name in VALUES if any(re.search(rf"\b{name}\b", call) for call in calls)]
    swaps = [f"{name} = {VALUES[name][1]}" for name in used]
    changes = source.choices([*swaps, *swaps, "n = 3; x = torch.ones(3)"], k=2)
    return "\n".join([*lines, "    return y * 2, kept"]), ["pass", *changes]
