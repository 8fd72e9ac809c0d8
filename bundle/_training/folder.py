"""A manager's folder: what its steps say, its state file, and the deletion of steps."""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from bundle._checkpoint import state_file
from bundle._checkpoint.run import OWN_SERIES, Run
from bundle._checkpoint.state_file import State
from bundle._checkpoint.step_note import StepNote, note_of
from bundle._core.errors import BundleError, CorruptError
from bundle._core.parallel import run_off_main_thread
from bundle._core.reporting import notify
from bundle._formats.bundle.index import BundleFiles, data_files_among
from bundle._formats.bundle.reader import BundleTensors
from bundle._storage import Location
from bundle._storage.base import Listing, Version
from bundle._storage.commit import claiming_all, stage
from bundle._storage.commit.staging import run_requests
from bundle._training.divergence import levels_in
from bundle._training.evaluators import followers_among, last_followed, read_scores, score_files

_MANY = 8


class Known(NamedTuple):
    version: Version | None  # Of the step's index.
    metrics: Mapping[str, float] | None  # None unless a manager of ours wrote the step.
    note: StepNote | None = None
    levels: Mapping[str, int] | None = None


class StepFolder:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.damaged: set[int] = set()
        self.last_saved: int | None = None
        self.known: dict[int, Known] = {}
        self._state: tuple[Version | None, State] | None = None
        self._has_foreign_state = False
        self.least_serial = 0  # The highest that a mirror has, which new steps must pass.
        self.in_use: int | None = None  # A step that is being copied, which retention spares.
        self.spared: list[int] = []  # Expired, but left for a copy or a follower.
        self._score_files: dict[str, dict[str, float]] = {}
        self._scores: dict[tuple[int, int], dict[str, float]] = {}  # By step and serial.
        self._left: tuple[Run, set[str]] | None = None  # As this manager left it, with its index files.

    def prefix(self, step: int) -> Location:
        return self.location / f"{OWN_SERIES}{step}"

    def survey(self, listing: Listing | None = None) -> Run:
        """Other trainers' steps are not the manager's, so it sees none."""
        listing = listing or state_file.listing_of(self.location)
        state = self._read_state(listing)
        self._read_scores(listing.names)
        if self._left and self._left[0].state is state and self._left[1] == _indexes(listing):
            return self._left[0]._replace(listing=listing)
        return Run.at(self.location, listing, state, with_foreign=False)

    def _read_state(self, listing: Listing) -> State:
        if state_file.NAME not in listing.names:
            self._has_foreign_state = False
            return State([])
        version = listing.versions.get(state_file.NAME) or (self.location / state_file.NAME).version()
        if self._state is None or self._state[0] != version:
            try:
                self._state, self._has_foreign_state = (version, state_file.read(self.location)), False
            except CorruptError as error:
                notify(f"ignoring {error}")
                self._has_foreign_state = state_file.is_foreign(self.location)
                return State([])
        return self._state[1]

    def _read_scores(self, names: Sequence[str]) -> None:
        files, old, self._scores = score_files(names), self._score_files, {}
        self._score_files = {name: old.get(name) or read_scores(self.location / name) for name in files}
        for name, owner in files.items():
            self._scores.setdefault(owner, {}).update(self._score_files[name])

    def size_of(self, step: int) -> int:
        listing, files = self.location.listing(), BundleFiles(self.prefix(step))
        names = [files.index.name, *files.among(listing.names)]
        return sum(
            (listing.versions.get(name) or (self.location / name).version() or (0,))[0] for name in names
        )

    def next_after(
        self, serial: int, given: Collection[int], timeout: float | None
    ) -> tuple[int, int] | None:
        """Waits for the next step to be saved, and returns it with its serial.

        A step that has no serial is new if no step with one has come, and it was not `given`.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            run = self.survey()
            steps = [step for step in run.steps if step not in run.abandoned]
            readable = [
                s for s in steps if self.refresh(s, run.listing.versions.get(f"{run.steps[s]}.index")).version
            ]
            ordered = sorted((self.serial(step), step) for step in readable)
            for own, step in ordered:
                if own > serial or (own == serial == 0 and step not in given):
                    return step, own
            if (left := deadline - time.monotonic()) <= 0:
                return None
            time.sleep(min(left, 2 if self.location.storage.is_store else 0.2))

    def serial(self, step: int) -> int:
        return note.serial if (note := self.look_into(step).note) else 0

    def look_into(self, step: int) -> Known:
        """One that is too damaged to tell who wrote it counts as another's, and is looked into again."""
        if step not in self.known:
            try:
                with BundleTensors(self.prefix(step)) as tensors:
                    record, note = tensors.record, note_of(tensors.index)
                    metrics = record.metrics if record and record.is_step else None
                    self.known[step] = Known(tensors.version, metrics, note, note and note.nonfinite)
            except (BundleError, FileNotFoundError):
                return Known(None, None)
        return self.known[step]

    def metrics(self, step: int) -> Mapping[str, float] | None:
        saved = self.look_into(step).metrics
        return saved if saved is None or not self._scores else {**saved, **self.scores(step)}

    def scores(self, step: int) -> Mapping[str, float]:
        """The metrics that were set after the step was saved."""
        return self._scores.get((step, self.serial(step)), {}) if self._scores else {}

    def current_scores(self, step: int) -> Mapping[str, float]:
        if self._scores:
            self.refresh(step)
        return self.scores(step)

    def prune(self, run: Run, expired: Callable[[], list[int]], is_ranked: bool) -> None:
        """Removes the steps that have expired, unless a follower or a copy has yet to finish with them."""
        steps, names = expired(), run.listing.names
        if steps and (is_ranked or followers_among(names) or not self.location.storage.is_store):
            done = last_followed(self.location, self.location.names())
            if is_ranked:  # Only now, since a follower scores a step before it moves on.
                self._read_scores(self.location.names())
                steps = expired()
            self.spared = [step for step in steps if self.serial(step) > done or step == self.in_use]
        else:
            self.spared = [step for step in steps if step == self.in_use]
        self.remove(run, [step for step in steps if step not in self.spared], only_ours=True)

    def ours(self, steps: Sequence[int]) -> list[int]:
        unknown = [step for step in steps if step not in self.known]
        run_requests(self.location, [partial(self.look_into, step) for step in unknown])
        return [step for step in steps if step in self.known and self.known[step].metrics is not None]

    def levels(self, step: int) -> Mapping[str, int] | None:
        if step in self.damaged or (known := self.look_into(step)).version is None:
            return None
        if known.levels is None:
            with suppress(BundleError, FileNotFoundError), BundleTensors(self.prefix(step)) as tensors:
                known = self.known[step] = known._replace(levels=levels_in(tensors))
        return known.levels

    def current_metrics(self, steps: Sequence[int]) -> dict[int, dict[str, float]]:
        """Read again, as another process may have saved them anew."""
        for step in steps:
            self.refresh(step)
        ours = set(self.ours(steps))
        return {
            step: dict(self.metrics(step) or {}) if step in ours else dict(self.scores(step))
            for step in steps
        }

    def refresh(self, step: int, version: Version | None = None) -> Known:
        known = self.known.get(step)
        if known and known.version != (version or (self.prefix(step) + ".index").version()):
            del self.known[step]
        return self.look_into(step)

    def write_state(self, run: Run, without: Collection[int], deleting: Collection[int] = ()) -> State:
        unlisted = {*run.abandoned, *without, *self.damaged}
        names = [name for step, name in reversed(run.steps.items()) if step not in unlisted]
        state = State(names, set(run.abandoned).difference(without), deleting)
        if self._has_foreign_state:
            name = self.location / state_file.NAME
            notify(f"{name} is not a state file, so it stays, and TensorFlow will not find the latest step")
        else:
            self._state = state_file.write(self.location, state, run.listing), state
        return state

    def remove(self, run: Run, steps: Sequence[int], only_ours: bool) -> None:
        """Also brings the state file up to date, and finishes any deletion that was interrupted."""
        gone = [step for step in run.state.deleting if step not in run.steps]
        unfinished = [step for step in gone if BundleFiles(self.prefix(step)).among(run.listing.names)]
        # First, so that the state file never names a step that is gone, and a later save can finish the job.
        state = self.write_state(run, steps, {*steps, *unfinished})
        kept = dict(run.steps)
        indexes = _indexes(run.listing) - {f"{kept.pop(step)}.index" for step in steps}
        self._left = run._replace(steps=kept, state=state, abandoned=state.abandoned), indexes
        stale = [name for name, (step, _) in score_files([*self._score_files]).items() if step not in kept]
        if len(steps) >= _MANY and only_ours and not self.location.storage.is_store:
            with suppress(OSError):  # Whatever it leaves is tried again by itself, and reported.
                steps = run_off_main_thread(partial(self._delete_many, steps, run))
        for step in [*steps, *unfinished]:
            prefix = run.path(step) if step in run.steps else self.prefix(step)
            try:
                self._delete(step, prefix, run.listing, only_ours, has_index=step in run.steps)
            except OSError as error:
                if not only_ours:
                    raise
                notify(f"could not delete the old checkpoint {prefix}: {error}")
        with suppress(OSError):
            run_requests(self.location, [(self.location / name).remove for name in stale])

    def _delete_many(self, steps: Sequence[int], run: Run) -> list[int]:
        """Under one claim, since each takes a listing: for 4,900 steps that is six times as fast.

        Returns those that have changed since they were looked into.
        """
        with claiming_all(self.location, run.listing) as claim:
            data, removed = data_files_among(claim.names), set()
            for step in steps:
                index, known = run.path(step) + ".index", self.known.get(step)
                if known and known.metrics is not None and index.version() == known.version:
                    claim.confirm()
                    index.remove()
                    removed.add(step)
                    del self.known[step]
            self.location.storage.sync_folder(self.location.path)  # No index may outlast its data.
            for step in removed:
                claim.confirm()
                for name in data[run.steps[step]]:
                    (self.location / name).remove()
        self.damaged -= removed
        return [step for step in steps if step not in removed]

    def _delete(
        self, step: int, prefix: Location, listing: Listing, only_ours: bool, has_index: bool
    ) -> None:
        index = prefix + ".index"

        def remove() -> None:
            version = (listing.versions.get(index.name) or index.version()) if has_index else None
            if version and only_ours:  # Someone else may have written over it since.
                known = self.refresh(step, version)
                version = known.version if known.metrics is not None else None
            self.known.pop(step, None)
            staging.remove(version)

        with stage(prefix, True, BundleFiles, listing) as staging:
            staging.exclusively(remove)
        self.damaged.discard(step)


def _indexes(listing: Listing) -> set[str]:
    return {name for name in listing.names if name[-6:] == ".index"}
