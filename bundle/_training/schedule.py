"""When to save: by the step, by the clock, or on a signal."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from bundle._core.reporting import notify


class SaveTrigger(NamedTuple):
    by_clock: bool = False
    signal: int = 0


class Schedule:
    def __init__(self, interval: int | None, seconds: float | None, signals: Iterable[int]) -> None:
        if interval is not None and interval < 1:
            raise ValueError(f"save_interval must be at least 1, not {interval}")
        if seconds is not None and not seconds > 0:
            raise ValueError(f"save_seconds must be above 0, not {seconds}")
        self._interval = 1 if interval is None and seconds is None else interval
        self._seconds, self._last, self._process = seconds, time.monotonic(), os.getpid()
        self._pending: list[int] = []
        self._previous: dict[int, Any] = {}
        numbers = [signal.Signals(number) for number in ([signals] if isinstance(signals, int) else signals)]
        if numbers and threading.current_thread() is not threading.main_thread():
            raise ValueError(
                "save_on needs the manager to be made on the main thread, where Python handles signals"
            )
        try:
            for number in dict.fromkeys(numbers):
                self._previous[number] = signal.signal(number, self._note) or signal.SIG_DFL
        except OSError:
            self.close()
            raise ValueError(f"save_on cannot take {number.name}, which no process can catch") from None
        self.is_local = seconds is not None or bool(numbers)  # Whether ranks may disagree that a save is due.

    def _note(self, number: int, _: object) -> None:
        if os.getpid() == self._process:
            self._pending.append(number)
        else:  # A forked worker never saves, and must go on obeying the signal.
            self.deliver(number)

    def is_on_interval(self, step: int) -> bool:
        return self._interval is not None and step % self._interval == 0

    def trigger(self, highest_of_ranks: Callable[[int], int]) -> SaveTrigger:
        """What calls for a save on any rank, besides the step's number."""
        is_late = self._seconds is not None and time.monotonic() - self._last >= self._seconds
        number, by_clock = divmod(highest_of_ranks(2 * next(iter(self._pending), 0) + is_late), 2)
        return SaveTrigger(bool(by_clock), number)

    def restart_clock(self) -> None:
        self._last = time.monotonic()

    def deliver(self, number: int) -> None:
        """Passes the signal on to the handler that was there before."""
        self._pending = [other for other in self._pending if other != number]
        previous = self._previous.get(number, signal.SIG_DFL)
        if callable(previous):
            previous(number, None)
        elif previous == signal.SIG_DFL:
            replaced = signal.signal(number, previous)
            signal.raise_signal(number)
            signal.signal(number, replaced)  # The default for some signals is to do nothing.

    def close(self) -> None:
        """A signal that no save has answered is not lost."""
        if threading.current_thread() is not threading.main_thread():
            self._process = 0  # Only the main thread can put a handler back, so ours passes signals on.
            return
        for number, previous in self._previous.items():
            if signal.getsignal(number) == self._note:
                signal.signal(number, previous)
        self._process = 0  # A later handler may still call ours.
        if self._pending:
            notify(f"signal {self._pending[0]} came, but the manager closed before another step was saved")
        while self._pending:
            self.deliver(self._pending[0])
