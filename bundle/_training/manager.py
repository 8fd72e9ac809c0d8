"""Saves a training loop's state in the background, and resumes from the newest intact step."""

import errno
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, Self, SupportsFloat, SupportsIndex

from bundle._bundle.reader import BundleReader
from bundle._core.errors import CorruptError, SliceError
from bundle._core.reporting import bullets, notify
from bundle._restore import restore
from bundle._state.record import Record
from bundle._storage import Options, PathLike, resolve
from bundle._training import ranks
from bundle._training.background import Background
from bundle._training.folder import StepFolder
from bundle._training.retention import Retention
from bundle._training.snapshot import Snapshot
from bundle._training.step_writing import JointWrite, Step, write_alone

# Any other failure, such as a denied permission, says nothing against the step, so it is raised.
_DAMAGE = (CorruptError, SliceError, FileNotFoundError)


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
        save_interval: int = 1,
        keep_every: int | None = None,
        keep_best: int = 0,
        best_metric: str | None = None,
        best_mode: Literal["min", "max"] = "min",
        blocking: bool = False,
        object_graph: bool = False,
        distributed: bool = True,
        storage_options: Options = None,
    ) -> None:
        if save_interval < 1:
            raise ValueError(f"save_interval must be at least 1, not {save_interval}")
        self._folder = StepFolder(resolve(directory, storage_options))
        self._retention = Retention(max_to_keep, keep_every, keep_best, best_metric, best_mode)
        self._interval, self._object_graph, self._distributed = save_interval, object_graph, distributed
        self._snapshot = None if blocking else Snapshot()
        self._background: Background | None = None
        self._closed = False

    @cached_property
    def _ranks(self) -> ranks.Ranks:
        return ranks.of_this_job() if self._distributed else ranks.Ranks()

    def save(
        self,
        step: SupportsIndex,
        state: Any,
        metrics: Mapping[str, SupportsFloat] | None = None,
        *,
        force: bool = False,
    ) -> bool:
        """Save if `step` is a multiple of the interval, or if `force`; return whether it was.

        It returns once the state is copied, after waiting for the save before. A failure of that
        earlier save is raised here, and this one is then not made.
        """
        if self._closed:
            raise ValueError("the manager is closed")
        number = _step_number(step)
        is_due = force or number % self._interval == 0
        if is_due or (self._background and not self._background.is_running and self._ranks.size == 1):
            self.wait()
        if not is_due:
            return False
        scores = self._scores(metrics or {})
        committed = partial(self._folder.after_saving, number, scores, self._retention)
        job = Step(self._folder.prefix(number), scores, self._snapshot, committed)
        if self._ranks.size == 1:
            finish = write_alone(job, state, self._object_graph)
        elif self._object_graph:
            raise ValueError("an object graph cannot be written by several ranks")
        else:
            finish = JointWrite(job, self._ranks).begin(state)
        if self._snapshot:
            self._background = Background(finish)
            self._background.start()
        else:
            finish()
        return True

    def _scores(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        if not all(isinstance(name, str) for name in metrics):
            raise TypeError(f"a metric's name must be a str: {list(metrics)}")
        wanted = self._retention.best_metric
        if metrics and self._retention.keep_best and wanted not in metrics:
            notify(f"this step cannot be kept as a best one: its metrics {list(metrics)} lack {wanted!r}")
        for name, value in metrics.items():
            if not hasattr(value, "__float__"):
                raise TypeError(f"the metric {name!r} must be a number, not a {type(value).__name__}")
        return {str(name): float(v.item() if hasattr(v, "item") else v) for name, v in metrics.items()}

    def wait(self) -> None:
        """Block until the last save is durable, and raise its failure if it had one."""
        if self._background:
            self._background.wait()

    def steps(self) -> list[int]:
        """The steps in the folder, in rising order, unverified."""
        self.wait()
        return list(self._folder.steps())

    def restore(
        self,
        step: SupportsIndex | None = None,
        *,
        framework: str | None = None,
        into: Any = None,
        strict: bool = True,
    ) -> Checkpoint | None:
        """The given step, or else the newest intact one; None only if there is no checkpoint at all."""
        self.wait()
        steps = self._ranks.consult(lambda: None, lambda _: self._folder.steps())
        load = partial(self._load, framework=framework, into=into, strict=strict)
        if step is not None:
            number = _step_number(step)
            if number not in steps:
                raise FileNotFoundError(errno.ENOENT, f"No step {number} in", str(self._folder.location))
            return load(number, steps[number])
        skipped = []
        for number, name in reversed(steps.items()):
            try:
                return load(number, name)
            except _DAMAGE as error:
                self._folder.damaged.add(number)
                skipped.append(f"step {number}: {error}")
            notify(f"skipped the damaged {skipped[-1]}")
        if skipped:
            raise CorruptError(bullets(f"no checkpoint in {self._folder.location} is intact:", skipped))
        self._folder.explain_emptiness()
        return None

    def _load(self, step: int, name: str, **options: Any) -> Checkpoint:
        loaded = []

        def read() -> Exception | None:
            """Damage is returned, so that any other failure on another rank comes first for all."""
            try:
                with BundleReader(self._folder.location / name) as reader:
                    metrics = (reader._record() or Record({})).metrics
                    loaded.append(Checkpoint(step, restore(reader, **options), dict(metrics or {})))
            except _DAMAGE as error:
                return error
            return None

        if damage := self._ranks.consult(read, lambda found: next(filter(None, found), None)):
            raise damage
        self._folder.damaged.discard(step)
        return loaded[0]

    def close(self) -> None:
        """Wait for the last save, and free the copy of the state."""
        self._closed, self._snapshot = True, None
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _step_number(step: SupportsIndex) -> int:
    if not hasattr(step, "__index__"):
        raise TypeError(f"a step must be an integer, not {step!r}")
    number = operator.index(step)
    if not 0 <= number < 1 << 63:
        raise ValueError(f"a step must be from 0 to 2**63 - 1, not {number}")
    return number
