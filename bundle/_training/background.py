"""A save on its own thread, which a normal exit waits for."""

import contextvars
import threading
import traceback
from collections.abc import Callable
from functools import cache
from importlib import import_module

_unfinished: set["Background"] = set()


class Background:
    def __init__(self, job: Callable[[], None]) -> None:
        self._failure: BaseException | None = None
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._run, job), daemon=False
        )
        if threading.main_thread().is_alive():
            _finish_before_exit()
            self._thread.start()
            _unfinished.add(self)
        else:  # Python is already exiting, and might not wait.
            job()

    def _run(self, job: Callable[[], None]) -> None:
        try:
            job()
        except BaseException as error:
            self._failure = error

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def wait(self) -> None:
        """Raise the job's failure, once."""
        if self.is_running:
            self._thread.join()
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
