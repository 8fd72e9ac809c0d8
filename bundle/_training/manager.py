"""Saves a training loop's state in the background, and resumes from the newest intact step."""

import errno
import logging
import math
import operator
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self, SupportsFloat, SupportsIndex, TypeVar

from bundle._checkpoint.load import DAMAGE, as_tensors
from bundle._checkpoint.run import Run
from bundle._core.errors import BundleError, CorruptError, OverwrittenError
from bundle._core.reporting import bullets, listening, notify
from bundle._formats.bundle.reader import BundleTensors
from bundle._frameworks import adapter_for
from bundle._state import ranked
from bundle._state.live import watch
from bundle._state.restore import restore
from bundle._storage import Options, PathLike, resolve
from bundle._training import ranks
from bundle._training.background import Background
from bundle._training.commits import LOG, Commit
from bundle._training.evaluators import Follower, write_scores
from bundle._training.families import Families
from bundle._training.folder import StepFolder
from bundle._training.history import (
    NewStep,
    abandoned_by,
    best_step,
    expect_no_other_run,
    other_trainers,
    prune,
)
from bundle._training.lineage import Lineage, Origin
from bundle._training.mirror import Mirror, transfer_scores
from bundle._training.retention import Retention
from bundle._training.schedule import SaveTrigger, Schedule
from bundle._training.snapshot import Snapshot
from bundle._training.step_writer import JointWrite, SaveJob, is_stored, write_alone

T = TypeVar("T")
_MAX_SURVEYS = 100


@dataclass(frozen=True)
class Checkpoint:
    step: int
    state: Any
    metrics: dict[str, float]


class CheckpointManager:
    """Keeps steps as the bundles `directory/ckpt-STEP`. Use it from one thread.

    In a torch or JAX job of several processes, every rank makes the same calls, unless
    `distributed` is false.
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        max_to_keep: int | None = 3,
        save_interval: int | None = None,
        save_seconds: float | None = None,
        save_on: Iterable[int] = (),
        keep_every: int | None = None,
        keep_best: int = 0,
        best_metric: str | None = None,
        best_mode: Literal["min", "max"] | None = None,
        keep_finite: bool = True,
        incremental: bool = False,
        blocking: bool = False,
        object_graph: bool = False,
        distributed: bool = True,
        mirror: PathLike | None = None,
        on_commit: Callable[[Commit], object] | None = None,
        storage_options: Options = None,
    ) -> None:
        self._folder = StepFolder(resolve(directory, storage_options))
        self._best_mode, mode = best_mode, "min" if best_mode is None else best_mode
        self._retention = Retention(max_to_keep, keep_every, keep_best, best_metric, mode, keep_finite)
        self._object_graph, self._distributed, self._on_commit = object_graph, distributed, on_commit
        self._mirror = (
            None
            if mirror is None
            else Mirror(self._folder, resolve(mirror, storage_options), self._retention)
        )
        self._mirror_failure: Exception | None = None
        self._followed = 0  # The serial of the last step that `follow` gave.
        self._snapshot = None if blocking else Snapshot()
        self._families, self._lineage = Families() if incremental else None, Lineage()
        self._background: Background | None = None
        self._groups: dict[str, ranks.Ranks] = {}
        self._closed = self._is_saving = False
        self._process = os.getpid()
        self._schedule = Schedule(save_interval, save_seconds, save_on)  # Last, as it installs handlers.

    def _group(self, purpose: str) -> ranks.Ranks:
        """Polling has its own, since a background save may be using the other at the time."""
        if purpose not in self._groups:
            self._groups[purpose] = ranks.of_this_job() if self._distributed else ranks.Ranks()
        return self._groups[purpose]

    @property
    def _ranks(self) -> ranks.Ranks:
        return self._group("saving")

    def _on_first_rank(self, job: Callable[[], T]) -> T:
        """Every rank gets its result, or its error."""
        return self._ranks.gather_and_broadcast(lambda: None, lambda _: job())

    def save(
        self,
        step: SupportsIndex,
        state: Any,
        metrics: Mapping[str, SupportsFloat] | None = None,
        *,
        force: bool = False,
    ) -> bool:
        """Save if the interval, the clock, a signal or `force` calls for it; return whether it was.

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
            is_due = force or self._is_due(number, trigger)
            if is_due or (self._background and not self._background.is_running and self._ranks.size == 1):
                self.wait()
            if is_due:
                # A save that interrupts another must leave the buffers to that one.
                failure, self._mirror_failure = self._mirror_failure, None
                self._save(number, state, metrics, start, is_blocking=was_saving or bool(trigger.signal))
                schedule.restart_clock()
                if trigger.signal and (mirror := self._mirror):
                    self._on_first_rank(lambda: mirror.catch_up())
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
        is_milestone = (every := self._retention.keep_every) and number % every == 0
        return bool(any(trigger) or is_milestone or self._schedule.is_on_interval(number))

    def _save(
        self, number: int, state: Any, metrics: Mapping[str, Any] | None, start: float, is_blocking: bool
    ) -> None:
        folder, alone = self._folder, self._ranks.size == 1
        snapshot = None if is_blocking or (alone and is_stored(state)) else self._snapshot
        job = SaveJob(
            number,
            folder.prefix(number),
            _scores(metrics or {}),
            snapshot,
            self._families,
            self._retention.keep_finite and self._retention.max_to_keep is not None,
            partial(self._admit, number),
            partial(NewStep, folder, self._retention, number),
        )
        if self._object_graph and not alone:
            raise ValueError("an object graph cannot be written by several ranks")
        with listening(ranked.place, self._ranks.place):
            write = (
                write_alone(job, state, self._object_graph)
                if alone
                else JointWrite(job, self._ranks).begin(state)
            )
        if snapshot:
            self._background = Background(partial(self._finish, number, write, start, time.perf_counter()))
            self._background.start()
        else:
            self._finish(number, write, start, None)

    def _admit(self, number: int, tensors: Collection[Any]) -> Origin:
        """A step that follows on from its origin can hardly be refused, so it waits for no listing."""
        origin = self._lineage.settle(number, tensors)
        if self._ranks.rank == 0 and (origin.step is None or number < origin.step):
            abandoned_by(number, origin, self._folder.survey(), self._folder)
        return origin

    def _finish(self, number: int, write: Callable[[], None], called: float, returned: float | None) -> None:
        """The times are those of `save`, which has not returned if it blocks."""
        start = time.perf_counter()
        try:
            write()
        except BaseException:
            self._families = self._families and Families()
            raise
        self._lineage.origin, end = Origin(number), time.perf_counter()

        def announce() -> Exception | None:
            failure = self._mirror.notice_commit() if self._mirror else None
            if self._on_commit or LOG.isEnabledFor(logging.INFO):
                prefix, blocked = self._folder.prefix(number), (returned or end) - called
                (
                    commit := Commit(number, str(prefix), self._folder.size_of(number), blocked, end - start)
                ).log()
                if self._on_commit:
                    self._on_commit(commit)
            return failure and OSError(
                f"the mirror keeps failing, though the local steps are intact: {failure}"
            )

        self._mirror_failure = self._on_first_rank(announce)

    def wait(self) -> None:
        """Block until the last save is durable, and raise its failure if it had one."""
        if self._background:
            self._background.wait()

    def steps(self) -> list[int]:
        """The steps in the folder, or else in the mirror, in rising order, unverified."""
        return list(self._listing()[1].steps)

    def _listing(self) -> tuple[StepFolder, Run]:
        self.wait()
        run = self._folder.survey()
        folder = self._folder if run.steps else self._places()[-1]
        return folder, run if folder is self._folder else folder.survey()

    def metrics(self) -> dict[int, dict[str, float]]:
        """Each step's metrics, in rising order of step."""
        folder, run = self._listing()
        return folder.current_metrics(list(run.steps))

    def set_metrics(self, step: SupportsIndex, metrics: Mapping[str, SupportsFloat]) -> None:
        """Add metrics to a saved step, from any process. They count for `keep_best`."""
        number, scores = _step_number(step), _scores(metrics)
        self.wait()
        self._expect(number, self._folder.survey())
        self._folder.refresh(number)
        write_scores(self._folder.prefix(number), self._folder.serial(number), scores)
        if self._mirror:
            transfer_scores(self._folder.survey(), StepFolder(self._mirror.folder.location).survey())

    def follow(self, timeout: float | None = None) -> Iterator[int]:
        """Each step that this manager has not yet given, in order, until none comes for `timeout` seconds.

        Meanwhile no manager deletes a step before the loop has finished with it.
        """
        self.wait()
        follower = Follower(self._folder.location, self._followed)
        with follower.registered() if self._ranks.rank == 0 else nullcontext():
            wait_for_one = partial(self._folder.next_after, timeout=timeout)
            given: set[int] = set()
            while True:
                found = self._on_first_rank(lambda: wait_for_one(self._followed, given))
                if found is None:
                    return
                step, self._followed = found
                given.add(step)
                yield step
                if self._ranks.rank == 0:
                    follower.advance(self._followed)

    def delete(self, step: SupportsIndex) -> None:
        """Delete a step, whoever wrote it."""
        number = _step_number(step)
        self.wait()

        def delete() -> None:
            runs = {folder: folder.survey() for folder in self._places()}
            self._expect(number, max(runs.values(), key=lambda run: number in run.steps))
            for folder, run in runs.items():
                if number in run.steps:
                    folder.remove(run, [number], only_ours=False)

        self._on_first_rank(delete)

    def _places(self) -> list[StepFolder]:
        if not self._mirror:
            return [self._folder]
        self._mirror.join()
        return [self._folder, self._mirror.folder]

    def _expect(self, step: int, survey: Run) -> str:
        if step not in survey.steps:
            raise FileNotFoundError(errno.ENOENT, f"No step {step} in", str(self._folder.location))
        return survey.steps[step]

    def restore(
        self,
        step: SupportsIndex | Literal["best"] | None = None,
        *,
        framework: str | None = None,
        into: Any = None,
        strict: bool = True,
        verify_first: bool = True,
    ) -> Checkpoint | None:
        """The given step, the "best" one, or else the newest intact one. None if there is none at all."""
        self.wait()
        watch(into)
        options = {"framework": framework, "into": into, "strict": strict, "verify_first": verify_first}
        number: int | None
        if isinstance(word := step, str):
            number = self._on_first_rank(
                lambda: best_step(word, self._places(), self._retention.best_metric, self._best_mode)
            )
        else:
            number = None if word is None else _step_number(word)
        if mirror := self._mirror:
            self._on_first_rank(lambda: mirror.bring_back(number))
        survey = self._survey()
        load: Callable[[Origin, str], Checkpoint] = partial(
            self._load, is_foreign=survey.is_foreign, **options
        )
        if number is not None:
            return load(Origin(number, is_rollback=True), self._expect(number, survey))
        for lost in survey.lost_latest():
            notify(f"skipped {lost}, which is listed as the latest step but is gone")
        for _ in range(_MAX_SURVEYS):
            newest, survey = self._newest(survey, load)
            if not isinstance(newest, str):
                return newest
        raise OverwrittenError(
            f"the steps in {self._folder.location} are deleted faster than they can be read"
        )

    def _survey(self) -> Run:
        def survey() -> Run:
            run = self._folder.survey()
            return run if run.steps else other_trainers(run)

        return self._on_first_rank(survey)

    def _newest(
        self, survey: Run, load: Callable[[Origin, str], Checkpoint]
    ) -> tuple[Checkpoint | Literal["changed"] | None, Run]:
        """A run that is live may delete a step while it is read. That is no damage: there is a later one."""
        skipped: list[str] = []
        for number in survey.resumable():
            try:
                found = load(Origin(number, number in survey.abandoned, bool(skipped)), survey.steps[number])
            except OverwrittenError:
                return "changed", self._survey()
            except DAMAGE as error:
                if (now := self._survey()).steps != survey.steps:
                    return "changed", now
                self._folder.damaged.add(number)
                skipped.append(f"step {number}: {error}")
                notify(f"skipped the damaged {skipped[-1]}")
            else:
                if number in survey.abandoned:
                    notify(
                        f"restoring step {number}, which a rollback abandoned, "
                        f"since {survey.location} has no other"
                    )
                return found, survey
        if skipped:
            raise CorruptError(bullets(f"no checkpoint in {self._folder.location} is intact:", skipped))
        if survey.state.names and (now := self._survey()).steps:
            return "changed", now
        expect_no_other_run(survey)
        return None, survey

    def _load(self, origin: Origin, name: str, is_foreign: bool, **options: Any) -> Checkpoint:
        step, loaded, touched = origin.step or 0, [], list[Any]()

        def read() -> Exception | None:
            """Damage is returned, so that any other failure on another rank comes first for all."""
            try:
                with (
                    (as_tensors if is_foreign else BundleTensors)(self._folder.location / name) as tensors,
                    listening(ranked.place, self._ranks.place),
                ):
                    state = restore(tensors, **options, touched=touched)
                    loaded.append(
                        Checkpoint(
                            step, state, {**tensors.context.metrics, **self._folder.current_scores(step)}
                        )
                    )
            except DAMAGE as error:
                return error
            return None

        if damage := self._ranks.gather_and_broadcast(read, lambda found: next(filter(None, found), None)):
            self._families = self._families and Families()
            raise damage
        self._folder.damaged.discard(step)
        self._lineage.restored(origin, touched, is_template=options["into"] is not None)
        return loaded[0]

    def close(self) -> None:
        """Wait for the last save, free the copy of the state, and give signals back to their handlers."""
        self._closed = True
        try:
            self.wait()
            self._settle()
        finally:
            if self._snapshot:
                self._snapshot.keep_only(())
            self._schedule.close()
            if self._process == os.getpid() and not (self._background and self._background.is_running):
                for purpose, group in self._groups.items():
                    group.close()
                    self._groups[purpose] = ranks.Ranks()

    def _settle(self) -> None:
        """Waits for the mirror, and deletes any step that stayed only while it was copied."""
        if not self._mirror or self._process != os.getpid():
            return
        self._mirror.catch_up()
        if self._folder.spared and (note := self._folder.look_into(self._folder.last_saved or 0).note):
            prune(self._folder, self._folder.survey(), self._retention, note.kept)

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
