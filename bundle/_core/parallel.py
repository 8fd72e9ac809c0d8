"""Run jobs on threads that last for one call. With no pool, a fork or an exit has nothing to break."""

import contextvars
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_MAX_DEFAULT_THREADS = 8  # Bounds the scratch memory on large machines.
_stopped: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("stopped", default=None)


class _Cancelled(Exception):
    pass


def thread_count(requested: int | None = None) -> int:
    if requested is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(cores or 1, _MAX_DEFAULT_THREADS)
    if requested < 1:
        raise ValueError(f"threads must be at least 1, not {requested}")
    return requested


def stop_if_cancelled() -> None:
    """Called by long jobs, so that they end soon after a Ctrl-C or another job's failure."""
    if (stopped := _stopped.get()) and stopped.is_set():
        raise _Cancelled


def run_all(jobs: Sequence[Callable[[], T]], threads: int) -> list[T]:
    """Return each job's result, or raise the first failure once no job is running."""
    if threads == 1 or len(jobs) < 2:
        return [job() for job in jobs]
    results: list[Any] = [None] * len(jobs)
    failures: list[BaseException] = []
    numbers = iter(range(len(jobs)))
    taking, stopped = threading.Lock(), threading.Event()
    # Each thread holds one while it works. A Ctrl-C in `Thread.join` can mark a live thread as ended.
    working = [threading.Lock() for _ in range(min(threads, len(jobs)))]

    def work(lock: "threading.Lock") -> None:
        _stopped.set(stopped)
        with lock:
            try:
                while not stopped.is_set():
                    with taking:
                        number = next(numbers, None)
                    if number is None:
                        return
                    results[number] = jobs[number]()
            except BaseException as error:
                failures.append(error)
                stopped.set()

    try:
        # Python may refuse new threads while it exits; the caller's thread then does the work.
        with suppress(RuntimeError):
            for lock in working[1:]:
                threading.Thread(target=contextvars.copy_context().run, args=(work, lock)).start()
        contextvars.copy_context().run(work, working[0])
    except BaseException as error:
        failures.insert(0, error)
        stopped.set()
    while len(working) > 1:
        try:
            with working[-1]:
                working.pop()
        except BaseException as error:
            failures.insert(0, error)
            stopped.set()
    if failures:
        try:
            raise failures[0]
        finally:
            failures.clear()  # The traceback refers to this list; the cycle would keep files open.
    return results
