"""A Trainer's folder and its mirror as a run: what to resume from, what a new step continues, what stays."""

import os
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from bundle._checkpoint.damage import first_intact
from bundle._checkpoint.folders import RUN_FILE
from bundle._checkpoint.run import plan
from bundle._checkpoint.run.ancestry import Origin, next_note
from bundle._checkpoint.run.ledger import Ledger
from bundle._checkpoint.run.looks import named_best
from bundle._checkpoint.run.names import TRAINER_STATE
from bundle._checkpoint.run.note import Note
from bundle._checkpoint.run.step import Holding, Step
from bundle._core.errors import BundleError, CorruptError, OverwrittenError
from bundle._core.finite import Finiteness
from bundle._core.reporting import notify
from bundle._storage import Location, resolve
from bundle._storage.base import Listing
from bundle._training import foreign_steps, trainer_steps
from bundle._training.commits import LOG
from bundle._training.mirror import Mirror, Request
from bundle._training.place import Place
from bundle._training.places import expect_two_places
from bundle._training.transfer import Refusal, expect_no_rivals, joined


def _scan(place: Place) -> Holding:
    """Whatever else lies in the Trainer's folder is no step of its. All of its steps count as ours."""
    names = [
        name
        for name in place.location.names()
        if trainer_steps.STEP.fullmatch(name) or RUN_FILE.fullmatch(name)
    ]
    holding = place.scan(Listing(names))
    steps = [step._replace(is_ours=True) for step in holding.steps]
    named = (named_best(holding.path(step)) for step in Ledger.of(holding).resume_order())
    return replace(
        holding, steps=steps, named_best=next((names for names in named if names is not None), frozenset())
    )


def _copy(step: Step, source: Holding, target: Holding) -> str | None:
    """Returns the source's damage, if it has any. What had the step's number in the target is replaced."""
    path, occupant = source.path(step), target.location / step.name
    if damage := foreign_steps.damage_of(path):
        return damage
    try:
        files = foreign_steps.lacking(path, target.location)
    except BundleError:
        files = None
    if files is None or not target.has(step):
        if occupant.names():
            foreign_steps.delete(occupant)
        files = foreign_steps.files_of(path)
    foreign_steps.copy(path, files, target.location)
    return None


def _rotate(place: Place, ledger: Ledger, spared: Collection[str] = ()) -> None:
    """As the Trainer does, it counts the best step towards the limit. Abandoned steps stay."""
    holding, limit = place.holding_in(ledger), ledger.policy.max_to_keep
    if limit is None:
        return
    is_best_older = any(step.name in ledger.places[0].named_best for step in ledger.alive[limit:])
    expired = plan.expired(ledger, ledger.policy._replace(max_to_keep=max(1, limit - is_best_older)), holding)
    place.remove(ledger, [step for step in expired if step.id not in spared], is_asked=False)


class _FolderMirror(Mirror):
    withheld: str | None = None  # The name of a step to which the caller's hooks may still add files.

    def _survey(self, request: Request) -> Ledger:
        ledger = joined(_scan(self._local), _scan(self._far))
        expect_no_rivals(ledger, ledger.places[1])
        return ledger

    def _copy_and_prune(self, request: Request) -> None:
        self._missing, ledger = [], self._survey(request)
        essential, optional = plan.wanted(ledger, ledger.policy, ledger.places[1])
        for step in filter(ledger.places[0].has, [*essential, *optional]):
            if step in optional and self._is_behind:
                break
            if step.name == self.withheld:
                return
            self.copying = frozenset([step.id])
            try:
                damage = _copy(step, *ledger.places)
            except FileNotFoundError:
                damage = "it is gone"
            if damage and not _scan(self._local).has(step):
                raise OverwrittenError.at(ledger.places[0].path(step))
            if damage:
                self._missing.append(f"step {step.number} is damaged, so it is not mirrored: {damage}")
            else:
                LOG.info("copied step %d to the mirror %s", step.number, self._far.location)
        self.copying = frozenset()
        if request.saved and not self._missing:
            _rotate(self._far, self._survey(request))


class TrainerRun:
    """The run as the first rank sees it, during one call of `train`."""

    def __init__(self, folder: Path, mirror: Location | None) -> None:
        self._folder, self._local = folder, Place(resolve(folder))
        if mirror:
            expect_two_places(self._local.location, mirror)
        self._far = Place(mirror) if mirror else None
        self._mirror = _FolderMirror(self._local, self._far) if self._far else None
        self._known_far: list[Holding] = []  # The mirror, as it was when the training began.
        self._origin = Origin()
        self._saved: Step | None = None

    def begin(self, resume: bool | Path) -> Path | None:
        """Returns the step to resume from, which is on the disk and intact. None if there is none."""
        trainer_steps.tidy(self._folder)
        ledger = self._survey(is_fresh=resume is False)
        if resume is True:
            return self._newest_intact(ledger)
        if resume is False:
            if ledger.head:
                notify(
                    f"this training starts afresh, so its first save abandons the steps in {self._folder}; "
                    f"to go on from step {ledger.head.number}, pass resume_from_checkpoint=True"
                )
            return None
        step = next((step for step in ledger.by_number.values() if step.name == resume.name), None)
        if step and resume.parent.resolve() == self._folder.resolve():
            if isinstance(found := self._attempt(ledger, step), Exception):
                raise found
        elif (resume / TRAINER_STATE).exists():
            trainer_steps.expect_intact(resume)
        return resume

    def _survey(self, is_fresh: bool) -> Ledger:
        near = _scan(self._local)
        if not self._far:
            return Ledger.of(near)
        try:
            self._far.location.storage.make_folder(self._far.location.path, True)
            far = _scan(self._far)
        except OSError as error:
            if not near.steps:
                raise
            notify(f"the mirror cannot be reached, so only the local steps count: {error}")
            return Ledger.of(near)
        if is_fresh and far.steps and not near.steps:
            raise Refusal(
                f"the mirror {far.location} holds a run, at step {far.steps[-1].number}; to go on from it, "
                "pass resume_from_checkpoint=True, and to start afresh, use another mirror"
            )
        ledger, self._known_far = joined(near, far), [far]
        expect_no_rivals(ledger, far)
        return ledger

    def _newest_intact(self, ledger: Ledger) -> Path | None:
        steps = {str(self._folder / step.name): step for step in ledger.resume_order()}
        # A folder with no checkpoint in it is no step, but it shows that one was lost.
        if not steps and (
            names := list(filter(trainer_steps.STEP.fullmatch, ledger.places[0].listing.names))
        ):
            raise CorruptError(f"no checkpoint in {self._folder} is intact: {names[-1]} holds no weights")
        return (
            first_intact(list(steps), lambda path: self._attempt(ledger, steps[path]), self._folder)
            if steps
            else None
        )

    def _attempt(self, ledger: Ledger, step: Step) -> Path | Exception:
        (near, *others), path = ledger.places, self._folder / step.name
        damage = trainer_steps.damage_of(path) if near.has(step) else "it is not on this disk"
        for far in others:
            if damage and far.has(step):
                damage = _copy(step, far, near)
            if not damage:
                for best in far.steps:
                    if (
                        best.name in (named_best(resolve(path)) or ())
                        and ledger.is_alive(best)
                        and not near.has(best)
                    ):
                        _copy(best, far, near)
        if damage:
            return CorruptError(f"{path} is damaged: {damage}")
        is_rollback = ledger.head is None or step.id != ledger.head.id
        self._origin = Origin(step, self._local.look(step).note, is_rollback)
        return path

    def next_note(
        self, number: int, limit: int | None, metrics: Mapping[str, float], finiteness: Finiteness
    ) -> Note:
        ledger = Ledger.of(_scan(self._local), *self._known_far)
        options, now = {"max_to_keep": limit or None}, time.time_ns() // 1000
        note = next_note(ledger, self._origin, options, now, os.urandom(8).hex(), number)
        if self._origin.parent is None and ledger.steps:  # The Trainer starts afresh over whatever is there.
            unbranched = frozenset(step.number for step in ledger.steps if not step.branch)
            note = note._replace(abandoned=unbranched, given_up=((0, ledger.highest_serial),))
        return note._replace(
            metrics=metrics, nonfinite={"weights": finiteness} if finiteness else {}, kept=frozenset()
        )

    def withhold(self, name: str) -> None:
        """Keeps that step from the mirror until `release`."""
        if self._mirror:
            self._mirror.withheld = name

    def note_commit(self, note: Note, name: str) -> None:
        self._saved = Step.of(note, name)
        self._origin = Origin(self._saved, note, branch=note.branch)
        _rotate(self._local, Ledger.of(_scan(self._local)), self._mirror.copying if self._mirror else ())
        if self._mirror and self._mirror.withheld != name:
            self.release()

    def release(self) -> None:
        if self._mirror:
            self._mirror.withheld = None
            if failure := self._mirror.notice_commit(self._saved):
                raise failure

    def wait_for_mirror(self) -> None:
        if self._mirror:
            self._mirror.join()

    def settle(self) -> None:
        """Waits for the mirror, and deletes any step that stayed only while it was copied."""
        if self._mirror and self._saved:
            self._mirror.withheld = None
            self._mirror.catch_up(Request(self._saved))
            _rotate(self._local, Ledger.of(_scan(self._local)))
