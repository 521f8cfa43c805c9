"""Runs small random Python programs eagerly and compiled, with changes of state between calls.

    python -m tools.fuzz_programs --count 2000                  # Dynamo with our table, no kernels
    python -m tools.fuzz_programs --backend inductor_safe       # the whole backend
    python -m tools.fuzz_programs --backend eager               # Dynamo as it ships

Even seeds change the state of the program, and odd ones call builtins with values of every kind.
The exit status is 1 if a program differs and no `LimitWarning` said so.
"""

from __future__ import annotations

import argparse
import collections
import functools
import gc
import itertools
import logging
import os
import random
import re
import sys
import textwrap
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import inductor_safe.backend  # noqa: F401 (installs the table)
from inductor_safe import LimitWarning
from inductor_safe.compat.dynamo import config, utils
from tools import random_calls

WORLD = """
import collections, contextvars, functools, itertools, os, random, torch
class Base:
    k = 2
    def m(self, v=1): return v + 1
    @property
    def p(self): return self.k * 2
class Child(Base):
    def __repr__(self): return repr({k: callable(v) or v for k, v in vars(self).items()})
class Proxy:
    def __init__(self, inner): self.inner = inner
    def __getattr__(self, name): return getattr(self.inner, name)
def counter():
    c = 0
    def bump():
        nonlocal c
        c += 1
        return c
    return bump, lambda: c
def gen(items):
    try:
        for item in range(1, 4):
            items.append(item)
            yield item
    finally:
        items.append(0)
def relay(items):
    for item in items: yield item * 2
@functools.cache
def cached(v): return v + g
@functools.cache
def cached_list(): return []
g, la, lb, da, db = 3, [1, 2], [3], {'a': 1, 'b': 2}, {'a': 5}
od, dq, st = collections.OrderedDict(a=1, b=2, c=3), collections.deque([1], 3), {1, 2}
dd = collections.defaultdict(int)
oa, ob, rng, it = Child(), Child(), random.Random(0), itertools.count(1)
px, cv = Proxy(oa), contextvars.ContextVar('cv', default=2)
(bump, _), (_, read) = counter(), counter()
net = torch.nn.Sequential(torch.nn.Tanh())
n, r, x = 13, 0.25, torch.arange(3.0)
def state():
    shown = g, la, lb, da, db, od, dq, sorted(st), dd, oa, ob, it, Base.k, read(), cv.get()
    return repr((shown, rng.getstate()[1][-1], cached_list()))
"""
ARGUMENTS = "x, n, r, la, da, oa, bump, read"

# Each family has expressions that give a number, statements, and changes between calls.
# `L`, `D` and `O` stand for one of two lists, dicts and objects, and `E` for an expression.
FAMILIES: dict[str, tuple[list[str], list[str], list[str]]] = {
    "lists": (
        [
            "len(L)",
            "sum(L)",
            "L[-1]",
            "(L is L)",
            "(L == L)",
            "(2 in L)",
            "sorted(L)[0]",
            "bool(L)",
        ],
        ["L.append(E)", "L[0] = E", "L.reverse()", "L.extend(L[:1])", "L.insert(0, E)", "L.pop()"],
        ["la = lb", "la = list(lb)", "L.append(7)", "L[0] = 9", "L.clear()"],
    ),
    "dicts": (
        [
            *("len(D)", "D.get('c', 4)", "('b' in D)", "list(D.values())[0]", "(D is D)", "D['a']"),
            *("D.setdefault('c', 6)", "D.pop('b', 0)", "bool(D)", "sum(v for v in D.values())"),
            *("len({**D})", "list(dict(D).values())[-1]", "D.popitem()[1]", "(D == D)"),
            *("(not D)", "len(str(D))", "len(repr([D]))"),
        ],
        ["D['c'] = E", "D['a'] = E", "D.update(D)", "D['a'] = D.pop('a')", "D.clear()"],
        ["da = db", "da = dict(db)", "D['c'] = 8", "D.pop('b', 0)", "D['a'] = D.pop('a', 1)"],
    ),
    "containers": (
        [
            *("next(iter(od.values()))", "od.popitem()[1]", "len(dq)", "sum(dq)", "dq[0]"),
            *("len(st)", "(3 in st)", "list(st)[0]", "tuple({9, 2, 4})[0]", "dd[1]", "len(dd)"),
        ],
        [
            *("od.move_to_end('a')", "od.move_to_end('b', last=False)", "od['d'] = E"),
            *("dq.append(E)", "dq.appendleft(E)", "st.add(8)", "st.discard(1)", "dd[2] += E"),
        ],
        ["od.move_to_end('a')", "dq.append(5)", "st.add(3)", "st = {8, 1}", "dd[1] = 4"],
    ),
    "objects": (
        [
            *("O.k", "O.m()", "O.p", "px.k", "getattr(O, 'z', 5)", "hasattr(O, 'z')", "(O is O)"),
            *("(O == O)", "Child().m(2)", "Child.k", "len(vars(O))", "isinstance(O, Child)"),
        ],
        ["O.k = E", "O.z = E", "Base.k = E", "vars(O)['k'] = E", "del O.k", "px.k = E"],
        [
            *("oa = ob", "oa = Child()", "O.k = 7", "O.z = 1", "Child.k = 8", "Base.k = 9"),
            *("px.k = 6", "Child.m = lambda self, v=1: v * 7", "O.m = lambda v=1: 11"),
            *("Base.m.__code__ = (lambda self, v=1: v - 5).__code__", "Base.m.__defaults__ = (4,)"),
        ],
    ),
    "scopes": (
        ["g", "bump()", "read()", "cv.get()", "int(os.getenv('FUZZ_GAIN', '2'))", "abs(-3)"],
        ["g = E", "bump()", "cv.set(E)", "cv.reset(cv.set(E))"],
        [
            *("g = 5", "bump, read = counter()", "read = counter()[1]", "bump()", "cv.set(4)"),
            *("os.environ['FUZZ_GAIN'] = '6'", "abs = lambda v: 8"),
        ],
    ),
    "stateful": (
        [
            *("rng.random()", "rng.randint(1, 9)", "next(it)", "cached(1)", "len(cached_list())"),
            *("next(gen(L))", "sum(gen(L))", "any(gen(L))", "len(list(zip((1,), gen(L))))"),
        ],
        ["cached_list().append(E)", "kept = gen(L)", "kept = gen(L); next(kept)", "kept = iter(L)"],
        ["g = 5", "cached.cache_clear()", "rng.seed(4)", "next(it)"],
    ),
    "iterators": (
        [
            *("sum(relay(gen(L)))", "next(relay(relay(gen(L))))", "len(L)", "next(reversed(L))"),
            *(
                "sum(itertools.islice(itertools.cycle(gen(L)), 5))",
                "sum(next(gen(L)) for _ in 'ab')",
            ),
        ],
        [
            *("kept = map(abs, L)", "kept = zip(L, L)", "kept = reversed(L)", "L.append(E)"),
            "kept = [(L.reverse(), v)[1] for v in reversed(L)]",
        ],
        ["la = lb", "L.append(7)", "L[0] = 9"],
    ),
    "numbers": (
        [
            *(
                "n",
                "r",
                "round(n, -1)",
                "round(r, 1)",
                "round(r * n)",
                "n // -4",
                "n % 3",
                "r ** 2",
            ),
            *("len(f'{n:04d}{r}')", "max(n, r)", "int(r * 10)", "(r + n - n == r)", "len(str(n))"),
        ],
        ["kept = f'{n:>4}|{r:.2f}'", "kept = format(n, 'x')", "kept = f'{L}'", "n += 1"],
        ["n = 27", "n = -8", "r = 0.35", "r = 1e-9", "r = -0.0", "x = torch.arange(5.0)"],
    ),
    "modules": (
        ["len(net)", "net.training"],
        ["x = net(x)", "x = net[0](x)", "net.eval()"],
        [
            *("net[0].register_forward_hook(lambda m, a, y: y * 2)", "net.append(torch.nn.ReLU())"),
            *("net.register_forward_pre_hook(lambda m, a: a[0] - 1)", "net[0].forward = torch.sin"),
        ],
    ),
}
SHAPES = [
    "{}",
    "{}",
    "{}",
    "if E > 2:\n    {}",
    "for _ in range(2):\n    {}",
    "{}\ntorch._dynamo.graph_break()",
    "try:\n    {}\nexcept (LookupError, AttributeError):\n    x = x - 1",
]
QUICKLY = {"run_gc_after_compile": False, "log_compilation_metrics": False}
_NAMES = {"L": ("la", "lb"), "D": ("da", "db"), "O": ("oa", "ob")}


@dataclass(frozen=True)
class RandomProgram:
    function: str
    changes: tuple[str, ...]  # one before each call
    world: str = WORLD
    arguments: str = ARGUMENTS

    def __str__(self) -> str:
        return "\n".join(
            [self.function, *(f"{change}; f({self.arguments})" for change in self.changes)]
        )


def shown(value: Any, world: dict[str, Any], depth: int = 0) -> str:
    """With its types, its bits, what an iterator has left, and which globals it is or holds."""
    names = [name for name in random_calls.VALUES if world.get(name, world) is value]
    name = names if isinstance(value, list | dict | set | torch.Tensor) else ""
    if isinstance(value, torch.Tensor):
        return f"{name}{value.dtype}{value.tolist()}"
    if isinstance(value, set | frozenset) and not all(isinstance(v, int | str) for v in value):
        return str(sorted(shown(part, world, depth + 1) for part in value))  # Addresses order it.
    if depth < 4 and (hasattr(type(value), "__next__") or type(value) in (list, tuple)):
        parts = [shown(part, world, depth + 1) for part in itertools.islice(value, 12)]
        return f"{name}{type(value).__name__}{parts}"
    return re.sub(r"0x[0-9a-f]+|\b\d{11,}\b", "", f"{name}{type(value).__name__} {value!r}")


_WATCHED = ", ".join(sorted(set(random_calls.VALUES) - {"it", "st"}))
CALLS_WORLD = f"""{random_calls.WORLD}
n, x = 2, torch.ones(2)
def state():
    members = st if all(type(v) in (int, str) for v in st) else sorted(map(repr, st))
    return repr((log, cv.get(), members, {_WATCHED}))
"""


def program_that_calls(
    entries: Sequence[str], source: random.Random, errors: float = 0.1
) -> RandomProgram:
    calls = [random_calls.call_of(e, source, may_raise=source.random() < errors) for e in entries]
    function, changes = random_calls.function_with(calls, source)
    return RandomProgram(function, tuple(changes), CALLS_WORLD, "x, n")


def programs_of_pairs() -> Iterator[RandomProgram]:
    for calls, change in random_calls.pairs():
        function, _ = random_calls.function_with(calls, random.Random(calls[0]))
        changes = f"n = 3; x = torch.ones(3); {change}", "n = 2; x = torch.arange(2.0) + 1"
        yield RandomProgram(function, changes, CALLS_WORLD, "x, n")


def make_program(seed: int) -> RandomProgram:
    source = random.Random(seed)
    if seed % 2:
        return program_that_calls(source.sample(random_calls.ENTRIES, source.randint(1, 2)), source)
    chosen = source.sample(list(FAMILIES.values()), source.choice([1, 1, 2]))
    expressions, statements, changes = (
        [*itertools.chain(*parts)] for parts in zip(*chosen, strict=True)
    )

    def filled(text: str) -> str:
        text = re.sub(r"\bE\b", lambda _: source.choice(expressions), text)
        return re.sub(r"\b[LDO]\b", lambda name: source.choice(_NAMES[name[0]]), text)

    steps = [source.choice([*statements, *["x = x + E"] * 3]) for _ in range(source.randint(1, 2))]
    body = [source.choice(SHAPES).format(step) for step in steps]
    lines = ["global g", "kept = None", *body, "return x * 2 + E, kept"]
    function = f"def f({ARGUMENTS}):\n" + textwrap.indent(filled("\n".join(lines)), "    ")
    first = source.choice(["pass", "pass", *changes[:2]])
    return RandomProgram(function, tuple(map(filled, [first, *source.choices(changes, k=2)])))


@functools.cache
def _code_of(text: str) -> types.CodeType:
    return compile(text, "<string>", "exec", dont_inherit=True)


def observe(program: RandomProgram, wrap: Callable[[Any], Any]) -> list[str]:
    world: dict[str, Any] = {"__name__": "program"}
    exec(_code_of(program.world), world)
    exec(_code_of.__wrapped__(program.function), world)
    run, seen = wrap(world["f"]), []
    try:
        for change in program.changes:
            try:
                exec(change, world)
                result = run(*(world[name] for name in program.arguments.split(", ")))
                seen += [world["state"](), shown(result, world)]
            except Exception as error:
                seen.append(shown(error, world))
            seen.append(world["state"]())
    finally:
        os.environ.pop("FUZZ_GAIN", None)
    return [re.sub(r"0x[0-9a-f]+", "", text) for text in seen]


def table_only(graph: torch.fx.GraphModule, example_inputs: Any) -> Any:
    return graph.forward


table_only.keeps_eager_bits = True  # type: ignore[attr-defined]


def judge(program: RandomProgram, backend: Any) -> str:
    """One of "same", "same, with no graph", "loud", or how it differs in silence."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = observe(program, lambda function: function)
    graphs = utils.counters["stats"]["unique_graphs"]
    with warnings.catch_warnings(record=True) as warned, config.patch(QUICKLY):
        warnings.simplefilter("always")
        actual = observe(program, lambda function: torch.compile(function, backend=backend))
    torch._dynamo.reset_code_caches()
    torch._dynamo.pgo.reset_code_state()
    if actual == expected:
        return (
            "same" if utils.counters["stats"]["unique_graphs"] > graphs else "same, with no graph"
        )
    if any(warning.category is LimitWarning for warning in warned):
        return "loud"
    want, got = next(pair for pair in zip(expected, actual, strict=False) if pair[0] != pair[1])
    start = max(next((i for i, c in enumerate(want) if got[i : i + 1] != c), 0) - 40, 0)
    return f"silent: {want[start:][:200]}\nbecame: {got[start:][:200]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--step", type=int, default=1, help="between seeds")
    parser.add_argument("--pairs", action="store_true", help="all pairs of operands, in turn")
    parser.add_argument("--backend", default=table_only)
    arguments = parser.parse_args()
    logging.getLogger("torch._dynamo").setLevel(logging.ERROR)
    judge(make_program(0), arguments.backend)  # It imports the rest of torch.
    gc.freeze()  # Collecting among torch's own objects would take half of the time.
    tally: collections.Counter[str] = collections.Counter()
    seeds = range(arguments.seed, arguments.seed + arguments.count * arguments.step, arguments.step)
    pairs = list(programs_of_pairs()) if arguments.pairs else []
    for seed in range(arguments.seed, len(pairs), arguments.step) if pairs else seeds:
        verdict = judge(program := pairs[seed] if pairs else make_program(seed), arguments.backend)
        tally[verdict.partition(":")[0]] += 1
        if verdict.startswith("silent"):
            print(f"\n# seed {seed}\n{program}\n{verdict}", flush=True)
        if tally.total() % 100 == 0:
            print(f"{tally.total()} programs", file=sys.stderr, flush=True)
    print(f"{tally.total()} programs: {dict(tally)}", file=sys.stderr)
    return int(tally["silent"] > 0)


if __name__ == "__main__":
    sys.exit(main())
