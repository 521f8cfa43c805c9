"""Puts the parts together for one of Dynamo's graphs. Importing it installs our patches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from inductor_safe import dynamo, execution
from inductor_safe.compat.dynamo import convert_frame
from inductor_safe.decisions import has_listener
from inductor_safe.engines.interface import Engine
from inductor_safe.engines.native import NativeEngine
from inductor_safe.fallback.fallback import Fallback, LeftToEager
from inductor_safe.host import forking
from inductor_safe.settings import Settings
from inductor_safe.verification.judge import Judge
from inductor_safe.verification.per_graph import checked, fall_back_or_raise
from inductor_safe.verification.replay.graphs import private_copy

dynamo.install()
forking.release_threads_before_forks()
forking.free_after_forks(convert_frame.compile_lock)


def engine_for(chosen: Settings) -> Engine:
    if chosen.engine == "inductor":
        # Importing Inductor's code generator takes seconds, which the native engine does not pay.
        from inductor_safe.engines.inductor import InductorEngine

        return InductorEngine(chosen.freezing)
    return NativeEngine(freezing=chosen.freezing)


def compile_with(
    chosen: Settings, graph: GraphModule, example_inputs: Sequence[Any], *, may_run_uncompiled: bool
) -> Callable[..., Any]:
    compile_graph = functools.partial(
        execution.compile_graph,
        engine=engine_for(chosen),
        inductor_options=chosen.inductor_options,
        raise_on_failure=chosen.on_mismatch == "raise",
    )
    reference = None if chosen.verify == "off" else private_copy(graph)
    # Whoever turns the check off, or listens to what is compiled, wants the programs to run.
    awaits_backward = may_run_uncompiled and reference is not None and not has_listener()
    compiled = compile_graph(
        graph, example_inputs, on_fallback=chosen.on_fallback, awaits_backward=awaits_backward
    )
    if reference is None or isinstance(compiled, LeftToEager):
        return compiled
    fallback = Fallback(reference, chosen.on_fallback)
    return checked(
        reference,
        compiled,
        Judge(compile_graph),
        functools.partial(fall_back_or_raise, chosen.on_mismatch, fallback),
        every_call=chosen.verify == "always",
        other_orders=chosen.verify == "order",
        # Each set of incoming gradients costs a compilation, so rehearse the likely one.
        from_loss=True,
    ).run
