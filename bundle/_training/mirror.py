"""A second place for a run's steps. They are copied there as they are, file by file, in the background."""

import os
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain

from bundle._checkpoint.load import DAMAGE
from bundle._checkpoint.run import Run
from bundle._core.errors import BundleError, CorruptError, OverwrittenError
from bundle._core.reporting import bullets, notify
from bundle._formats.bundle import entries
from bundle._formats.bundle.index import BundleFiles, Index
from bundle._formats.bundle.reader import BundleTensors
from bundle._formats.bundle.table import build_table
from bundle._storage import Location
from bundle._storage.base import Version
from bundle._storage.commit import stage
from bundle._storage.commit.staging import Data
from bundle._training.background import Background
from bundle._training.commits import LOG
from bundle._training.evaluators import score_files
from bundle._training.families import versions_of
from bundle._training.folder import StepFolder
from bundle._training.history import past_of, prune
from bundle._training.retention import Retention

_PAUSES = (0.5, 2)  # Seconds before each new attempt.
_PATIENCE = 3  # Saves that may find the mirror still failing before that is raised.
Copies = dict[Version, list[tuple[Location, Version]]]  # A data file's last two copies, by its version.


def _note_copies(copies: Copies, versions: Iterable[Version | None], placed: Iterable[Location]) -> None:
    for version, file in zip(versions, placed, strict=False):
        if version and (own := file.version()):
            copies[version] = [(file, own), *(old for old in copies.get(version, ()) if old[1] != own)][:2]


def _copy_step(source: Location, target: Location, copies: Copies, apart: Collection[Version]) -> None:
    """A data file that was copied for an earlier step is shared with that, unless the copy is in `apart`."""
    if (target + ".index").exists():
        _verify(source)
    index = Index(source)
    files = index.data_files()
    versions, table, final = [file.version() or () for file in files], index.table.records(), list[str]()

    def make_index(names: list[str]) -> bytes:
        final[:] = names
        return build_table(
            {**table, b"": entries.encode_header(len(names), index.big_endian, index.step_note)}
        )

    with stage(target, True, BundleFiles) as staging:
        data = []
        for file, version in zip(files, versions, strict=True):
            known = (old for old, own in copies.get(version, ()) if own not in apart and old.version() == own)
            if shared := next(known, None):
                data.append(Data(shared, False))
                continue
            if len(files) == 1:
                name, copy = staging.create_sole()
            else:
                copy = (lease := staging.share()).create(name := lease.fresh_name())
            file.copy_to(copy)
            data.append(Data(name, True))
        staging.exclusively(lambda: staging.commit(data, make_index, partial(_expect_unchanged, index)))
    placed = [target.folder / name for name in final]
    try:
        for file in placed:
            target.storage.evict(file.path)
        _verify(target)
    except DAMAGE:
        copies.clear()
        with stage(target, True, BundleFiles) as staging:
            staging.exclusively(lambda: staging.remove((target + ".index").version()))
        _verify(source)  # If the damage came from there, the error should name that file.
        raise
    _note_copies(copies, versions, placed)


def _verify(prefix: Location) -> None:
    with BundleTensors(prefix) as tensors:
        tensors.verify([(key, None, None) for key in tensors.listing()])


def _damage_in(prefix: Location) -> Exception | None:
    try:
        _verify(prefix)
    except (*DAMAGE, OverwrittenError) as error:
        return error
    return None


def _expect_unchanged(index: Index) -> None:
    if index.location.version() != index.file.version:
        raise OverwrittenError.at(index.location)


def _expect_no_later_step(steps: list[tuple[StepFolder, int]], mirror: StepFolder) -> None:
    """With no rollback, a run's newest step is its highest, unless it began again without its mirror."""
    (local, newest), highest = steps[0], max(step for _, step in steps)
    if highest > newest and (mirror, highest) in steps:
        raise BundleError(
            f"{local.location} has reached step {newest}, but its mirror {mirror.location} holds another "
            f"run, at step {highest}; to go on from that one, remove the local folder, or use another mirror"
        )


def transfer(
    step: int, source: StepFolder, target: StepFolder, copies: Copies, apart: Collection[Version] = ()
) -> Run:
    """Copies a step, and lists it in the target, which is returned as it then is."""
    before, serial, note = target.survey(), source.serial(step), source.look_into(step).note
    abandoned = set(before.abandoned) - {step}
    if note and all(target.serial(own) < serial for own in before.steps if own != step):
        abandoned |= {own for own in before.steps if own > step or own in note.abandoned}
    _copy_step(source.prefix(step), target.prefix(step), copies, apart)
    target.known.pop(step, None)
    target.damaged.discard(step)
    run = target.survey()._replace(abandoned=abandoned)
    target.write_state(run, ())
    return run


def transfer_scores(source: Run, target: Run) -> None:
    for name, (step, _) in score_files(source.listing.names).items():
        if step in target.steps and name not in target.listing.names:
            with (
                suppress(FileNotFoundError),
                stage(target.location / name, True, listing=target.listing) as staging,
            ):
                staged, file = staging.create_sole()
                (source.location / name).copy_to(file)
                staging.publish(staged)


class Mirror:
    """Only the first rank has any work for it."""

    def __init__(self, local: StepFolder, location: Location, retention: Retention) -> None:
        is_local = not (location.storage.is_store or local.location.storage.is_store)
        paths = {os.path.realpath(own.path) if is_local else own / "" for own in (location, local.location)}
        if len(paths) == 1:
            raise ValueError(f"the mirror must be another place than {location}")
        self.folder, self._retention = StepFolder(location), retention
        self._managers, self._local = local, StepFolder(local.location)  # Each thread has its own.
        self._copies: Copies = {}
        self._task: Background | None = None
        self._changing, self._hurried = threading.Lock(), threading.Event()
        self._is_behind = self._is_running = False
        self._failure: Exception | None = None
        self._skipped: dict[int, Exception] = {}  # The local steps that a copy found damaged.
        self._failed_saves = self._first_serial = 0
        self._is_same_run = False

    def notice_commit(self) -> Exception | None:
        """Starts the copy. Returns the mirror's failure, if that has lasted."""
        if self._task is None and self._managers.last_saved is not None:
            self._first_serial = self._first_serial or self._managers.serial(self._managers.last_saved)
        self._start()
        self._failed_saves = self._failed_saves + 1 if self._failure else 0
        if self._failed_saves < _PATIENCE:
            return None
        self._failed_saves = 0
        return self._failure

    def _start(self) -> None:
        with self._changing:
            is_idle, self._is_behind, self._is_running = not self._is_running, True, True
        if is_idle:
            self.join()
            self._task = Background(self._run)
            self._task.start()

    def join(self) -> None:
        if self._task:
            self._task.wait()

    def catch_up(self) -> None:
        """Waits until the mirror has what it should, or raises."""
        if self._task:
            self._hurried.set()
            self._start()
            self.join()
            self._hurried.clear()
        if failure := self._failure:
            self._failure = self._task = None
            raise failure
        skipped, self._skipped = self._skipped, {}
        past = past_of(self._local.survey()) if skipped else []
        for step in [*past[:1], *self._retention.kept_for_good(past, self._local)]:
            if step in skipped and step in self._managers.damaged:  # No later step stands in for it.
                raise CorruptError(f"step {step} is damaged, and the mirror has no copy: {skipped[step]}")

    def bring_back(self, wanted: int | None) -> None:
        """Copies the mirror's step to the local folder, if it is the one wanted or the newest intact one."""
        self.join()
        here, local = self._managers, self._managers.survey()
        try:
            there = self.folder.survey()
            if not (there.steps or local.steps):  # A place that cannot be reached may look empty.
                there.location.storage.make_folder(there.location.path, True)
        except OSError as error:
            if not local.steps:
                raise
            notify(f"the mirror cannot be reached, so only the local steps count: {error}")
            return
        places = (
            [(here, step) for step in local.steps],
            [(self.folder, step) for step in self.folder.ours([*there.steps])],
        )
        for folder, step in chain(*places):
            folder.refresh(step)
        for step in there.steps.keys() & past_of(local)[:2]:
            self._recall_copies(step)
        here.least_serial = max((folder.serial(step) for folder, step in places[1]), default=0)
        given_up = {
            (step, own.serial(step))
            for own, run in ((here, local), (self.folder, there))
            for step in run.abandoned
        }
        newest = sorted(chain(*places), key=lambda pair: (-pair[0].serial(pair[1]), -pair[1]))
        chosen = [
            (f, s)
            for f, s in newest
            if (s == wanted if wanted is not None else (s, f.serial(s)) not in given_up)
        ]
        if wanted is None and chosen and chosen[0][0] is here and not local.abandoned:
            _expect_no_later_step(chosen, self.folder)
        problems = []
        while any(folder is not here for folder, _ in chosen):
            folder, step = chosen.pop(0)
            try:
                if folder is here:
                    _verify(here.prefix(step))
                else:
                    transfer_scores(there, transfer(step, folder, here, {}))
                    self._recall_copies(step)
                return
            except DAMAGE as error:
                problems.append(f"{folder.prefix(step)}: {error}")
                if folder is not here:
                    folder.damaged.add(step)
                    notify(f"skipped the damaged {problems[-1]}")
        if problems and not local.steps:
            raise CorruptError(bullets(f"no checkpoint in {there.location} is intact:", problems))

    def _recall_copies(self, step: int) -> None:
        """So that a restarted run copies only what is new."""
        places = self._managers, self.folder
        with suppress(BundleError, OSError):
            if places[0].look_into(step).note == places[1].look_into(step).note:
                ours, theirs = (Index(own.prefix(step)).data_files() for own in places)
                _note_copies(self._copies, [file.version() for file in ours], theirs)

    def _run(self) -> None:
        while True:
            with self._changing:
                if not self._is_behind:
                    self._is_running = False
                    return
            for pause in (*_PAUSES, None):
                self._is_behind = False
                try:
                    self._synchronize()
                    self._failure = None
                    break
                except Exception as error:
                    error.add_note(
                        f"while copying to the mirror {self.folder.location}; the local steps are intact"
                    )
                    self._failure = error
                    LOG.warning("could not copy to the mirror %s: %s", self.folder.location, error)
                    if pause:
                        self._hurried.wait(pause)
                finally:
                    self._managers.in_use = None

    def _wanted(self, local: Run) -> Iterator[int]:
        """The newest step, those that are kept for good, and the other recent ones while there is time."""
        past = self._local.ours(past_of(local))
        yield from past[:1]
        note = self._local.look_into(past[0]).note if past else None
        lasting = {*self._retention.kept_for_good(past, self._local), *(note.kept if note else ())}
        yield from (step for step in past[1:] if step in lasting)
        expired = set(self._retention.expired(past, self._local, lasting))
        recent = past[1:] if self._retention.max_to_keep else past[1:3]
        yield from (
            step for step in recent if step not in lasting and step not in expired and not self._is_behind
        )

    def _synchronize(self) -> None:
        local, there = self._local.survey(), self.folder.survey()
        for folder, run in ((self._local, local), (self.folder, there)):
            for step in run.steps.keys() & folder.known.keys():
                folder.refresh(step, run.listing.versions.get(f"{run.steps[step]}.index"))
        self._expect_same_run(there)
        for step in self._wanted(local):
            if step in self._managers.damaged or self._has(step, there):
                continue
            self._managers.in_use = step
            try:
                there = transfer(step, self._local, self.folder, self._copies, self._apart(step, there))
            except (*DAMAGE, OverwrittenError):
                damage = _damage_in(prefix := self._local.prefix(step))
                if (prefix + ".index").version() != self._local.look_into(step).version:
                    self._is_behind = True  # It has made way for a later one.
                    return
                if not damage:
                    raise
                self._managers.damaged.add(step)
                self._skipped[step] = damage
                notify(f"the damaged {prefix} is not copied to the mirror: {damage}")
                continue
            LOG.info("copied step %d to the mirror %s", step, there.location)
            there = self._pruned(local, there)
        self._pruned(local, there)

    def _apart(self, step: int, there: Run) -> set[Version]:
        """The two newest steps share no file, even if every step between them was skipped."""
        others = [own for own in past_of(there) if own != step and own not in self.folder.damaged]
        is_among_newest = others and not any(own > step for own in others[1:])
        if is_among_newest and there.location.storage.has_links and self._retention.max_to_keep != 1:
            return versions_of(there.path(others[0]))
        return set()

    def _has(self, step: int, there: Run) -> bool:
        is_sound = step in there.steps and step not in self.folder.damaged
        return is_sound and self.folder.look_into(step).note == self._local.look_into(step).note

    def _expect_same_run(self, there: Run) -> None:
        """Whatever was there before this manager's first save must have been saved before that."""
        if not self._is_same_run and any(
            self.folder.serial(step) >= self._first_serial for step in there.steps
        ):
            raise BundleError(
                f"the mirror {there.location} holds steps that this run has not restored; call restore() "
                "first, or use another mirror"
            )
        self._is_same_run = True

    def _pruned(self, local: Run, there: Run) -> Run:
        if not there.steps:
            return there
        transfer_scores(local, there)
        past, kept = past_of(there), set[int]()
        notes = {step: note for step in past if (note := self.folder.look_into(step).note)}
        for policy in {repr(note.policy): note.policy for note in notes.values()}.values():
            own = [step for step, note in notes.items() if note.policy == policy]
            kept |= self._retention.inherited(policy, own, self.folder)
        kept.update(notes[past[0]].kept if past and past[0] in notes else ())
        prune(self.folder, self.folder.survey(), self._retention, kept)
        return self.folder.survey()
