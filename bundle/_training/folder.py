"""The steps in a manager's folder: finding them, and deleting those that are no longer kept."""

import fnmatch
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from bundle._checkpoint import folders, state_file
from bundle._checkpoint.identify import bundles_among, numbers_in, series_and_step
from bundle._checkpoint.state_file import State
from bundle._core.errors import BundleError, CorruptError
from bundle._core.reporting import listed, notify
from bundle._formats import FOREIGN_ENDINGS
from bundle._formats.bundle.index import BundleFiles, data_files_among
from bundle._formats.bundle.reader import BundleTensors
from bundle._formats.bundle.transaction import Transaction
from bundle._storage import Location
from bundle._storage.base import Listing, Version
from bundle._storage.commit import stage
from bundle._storage.commit.staging import run_requests
from bundle._training.divergence import keys_with_nan
from bundle._training.retention import Retention

_SERIES = "ckpt-"  # TensorFlow's manager uses it too, unless told otherwise.


class Survey(NamedTuple):
    steps: dict[int, str]  # Each step's name, in rising order.
    state: State
    listing: Listing

    def resumable(self) -> list[int]:
        """The newest first."""
        return [step for step in reversed(self.steps) if step not in self.state.abandoned] or [
            *reversed(self.steps)
        ]


class _Known(NamedTuple):
    version: Version | None  # Of the step's index.
    metrics: Mapping[str, float] | None  # None unless a manager of ours wrote the step.
    is_finite: bool | None = None


class StepFolder:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.damaged: set[int] = set()
        self.restored: int | None = None  # A step that was gone back to, until the next save.
        self._known_later: set[int] = set()
        self._known: dict[int, _Known] = {}
        self._state: tuple[Version | None, State] | None = None
        self._has_foreign_state = False
        self._left: tuple[Survey, set[str]] | None = None  # With the index files that it was made from.

    def prefix(self, step: int) -> Location:
        return self.location / f"{_SERIES}{step}"

    def survey(self, listing: Listing | None = None) -> Survey:
        listing = listing or state_file.listing_of(self.location)
        state = self._read_state(listing)
        names = bundles_among(listing.names)
        # Data with no index is a dead writer's debris, unless the state file says that it was committed.
        if lost := set(state.names).difference(names):
            names += data_files_among(listing.names).keys() & lost
        numbered = {name: found for name in names if (found := series_and_step(name))[1] is not None}
        present = {series for series, _ in numbered.values()}
        wanted = (
            present & {_SERIES, *(series_and_step(name)[0] for name in state.names)}
            if len(present) > 1
            else present
        )
        if present and not wanted:
            raise BundleError(
                f"{self.location} holds several series of checkpoints: {listed(sorted(numbered))}"
            )
        ordered = sorted(
            (step or 0, name == f"{_SERIES}{step}", name)
            for name, (series, step) in numbered.items()
            if series in wanted
        )
        return Survey({step: name for step, _, name in ordered}, state, listing)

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

    def explain_emptiness(self, survey: Survey) -> None:
        """For a folder with no step: a run must not start afresh beside an overlooked checkpoint."""
        files = survey.listing.names
        bundles = bundles_among(files)
        named = [
            n for n in survey.state.names if n in bundles or fnmatch.filter(files, n.replace("[", "[[]"))
        ]
        if named:
            raise BundleError(
                f"{self.location / named[0]} is not a numbered bundle; read it with `bundle.load`"
            )
        if bundles:
            notify(f"{self.location} holds no step, only the unnumbered bundles {listed(bundles)}")
        others = [name for name in folders.checkpoints_in(self.location, files) if name not in bundles]
        others += [name for name in files if name.endswith(FOREIGN_ENDINGS)]
        if others := sorted(
            others + folders.folders_of_checkpoints(self.location, files), key=numbers_in, reverse=True
        ):
            notify(
                f"{self.location} holds no step of this manager's, but has other checkpoints: "
                f"{listed(others)}. To go on from one, load it with `bundle.load(path, into=...)` or the tool "
                "that wrote it, and save it here"
            )

    def explain_choice(self, survey: Survey, step: int) -> None:
        if step in survey.state.abandoned:
            notify(f"restoring step {step}, which a rollback abandoned, since {self.location} has no other")
        # TensorFlow's manager counts its saves from 1, so a later one may have a lower number.
        latest = survey.state.names[0] if survey.state.is_tensorflows and survey.state.names else None
        if latest in survey.steps.values() and (series_and_step(latest or "")[1] or 0) < step:
            notify(
                f"restoring step {step}, but TensorFlow saved {latest} in {self.location} last; ask for "
                f"that by its number"
            )

    def _look_into(self, step: int) -> _Known:
        """One that is too damaged to tell who wrote it counts as another's, and is looked into again."""
        if step not in self._known:
            try:
                with BundleTensors(self.prefix(step)) as tensors:
                    self._known[step] = _Known(tensors.version, tensors.record and tensors.record.metrics)
            except (BundleError, FileNotFoundError):
                return _Known(None, None)
        return self._known[step]

    def metrics(self, step: int) -> Mapping[str, float] | None:
        return self._look_into(step).metrics

    def ours(self, steps: Sequence[int]) -> list[int]:
        unknown = [step for step in steps if step not in self._known]
        run_requests(self.location, [partial(self._look_into, step) for step in unknown])
        return [step for step in steps if step in self._known and self._known[step].metrics is not None]

    def current_metrics(self, steps: Sequence[int]) -> dict[int, dict[str, float]]:
        """Read again, as another process may have saved them anew."""
        for step in steps:
            self._refresh(step)
        ours = set(self.ours(steps))
        return {step: dict(self.metrics(step) or {}) if step in ours else {} for step in steps}

    def _refresh(self, step: int, version: Version | None = None) -> _Known:
        if step in self._known and self._known[step].version != (
            version or (self.prefix(step) + ".index").version()
        ):
            del self._known[step]
        return self._look_into(step)

    def is_finite(self, step: int) -> bool:
        known = self._look_into(step)
        if known.is_finite is None:
            try:
                with BundleTensors(self.prefix(step)) as tensors:
                    known = self._known[step] = known._replace(
                        is_finite=next(keys_with_nan(tensors), None) is None
                    )
            except (BundleError, FileNotFoundError):
                return False
        return bool(known.is_finite)

    def metrics_for(
        self, step: int, given: Mapping[str, float], transaction: Transaction
    ) -> Mapping[str, float]:
        """A step that is saved again with none keeps those that it had, unless it was abandoned."""
        if given or f"{self.prefix(step).name}.index" not in transaction.listing.names:
            return given
        survey = self.survey(transaction.listing)
        return {} if step in self._abandoned(survey, step) else self._refresh(step).metrics or {}

    def _abandoned(self, survey: Survey, saved: int) -> set[int]:
        abandoned = {step for step in survey.state.abandoned if step in survey.steps}
        if self.restored is not None and self.restored <= saved < max(survey.steps, default=0):
            abandoned = (abandoned - {self.restored}) | {
                step for step in survey.steps if step > self.restored
            }
        return abandoned

    def after_saving(
        self,
        saved: int,
        retention: Retention,
        transaction: Transaction,
        metrics: Mapping[str, float],
        is_finite: bool | None,
    ) -> None:
        """Called once the step is durable. Later steps stay: they are not this run's past."""
        self.damaged.discard(saved)
        self._known[saved] = _Known(transaction.version, metrics, is_finite)
        survey = self._survey_after(saved, transaction)
        abandoned, self.restored = self._abandoned(survey, saved) - {saved}, None
        passed_over = abandoned | self.damaged | self._known_later
        if later := [
            step for step in takewhile(saved.__lt__, reversed(survey.steps)) if step not in passed_over
        ]:
            self._known_later.update(later)
            notify(
                f"{self.location} holds the later steps {listed(later[::-1])}, which `restore` prefers to "
                f"{saved}"
            )
        named = reversed(survey.steps.items())
        past = (
            step
            for step, name in named
            if step <= saved and step not in abandoned and name == f"{_SERIES}{step}"
        )
        expired = retention.expired(past, self)
        self._remove(survey, abandoned, expired, only_ours=True)

    def _survey_after(self, saved: int, transaction: Transaction) -> Survey:
        """The names are parsed again only if the folder is not as this manager's last save left it."""
        old, name = transaction.listing, self.prefix(saved).name
        listing = Listing([*old.names, f"{name}.index"], old.versions)
        last, indexes = self._left, {own for own in old.names if own[-6:] == ".index"}
        if (
            last
            and last[1] == indexes
            and last[0].state is self._read_state(listing)
            and saved > next(reversed(last[0].steps))
        ):
            survey = Survey({**last[0].steps, saved: name}, last[0].state, listing)
        else:
            survey = self.survey(listing)
        self._left = survey, indexes | {f"{name}.index"}
        return survey

    def delete(self, step: int) -> None:
        survey = self.survey()
        self._remove(survey, set(survey.state.abandoned) - {step}, [step], only_ours=False)

    def _remove(
        self, survey: Survey, abandoned: Collection[int], steps: Sequence[int], only_ours: bool
    ) -> None:
        unfinished = self._unfinished(survey)
        unlisted = {*abandoned, *steps, *self.damaged}
        names = [name for step, name in reversed(survey.steps.items()) if step not in unlisted]
        # First, so that the state file never names a step that is gone, and a later save can finish the job.
        self._write_state(state := State(names, abandoned, {*steps, *unfinished}), survey.listing)
        if self._left and self._left[0] is survey:
            kept = (
                {step: name for step, name in survey.steps.items() if step not in steps}
                if steps
                else survey.steps
            )
            indexes = self._left[1] - {f"{survey.steps[step]}.index" for step in steps}
            self._left = Survey(kept, state, survey.listing), indexes
        for step in [*steps, *unfinished]:
            prefix = self.location / survey.steps.get(step, f"{_SERIES}{step}")
            try:
                self._delete(step, prefix, survey.listing, only_ours, has_index=step not in unfinished)
            except OSError as error:
                if not only_ours:
                    raise
                notify(f"could not delete the old checkpoint {prefix}: {error}")

    def _unfinished(self, survey: Survey) -> list[int]:
        names = survey.listing.names
        gone = [step for step in survey.state.deleting if step not in survey.steps]
        return [step for step in gone if BundleFiles(self.prefix(step)).among(names)]

    def _write_state(self, state: State, listing: Listing) -> None:
        if self._has_foreign_state:
            name = self.location / state_file.NAME
            notify(f"{name} is not a state file, so it stays, and TensorFlow will not find the latest step")
        else:
            self._state = state_file.write(self.location, state, listing), state

    def _delete(
        self, step: int, prefix: Location, listing: Listing, only_ours: bool, has_index: bool
    ) -> None:
        index = prefix + ".index"

        def remove() -> None:
            version = (listing.versions.get(index.name) or index.version()) if has_index else None
            if version and only_ours:  # Someone else may have written over it since.
                known = self._refresh(step, version)
                version = known.version if known.metrics is not None else None
            self._known.pop(step, None)
            staging.remove(version)

        with stage(prefix, True, BundleFiles, listing) as staging:
            staging.exclusively(remove)
        self.damaged.discard(step)
