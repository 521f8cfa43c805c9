"""Errors: Dynamo's own, and those of fake kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.node import map_aggregate

from inductor_safe.capture import refused_fakes
from inductor_safe.compat.core import FakeTensorMode, GuardOnDataDependentSymNode, tree_leaves
from inductor_safe.compat.dynamo import (
    CatchErrorsWrapper,
    ConvertFrameReturn,
    InstructionTranslatorBase,
    InternalTorchDynamoError,
    TorchRuntimeError,
    UncapturedHigherOrderOpError,
    utils,
)
from inductor_safe.decisions import log
from inductor_safe.dynamo.construct import Remedy, construct
from inductor_safe.dynamo.patching import always, around, is_ours, is_pythons
from inductor_safe.dynamo.remedies import (
    DROP_FULLGRAPH,
    break_graph,
    may_break_graph,
)
from inductor_safe.fallback.limits import Limit, users_line

# Dynamo wraps any other error of its own in the first of these.
_FAILURES = (InternalTorchDynamoError, UncapturedHigherOrderOpError, AssertionError, IndexError)


def _with_stand_ins(arguments: Any, stand_in: float) -> Any:
    def replaced(value: Any) -> Any:
        is_read = isinstance(value, torch.SymFloat) and not value.node.has_hint()
        return stand_in if is_read else value

    return map_aggregate(arguments, replaced)


def _described(result: Any) -> str:
    return str(
        [
            (r.shape, r.stride(), r.dtype) if isinstance(r, torch.Tensor) else r
            for r in tree_leaves(result)
        ]
    )


def _run_fake(run_node: Any, tracer: Any, node: Any, args: Any, kwargs: Any, module: Any) -> Any:
    try:
        return run_node(tracer, node, args, kwargs, module)
    except Exception as error:
        cause = error.__cause__ or error
        if may_break_graph() and is_pythons(cause):
            break_graph(f"a call that a fake kernel refuses ({cause})")
        takes_tensor = any(isinstance(arg, torch.Tensor) for arg in args)
        if not (isinstance(cause, GuardOnDataDependentSymNode) and takes_tensor):
            raise
        # It wants a float that is read from a tensor. Any will do, if the result looks the same.
        one, other = (
            run_node(tracer, node, *_with_stand_ins((args, kwargs), x), module)
            for x in (0.125, 0.875)
        )
        if _described(one) != _described(other) or node.name.startswith("interpolate"):
            raise
        return other


@construct(
    "A fake kernel refuses a call. Eager may accept it, or raise an error of another class.",
    Remedy.BREAK,
    around(FakeTensorMode, "dispatch", refused_fakes.dispatch),
    around(utils, "run_node", _run_fake),
)
def refused_calls(wrap: Any) -> Any:
    return wrap(lambda x: x + x[1:])(torch.ones(3))


def _break_if_failed(call: Any, translator: Any, *args: Any) -> Any:
    try:
        return call(translator, *args)
    except Exception as error:
        if may_break_graph() and is_pythons(error):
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
    except _FAILURES as error:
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
