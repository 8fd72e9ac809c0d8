"""Saves a training loop's state in the background, and resumes from the newest intact step."""

import logging
import math
import operator
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self, SupportsFloat, SupportsIndex

from bundle._checkpoint.run.names import OWN_SERIES
from bundle._checkpoint.run.policy import Policy, checked_options
from bundle._core.errors import BundleError
from bundle._core.reporting import listening, notify
from bundle._frameworks import adapter_for
from bundle._state import ranked
from bundle._state.live import watch
from bundle._state.opening import is_stored
from bundle._state.restore import restore
from bundle._state.restore.leeway import Leeway, Patterns
from bundle._storage import Options, PathLike, resolve
from bundle._training import ranks
from bundle._training.background import Background
from bundle._training.commits import LOG, Commit
from bundle._training.families import Families
from bundle._training.mirror import Mirror, Request
from bundle._training.new_step import Keeper
from bundle._training.places import Places
from bundle._training.reading import Reading
from bundle._training.schedule import SaveTrigger, Schedule
from bundle._training.snapshot import Snapshot
from bundle._training.step_writer import SaveJob, StepWrite, mean_metrics


class _Recorded:
    def __repr__(self) -> str:
        return "<as the run recorded>"


_RECORDED: Any = _Recorded()


@dataclass(frozen=True)
class Checkpoint:
    step: int
    state: Any
    metrics: dict[str, float]


class CheckpointManager:
    """Keeps steps as the bundles `directory/ckpt-STEP`. Use it from one thread.

    In a torch or JAX job of several processes, every rank makes the same calls, unless
    `distributed` is false. A retention option that is left out is as the run recorded it. A new run
    keeps its 3 latest steps and its last finite one.
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        max_to_keep: int | None = _RECORDED,
        save_interval: int | None = None,
        save_seconds: float | None = None,
        save_on: Iterable[int] = (),
        keep_every: int | None = _RECORDED,
        keep_best: int = _RECORDED,
        best_metric: str | None = None,
        best_mode: Literal["min", "max"] | None = None,
        keep_finite: bool = _RECORDED,
        incremental: bool = False,
        compress: bool = False,
        blocking: bool = False,
        object_graph: bool | None = None,
        distributed: bool = True,
        mirror: PathLike | None = None,
        on_commit: Callable[[Commit], object] | None = None,
        storage_options: Options = None,
    ) -> None:
        given = {"max_to_keep": max_to_keep, "keep_every": keep_every, "keep_best": keep_best}
        options: dict[str, Any] = {**given, "keep_finite": keep_finite}
        options |= {"best_metric": best_metric or _RECORDED, "best_mode": best_mode or _RECORDED}
        options = checked_options({name: value for name, value in options.items() if value is not _RECORDED})
        far = None if mirror is None else resolve(mirror, storage_options)
        places = self._places = Places(resolve(directory, storage_options), far)
        worker = self._mirror = Mirror(places.local, places.far) if places.far else None
        self._keeper = Keeper(places, options, lambda: worker.copying if worker else ())
        self._reading = Reading(self._keeper, worker)
        self._object_graph, self._distributed, self._on_commit = object_graph, distributed, on_commit
        self._policy: Policy | None = None  # Alike on all ranks, once the run's record has been read.
        self._was_unscored = False  # Whether the last call of `save` came without the best metric.
        self._has_saved = False
        self._mirror_failure: Exception | None = None
        self._snapshot = None if blocking else Snapshot()
        self._compress, self._families = compress, Families(compress) if incremental else None
        self._background: Background | None = None
        self._groups: dict[str, ranks.Ranks] = {}
        self._rank = ranked.place_in_job().rank if distributed else 0
        self._closed = self._is_saving = False
        self._process = os.getpid()
        self._schedule = Schedule(save_interval, save_seconds, save_on)  # Last, as it installs handlers.

    def _group(self, purpose: str) -> ranks.Ranks:
        """Polling has its own, since a background save may be using the other at the time."""
        if purpose not in self._groups:
            self._groups[purpose] = ranks.of_this_job() if self._distributed else ranks.Ranks()
            self._rank = self._groups[purpose].rank
        return self._groups[purpose]

    @property
    def _ranks(self) -> ranks.Ranks:
        return self._group("saving")

    def save(
        self,
        step: SupportsIndex,
        state: Any,
        metrics: Mapping[str, SupportsFloat] | None = None,
        *,
        force: bool = False,
    ) -> bool:
        """Save if the interval, the clock, a signal, a rare best score or `force` says to; say if it did.

        It returns once the state is copied, after waiting for the save before. A failure of that
        earlier save is raised here, and this one is then not made.
        """
        if self._closed:
            raise ValueError("the manager is closed")
        if self._is_saving and self._ranks.size > 1:
            raise BundleError("a signal handler cannot save while its rank is in `save`; use save_on")
        number, schedule = _step_number(step), self._schedule
        was_saving, self._is_saving, trigger = self._is_saving, True, SaveTrigger()
        try:
            start, trigger = time.perf_counter(), self._trigger()
            is_due = self._is_due(number, trigger) or force
            is_due = self._is_rare_best(metrics or {}, is_due) or is_due
            if is_due or (self._background and not self._background.is_running and self._ranks.size == 1):
                self.wait()
            if is_due:
                # A save that interrupts another must leave the buffers to that one.
                failure, self._mirror_failure = self._mirror_failure, None
                self._save(number, state, metrics, start, is_blocking=was_saving or bool(trigger.signal))
                schedule.restart_clock()
                if trigger.signal and (mirror := self._mirror):
                    self._ranks.on_first(
                        lambda: mirror.catch_up(Request(self._keeper.lineage.saved, is_urgent=True))
                    )
                elif failure:  # Only now, so that it costs no local step.
                    raise failure
            return bool(is_due)
        except Exception as error:
            if trigger.signal:  # The signal may end the process before anything else could report this.
                notify(f"the save of step {number}, for signal {trigger.signal}, failed: {error}")
            raise
        finally:
            self._is_saving = was_saving
            if trigger.signal:
                schedule.deliver(trigger.signal)

    def should_save(self, step: SupportsIndex) -> bool:
        """What `save` would decide now, alike on all ranks."""
        return self._is_due(_step_number(step), self._trigger())

    def _trigger(self) -> SaveTrigger:
        return (
            self._schedule.trigger(self._group("polling").highest)
            if self._schedule.is_local
            else SaveTrigger()
        )

    def _is_due(self, number: int, trigger: SaveTrigger) -> bool:
        is_milestone = self._current_policy().is_milestone(number)
        return bool(any(trigger) or is_milestone or self._schedule.is_on_interval(number))

    def _current_policy(self) -> Policy:
        def read() -> tuple[Policy, bool]:
            policy, steps = self._keeper.policy(), self._keeper.ledger.alive
            return policy, any(s.is_ours and policy.best_metric not in (s.metrics or ()) for s in steps)

        if self._policy is None:
            self._policy, self._was_unscored = self._ranks.on_first(read)
        return self._policy

    def _is_rare_best(self, metrics: Mapping[str, Any], is_due: bool) -> bool:
        """A score that comes at every call would make a save of nearly every step of a run that improves."""
        policy = self._current_policy()
        if not (policy.keep_best and (name := policy.best_metric)):
            return False
        is_rare, self._was_unscored = self._was_unscored and name in metrics, name not in metrics
        if is_due or not self._group("polling").highest(int(is_rare)):
            return False
        self.wait()
        return self._ranks.gather_and_broadcast(
            lambda: _scores({name: metrics[name]} if name in metrics else {}),
            lambda scores: self._keeper.ledger.would_be_best(mean_metrics(scores)[name], policy),
        )

    def _save(
        self, number: int, state: Any, metrics: Mapping[str, Any] | None, start: float, is_blocking: bool
    ) -> None:
        folder, policy, alone = self._places.local.location, self._current_policy(), self._ranks.size == 1
        if self._object_graph and not alone:
            raise ValueError("an object graph cannot be written by several ranks")
        if not (alone or self._has_saved):
            ranks.expect_shared(self._ranks, folder)
        self._has_saved = True
        job = SaveJob(
            number,
            folder / f"{OWN_SERIES}{number}",
            _scores(metrics or {}),
            None if is_blocking or (alone and is_stored(state)) else self._snapshot,
            self._families,
            policy.keep_finite and policy.max_to_keep is not None,
            self._object_graph,
            self._compress,
        )
        with listening(ranked.place, self._ranks.place):
            write = StepWrite(job, self._ranks, self._keeper, state)
        if job.snapshot:
            self._background = Background(partial(self._finish, job, write, start, time.perf_counter()))
            self._background.start()
        else:
            self._finish(job, write, start, None)

    def _finish(self, job: SaveJob, write: StepWrite, called: float, returned: float | None) -> None:
        """The times are those of `save`, which has not returned if it blocks."""
        start = time.perf_counter()
        try:
            write.finish()
        except BaseException:
            self._families = self._families and Families(self._compress)
            self._keeper.forget()
            raise
        finally:
            self._reading.note_save(job.step)
        end = time.perf_counter()

        def announce() -> Exception | None:
            failure = self._mirror.notice_commit(self._keeper.lineage.saved) if self._mirror else None
            if self._on_commit or LOG.isEnabledFor(logging.INFO):
                size, blocked = self._places.local.size_of(job.prefix.name), (returned or end) - called
                commit = Commit(job.step, str(job.prefix), size, blocked, end - start)
                commit.log()
                if self._on_commit:
                    self._on_commit(commit)
            return failure

        self._mirror_failure = self._ranks.on_first(announce)

    def wait(self) -> None:
        """Block until the last save is durable, and raise its failure if it had one."""
        if self._background:
            self._background.wait()

    def steps(self) -> list[int]:
        """The steps in the folder, or else in the mirror, in rising order, unverified."""
        return list(self.metrics())

    def metrics(self) -> dict[int, dict[str, float]]:
        """Each step's metrics, in rising order of step."""
        self.wait()
        return self._reading.metrics()

    def set_metrics(self, step: SupportsIndex, metrics: Mapping[str, SupportsFloat]) -> None:
        """Add metrics to a saved step, from any process. They count for `keep_best`.

        They go to the weights that this manager last restored or followed under that number.
        """
        number, scores = _step_number(step), _scores(metrics)
        self.wait()
        self._reading.score(number, scores)

    def follow(self, timeout: float | None = None, *, latest: bool = False) -> Iterator[int]:
        """Each step that this manager has not yet given, in order, until none comes for `timeout` seconds.

        Meanwhile no manager deletes a step before the loop has finished with it. With `latest`, it gives
        only the newest step each time, and holds only that one.
        """
        self.wait()
        reading, is_first = self._reading, self._ranks.rank == 0
        with reading.following() if is_first else nullcontext():
            while (number := self._ranks.on_first(partial(reading.next_step, timeout, latest))) is not None:
                yield number
                if is_first:
                    reading.finish_step()

    def delete(self, step: SupportsIndex) -> None:
        """Delete a step, whoever wrote it."""
        number = _step_number(step)
        self.wait()

        def delete() -> None:
            if self._mirror:
                self._mirror.join()
            self._places.delete([number])
            self._keeper.forget()

        self._ranks.on_first(delete)

    def restore(
        self,
        step: SupportsIndex | Literal["best"] | None = None,
        *,
        framework: str | None = None,
        into: Any = None,
        strict: bool = True,
        fresh: Patterns = (),
        skip: Patterns = (),
        verify_first: bool = True,
        rollback: bool = False,
    ) -> Checkpoint | None:
        """The given step, the "best" one, or else the newest intact one. None if there is none at all.

        With `rollback`, the steps after it are abandoned at once.
        """
        if isinstance(step, str) and step != "best":
            raise ValueError(f'a step is a number or "best", not {step!r}')
        wanted = step if step is None or isinstance(step, str) else _step_number(step)
        self.wait()
        watch(into)
        read = partial(
            restore,
            framework=framework,
            into=into,
            strict=strict,
            verify_first=verify_first,
            leeway=Leeway.of(fresh, skip),
        )
        try:
            found = self._reading.restore(wanted, partial(read, is_resuming=True), self._ranks, rollback)
        finally:
            if self._reading.has_met_damage:
                self._families = self._families and Families(self._compress)
        if not self._has_saved:
            self._policy = None  # The mirror may have brought the run's record.
        return found and Checkpoint(*found)

    def close(self) -> None:
        """Wait for the last save and the mirror, free the copy of the state, and give signals back."""
        self._closed = True
        try:
            try:
                self.wait()
            finally:  # The steps before a failed one must still reach the mirror.
                self._settle()
        finally:
            if self._snapshot and not (self._background and self._background.is_running):
                self._snapshot.keep_only(())
            self._schedule.close()
            if self._process == os.getpid() and not (self._background and self._background.is_running):
                for purpose, group in self._groups.items():
                    group.close()
                    self._groups[purpose] = ranks.Ranks()

    def _settle(self) -> None:
        """Waits for the mirror, and deletes any step that stayed only while it was copied."""
        if not self._mirror or self._process != os.getpid() or self._rank != 0:
            return
        self._mirror.catch_up(Request(self._keeper.lineage.saved))
        if self._keeper.lineage.saved:
            self._keeper.prune()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _scores(metrics: Mapping[str, Any]) -> dict[str, float]:
    if not all(isinstance(name, str) for name in metrics):
        raise TypeError(f"a metric's name must be a str: {list(metrics)}")
    for name, value in metrics.items():
        if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
            raise TypeError(f"the metric {name!r} must be one number, not a {type(value).__name__}")
    return {str(name): float(v.item() if hasattr(v, "item") else v) for name, v in metrics.items()}


def _step_number(step: SupportsIndex) -> int:
    if not isinstance(step, int) and (adapter := adapter_for(step)):  # A variable may have no `__index__`.
        values = adapter.to_numpy(step)
        step = values.item() if values.size == 1 and values.dtype.kind in "iu" else values.tolist()
    if not hasattr(step, "__index__"):
        raise TypeError(f"a step must be an integer, not {step!r}")
    number = operator.index(step)
    if not 0 <= number < 1 << 63:
        raise ValueError(f"a step must be from 0 to 2**63 - 1, not {number}")
    return number
