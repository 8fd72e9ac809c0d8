"""Gives an evaluator a run's steps as they come, and holds those that it has yet to finish with."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from bundle._checkpoint.load import as_tensors
from bundle._checkpoint.run import side_files
from bundle._checkpoint.run.ledger import Ledger
from bundle._checkpoint.run.step import Hold, Step
from bundle._core.errors import BundleError, UnsupportedError
from bundle._core.reporting import notify
from bundle._training.places import Places

_RENEWAL = 30  # Seconds.


class Follower:
    def __init__(self, places: Places) -> None:
        self._places, self._folders = (
            places,
            [place.location for place in (places.local, places.far) if place],
        )
        self._passed: set[str] = set()  # The ids of the steps that were given, or skipped for good.
        self._newest_given = -math.inf  # A serial.
        self._reported: set[str] = set()
        self._queue: deque[Step] = deque()
        self._hold = self._finished = side_files.EVERY_STEP
        self._name, self._writing, self._stopped = "", threading.Lock(), threading.Event()

    @contextmanager
    def registered(self) -> Iterator[None]:
        """While its file is fresh, retention spares the steps that it holds."""

        def renew(stopped: threading.Event) -> None:
            while not stopped.wait(_RENEWAL):
                self._announce()

        self._name, self._stopped = f"follower-{os.urandom(8).hex()}.json", threading.Event()
        name, stopped, self._hold = self._name, self._stopped, self._finished
        self._queue.clear()
        for folder in self._folders:
            try:
                folder.storage.make_folder(folder.path, True)
                side_files.write_hold(folder / name, self._hold)
            except (OSError, UnsupportedError) as error:
                notify(f"cannot write to {folder}, so steps may go unseen: {error}")
        threading.Thread(target=renew, args=(stopped,), daemon=True).start()
        try:
            yield
        finally:
            with self._writing:
                stopped.set()
                for folder in self._folders:
                    with suppress(OSError, UnsupportedError):
                        (folder / name).remove()

    def _announce(self, hold: Hold | None = None) -> None:
        with self._writing:
            self._hold = hold or self._hold
            if not self._stopped.is_set():
                for folder in self._folders:
                    with suppress(OSError, UnsupportedError):  # The next renewal tries again.
                        side_files.write_hold(folder / self._name, self._hold)

    def next_step(self, timeout: float | None, latest: bool) -> Step | None:
        """Waits for a step that it has not given. While it chooses, it holds every such step."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while (step := self._take(latest)) is None:
            if (left := deadline - time.monotonic()) <= 0:
                return None
            time.sleep(min(left, 2 if any(folder.storage.is_store for folder in self._folders) else 0.2))
        self._passed.add(step.id)
        if latest:
            self._announce(Hold(step.serial, only=step.id))
        return step

    def finish(self, step: Step) -> None:
        self._finished = Hold(max(self._finished.done, step.serial))
        self._announce(self._finished)

    def _take(self, latest: bool) -> Step | None:
        if self._queue and not latest:
            ledger, is_unchanged = self._places.survey_for(self._queue[0].number)
            if is_unchanged and ledger.is_alive(self._queue[0]):
                return self._queue.popleft()
        else:
            ledger = self._places.survey()
        new = [step for step in ledger.alive if step.id not in self._passed]
        if latest:  # A mirror gets the newest step first, so an older one may turn up after it.
            new = [step for step in new if step.serial > self._newest_given]
        ready = [step for step in new if self._is_ready(ledger, step)]
        if latest and ready:
            self._passed.update(step.id for step in new if step.order < ready[0].order)
            self._newest_given = ready[0].serial
            return ready[0]
        self._queue = deque(reversed(ready))
        return self._queue.popleft() if self._queue else None

    def _is_ready(self, ledger: Ledger, step: Step) -> bool:
        """Other trainers write in place, so their newest step may only be unfinished."""
        holder = ledger.holders(step)[0]
        problem: object = holder.damage[step.id] if step.id in ledger.damaged else None
        if holder.is_foreign and not problem:
            try:
                as_tensors(holder.path(step)).close()
            except (BundleError, OSError) as error:
                problem = error
        if problem and step.id not in self._reported and not (holder.is_foreign and step == ledger.head):
            if not self._places.of(holder).scan().has(step):  # It was pruned while it was being looked at.
                return False
            self._reported.add(step.id)
            notify(f"skipped the damaged step {step.number}: {problem}")
        return not problem
