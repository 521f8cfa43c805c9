"""What an entry can do about a construct: break the graph, try again, or tell the user."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from inductor_safe.compat.core import TracingContext, count_dispatch_modes, dual_level
from inductor_safe.compat.dynamo import (
    BackendCompilerFailed,
    CatchErrorsWrapper,
    ConvertFrameReturn,
    InstructionTranslator,
    InstructionTranslatorBase,
    RestartAnalysis,
    code_context,
    nonrecursive_disable_code,
    unimplemented,
)
from inductor_safe.compat.stock import SkipFrame
from inductor_safe.decisions import Cause, EagerGraph, record
from inductor_safe.dynamo.patching import (
    FOLDER,
    Conversion,
    always,
    before,
    conversion,
    is_ours,
    our_conversion,
    our_translator,
    wrappers_of_ours,
)
from inductor_safe.fallback.fallback import because
from inductor_safe.fallback.limits import Limit, users_line
from inductor_safe.host import interruptions
from inductor_safe.host.ambient import is_in_checkpoint

# An instruction, with the instructions of the calls that lead to it.
Site = tuple[tuple[Any, int], ...]

# Each takes a pass of Dynamo over the frame to find, so there is a limit to them.
_MOST_CONCESSIONS = 24
# Libraries ask through helpers of their own, so an attempt is known by this many callers.
_CALLERS = 3
DROP_FULLGRAPH = "Drop fullgraph=True, so that Python can run it"


@dataclass
class _Lessons:
    """What earlier passes over one frame have shown."""

    breaks: dict[Site, str] = field(default_factory=dict)
    conceded: set[Site] = field(default_factory=set)


def _lessons() -> _Lessons:
    # Dynamo keeps this log, and nothing else of the translator's, from pass to pass.
    return vars(our_translator.get().speculation_log).setdefault("inductor_safe", _Lessons())


def notes(topic: str, start: Callable[[], object]) -> Any:
    """What an entry remembers during one pass over a frame."""
    kept = vars(our_translator.get()).setdefault("inductor_safe", {})
    if topic not in kept:
        kept[topic] = start()
    return kept[topic]


def current_translator() -> Any:
    return our_translator.get().output.current_tx


def callers(translator: Any) -> Iterator[Any]:
    """The translator, and those of the functions into which it is inlined."""
    while translator is not None:
        yield translator
        translator = getattr(translator, "parent", None)


def site_of(translator: Any) -> Site:
    return tuple((caller.f_code, caller.instruction_pointer) for caller in callers(translator))


def may_break_graph() -> bool:
    translator = current_translator()
    return not (translator.one_graph or translator.error_on_graph_break)


def break_graph(what: str) -> NoReturn:
    explanation = f"Traced, {what} would not behave as it does in eager."
    unimplemented(
        gb_type=f"inductor_safe leaves {what} to Python",
        context="",
        explanation=explanation,
        hints=[],
    )


def limit_here(what: str, way_out: str = DROP_FULLGRAPH) -> Limit:
    return Limit(what, way_out, users_line(TracingContext.extract_stack()))


def tell(limit: Limit) -> None:
    """The user hears of it once the frame has compiled."""
    conversion().limits.append(limit)


def report_fallback(converter: Any, why: EagerGraph, crash: Exception | None = None) -> None:
    """A whole call runs uncompiled. The backend's settings say how loudly."""
    backend = wrappers_of_ours(converter)[-1]
    if hasattr(backend, "report_fallback"):
        backend.report_fallback(why, crash, **arguments_of(converter))
    elif crash:
        raise crash
    else:
        record(why)


def arguments_of(converter: Any) -> dict[str, Any]:
    """The `mode` and `options` that `torch.compile` was given."""
    given: Any = next((w.kwargs for w in wrappers_of_ours(converter) if hasattr(w, "kwargs")), {})
    return {name: given.get(name) for name in ("mode", "options")}


def leave_to_python(what: str) -> None:
    """Break the graph. Where it may not break, Dynamo goes on, and the user is warned."""
    if may_break_graph():
        break_graph(what)
    tell(_approximated(what))


def leave_frame_to_python(what: str) -> None:
    """For what is found too late for a graph break."""
    if may_break_graph():
        raise SkipFrame(f"inductor_safe leaves {what} to Python")
    tell(_approximated(what))


def _approximated(what: str) -> Limit:
    return limit_here(f"Dynamo only approximates {what}")


@dataclass(frozen=True)
class EarlierCall:
    """A call that may turn out, later in the trace, to be one that Python has to make."""

    what: str
    site: Site
    limit: Limit | None

    @classmethod
    def now(cls, what: str) -> EarlierCall:
        limit = None if may_break_graph() else _approximated(what)
        return cls(what, site_of(current_translator()), limit)

    def leave_to_python(self) -> None:
        if self.limit:
            return tell(self.limit)
        if self.site in _lessons().breaks:  # It was no call, so the graph could not break there.
            leave_frame_to_python(self.what)
        _lessons().breaks[self.site] = self.what
        _start_again(self.what)


def _break_where_learnt(translator: Any, *_: Any) -> None:
    if (breaks := _lessons().breaks) and (what := breaks.get(site_of(translator))):
        break_graph(what)


def attempt(what: str) -> bool:
    """Whether to take the faithful way, which Dynamo may fail to trace.

    If it fails where the graph may not break, the next pass is told no, and the user is warned.
    """
    site, conceded = site_of(current_translator())[:_CALLERS], _lessons().conceded
    if site in conceded or len(conceded) >= _MOST_CONCESSIONS:
        tell(limit_here(what))
        return False
    attempts().append(site)
    return True


def attempts() -> list[Site]:
    return notes("attempts", list)


def _start_again(why: str) -> NoReturn:
    our_translator.get().speculation_log.clear()
    raise RestartAnalysis(restart_reason=why)


def _trace(run: Any, translator: Any) -> Any:
    ours = is_ours(translator.output.compiler_fn)
    token, outer_level = our_translator.set(translator if ours else None), dual_level()
    if ours:
        conversion().limits.clear()
        conversion().guards.clear()
    try:
        return run(translator)
    except (RestartAnalysis, BackendCompilerFailed, SkipFrame):
        raise
    except Exception:
        if ours and (translator.one_graph or translator.error_on_graph_break) and attempts():
            _lessons().conceded.add(attempts()[-1])
            _start_again("eager's way cannot be traced in one graph")
        raise
    finally:
        our_translator.reset(token)
        while ours and dual_level() > outer_level:  # left open by a graph break inside `jvp`
            torch.autograd.forward_ad.exit_dual_level()


def _convert(convert: Any, converter: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
    # Dynamo looks for `torch.compiler.disable(recursive=False)` in its caller, which we now are.
    caller = sys._getframe()
    while caller.f_back and caller.f_code.co_filename.startswith(FOLDER):
        caller = caller.f_back
    if caller.f_code is nonrecursive_disable_code:
        return ConvertFrameReturn(apply_to_code=False)
    now = Conversion()
    token = our_conversion.set(now if is_ours(converter) else None)
    try:
        with interruptions.delivered() if is_ours(converter) else contextlib.nullcontext():
            converted = convert(converter, frame, *args, **kwargs)
    except Exception:
        if not now.crash:
            raise
    finally:
        our_conversion.reset(token)
    if now.crash:
        detail = f"{type(now.crash).__name__}: {now.crash}"
        report_fallback(converter, because(Cause.COMPILE_FAILED, detail), now.crash)
        return ConvertFrameReturn()
    if count_dispatch_modes() and is_ours(converter) and not converted.guarded_code:
        # Only a recomputation needs the function to be skipped outside the mode too.
        converted.apply_to_code = is_in_checkpoint()
    for limit in {met.source: met for met in reversed(now.limits)}.values():  # one for each line
        # `torch.compiler.reset` forgets this, as it forgets the compiled code.
        told = code_context.get_context(frame.f_code).setdefault("inductor_safe_limits", set())
        if limit not in told:
            limit.warn()
            told.add(limit)
    return converted


PATCHES = (
    always(InstructionTranslator, "run", _trace),
    always(CatchErrorsWrapper, "__call__", _convert),
    before(InstructionTranslatorBase, "call_function", _break_where_learnt),
)
