"""The patches that send installed libraries down eager's branch."""

from __future__ import annotations

import functools
from typing import Any

import torch

from inductor_safe.compat.dynamo import (
    ConstantVariable,
    InstructionTranslator,
    RestartAnalysis,
    SkipFunctionVariable,
    SpeculationRestartAnalysis,
    TorchInGraphFunctionVariable,
    UncapturedHigherOrderOpError,
    Unsupported,
    counters,
    external_utils,
    function_handlers,
    raise_observed_exception,
)
from inductor_safe.dynamo.library_answers import answers_of
from inductor_safe.dynamo.patching import (
    is_ours,
    our_translator,
    wrap,
)


def give_libraries_eagers_branch() -> None:
    """`libraries.py` says why."""

    def answer(original: Any, variable: Any, translator: Any, *args: Any, **kwargs: Any) -> Any:
        ours = our_translator.get()
        if ours is not None and answers_of(ours).hears_eager(translator):
            return ConstantVariable.create(False)
        return original(variable, translator, *args, **kwargs)

    def revise(translator: Any, error: Exception) -> bool:
        if isinstance(error, SpeculationRestartAnalysis):
            why = error.restart_reason or ""
            breaks = (entry.reason for entry in reversed(translator.speculation_log.entries))
            stack = next((b.user_stack for b in breaks if b and b.reason == why), None)
        elif isinstance(error, Unsupported) and not translator.one_graph:
            why, stack = error.msg, error.real_stack  # it cannot resume, so it skips the frame
        else:
            # Dynamo asserts at a call that is forbidden in graphs, and would fail the program.
            is_fatal = isinstance(error, (AssertionError, UncapturedHigherOrderOpError))
            must_be_whole = translator.one_graph or is_fatal
            return must_be_whole and answers_of(translator).revise_after_error()
        function = (stack[-1].filename, stack[-1].name) if stack else ("", "")
        return answers_of(translator).revise_after_break(why, function)

    def run(original: Any, translator: Any) -> Any:
        if not is_ours(translator.output.compiler_fn):
            return original(translator)
        breaks_before = counters["graph_break"].copy()
        try:
            return original(translator)
        except Exception as error:
            # Dynamo starts a new pass after a graph break, and for other reasons of its own.
            is_break = isinstance(error, SpeculationRestartAnalysis)
            if isinstance(error, RestartAnalysis) and not is_break:
                raise
            if not revise(translator, error):
                raise
            counters["graph_break"] = breaks_before
            translator.speculation_log.clear()
            raise RestartAnalysis(restart_reason="a library's eager branch") from error

    handlers = function_handlers()
    asks = (torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling)
    for function in (*asks, external_utils.is_compiling):
        handlers[function] = functools.partial(answer, handlers[function])
    wrap(InstructionTranslator, "run", run)


def answer_for_absent_accelerators() -> None:
    """Libraries ask next whether a stream is being captured, at which Dynamo breaks the graph."""

    def call(original: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        for device in (torch.cuda, torch.xpu) if our_translator.get() and not args else ():
            question = getattr(device, "is_current_stream_capturing", None)
            if question and variable.value is question and not device.is_available():
                try:
                    return ConstantVariable.create(question())
                except RuntimeError:  # as in a build for CPUs
                    raise_observed_exception(RuntimeError, tx)
        return original(variable, tx, args, kwargs)

    wrap(SkipFunctionVariable, "call_function", call)
    wrap(TorchInGraphFunctionVariable, "call_function", call)
