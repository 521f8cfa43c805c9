"""Errors: Dynamo's own, those of fake kernels, and those that only real values cause."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from inductor_safe.compat.core import tree_leaves
from inductor_safe.compat.dynamo import (
    CatchErrorsWrapper,
    ConvertFrameReturn,
    InstructionTranslatorBase,
    InternalTorchDynamoError,
    OutputGraph,
    TorchRuntimeError,
    UncapturedHigherOrderOpError,
    utils,
)
from inductor_safe.decisions import log
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.guarding import has_effects, is_in_torch
from inductor_safe.dynamo.patching import always, around, before, is_ours
from inductor_safe.dynamo.remedies import (
    DROP_FULLGRAPH,
    break_graph,
    callers,
    current_translator,
    leave_to_python,
    limit_here,
    may_break_graph,
    notes,
)
from inductor_safe.errors import InductorSafeError
from inductor_safe.fallback.limits import Limit, users_line

# Parts of the names of the calls that can raise because of a tensor's values.
_RAISE_ON_VALUES = (
    *("linalg", "cholesky", "inverse", "solve", "svd", "lu_", "multinomial", "bernoulli", "normal"),
    *("poisson", "index", "gather", "scatter", "take", "put", "embedding", "one_hot", "bincount"),
    *("cross_entropy", "nll_loss", "margin_loss", "repeat_interleave", "assert", "histc"),
)
_RAISE_ON_INTEGERS = ("floordiv", "floor_divide", "mod", "remainder", "fmod", "div")
_VALUE_ERRORS = (RuntimeError, IndexError, torch.linalg.LinAlgError)
_RAISE_ON_NUMBERS = ("div", "mod", "pow", "sqrt", "log", "asin", "acos")
_ARITHMETIC_ERRORS = (ZeroDivisionError, OverflowError, ValueError)
_NUMBERS = (torch.SymInt, torch.SymFloat)


def _is_pythons(error: BaseException) -> bool:
    """Any other is a signal that Dynamo has a use for."""
    return type(error).__module__ == "builtins"


def _break_if_refused(run_node: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return run_node(*args, **kwargs)
    except Exception as error:
        if may_break_graph() and _is_pythons(cause := error.__cause__ or error):
            break_graph(f"a call that a fake kernel refuses ({cause})")
        raise


@construct(
    "A fake kernel refuses a call. Eager may accept it, or raise an error of another class.",
    Remedy.BREAK,
    around(utils, "run_node", _break_if_refused),
)
def refused_calls(wrap: Any) -> Any:
    return wrap(lambda x: x + x[1:])(torch.ones(3))


def _break_if_failed(call: Any, translator: Any, *args: Any) -> Any:
    try:
        return call(translator, *args)
    except Exception as error:
        if may_break_graph() and _is_pythons(error):
            break_graph(f"a call at which Dynamo fails ({type(error).__name__}: {error})")
        raise


def _skip_if_failed(convert: Any, converter: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return convert(converter, frame, *args, **kwargs)
    except TorchRuntimeError as error:
        if is_ours(converter):
            what = "Dynamo raises the program's error as a class of its own"
            Limit(what, DROP_FULLGRAPH, users_line(getattr(error, "real_stack", None) or ())).warn()
        raise
    except (InternalTorchDynamoError, UncapturedHigherOrderOpError, AssertionError) as error:
        may_skip = hasattr(converter._torchdynamo_orig_backend, "_inner_convert")  # not fullgraph
        if not (may_skip and is_ours(converter)):
            raise
        log.warning("Dynamo failed in %s, so Python runs it: %s", frame.f_code.co_name, error)
        return ConvertFrameReturn()


@construct(
    "Dynamo itself fails, or meets a call that it forbids, in a program that Python can run.",
    Remedy.BREAK,
    around(InstructionTranslatorBase, "call_function", _break_if_failed),
    always(CatchErrorsWrapper, "__call__", _skip_if_failed),
)
def failures_of_dynamo(wrap: Any) -> Any:
    forbidden = torch.compiler.disable(lambda x: x)
    forbidden._dynamo_forbidden = True
    return wrap(lambda x: forbidden(x + 1))(torch.ones(2))


def _may_raise(target: Any, args: Any) -> bool:
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    nodes = (getattr(arg, "node", None) for arg in tree_leaves(args[1:]))
    fakes = [node.meta.get("example_value") for node in nodes if node is not None]
    has_integers = any(isinstance(t, torch.Tensor) and not t.is_floating_point() for t in fakes)
    if name in ("getitem", "setitem") or name.strip("_") in _RAISE_ON_INTEGERS:
        return has_integers
    return any(part in name for part in _RAISE_ON_VALUES)


def _errors_of(target: Any, args: Any) -> tuple[type[Exception], ...]:
    if _may_raise(target, args):
        return _VALUE_ERRORS
    nodes = [arg.node for arg in args if isinstance(arg, torch.fx.Proxy)]
    is_arithmetic = all(isinstance(n.meta.get("example_value"), _NUMBERS) for n in nodes)
    name = getattr(target, "__name__", "")
    is_partial = any(part in name for part in _RAISE_ON_NUMBERS)
    return _ARITHMETIC_ERRORS if nodes and is_arithmetic and is_partial else ()


def _handlers(translator: Any) -> Iterator[Any]:
    """The first instruction of each handler around the current one."""
    entry = getattr(translator.current_instruction, "exn_tab_entry", None)
    while entry is not None:
        yield entry.target
        entry = entry.target.exn_tab_entry
    yield from (block.target for block in translator.block_stack if block.target is not None)


def _catches(translator: Any, handler: Any, errors: tuple[type[Exception], ...]) -> bool:
    """Whether an `except` clause may take an error that values cause. `finally` takes none."""
    start = translator.indexof[handler]
    code = translator.instructions[start + (handler.opname == "PUSH_EXC_INFO") :]
    if code[0].opname == "POP_TOP":  # a bare `except`
        return True
    named: list[str] = []
    for instruction in code:
        if instruction.opname in ("CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH"):
            classes = [getattr(builtins, name, Exception) for name in named]
            if any(issubclass(error, cls) for error in errors for cls in classes):
                return True
            named = []
        elif instruction.opname == "RERAISE":
            return False
        else:
            is_name = instruction.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_DEREF")
            keeps = instruction.opname == "BUILD_TUPLE"
            named = [*named, instruction.argval] if is_name else named if keeps else []
    return False


def _is_suppressed(translator: Any) -> bool:
    managers = translator.active_generic_context_managers
    return any(isinstance(manager.value, contextlib.suppress) for manager in managers)


def _lost_effects() -> list[Limit]:
    return notes("lost effects", list)


def _refuse_if_caught(output: Any, kind: str, target: Any, args: Any, *_: Any, **__: Any) -> None:
    if not kind.startswith("call") or not (errors := _errors_of(target, args)):
        return
    for caller in callers(current_translator()):
        handlers = [] if is_in_torch(caller) else list(_handlers(caller))
        if handlers and (
            _is_suppressed(caller) or any(_catches(caller, h, errors) for h in handlers)
        ):
            leave_to_python("a call that may raise inside `try`")
        if handlers and not notes("skipped exits", list):
            what = (
                "the graph raised, so what a `finally` or `__exit__` around this line does is lost"
            )
            limit = limit_here(what, "Move the `try` or `with` out of the compiled function")
            notes("skipped exits", list).append(
                (limit, bool(caller.active_generic_context_managers))
            )
    if "assert_async" in str(target) and not may_break_graph() and not _lost_effects():
        _lost_effects().append(limit_here("a failed `assert` on a tensor raises no AssertionError"))
    if not _lost_effects() and has_effects(output):
        what = "the graph raised, so the changes that Python made before this line are lost"
        _lost_effects().append(limit_here(what, "Put a graph break before the line"))


def _tell_of_lost_effects(compile_graph: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
    compiled, lost = compile_graph(output, *args, **kwargs), _lost_effects()
    for limit, has_manager in notes("skipped exits", list):
        if not lost and (has_manager or has_effects(output)):
            lost.append(limit)
    if not lost:
        return compiled

    def run(*inputs: Any) -> Any:
        try:
            return compiled(*inputs)
        except (*_VALUE_ERRORS, *_ARITHMETIC_ERRORS) as error:
            if lost and not isinstance(error, InductorSafeError):
                lost.pop().warn()
            raise

    return run


@construct(
    "A call raises because of a tensor's values. The error passes the function's `except` by, "
    "and the function's earlier changes to Python objects are lost.",
    Remedy.BREAK,
    before(OutputGraph, "create_proxy", _refuse_if_caught),
    around(OutputGraph, "call_user_compiler", _tell_of_lost_effects),
)
def errors_that_values_cause(wrap: Any) -> Any:
    def factor(x: Any) -> Any:
        try:
            return torch.linalg.cholesky(x)
        except RuntimeError:
            return x

    return wrap(factor)(-torch.eye(2))
