"""A save on its own thread, which a normal exit waits for."""

import threading
import traceback
from functools import cache
from importlib import import_module

from bundle._core.parallel import Task

_unfinished: set["Background"] = set()


class Background(Task):
    def start(self) -> None:
        if not threading.main_thread().is_alive():  # Python is already exiting, and might not wait.
            self.wait()
            return
        _finish_before_exit()
        _unfinished.add(self)
        super().start()

    def wait(self) -> None:
        self.join()
        _unfinished.discard(self)
        super().wait()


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
