"""Reads what a folder holds of a run, whether a manager, TensorFlow or another trainer wrote it."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import NamedTuple

from bundle._checkpoint import state_file
from bundle._checkpoint.run import looks, side_files, summary
from bundle._checkpoint.run.dating import dated
from bundle._checkpoint.run.ledger import Ledger
from bundle._checkpoint.run.looks import Look
from bundle._checkpoint.run.names import OWN_SERIES, Naming, foreign_steps, numbered_steps, series_and_step
from bundle._checkpoint.run.note import Note
from bundle._checkpoint.run.step import Holding, Score, Step
from bundle._checkpoint.run.summary import Summary
from bundle._checkpoint.state_file import State
from bundle._core.errors import CorruptError
from bundle._core.finite import Finiteness
from bundle._core.reporting import notify
from bundle._formats.bundle.index import Index, data_files_among
from bundle._storage import Location
from bundle._storage.base import Listing, Version
from bundle._storage.commit.staging import run_requests

_SOLE_DATA = ".data-00000-of-00001"


class Recorded(NamedTuple):
    """One version of the state file."""

    version: Version | None = None
    state: State = State([])
    summary: Summary | None = None
    error: CorruptError | None = None

    @property
    def names(self) -> list[str]:
        return [*self.state.names, *(self.summary.steps if self.summary else ())]


def ledger_at(
    folder: Location, listing: Listing | None = None, naming: Naming | None = Naming.SURE
) -> Ledger:
    """A reader's ledger. It has the steps' order and which are alive, and opens as few steps as it can."""
    return Ledger.of(Scanner(folder, is_thorough=False).scan(listing, naming))


class Scanner:
    """It remembers what it has read, so a later scan reads only what has changed.

    Threads may share it, since it holds only facts about the folder.
    """

    def __init__(self, location: Location, is_thorough: bool = True) -> None:
        """Unless it is thorough, steps may lack their ids and metrics, and there are no scores or holds."""
        self.location, self._is_thorough = location, is_thorough
        self._recorded = Recorded()
        self._looks: dict[str, Look] = {}
        self._doubted: set[str] = set()  # The names of the steps that are not as the summary has them.
        self._damage: dict[str, str] = {}  # What reading a step's tensors has shown, by the step's id.
        self._nonfinite: dict[str, Mapping[str, Finiteness]] = {}
        self._scores: dict[str, Score] = {}

    def scan(self, listing: Listing | None = None, naming: Naming | None = Naming.LIKELY) -> Holding:
        """Finds the folder's steps. With no `naming`, other trainers' steps are passed over."""
        listing = listing or state_file.listing_of(self.location)
        recorded = self._read_state(listing)
        if faults := self._faults(listing, recorded):
            # A live run may have been committing or deleting, so only a fault that lasts is one.
            listing = state_file.listing_of(self.location)
            recorded = self._read_state(listing)
            faults = {name: why for name, why in self._faults(listing, recorded).items() if name in faults}
        names = numbered_steps(self.location, listing.names, recorded.state, faults, recorded.error)
        holding = Holding(self.location, listing, recorded.state, recorded.version)
        if names or not naming:
            holding = self._with_bundles(holding, names, recorded.summary, faults)
        else:
            holding = self._with_bundles(holding, {}, recorded.summary, {})
            holding = self._with_foreign(holding, foreign_steps(self.location, listing.names, naming))
        return self._with_side_files(holding, recorded.summary) if self._is_thorough else holding

    def look(self, step: Step, index: Index | None = None, version: Version | None = None) -> Look:
        """What is under the step's name now. If that is another step, the next scan will show it.

        A caller that has the index open, or knows its version, spares a request.
        """
        path, earlier = self.location / step.name, self._looks.get(step.name)
        version = index.file.version if index else version or (path + ".index").version()
        if earlier and version and earlier.version == version:
            found = earlier
        elif version or not (path.exists() or path.names()):
            found = looks.at_bundle(path, step.number, index)
        else:
            found = looks.at_foreign(path, step.number, earlier)
        self._looks[step.name] = found
        if found.step.id != step.id and not found.step.is_unread:
            self._doubted.add(step.name)
        return found

    def remember(self, step: Step, note: Note | None, version: Version | None) -> None:
        """For a step that this process has just put here, with an index of that version."""
        self._looks[step.name] = Look(version, step, note, is_placed=True)
        self._doubted.add(step.name)
        self.note_sound(step)

    def forget(self, step: Step) -> None:
        self._looks.pop(step.name, None)
        self._nonfinite.pop(step.id, None)
        self.note_sound(step)

    def note_damage(self, step: Step, problem: object) -> None:
        self._damage[step.id] = str(problem)

    def note_sound(self, step: Step) -> None:
        self._damage.pop(step.id, None)

    def is_unchanged(self, holding: Holding) -> bool:
        """Whether the state file is as that scan found it."""
        return (self.location / state_file.NAME).version() == holding.state_version

    def with_scores_of(self, holding: Holding, step: Step) -> Holding:
        """The holding, with any score that the step has been given since."""
        names = side_files.score_files(self.location.names(), step.number)
        new = {
            name: side_files.read_score(self.location / name) for name in names if name not in holding.scores
        }
        return replace(holding, scores={**holding.scores, **new}) if new else holding

    def _read_state(self, listing: Listing) -> Recorded:
        if state_file.NAME not in listing.names:
            self._recorded = Recorded()
            return self._recorded
        file, recorded = self.location / state_file.NAME, self._recorded
        version = listing.versions.get(file.name) or (file.version() if self._is_thorough else None)
        if version is None or version != recorded.version:
            recorded = Recorded(version)
            try:
                recorded = recorded._replace(state=state_file.read(self.location))
                if recorded.state.summary:
                    recorded = recorded._replace(summary=summary.parsed(recorded.state.summary, file))
            except CorruptError as error:
                recorded = recorded._replace(error=error)
                if self._is_thorough:
                    notify(f"ignoring {error}")
            self._recorded = recorded
        return recorded

    def _faults(self, listing: Listing, recorded: Recorded) -> dict[str, str]:
        """What the listing alone shows to be missing of the steps that the state file has, by their names."""
        present = set(listing.names)
        suspects = {
            name
            for name in recorded.names
            if not (name + ".index" in present and name + _SOLE_DATA in present) and name not in present
        }
        if not (suspects and self.location.storage.is_listable):
            return {}
        data, faults = data_files_among(listing.names), {}
        for name in suspects:
            counts = [file.rpartition("-")[2] for file in data[name]]
            if series_and_step(name)[1] is None:
                continue
            if f"{name}.index" in present:
                if not any(counts.count(count) == int(count) for count in set(counts)):
                    faults[name] = f"a data file of {self.location / name} is missing"
            elif counts:
                faults[name] = f"{self.location / name}.index is missing"
            elif not any(file.startswith((f"{name}-", f"{name}.meta")) for file in present):  # V1's files.
                faults[name] = ""
        return faults

    def _with_bundles(
        self, holding: Holding, names: Mapping[int, str], known: Summary | None, faults: Mapping[str, str]
    ) -> Holding:
        state, rows, versions = holding.state, known.steps if known else {}, holding.listing.versions
        steps = {name: rows[name] for name in names.values() if name in rows and name not in self._doubted}
        summarised = set(steps)
        steps |= {name: Step.unread(number, name) for number, name in names.items() if name not in steps}
        opened = self._worth_opening(
            [step for step in steps.values() if step.name not in summarised], holding
        )
        jobs = [partial(self.look, step, None, versions.get(f"{step.name}.index")) for step in opened]
        found = {look.step.name: look for look in run_requests(self.location, jobs)}
        steps |= {name: look.step for name, look in found.items()}
        placed = {name for name, look in found.items() if look.is_placed}
        undated = steps.keys() - summarised - placed - {name for name, look in found.items() if look.note}
        undated |= _saved_by_older_release(steps, state, summarised | placed)
        if undated:
            steps = dated(steps, undated, state, self._modified)
        notes = [look.note for look in found.values() if look.note]
        tip = _tip(steps, notes, state, known)
        tip = _as_edited(tip, steps, state, summarised if known else steps)
        if self._nonfinite:
            for name, step in steps.items():
                if step.id in self._nonfinite:
                    steps[name] = step._replace(nonfinite=self._nonfinite[step.id])
        damage = {step.id: self._damage[step.id] for step in steps.values() if step.id in self._damage}
        damage |= {look.step.id: look.damage for look in found.values() if look.damage}
        gone = f"is listed in the file {state_file.NAME!r}, but is gone"
        damage |= {
            steps[n].id: why or f"{self.location / n} {gone}" for n, why in faults.items() if n in steps
        }
        return replace(
            holding,
            steps=sorted(steps.values()),
            tip=tip,
            damage=damage,
            lost=frozenset(steps[name].id for name, why in faults.items() if name in steps and not why),
            unrecorded=frozenset(
                steps[name].id for name in found.keys() - rows.keys() - placed - set(state.names)
            ),
            is_behind=bool(found or faults),
        )

    def _worth_opening(self, steps: list[Step], holding: Holding) -> list[Step]:
        """A reader needs a note only from a step that the state file has missed, and from its latest."""
        if self._is_thorough or not steps:
            return steps
        state, ours = holding.state, [step for step in steps if step.name.startswith(OWN_SERIES)]
        if state.summary:
            return ours
        listed = set(state.names)
        missed = [step for step in ours if step.name not in listed and step.number not in state.abandoned]
        if not missed or len(steps) == 1:
            return []
        return [*missed, *(step for step in ours if step.name in state.names[:1])]

    def _modified(self, name: str) -> float:
        return self.location.storage.modified((self.location / f"{name}.index").path)

    def _with_foreign(self, holding: Holding, names: Mapping[int, str]) -> Holding:
        steps, damage = [Step.unread(number, name) for number, name in sorted(names.items())], {}
        if self.location.storage.is_store:  # Some stores go on listing a folder whose files were deleted.
            paths = [self.location / step.name for step in steps]
            steps = list(
                compress(steps, run_requests(self.location, [partial(_has_files, path) for path in paths]))
            )
        if self._is_thorough:
            found = run_requests(self.location, [partial(self.look, step) for step in steps])
            unfinished = looks.unfinished([self.location / step.name for step in steps])
            found = [look._replace(damage=look.damage or unfinished.get(look.step.name)) for look in found]
            damage = {
                look.step.id: why for look in found if (why := look.damage or self._damage.get(look.step.id))
            }
        else:
            jobs = [partial(looks.at_noted, self.location / step.name, step.number) for step in steps]
            noted = run_requests(self.location, jobs)
            found = [look or Look(None, step) for look, step in zip(noted, steps, strict=True)]
        tip = max((look.note for look in found if look.note), key=lambda note: note.serial, default=Note())
        steps = [_dated_by(tip, look.step) for look in found]
        return replace(holding, steps=steps, tip=tip, damage=damage, is_foreign=True) if steps else holding

    def _with_side_files(self, holding: Holding, known: Summary | None) -> Holding:
        names = holding.listing.names
        followers = [self.location / name for name in side_files.follower_files(names)]
        holds = [hold for hold in map(side_files.read_hold, followers) if hold]
        if holds:  # Listed only now, since a follower scores a step before it moves on.
            names = self.location.names()
        cached, files = {**(known.scores if known else {}), **self._scores}, side_files.score_files(names)
        unread = [name for name in files if name not in cached]
        jobs = [partial(side_files.read_score, self.location / name) for name in unread]
        cached.update(zip(unread, run_requests(self.location, jobs), strict=True))
        scores = self._scores = {name: cached[name] for name in files}
        return replace(holding, scores=scores, holds=holds)


def _has_files(path: Location) -> bool:
    return bool(path.names()) or path.exists()


def _dated_by(tip: Note, step: Step) -> Step:
    """The stock Trainer records no time, but it may have gone on from a step that has a note."""
    is_later = tip.id and not step.branch and step.number > tip.number and step.number not in tip.abandoned
    return step._replace(serial=tip.serial + step.number - tip.number) if is_later else step


def _saved_by_older_release(steps: Mapping[str, Step], state: State, summarised: Collection[str]) -> set[str]:
    """Release 0.2 cannot read a later note, so after one it counts its serials from 1 again."""
    listed = [steps[name] for name in state.names if name in steps]
    with suppress(StopIteration):
        count = next(at for at, step in enumerate(listed) if step.branch)
        return {step.name for step in listed[:count] if step.name not in summarised}
    return set()


def _tip(steps: Mapping[str, Step], notes: list[Note], state: State, known: Summary | None) -> Note:
    """The summary says which run the folder is, so a step that was put here from another changes nothing."""
    if known and known.tip.run:
        runs = {step.run for step in steps.values()}
        if known.tip.run in runs or not any(runs):
            return max(
                [known.tip, *(n for n in notes if n.run == known.tip.run)], key=lambda note: note.serial
            )
    tips = [*notes, *([known.tip] if known and not known.tip.run else [])]
    tip = max(tips, key=lambda note: note.serial, default=Note())
    if tip.run or known:
        return tip
    # Up to release 0.2, the state file said which steps were abandoned, unless it had missed the newest.
    listed = {steps[name].number for name in state.names if name in steps}
    newest = next((step.number for step in steps.values() if notes and step.serial == tip.serial), None)
    if newest is not None and newest not in listed and newest not in state.abandoned:
        return tip
    return tip._replace(abandoned=(tip.abandoned - listed).union(state.abandoned))


def _as_edited(tip: Note, steps: Mapping[str, Step], state: State, settled: Collection[str]) -> Note:
    """TensorFlow's users go back by naming an earlier step as the latest, by hand.

    The steps that are `settled` are known to be those that the state file was written for.
    """
    listed = [steps[name] for name in state.names if name in steps and name in settled]
    later = [step for step in listed if step.order > listed[0].order]
    names = {step.name for step in listed}
    is_outdated = later and any(
        s.branch and s.serial >= tip.serial and s.name not in names for s in steps.values()
    )
    if not later or is_outdated or listed[0].name != state.names[0]:
        return tip
    serial = max(tip.serial, *(step.serial for step in later))
    return tip._replace(
        id="",
        serial=serial + 1,
        line=tip.line_up_to(listed[0].serial),
        given_up=(*tip.given_up, (listed[0].serial + 1, serial)),
        abandoned=tip.abandoned.union(step.number for step in later if not step.branch),
    )
