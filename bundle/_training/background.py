"""A save on its own thread, which a normal exit waits for."""

import contextvars
import os
import threading
import traceback
from collections.abc import Callable
from functools import cache
from importlib import import_module

_unfinished: set["Background"] = set()


class Background:
    """Waits on a lock, since a Ctrl-C in `Thread.join` can leave a live thread marked as ended."""

    def __init__(self, job: Callable[[], None]) -> None:
        self._job: Callable[[], None] | None = job
        self._failure: BaseException | None = None
        self._running = threading.Lock()

    def start(self) -> None:
        if not threading.main_thread().is_alive():  # Python is already exiting, and might not wait.
            self.wait()
            return
        _finish_before_exit()
        _unfinished.add(self)
        threading.Thread(target=contextvars.copy_context().run, args=(self._run,), daemon=False).start()

    def _run(self) -> None:
        """Whichever thread comes first runs the job, and any other waits for it."""
        with self._running:
            try:
                if self._job:
                    self._job()
            except BaseException as error:
                self._failure = error
            finally:
                self._job = None

    @property
    def is_running(self) -> bool:
        return self._job is not None

    def wait(self) -> None:
        """Raise the job's failure, once."""
        self._run()
        _unfinished.discard(self)
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure


@cache
def _finish_before_exit() -> None:
    # Uploads need concurrent.futures, which shuts down before `atexit` handlers run and before
    # threads are joined. Only a later entry in the same list of hooks runs ahead of it.
    import_module("concurrent.futures.thread")
    threading._register_atexit(_finish_all)  # type: ignore[attr-defined]


def _finish_all() -> None:
    for background in list(_unfinished):
        try:
            background.wait()
        except Exception as error:
            error.add_note("A checkpoint was not saved. Close the manager to get this error as an exception.")
            traceback.print_exception(error)


if hasattr(os, "register_at_fork"):  # A child has the locks, but not the threads that would release them.
    os.register_at_fork(after_in_child=_unfinished.clear)
