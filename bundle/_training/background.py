"""A save on its own thread, which a normal exit waits for."""

import os
import sys
import threading
import traceback
from functools import cache
from importlib import import_module
from typing import Any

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
    while _unfinished:  # A save may start a mirror's copy as it ends.
        try:
            _unfinished.pop().wait()
        except Exception as error:
            error.add_note("A checkpoint was not saved. Close the manager to get this error as an exception.")
            traceback.print_exception(error)
            _exit_as_failed()


def _exit_as_failed() -> None:
    """No exit hook can set the status. But Python exits with 120 if its last flush of stderr fails."""
    processes = sys.modules.get("multiprocessing")
    if processes and processes.parent_process():  # A forked child ends without that flush.
        sys.stdout.flush()
        os._exit(1)
    sys.stderr = _FailingLastFlush(sys.stderr)


class _FailingLastFlush:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError("a checkpoint was not saved")
