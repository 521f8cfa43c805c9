"""Runs a compilation on a thread of its own, while the caller waits.

Modes, hooks, the flushing of denormals and OpenMP's pool belong to a thread. So the caller's do not
reach the work, and the work leaves nothing behind in them.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

import torch

from inductor_safe.host import collector, environment, interruptions, progress

T = TypeVar("T")

SECONDS_BETWEEN_LOOKS = 0.1
_TO_NEAREST = 0

_current: contextvars.ContextVar[Job[Any] | None] = contextvars.ContextVar("job", default=None)


class Cancelled(BaseException):
    """Ends a job whose caller is leaving, as after Ctrl-C."""


class Job(Generic[T]):
    def __init__(self, work: Callable[[], T], title: str = "") -> None:
        self.title, self.stage, self.process = title, "", os.getpid()
        self.outcome: Future[T] = Future()
        self.is_cancelled = self.may_run_alone = False
        self._outer, self._has_ended = _current.get(), threading.Event()
        arguments = self._run, work, _thread_counts(), _is_in_autocast_region()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=arguments, name="inductor_safe compile"
        )

    def _run(self, work: Callable[[], T], counts: tuple[int, int], is_in_region: bool) -> None:
        try:
            _current.set(self._outer or self)
            torch.set_flush_denormal(False)  # before this thread's pool inherits it
            if environment.has_routine("fesetround"):
                environment.libtorch().fesetround(_TO_NEAREST)
            _set_thread_counts(*counts)
            if is_in_region:  # All threads share one cache of weights, which must outlive the job.
                torch.autocast_increment_nesting()
            with collector.only_young_generations():
                result = work()
            self.outcome.set_result(result)
        except BaseException as error:
            self.outcome.set_exception(error)
        finally:
            self._has_ended.set()

    def wait(self) -> None:
        """Start it if need be. After a timeout of the program's, it may still be running."""
        try:
            if self._thread.ident is None:
                self._thread.start()
            with progress.line(is_shown=self._outer is None) as show:
                while not self._has_ended.wait(SECONDS_BETWEEN_LOOKS):
                    show(f"{self.title}: {self.stage}" if self.stage else self.title)
            self._thread.join()
        except BaseException as error:
            if isinstance(error, RuntimeError) and self._thread.ident is None:
                raise  # The system has refused a thread.
            self.is_cancelled = not isinstance(error, Exception | interruptions.Interrupted)
            # A trace that ran on would later put back settings that all threads share.
            while self._thread.is_alive() and (self.is_cancelled or not self.may_run_alone):
                self._thread.join(SECONDS_BETWEEN_LOOKS)
            raise interruptions.as_interruption(error) from error.__cause__


def run(work: Callable[[], T], title: str = "") -> T:
    job = Job(work, title)
    job.wait()
    return job.outcome.result()


def stop_if_cancelled() -> None:
    if (job := _current.get()) and job.is_cancelled:
        raise Cancelled


def allow_running_alone() -> None:
    """The rest of this job touches nothing of the program's, so its caller need not wait."""
    if job := _current.get():
        job.may_run_alone = True


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    """Say what the job is doing. Also a place at which it can be cancelled."""
    stop_if_cancelled()
    if (job := _current.get()) is None:
        yield
        return
    before, job.stage = job.stage, name
    try:
        yield
    finally:
        job.stage = before


def _is_in_autocast_region() -> bool:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def _thread_counts() -> tuple[int, int]:
    count = torch.get_num_threads()
    has_mkl = environment.has_routine(environment.MKL_THREADS)
    return count, environment.libtorch().MKL_Get_Max_Threads() if has_mkl else count


def _set_thread_counts(count: int, for_mkl: int) -> None:
    """A new thread starts with the count that any thread set last, which may not be its maker's."""
    if _thread_counts() != (count, for_mkl):
        for routine, number in (("omp_set_num_threads", count), (environment.MKL_THREADS, for_mkl)):
            if environment.has_routine(routine):
                environment.libtorch()[routine](number)
