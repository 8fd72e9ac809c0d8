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


class Task:
    """A job on a thread of its own.

    Waiting for it is safe under Ctrl-C, in a signal handler and in a fork.
    """

    def __init__(self, job: Callable[[], Any]) -> None:
        self._jobs, self._process = [job], os.getpid()
        self._is_started = self._is_done = False
        self._runner: int | None = None
        self._failures: list[BaseException] = []
        self._ended = threading.Lock()
        self._ended.acquire()
        self.result: Any = None

    def start(self) -> None:
        # Python may refuse new threads while it exits; `join` then does the work.
        with suppress(RuntimeError):
            threading.Thread(target=contextvars.copy_context().run, args=(self._run,), daemon=False).start()
            self._is_started = True

    def _run(self) -> None:
        try:
            job = self._jobs.pop()
        except IndexError:
            return
        try:
            self._runner = threading.get_ident()
            self.result = job()
        except BaseException as error:
            self._failures.append(error)
        finally:
            self._is_done = True
            self._ended.release()

    @property
    def is_running(self) -> bool:
        """A forked child has no thread that could finish the job, nor does the job concern it."""
        return not self._is_done and self._process == os.getpid()

    def join(self) -> None:
        if self.is_running and not self._is_started:
            self._run()
        while self.is_running and self._runner != threading.get_ident():
            if self._ended.acquire(timeout=0.1):
                self._ended.release()

    def wait(self) -> None:
        """Join, and raise the job's failure, once."""
        self.join()
        if self._failures and self._process == os.getpid():
            raise self._failures.pop()


def run_off_main_thread(job: Callable[[], T]) -> T:
    """Run a job where no signal handler can start in the middle of it, and wait for its end even so."""
    if threading.current_thread() is not threading.main_thread():
        return job()
    stopped = threading.Event()

    def stoppable() -> T:
        _stopped.set(stopped)
        return job()

    task = Task(lambda: contextvars.copy_context().run(stoppable))
    try:
        task.start()
        task.join()
    except BaseException:
        stopped.set()
        while task.is_running:
            with suppress(BaseException):
                task.join()
        raise
    task.wait()
    result: T = task.result
    return result
