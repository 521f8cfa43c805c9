"""Runs a program eagerly and compiled, and compares everything that a caller can see."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter
from torch.utils._pytree import tree_leaves

from inductor_safe import decisions, execution, pipeline  # noqa: F401 (installs the patches)
from inductor_safe.decisions import CompiledGraph, Decision, EagerGraph, KernelDeclined, Role
from inductor_safe.tensors.bits import same_bits

# A function, and the arguments of one call or a list of those of several.
Build = Callable[[], tuple[Callable[..., Any], Any]]
# Makes an output's gradient, or None to leave that output out of the backward pass.
Seed = Callable[[int, Tensor], Tensor | None]

OURS = {"backend": "inductor_safe", "options": {"verify": "off", "on_mismatch": "raise"}}


class OpByOp:
    """A program with no kernels, which shows the faults of `capture` alone, and quickly."""

    def __init__(self, graph: GraphModule, role: Role) -> None:
        self.graph, self.decisions = graph, CompiledGraph(role, (), ())

    def __call__(self, args: list[Any]) -> Any:
        interpreter = Interpreter(self.graph)
        interpreter.extra_traceback = False
        return interpreter.boxed_run(args)


@dataclass(frozen=True)
class AnyEngine:
    compile: Callable[[GraphModule, Role], Any]
    key: None = None


def without_kernels(graph: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    return execution.compile_graph(
        graph,
        example_inputs,
        engine=AnyEngine(OpByOp),
        inductor_options={},
        raise_on_failure=True,
    )


without_kernels.keeps_eager_bits = True  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Outcome:
    difference: str | None
    decisions: list[Decision]
    eager_raised: bool

    @property
    def eager_graphs(self) -> list[EagerGraph]:
        return [decision for decision in self.decisions if isinstance(decision, EagerGraph)]

    @property
    def compiled_graphs(self) -> list[CompiledGraph]:
        return [decision for decision in self.decisions if isinstance(decision, CompiledGraph)]

    @property
    def declined(self) -> bool:
        return any(isinstance(decision, KernelDeclined) for decision in self.decisions)

    @property
    def how_it_ran(self) -> str:
        if self.eager_graphs:
            return "eagerly"
        if not self.compiled_graphs:
            return "outside any graph"
        return "fused" if any(graph.kernels for graph in self.compiled_graphs) else "as ATen calls"


def random_gradient(position: int, output: Tensor) -> Tensor | None:
    return torch.randn(output.shape, dtype=output.dtype)


def compare(
    build: Build,
    *,
    seed: Seed = random_gradient,
    kernels: bool = True,
    engine: str | None = None,
    **compile_options: Any,
) -> Outcome:
    torch.compiler.reset()
    backend: dict[str, Any] = OURS if kernels else {"backend": without_kernels}
    if engine:  # otherwise INDUCTOR_SAFE_ENGINE decides
        backend = {**backend, "options": {**backend["options"], "engine": engine}}
    expected = dict(observe(build, lambda function: function, seed))
    with decisions.listening() as heard:
        actual = dict(
            observe(build, lambda f: torch.compile(f, **backend, **compile_options), seed)
        )
    raised = any(isinstance(value, Exception) for value in expected.values())
    return Outcome(first_difference(expected, actual), heard, raised)


def observe(build: Build, wrap: Callable[[Any], Any], seed: Seed) -> Iterator[tuple[str, Any]]:
    torch.manual_seed(0)
    function, calls = build()
    is_module = isinstance(function, torch.nn.Module)
    state = [*function.parameters(), *function.buffers()] if is_module else []  # type: ignore[attr-defined]
    run = wrap(function)
    for number, args in enumerate(calls if isinstance(calls, list) else [calls]):
        torch.manual_seed(number + 1)
        try:
            for label, value in _observe_call(run, args, state, seed):
                yield f"call {number}, {label}", snapshot(value)
        except Exception as error:
            yield f"call {number}, error", error


def _observe_call(run: Any, args: Any, state: list[Any], seed: Seed) -> Iterator[tuple[str, Any]]:
    outputs = tree_leaves(run(*args))
    held = [value for value in tree_leaves(args) + state if isinstance(value, Tensor)]
    yield from ((f"output {index}", value) for index, value in enumerate(outputs))
    yield from ((f"input {index}", value) for index, value in enumerate(held))
    yield "generator", torch.get_rng_state()
    yield "shared memory", _sharing(held + outputs)
    yield "requires_grad", [getattr(value, "requires_grad", None) for value in outputs]
    roots = [value for value in outputs if getattr(value, "grad_fn", None) is not None]
    pairs = [(root, g) for n, root in enumerate(roots) if (g := seed(n, root)) is not None]
    leaves = [tensor for tensor in held if tensor.requires_grad and tensor.is_leaf]
    if pairs and leaves:
        roots, seeds = map(list, zip(*pairs, strict=True))
        gradients = torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
        yield from ((f"gradient {index}", value) for index, value in enumerate(gradients))
        yield "generator after the backward pass", torch.get_rng_state()


@dataclass(frozen=True)
class _Snapshot:
    values: Tensor
    strides: tuple[int, ...]


def snapshot(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    has_strides = value.layout == torch.strided and value.numel() > 0
    steps = zip(value.shape, value.stride(), strict=True) if has_strides else ()
    return _Snapshot(value.detach().clone(), tuple(stride for size, stride in steps if size > 1))


def _sharing(values: list[Any]) -> list[int]:
    dense = [v for v in values if isinstance(v, Tensor) and v.layout == torch.strided and v.numel()]
    homes = [torch._C._storage_address(tensor) for tensor in dense]
    return [homes.index(home) for home in homes]


def first_difference(expected: dict[str, Any], actual: dict[str, Any]) -> str | None:
    errors = [label for label in expected | actual if label.endswith("error")]
    for label in dict.fromkeys([*errors, *expected, *actual]):
        if how := _difference(expected.get(label, "nothing"), actual.get(label, "nothing")):
            return f"{label}: {how}"
    return None


def _difference(expected: Any, actual: Any) -> str | None:
    if not (isinstance(expected, _Snapshot) and isinstance(actual, _Snapshot)):
        same = isinstance(expected, Exception) or repr(expected) == repr(actual)
        if same and type(expected) is type(actual):
            return None
        return f"{_brief(expected)} became {_brief(actual)}"
    if same_bits(expected.values, actual.values):
        same = expected.strides == actual.strides
        return None if same else f"strides {expected.strides} became {actual.strides}"
    if _brief(expected) != _brief(actual):
        return f"{_brief(expected)} became {_brief(actual)}"
    return f"the bits of {_brief(expected)} differ"


def _brief(value: Any) -> str:
    if isinstance(value, _Snapshot):
        return f"{value.values.dtype}{list(value.values.shape)}"
    return " ".join(repr(value).split())[:200]
