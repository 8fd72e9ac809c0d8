"""Saves a training loop's state in the background, and resumes from the newest intact step."""

import errno
import math
import operator
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self, SupportsFloat, SupportsIndex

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
from bundle._training.folder import StepFolder
from bundle._training.history import NewStep, abandoned_by, expect_no_other_run, other_trainers
from bundle._training.incremental import Families
from bundle._training.lineage import Lineage, Origin
from bundle._training.retention import Retention
from bundle._training.schedule import SaveTrigger, Schedule
from bundle._training.snapshot import Snapshot
from bundle._training.step_writer import JointWrite, SaveJob, is_stored, write_alone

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
        best_mode: Literal["min", "max"] = "min",
        keep_finite: bool = True,
        incremental: bool = False,
        blocking: bool = False,
        object_graph: bool = False,
        distributed: bool = True,
        storage_options: Options = None,
    ) -> None:
        self._folder = StepFolder(resolve(directory, storage_options))
        self._retention = Retention(max_to_keep, keep_every, keep_best, best_metric, best_mode, keep_finite)
        self._object_graph, self._distributed = object_graph, distributed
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
            trigger = schedule.trigger(self._group("polling").highest) if schedule.is_local else trigger
            is_milestone = (every := self._retention.keep_every) and number % every == 0
            is_due = bool(force or any(trigger) or is_milestone or schedule.is_on_interval(number))
            if is_due or (self._background and not self._background.is_running and self._ranks.size == 1):
                self.wait()
            if is_due:
                # A save that interrupts another must leave the buffers to that one.
                self._save(number, state, metrics, is_blocking=was_saving or bool(trigger.signal))
                schedule.restart_clock()
            return is_due
        except Exception as error:
            if trigger.signal:  # The signal may end the process before anything else could report this.
                notify(f"the save of step {number}, for signal {trigger.signal}, failed: {error}")
            raise
        finally:
            self._is_saving = was_saving
            if trigger.signal:
                schedule.deliver(trigger.signal)

    def _save(self, number: int, state: Any, metrics: Mapping[str, Any] | None, is_blocking: bool) -> None:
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
            self._background = Background(partial(self._finish, number, write))
            self._background.start()
        else:
            self._finish(number, write)

    def _admit(self, number: int, tensors: Collection[Any]) -> Origin:
        """A step that follows on from its origin can hardly be refused, so it waits for no listing."""
        origin = self._lineage.settle(number, tensors)
        if self._ranks.rank == 0 and (origin.step is None or number < origin.step):
            abandoned_by(number, origin, self._folder.survey(), self._folder)
        return origin

    def _finish(self, number: int, write: Callable[[], None]) -> None:
        try:
            write()
        except BaseException:
            self._families = self._families and Families()
            raise
        self._lineage.origin = Origin(number)

    def wait(self) -> None:
        """Block until the last save is durable, and raise its failure if it had one."""
        if self._background:
            self._background.wait()

    def steps(self) -> list[int]:
        """The steps in the folder, in rising order, unverified."""
        self.wait()
        return list(self._folder.survey().steps)

    def metrics(self) -> dict[int, dict[str, float]]:
        """Each step's metrics, in rising order of step."""
        return self._folder.current_metrics(self.steps())

    def delete(self, step: SupportsIndex) -> None:
        """Delete a step, whoever wrote it."""
        number = _step_number(step)
        self.wait()

        def delete(_: object) -> None:
            self._expect(number, run := self._folder.survey())
            self._folder.remove(run, [number], only_ours=False)

        self._ranks.gather_and_broadcast(lambda: None, delete)

    def _expect(self, step: int, survey: Run) -> str:
        if step not in survey.steps:
            raise FileNotFoundError(errno.ENOENT, f"No step {step} in", str(self._folder.location))
        return survey.steps[step]

    def restore(
        self,
        step: SupportsIndex | None = None,
        *,
        framework: str | None = None,
        into: Any = None,
        strict: bool = True,
        verify_first: bool = True,
    ) -> Checkpoint | None:
        """The given step, or else the newest intact one; None only if there is no checkpoint at all."""
        self.wait()
        watch(into)
        options = {"framework": framework, "into": into, "strict": strict, "verify_first": verify_first}
        survey = self._survey()
        load: Callable[[Origin, str], Checkpoint] = partial(
            self._load, is_foreign=survey.is_foreign, **options
        )
        if step is not None:
            number = _step_number(step)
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
        def survey(_: object) -> Run:
            run = self._folder.survey()
            return run if run.steps else other_trainers(run)

        return self._ranks.gather_and_broadcast(lambda: None, survey)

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
                    loaded.append(Checkpoint(step, state, dict(tensors.context.metrics)))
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
        self._closed, self._snapshot = True, None
        try:
            self.wait()
        finally:
            self._schedule.close()
            if self._process == os.getpid() and not (self._background and self._background.is_running):
                for purpose, group in self._groups.items():
                    group.close()
                    self._groups[purpose] = ranks.Ranks()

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
